"""Times the list of tables on a real API server: `python -m tests.support.long_list [TABLES] [RUNS]`.

Each table has a DAG of its own, with RUNS daily runs that have each recorded it and its source.
"""

import contextlib
import json
import re
import sqlite3
import statistics
import sys
import tempfile
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

from airflow_lance.report import kept
from airflow_lance.report.summary import Look
from lance_late_fetch.spec.status import PartitionStatus, RecentRun, Run, State, TableStatus
from tests.support.browser import signed_in
from tests.support.days import day
from tests.support.services import Airflow
from tests.support.tasks import context


def xcoms_of(table):
    """Returns what a snapshot task and a publishing task keep. One table in ten is out of date."""
    task = {"dag_id": f"dag_{table}", "task_id": "job", "run_id": "run_0", "map_index": -1}
    now = datetime.now(UTC).isoformat()
    source, uri = (f"s3://lake/table_{number}.lance" for number in (table // 2, table))
    state = State.UP_TO_DATE if table % 10 else State.OUT_OF_DATE
    partitions = [
        PartitionStatus({"ds": day(n)}, 10**6, state, published_by=Run(task, 1, n)) for n in range(30)
    ]
    last = RecentRun(task, 1, 30, now, "ds", 10**6, 0, 10**7, {"t": {"uri": source, "version": 30}})
    given, xcoms = context(), {}
    vars(given["ti"]).update(task)
    with mock.patch.object(kept, "_set_xcom", lambda key, value, _: xcoms.update({key: value})):
        kept.keep_table(TableStatus(source, 30, 10**7, 10**9, now, [], [], source, []), Look.PIN, given)
        kept.keep_table(
            TableStatus(uri, 30, 10**7, 10**9, now, ["ds"], partitions, uri, [last]), Look.RUN, given
        )
    return task, xcoms


def fill(database, tables, runs):
    def insert(table, **row):
        columns = ", ".join(f'"{name}"' for name in row)
        sql = f"INSERT INTO {table} ({columns}) VALUES ({', '.join('?' * len(row))})"
        return database.execute(sql, list(row.values())).lastrowid

    now = "2026-01-01 00:00:00"
    for table in range(tables):
        newest, kept_by_newest = xcoms_of(table)
        for run in range(runs):
            task = newest | {"run_id": f"run_{run}"}
            # Only the times at the ends of their keys differ.
            xcoms = {
                re.sub(r"\d{20}$", f"{runs - run:020}", key): value for key, value in kept_by_newest.items()
            }
            names = {"dag_id": task["dag_id"], "run_id": task["run_id"]}
            number = insert(
                "dag_run", **names, state="success", run_type="manual", run_after=now, log_template_id=1
            )
            insert(
                "task_instance",
                **task,
                id=uuid.uuid4().hex,
                state="success",
                pool="default_pool",
                pool_slots=1,
                try_number=1,
            )
            for key, value in xcoms.items():
                insert(
                    "xcom",
                    **task,
                    dag_run_id=number,
                    key=key,
                    value=json.dumps(value),
                    timestamp=now,
                )
    database.commit()


def main(tables=500, runs=30):
    with tempfile.TemporaryDirectory() as home, Airflow(Path(home)).started([]) as airflow:
        with contextlib.closing(sqlite3.connect(Path(home, "airflow.db"), timeout=60)) as database:
            fill(database, tables, runs)
        with signed_in(airflow) as page:
            seconds = []
            for _ in range(11):
                started = time.perf_counter()
                page.goto(f"{airflow.url}/lance/tables")
                seconds.append(time.perf_counter() - started)
                assert page.locator("tbody tr").count() == tables
    first, *later = seconds
    print(f"{tables} tables with {runs} runs each, until Chromium has loaded the list:")
    print(
        f"{first:.2f} s at first, then a median of {statistics.median(later):.2f} s and at most {max(later):.2f} s"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
