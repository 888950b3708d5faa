"""What a report holds. It is kept as data, and becomes a page only when it is opened."""

from dataclasses import dataclass
from datetime import datetime
from inspect import cleandoc
from typing import Any

from pydantic import TypeAdapter

from lance_late_fetch.errors import LateFetchError, TransientError
from lance_late_fetch.spec.backfill import Backfilled
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.measurements import Measurements
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.receipt_formats import upgrade_format_1
from lance_late_fetch.spec.secrets import Credentials

Outcome = Receipt | Backfilled | LateFetchError

_NOT_KEPT = "A delete's condition and parameters are not kept."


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
    #: For a backfill, what its task returns. The measurements are then those of its last partition.
    backfill: dict[str, Any] | None = None


def stored_report(data: dict[str, Any]) -> Report:
    """Reads a report from XCom, which may be one of an earlier release."""
    if data["receipt"] and "operation" not in data["receipt"]:
        data = data | {"receipt": upgrade_format_1(data["receipt"])}
    return TypeAdapter(Report).validate_python(data)


def gather(job: Job, credentials: Credentials, outcome: Outcome) -> Report:
    from lance_late_fetch.table import layout
    from lance_late_fetch.table.store import Store

    query, attempt = job.query, job.attempt
    receipt = outcome if isinstance(outcome, Receipt) else None
    # After an error of the store, a retry may yet find this try's commit, and then needs its figures.
    target = Store(job.target.table, credentials.target)
    path = layout.measurements(attempt.run_key, (receipt or attempt).try_number)
    measured = target.read_json(path) if isinstance(outcome, TransientError) else target.take_json(path)
    given = {name: source.to_json() for name, source in query.sources.items()}
    return Report(
        run=dict(attempt.run),
        try_number=receipt.try_number if receipt else attempt.try_number,
        started_at=datetime.fromisoformat(receipt.started_at) if receipt else attempt.started_at,
        target_uri=target.uri,
        sources=receipt.sources if receipt else given,
        query=cleandoc(query.sql or query.job or _NOT_KEPT),
        transform=query.transform,
        parameters={name: repr(value) for name, value in query.parameters.items() if query.where is None},
        receipt=receipt,
        error=str(outcome) if isinstance(outcome, LateFetchError) else None,
        measurements=TypeAdapter(Measurements).validate_python(measured) if measured else None,
        backfill=outcome.to_json() if isinstance(outcome, Backfilled) else None,
    )
