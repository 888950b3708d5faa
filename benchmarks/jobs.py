"""The benchmark's jobs, and their right answers, worked out without Spark."""

from dataclasses import dataclass
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pyarrow.dataset
from numpy.typing import NDArray

_CHECKED_VALUES = 200


@dataclass(frozen=True)
class Job:
    table: str
    #: Keep the best-scored row for each value of this.
    best_per: str | None = None
    #: Join with this table of labels.
    labels: str | None = None
    #: A filter that Spark, Lance and Daft all read.
    where: str | None = None
    is_shuffle: bool = False

    def sql(self, columns: str = "*") -> str:
        clauses = [
            self.labels and "JOIN labels USING (id)",
            self.where and f"WHERE {self.where}",
            self.best_per
            and f"QUALIFY row_number() OVER (PARTITION BY {self.best_per} ORDER BY score DESC) = 1",
            "ORDER BY score" if self.is_shuffle else None,
        ]
        return " ".join([f"SELECT {columns} FROM t", *filter(None, clauses)])

    @property
    def hashes_value(self) -> bool:
        return self.best_per == "md5(value)"


JOBS = {
    "best": Job("crawl", best_per="url"),
    "join": Job("crawl", labels="few"),
    "hash": Job("crawl", best_per="md5(value)"),
    "day": Job("crawl", where="ds = '2026-01-15'"),
    "shuffle": Job("embeddings", is_shuffle=True),
    "skewed": Job("images", labels="skewed"),
    "even": Job("images", labels="even"),
}


def winners(job: Job, folder: Path) -> NDArray[np.int64]:
    """The ids of the result, which are also its rows' places in the table."""
    if job.labels:
        return np.sort(lance.dataset(folder / f"{job.labels}.lance").to_table()["id"].to_numpy())
    columns = {"id": "id", "score": "score", "key": job.best_per or "id"}
    rows = lance.dataset(folder / "t.lance").to_table(columns, job.where, batch_size=512, batch_readahead=2)
    rows = rows.set_column(2, "key", rows["key"].cast(pa.string())).sort_by("score")
    if job.best_per:
        rows = (
            rows.group_by("key", use_threads=False).aggregate([("id", "last")]).rename_columns(["key", "id"])
        )
    ids = np.asarray(rows["id"].to_numpy())
    return ids if job.is_shuffle else np.sort(ids)


def check(job: Job, folder: Path, result: Path, expected: NDArray[np.int64]) -> None:
    """Compares every id, their order for a shuffle, and the bytes of a sample of values."""
    is_lance = (result / "_versions").exists()
    table = lance.dataset(result) if is_lance else pyarrow.dataset.dataset(result)
    ids = table.to_table(columns=["id"])["id"].to_numpy()
    if not np.array_equal(ids if job.is_shuffle else np.sort(ids), expected):
        raise AssertionError(f"{result} has the wrong rows")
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
        raise AssertionError(f"{result} has wrong values")
