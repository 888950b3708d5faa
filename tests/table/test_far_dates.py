"""Arrow has dates that Python has not."""

from datetime import datetime, timedelta

import lance
import pyarrow as pa
import pytest

import lance_late_fetch
from airflow_lance.operators import LanceSnapshotOperator
from lance_late_fetch import runner
from lance_late_fetch.arrow.display import cut_short
from lance_late_fetch.errors import JobError
from lance_late_fetch.reading.partition import partition_in
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import ReplaceDynamic, ReplacePartition
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.values import plain
from lance_late_fetch.table.store import Store
from tests.support.without_spark import LocalLauncher

DAYS = pa.array([20_000, 3_000_000], pa.date32())
COLUMNS = [DAYS, DAYS.cast(pa.timestamp("us"))]
#: In UTC, it is in the year 10000.
LAST_HOUR = "9999-12-31T23:00:00-05:00"


@pytest.mark.parametrize("column", COLUMNS)
def test_preview_shows_it(column):
    assert [text.split()[0] for text in cut_short(column)] == ["2024-10-04", "10183-09-21"]
    assert "9999" in cut_short(pa.ListArray.from_arrays([0, 2], column))[0]


@pytest.mark.parametrize("files", [1, 40])
@pytest.mark.parametrize("column", COLUMNS)
def test_it_is_no_partition(tmp_path, column, files):
    rows = pa.concat_tables([pa.table({"ds": column})] * 20)
    lance.write_dataset(rows, tmp_path / "t", max_rows_per_file=40 // files)
    with pytest.raises(JobError, match="'ds' has the value 10183-09-21"):
        lance_late_fetch.status(tmp_path / "t", by=["ds"])


@pytest.mark.parametrize("column", COLUMNS)
def test_run_names_it(tmp_path, column):
    store = Store.at(str(tmp_path / "t"))
    rows = pa.table({"ds": column})
    for mode in (ReplaceDynamic(["ds"]), ReplacePartition({"ds": "2024-10-04"})):
        job = Job(Query({}, frame="rows"), Target(store.table, mode))
        with pytest.raises(JobError, match="10183-09-21"):
            runner.run(job, Credentials(), LocalLauncher(query=lambda _: rows))


def test_argument_is_refused():
    with pytest.raises(JobError, match="The parameter .* 9999"):
        plain(datetime.fromisoformat(LAST_HOUR), "parameter")
    with pytest.raises(JobError, match="no value of partition column 'ds'"):
        partition_in(pa.schema({"ds": pa.timestamp("us")}), {"ds": LAST_HOUR})
    with pytest.raises(ValueError, match="hold is"):
        LanceSnapshotOperator(task_id="pin", uri="/t", hold=timedelta.max)
