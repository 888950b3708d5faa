"""The links from a task to its pages, and from those pages back."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, urlencode

from airflow.sdk import BaseOperator, BaseOperatorLink
from airflow.sdk.configuration import conf

from airflow_lance.attempts import identity_of
from airflow_lance.report import URL_PREFIX
from airflow_lance.report.summary import key_of
from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.table import clean_uri


class AirflowLinks:
    """A run is a task instance as a receipt names it. It has no link if it was no task, or has been deleted."""

    def __init__(self, exists: Callable[[Mapping[str, Any]], bool] = lambda _: True) -> None:
        self.base = (conf.get("api", "base_url", fallback=None) or "").rstrip("/")
        self._exists = exists

    def tables(self) -> str:
        return f"{self.base}{URL_PREFIX}/tables"

    def table(self, key: str) -> str:
        return f"{self.base}{URL_PREFIX}/table?{urlencode({'key': key})}"

    def table_of(self, run: Mapping[str, Any], uri: object) -> str | None:
        """`uri` is the task's argument. It names the table if the task has not come far enough to record that."""
        key = _key_if_plain(uri)
        if key is None:
            return self._page("table", run)
        return self._page("table", run, key=key)

    def report(self, run: Mapping[str, Any], try_number: int) -> str | None:
        return self._page("report", run, try_number=try_number)

    def dag(self, run: Mapping[str, Any]) -> str | None:
        if "dag_id" not in run:
            return None
        return f"{self.base}/dags/{_quoted(run['dag_id'])}"

    def dag_run(self, run: Mapping[str, Any]) -> str | None:
        if not self._is_there(run):
            return None
        return f"{self.dag(run)}/runs/{_quoted(run['run_id'])}"

    def task(self, run: Mapping[str, Any], try_number: int | None = None) -> str | None:
        if not self._is_there(run):
            return None
        address = f"{self.dag_run(run)}/tasks/{_quoted(run['task_id'])}"
        if run.get("map_index", -1) != -1:
            address += f"/mapped/{_quoted(run['map_index'])}"
        if try_number:
            address += f"?try_number={try_number}"
        return address

    def _page(self, name: str, run: Mapping[str, Any], **more: int | str) -> str | None:
        if not self._is_there(run):
            return None
        return f"{self.base}{URL_PREFIX}/{name}?{urlencode({**run, **more})}"

    def _is_there(self, run: Mapping[str, Any]) -> bool:
        return "dag_id" in run and self._exists(run)


class RunReportLink(BaseOperatorLink):
    name = "Run report"

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        return AirflowLinks().report(identity_of(ti_key), ti_key.try_number) or ""


class TableLink(BaseOperatorLink):
    name = "Table"

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        return AirflowLinks().table_of(identity_of(ti_key), table_argument(operator)) or ""


def table_argument(operator: object) -> object:
    """Returns the argument that names a task's table, which may be a template."""
    return getattr(operator, "target_uri", None) or getattr(operator, "uri", None)


def _key_if_plain(uri: object) -> str | None:
    """Returns None unless it is the same table in every run, and on every machine."""
    text = str(uri).strip()
    if "{" in text or not ("://" in text or text.startswith("/")):
        return None
    try:
        return key_of(clean_uri(text))
    except (JobError, ValueError):
        return None


def _quoted(name: object) -> str:
    return quote(str(name), safe="")
