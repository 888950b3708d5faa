"""A table's status, with no job at hand to say where its sources are."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.errors import LateFetchError
from lance_late_fetch.freshness.check import Freshness
from lance_late_fetch.freshness.status import table_status
from lance_late_fetch.freshness.upstream import Upstream
from lance_late_fetch.reading.listings import hasher_without_spark
from lance_late_fetch.reading.statistics import Statistics
from lance_late_fetch.spec.files import Files, files_from_json
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.status import TableStatus
from lance_late_fetch.spec.table import TableRef
from lance_late_fetch.table.history import History
from lance_late_fetch.table.store import Store

log = logging.getLogger(__name__)


def status_now(
    store: Store,
    columns: Sequence[str],
    options_of: Callable[[TableRef], Mapping[str, str]],
    seconds: float = math.inf,
) -> TableStatus:
    """Opens the sources that receipts name, and theirs in turn. It writes nothing, and raises after `seconds`."""
    deadline = time.monotonic() + seconds

    @cache
    def latest(table: TableRef) -> History | None:
        try:
            source = Store(table, options_of(table))
            return History(source, source.head())
        except LateFetchError:
            log.warning("Cannot open the source %s, so it is not checked for changes.", table.name)
            return None

    source_options: dict[str, Mapping[str, str]] = {}
    hash_of = hasher_without_spark(Credentials(source_options))

    def files_hash(name: str, read: Mapping[str, Any]) -> str | None:
        source = files_from_json(read)
        if isinstance(source, Files):
            source_options[name] = options_of(source.table)
        return hash_of(name, read)

    store.head()
    freshness = Freshness(ReceiptLog(store), Statistics(store))
    columns = columns or freshness.publications.partition_columns()
    upstream = Upstream(store.table, latest, files_hash, deadline)
    return table_status(
        freshness, columns, lambda _, pin: latest(pin.table), files_hash, deadline, upstream.stale_above
    )
