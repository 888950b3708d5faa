"""How the API server reads what `kept.py` has put in Airflow's database."""

import json
import logging
from functools import cache
from typing import Any

from airflow.models.task_state_store import TaskStateStoreModel
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.state import TaskInstanceState
from pydantic import TypeAdapter
from sqlalchemy import and_, func, literal_column, select
from sqlalchemy.orm import Session

from airflow_lance.attempts import identity_of
from airflow_lance.report.contents import Report, stored_report
from airflow_lance.report.kept import (
    LOOK_GROUP_LENGTH,
    LOOK_KEY,
    REPORT_KEY,
    TABLE_KEY,
    TASK_KEY,
    unpacked,
)
from airflow_lance.report.known_tables import Seen, Task
from airflow_lance.report.summary import Look, Summary
from lance_late_fetch.spec.status import TableStatus

log = logging.getLogger(__name__)

_SUMMARY = TypeAdapter(Summary)


class Records:
    """It serves one request, and checks no rights."""

    def __init__(self, session: Session) -> None:
        self._session = session
        # A page names up to thousands of runs, but of few tasks.
        self._instances_of = cache(self._read_instances)
        self._notes_of = cache(self._read_notes)

    def looks(self) -> list[Seen]:
        """Returns the newest of each table, for each DAG and kind of task."""
        key = XComModel.key
        group = func.substr(key, literal_column("1"), literal_column(str(LOOK_GROUP_LENGTH)))
        # Hex digits follow the prefix. Unlike LIKE, a range uses the index in every database.
        newest = select(func.max(key)).where(key.between(f"{LOOK_KEY}0", f"{LOOK_KEY}g")).group_by(group)
        columns = (XComModel.dag_id, XComModel.task_id, XComModel.run_id, XComModel.map_index)
        is_its_task = and_(*(column == getattr(TaskInstance, column.key) for column in columns))
        query = select(key, XComModel.value, TaskInstance.state, *columns).join(TaskInstance, is_its_task)
        looks = []
        for row in self._session.execute(query.where(key.in_(newest))):
            try:
                looks.append(_seen(row))
            except (
                ValueError,
                TypeError,
            ):  # anyone may edit an XCom, and that must not cost everyone the list
                log.warning("The XCom %s of the DAG %s is no record of a table.", row.key, row.dag_id)
        return looks

    def page(self, task: Task, table: str) -> TableStatus | None:
        value = self._session.scalar(select(XComModel.value).filter_by(key=TABLE_KEY + table, **task))
        if value is None:
            return None
        return TypeAdapter(TableStatus).validate_json(unpacked(_parsed(value)["packed"]))

    def table_of(self, task: Task) -> str | None:
        """Returns the key of the table that this very task instance has recorded."""
        note = self._session.scalar(select(XComModel.value).filter_by(key=TASK_KEY, **task))
        if note is not None:
            return str(_parsed(note)["table"])
        # Release 0.3.0 kept only the page.
        key = self._session.scalar(
            select(XComModel.key).filter_by(**task).where(XComModel.key.startswith(TABLE_KEY))
        )
        return key and key.removeprefix(TABLE_KEY)

    def pinned_by(self, task: Task) -> dict[str, Any] | None:
        """Returns the tasks that have pinned a task's sources. None if it has not recorded them."""
        notes = self._notes_of(task["dag_id"], task["task_id"])
        note = notes.get((task["run_id"], task.get("map_index", -1)))
        if note is None:
            return None
        return dict(_parsed(note)["pinned_by"])

    def exists(self, task: Task) -> bool:
        instances = self._instances_of(task["dag_id"], task["task_id"])
        return (task["run_id"], task.get("map_index", -1)) in instances

    def reports(self, task: Task) -> dict[int, Report]:
        """Returns them by the numbers of their tries."""
        state = TaskStateStoreModel
        of_each_try = select(state.value).filter_by(**task).where(state.key.startswith(f"{REPORT_KEY}:"))
        values = map(json.loads, self._session.scalars(of_each_try))
        # A site's own backend for task state leaves only a reference here.
        stored = [json.loads(unpacked(value)) for value in values if isinstance(value, str)]
        latest = self._session.scalar(select(XComModel.value).filter_by(key=REPORT_KEY, **task))
        if latest:
            stored.append(_parsed(latest))
        return {report.try_number: report for report in map(stored_report, stored)}

    def _read_instances(self, dag_id: str, task_id: str) -> set[tuple[str, int]]:
        query = select(TaskInstance.run_id, TaskInstance.map_index).filter_by(dag_id=dag_id, task_id=task_id)
        return {(row.run_id, row.map_index) for row in self._session.execute(query)}

    def _read_notes(self, dag_id: str, task_id: str) -> dict[tuple[str, int], Any]:
        query = select(XComModel.run_id, XComModel.map_index, XComModel.value)
        rows = self._session.execute(query.filter_by(key=TASK_KEY, dag_id=dag_id, task_id=task_id))
        return {(row.run_id, row.map_index): row.value for row in rows}


def _seen(row: Any) -> Seen:
    table, _, look, _ = row.key.removeprefix(LOOK_KEY).split(":")
    summary = _SUMMARY.validate_python(_parsed(row.value))
    return Seen(table, Look(look), identity_of(row), summary, row.state == TaskInstanceState.FAILED)


def _parsed(xcom: Any) -> dict[str, Any]:
    if isinstance(xcom, str):
        return dict(json.loads(xcom))
    return dict(xcom)
