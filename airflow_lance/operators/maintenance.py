"""Looks after a table."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from airflow.sdk import Context

from airflow_lance import templated
from airflow_lance.hooks import LanceHook
from airflow_lance.operators.base import LanceOperator
from lance_late_fetch.spec.receipt import size_text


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
    """

    template_fields: Sequence[str] = ("uri", "lance_conn_id", "compact", "update_indexes")

    def __init__(
        self,
        *,
        uri: str,
        lance_conn_id: str | None = None,
        compact: bool | str = True,
        compaction_options: Mapping[str, Any] | None = None,
        update_indexes: bool | str = True,
        keep_versions_for: timedelta | None = timedelta(days=14),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if keep_versions_for is not None and not (
            isinstance(keep_versions_for, timedelta) and keep_versions_for >= timedelta(0)
        ):
            raise ValueError(
                f"keep_versions_for is {keep_versions_for!r}. Give a timedelta, or None to keep all."
            )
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
            )
        self.log.info(
            "Compacted %s fragments into %s, updated %s indexes, dropped %s expired holds, and removed %s versions, "
            "%s and %s leftovers. %s is at version %s.",
            *(done.fragments_removed, done.fragments_added, len(done.indexes), done.holds_dropped),
            *(
                done.versions_removed,
                size_text(done.bytes_removed),
                done.leftovers_removed,
                done.uri,
                done.version,
            ),
        )
        return asdict(done)
