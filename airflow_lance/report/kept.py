"""How tasks keep their pages' data in Airflow's database, from which the API server reads it without any store."""

import base64
import zlib
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from airflow.sdk import Context
from airflow.sdk.bases.xcom import BaseXCom
from airflow.sdk.execution_time.context import NEVER_EXPIRE
from airflow.sdk.log import redact  # type: ignore[attr-defined]
from pydantic import TypeAdapter

from airflow_lance.attempts import identity_of
from airflow_lance.report.contents import Report
from airflow_lance.report.summary import Look, Summary, key_of, summarize
from lance_late_fetch.spec.hashing import digest
from lance_late_fetch.spec.status import PartitionStatus, TableStatus

#: The XCom with the latest try's report. With a colon and its number, it is the task state with any try's.
REPORT_KEY = "lance_report"
#: The XCom that names a task's table, and the tasks that have pinned its sources.
TASK_KEY = "lance_task"
#: With the table's key, the XCom with what the table held after the task.
TABLE_KEY = "lance_table:"
#: With what `look_key` adds, the XCom with the summary of that.
LOOK_KEY = "lance_look:"
#: How much of such a key is the same for all that one DAG's tasks of one kind have seen of a table.
LOOK_GROUP_LENGTH = len(LOOK_KEY) + 2 * len(f"{digest(None)}:") + 1

#: The task states with the XComs that Airflow wipes when the next try starts.
_SPARES = ("lance_spare_task", "lance_spare_table")
_LARGEST_UNPACKED = 256 << 20


def keep_report(report: Report, context: Context) -> None:
    measured = report.measurements
    masked = replace(
        report,
        target_uri=str(redact(report.target_uri)),
        query=str(redact(report.query)),
        parameters={name: str(redact(value, name)) for name, value in report.parameters.items()},
        error=report.error and str(redact(report.error)),
        measurements=measured and replace(measured, plan=[str(redact(line)) for line in measured.plan]),
    )
    adapter = TypeAdapter(Report)
    instance = context["ti"]
    # The next try wipes the XComs, and a site may wipe a task's state when it succeeds. So both have it.
    state = context.get("task_state_store")
    if state is not None:
        state.set(
            f"{REPORT_KEY}:{instance.try_number}", _packed(adapter.dump_json(masked)), retention=NEVER_EXPIRE
        )
    _set_xcom(REPORT_KEY, adapter.dump_python(masked, mode="json"), instance)


def keep_task(uri: str, pinned_by: Mapping[str, Any], context: Context) -> None:
    """`pinned_by` has an entry for each source that is a pin."""
    _keep_with_a_spare(_SPARES[0], {TASK_KEY: {"table": key_of(uri), "pinned_by": dict(pinned_by)}}, context)


def keep_table(status: TableStatus, look: Look, context: Context) -> None:
    """Every run keeps a copy, so it leaves out what the runs' own reports tell."""
    page = replace(
        status,
        partitions=list(map(_without_details, status.partitions)),
        all_rows=status.all_rows and _without_details(status.all_rows),
        recent_runs=[replace(each, sources={}) for each in status.recent_runs],
        compared_with={},
    )
    data = TypeAdapter(TableStatus).dump_json(page, exclude_defaults=True)
    summary = TypeAdapter(Summary).dump_python(summarize(status), mode="json")
    xcoms = {
        TABLE_KEY + key_of(status.uri): {"as_of": status.as_of, "packed": _packed(data)},
        look_key(status, context["ti"].dag_id, look): summary,
    }
    _keep_with_a_spare(_SPARES[1], xcoms, context)


def _without_details(partition: PartitionStatus) -> PartitionStatus:
    return replace(partition, sources={}, started_at=None, author=None)


def look_key(status: TableStatus, dag_id: str, look: Look) -> str:
    """It ends with the time, so the index of XComs' keys alone tells the newest of each group."""
    moment = datetime.fromisoformat(status.as_of)
    return f"{LOOK_KEY}{key_of(status.uri)}:{digest(dag_id)}:{look}:{moment:%Y%m%d%H%M%S%f}"


def keep_again(context: Context) -> None:
    """Puts back what earlier tries have kept of their table, so that its page stays while this one runs."""
    state = context.get("task_state_store")
    if state is None or context["ti"].try_number == 1:
        return
    for name in _SPARES:
        xcoms = state.get(name)
        if isinstance(xcoms, dict):
            for key, value in xcoms.items():
                _set_xcom(key, value, context["ti"])


def _keep_with_a_spare(name: str, xcoms: dict[str, Any], context: Context) -> None:
    state = context.get("task_state_store")
    if state is not None:
        state.set(name, xcoms, retention=NEVER_EXPIRE)
    for key, value in xcoms.items():
        _set_xcom(key, value, context["ti"])


def unpacked(text: str) -> bytes:
    return zlib.decompressobj().decompress(base64.b64decode(text), _LARGEST_UNPACKED)


def _packed(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 9)).decode()


def _set_xcom(key: str, value: object, instance: Any) -> None:
    """It bypasses any XCom backend, which the API server cannot read."""
    BaseXCom.set(key, value, **identity_of(instance))
