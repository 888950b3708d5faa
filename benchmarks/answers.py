"""The right answers of the jobs, worked out without Spark."""

from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pyarrow.dataset
from numpy.typing import NDArray

from benchmarks.jobs import SHUFFLE_SEED, Job
from benchmarks.xxhash import xxhash64

_CHECKED_VALUES = 200
#: These shuffle by a hash of their own.
_WAYS_WITH_OWN_ORDER = ("daft", "duckdb")


def winners(job: Job, folder: Path) -> NDArray[np.int64]:
    """The ids of the result, which are also its rows' places in the table."""
    if job.labels:
        return np.sort(lance.dataset(folder / f"{job.labels}.lance").to_table()["id"].to_numpy())
    if job.is_shuffle:
        places = np.arange(lance.dataset(folder / "t.lance").count_rows())
        return places[np.argsort(xxhash64(places, SHUFFLE_SEED))]
    columns = {"id": "id", "score": "score", "key": job.best_per or "id"}
    rows = lance.dataset(folder / "t.lance").to_table(columns, job.where, batch_size=512, batch_readahead=2)
    rows = rows.set_column(2, "key", rows["key"].cast(pa.string())).sort_by("score")
    if job.best_per:
        rows = (
            rows.group_by("key", use_threads=False).aggregate([("id", "last")]).rename_columns(["key", "id"])
        )
    return np.sort(rows["id"].to_numpy())


def check(job: Job, way: str, folder: Path, result: Path, expected: NDArray[np.int64]) -> None:
    """Compares every id, their order for a shuffle, and the bytes of a sample of values."""
    is_lance = (result / "_versions").exists()
    table = lance.dataset(result) if is_lance else pyarrow.dataset.dataset(result)
    ids = table.to_table(columns=["id"])["id"].to_numpy()
    check_ids(job, way, ids, expected)
    places = np.unique(np.linspace(0, len(ids) - 1, _CHECKED_VALUES).astype(np.int64))
    if is_lance:
        got = table.take(places, columns=["value"])
    else:  # Parquet would decode everything to reach a spread of rows
        got = pa.Table.from_batches([next(table.to_batches(columns=["value"], batch_size=_CHECKED_VALUES))])
        places = np.arange(got.num_rows)
    if (
        got["value"].to_pylist()
        != lance.dataset(folder / "t.lance").take(ids[places], ["value"])[0].to_pylist()
    ):
        raise AssertionError(f"{way} has written wrong values")


def check_ids(job: Job, way: str, ids: NDArray[np.int64], expected: NDArray[np.int64]) -> None:
    if not np.array_equal(np.sort(ids), np.sort(expected)):
        raise AssertionError(f"{way} has written the wrong rows")
    if not job.is_shuffle:
        return
    if way in _WAYS_WITH_OWN_ORDER:
        if not _is_shuffled(ids):
            raise AssertionError(f"{way} has not shuffled the whole table")
    elif not np.array_equal(ids, expected):
        raise AssertionError(f"{way} has written the rows in the wrong order")


def _is_shuffled(ids: NDArray[np.int64]) -> bool:
    """In a random order, a row's place says nothing of its id, and neighbours were a third of the table apart."""
    count = len(ids)
    correlation = np.corrcoef(np.arange(count), ids)[0, 1]
    distance = np.abs(np.diff(ids)).mean() / count
    # Five standard deviations of the correlation, and more of the distance.
    tolerance = 5 / np.sqrt(count)
    return bool(abs(correlation) < tolerance and abs(distance - 1 / 3) < tolerance)
