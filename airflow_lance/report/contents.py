"""What a report holds. It is kept as data, and becomes a page only when it is opened."""

from dataclasses import dataclass
from datetime import datetime
from inspect import cleandoc
from typing import Any

from pydantic import TypeAdapter

from lance_late_fetch.driver_protocol import measurements_path
from lance_late_fetch.errors import LateFetchError, TransientError
from lance_late_fetch.spec.job import Job, Parquet
from lance_late_fetch.spec.measurements import Measurements
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.table import Location


@dataclass(frozen=True)
class Report:
    run: dict[str, str | int]
    try_number: int
    started_at: datetime
    target_uri: str
    #: Name → pin, or for Parquet its URI and files.
    sources: dict[str, dict[str, Any]]
    #: The SQL, or the name of the job's function.
    query: str
    transform: str | None
    parameters: dict[str, str]
    receipt: Receipt | None
    error: str | None
    #: None if the run ended before it had any.
    measurements: Measurements | None


def gather(job: Job, target: Location, outcome: Receipt | LateFetchError) -> Report:
    from lance_late_fetch.commit.receipt_log import Ledger

    query, attempt = job.query, job.attempt
    receipt = outcome if isinstance(outcome, Receipt) else None
    # After an error of the store, a retry may yet find this try's commit, and then needs its figures.
    ledger, path = Ledger(target), measurements_path(receipt.attempt_id if receipt else attempt.id)
    measured = ledger.get(path) if isinstance(outcome, TransientError) else ledger.take(path)
    given = {
        name: {"uri": s.uri} if isinstance(s, Parquet) else s.to_json() for name, s in query.sources.items()
    }
    return Report(
        run=dict(attempt.run),
        try_number=receipt.try_number if receipt else attempt.try_number,
        started_at=datetime.fromisoformat(receipt.started_at) if receipt else attempt.started_at,
        target_uri=target.uri,
        sources=receipt.sources if receipt else given,
        query=cleandoc(query.sql or query.job or ""),
        transform=query.transform,
        parameters={name: repr(value) for name, value in query.parameters.items()},
        receipt=receipt,
        error=None if receipt else str(outcome),
        measurements=TypeAdapter(Measurements).validate_python(measured) if measured else None,
    )
