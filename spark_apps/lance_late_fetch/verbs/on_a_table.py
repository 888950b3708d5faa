"""The verbs that need no Spark. They load Lance only when they run, because Airflow imports this while it parses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.maintenance import ABANDONED_AFTER, KEEP_VERSIONS_FOR, Index, Maintained
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.status import FINDINGS, TableStatus
from lance_late_fetch.spec.table import TableRef
from lance_late_fetch.verbs.options import Kind, Verb, option

if TYPE_CHECKING:
    from lance_late_fetch.table.store import Store

#: Returns the storage options that reach a table.
OptionsOf = Callable[[TableRef], Mapping[str, str]]


@dataclass(frozen=True, kw_only=True)
class _OnATable(Verb):
    uri: TableRef = option(Kind.TABLE, "The table.")

    def _store(self, options_of: OptionsOf) -> "Store":
        from lance_late_fetch.table.store import Store

        return Store(self.uri, options_of(self.uri))


@dataclass(frozen=True, kw_only=True)
class Maintain(_OnATable):
    """Compacts a table, updates its indexes, and removes expired holds, old versions and leftovers."""

    compact: bool = option(
        Kind.FLAG, "Merges small fragments, and rewrites those with many deleted rows.", True
    )
    compaction_options: Mapping[str, Any] | None = option(
        Kind.SETTINGS, "Arguments for Lance's compact_files.", None, templated=False
    )
    update_indexes: bool = option(Kind.FLAG, "Adds new rows to the indexes.", True)
    indexes: Sequence[Index] = option(
        Kind.INDEXES, "The indexes to create if they are missing.", (), templated=False
    )
    keep_versions_for: timedelta | None = option(
        Kind.DURATION,
        "How long a version stays after the next one was made.",
        KEEP_VERSIONS_FOR,
        templated=False,
    )
    purge: bool = option(
        Kind.FLAG,
        "Erases deleted rows for good. All old versions go, pins break, and it cannot be undone.",
        False,
    )
    abandoned_after: timedelta = option(
        Kind.DURATION,
        "A purge waits if another program has left unreferenced files that are newer than this.",
        ABANDONED_AFTER,
        templated=False,
    )

    @classmethod
    def check(cls, given: Mapping[str, Any]) -> None:
        if given.get("abandoned_after", ABANDONED_AFTER) is None:
            raise JobError("abandoned_after is None. Give a timedelta.")

    def run(self, options_of: OptionsOf) -> Maintained:
        from lance_late_fetch.maintenance import maintain

        return maintain(
            self._store(options_of),
            compaction=(self.compaction_options or {}) if self.compact else None,
            update_indexes=self.update_indexes,
            keep_versions_for=self.keep_versions_for,
            indexes=self.indexes,
            purge=self.purge,
            abandoned_after=self.abandoned_after,
            options_of=options_of,
        )


@dataclass(frozen=True, kw_only=True)
class Status(_OnATable):
    """Lists a table's partitions, and says which are missing or out of date. It changes nothing."""

    by: tuple[str, ...] = option(
        Kind.NAMES,
        "The columns to partition by. The default is those that the last run has named.",
        (),
        templated=False,
    )
    fail_on: tuple[str, ...] = option(
        Kind.NAMES,
        f"Fails if a partition is in one of these states: {', '.join(FINDINGS)}.",
        (),
        templated=False,
        choices=FINDINGS,
    )

    def run(self, options_of: OptionsOf) -> TableStatus:
        status = self.look(options_of)
        self.require(status)
        return status

    def look(self, options_of: OptionsOf) -> TableStatus:
        from lance_late_fetch.freshness.now import status_now

        return status_now(self._store(options_of), self.by, options_of)

    def require(self, status: TableStatus) -> None:
        """Raises if `fail_on` names a state that the table has."""
        found = status.describe(self.fail_on)
        if found:
            raise JobError(f"{status.name} needs a look. {' '.join(found)}")


@dataclass(frozen=True, kw_only=True)
class History(_OnATable):
    """Lists who published what to a table, and from which inputs."""

    def run(self, options_of: OptionsOf) -> list[Receipt]:
        from lance_late_fetch.commit.receipt_log import ReceiptLog

        store = self._store(options_of)
        store.head()
        receipts = ReceiptLog(store).published(or_may_have=True)
        return sorted(receipts, key=lambda receipt: receipt.target_version or 0)
