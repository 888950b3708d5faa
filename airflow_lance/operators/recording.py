"""The base of the operators that link to their table's page, and record it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from airflow.sdk import BaseOperatorLink, Context
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_lance.hooks import options_of
from airflow_lance.operators.base import LanceOperator
from airflow_lance.report import kept
from airflow_lance.report.link import TableLink
from lance_late_fetch.errors import JobError, brief
from lance_late_fetch.spec.table import TableRef


class LanceRecordingOperator(LanceOperator):
    operator_extra_links: tuple[BaseOperatorLink, ...] = (TableLink(),)

    @contextlib.contextmanager
    def rendering(self, context: Context) -> Iterator[None]:
        with self.recording():
            kept.keep_again(context)
        with super().rendering(context):
            yield

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Nothing about a page may change how the task ends."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            self.log.warning("The table's page is not brought up to date: %s", brief(error))

    def link_table(self, context: Context, uri: str, pinned_by: Mapping[str, Any] | None = None) -> None:
        with self.recording():
            kept.keep_task(uri, pinned_by or {}, context)


def options_of_any(table: TableRef) -> dict[str, str]:
    """For the sources that receipts name. Their connections may be gone, or of another Airflow."""
    try:
        return options_of(table)
    except AirflowNotFoundException:
        raise JobError(f"There is no connection {table.conn_id!r}.") from None
