"""Looks after a table."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from airflow.sdk import Context

from airflow_lance import templated
from airflow_lance.hooks import LanceHook
from airflow_lance.operators.base import LanceOperator
from lance_late_fetch.spec.maintenance import ABANDONED_AFTER, KEEP_VERSIONS_FOR, Index


class LanceMaintenanceOperator(LanceOperator):
    """Compacts a table, updates its indexes, drops expired holds, and removes old versions and leftovers.

    It runs on the Airflow worker, changes no row, and returns what it did.

    :param uri: The table. (templated)
    :param lance_conn_id: Its connection. Local paths need none. (templated)
    :param compact: Merges small fragments, and rewrites those with many deleted rows. (templated)
    :param compaction_options: Arguments for Lance's `compact_files`.
    :param update_indexes: Adds new rows to the indexes. (templated)
    :param keep_versions_for: How long a version stays after the next one was made. Held and tagged versions
        always stay. None keeps all.
    :param indexes: The indexes to create if they are missing: columns' names, or `Index(...)`.
    :param purge: Erases deleted rows for good. It removes all old versions, whatever `keep_versions_for` says,
        and cannot be undone. (templated)
    :param abandoned_after: A purge takes files that no version refers to for a running job's, until they are this old.
    """

    template_fields: Sequence[str] = ("uri", "lance_conn_id", "compact", "update_indexes", "purge")

    def __init__(
        self,
        *,
        uri: str,
        lance_conn_id: str | None = None,
        compact: bool | str = True,
        compaction_options: Mapping[str, Any] | None = None,
        update_indexes: bool | str = True,
        keep_versions_for: timedelta | None = KEEP_VERSIONS_FOR,
        indexes: Sequence[Index | str | Mapping[str, Any]] = (),
        purge: bool | str = False,
        abandoned_after: timedelta = ABANDONED_AFTER,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if keep_versions_for is not None and not (
            isinstance(keep_versions_for, timedelta) and keep_versions_for >= timedelta(0)
        ):
            raise ValueError(
                f"keep_versions_for is {keep_versions_for!r}. Give a timedelta, or None to keep all."
            )
        if not (isinstance(abandoned_after, timedelta) and abandoned_after >= timedelta(0)):
            raise ValueError(f"abandoned_after is {abandoned_after!r}. Give a timedelta.")
        self.indexes = list(map(Index.of, [indexes] if isinstance(indexes, str) else indexes))
        self.purge = purge
        self.abandoned_after = abandoned_after
        self.uri = uri
        self.lance_conn_id = lance_conn_id
        self.compact = compact
        self.compaction_options = compaction_options
        self.update_indexes = update_indexes
        self.keep_versions_for = keep_versions_for
        self.declare_tables(kwargs, reads=[uri])  # an outlet would start DAGs though no row has changed

    def execute(self, context: Context) -> dict[str, Any]:
        from lance_late_fetch.maintenance import maintain

        with templated.failing_at_once():
            done = maintain(
                LanceHook(self.lance_conn_id).store(self.uri),
                compaction=(self.compaction_options or {})
                if templated.flag(self.compact, "compact")
                else None,
                update_indexes=templated.flag(self.update_indexes, "update_indexes"),
                keep_versions_for=self.keep_versions_for,
                indexes=self.indexes,
                purge=templated.flag(self.purge, "purge"),
                abandoned_after=self.abandoned_after,
            )
        self.log.info("%s", done.summary())
        return asdict(done)
