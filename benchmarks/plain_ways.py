"""The ways of pylance and Daft, which need no Spark."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import lance
import numpy as np
import pyarrow as pa
from lance.fragment import FragmentMetadata, write_fragments
from numpy.typing import NDArray

from benchmarks.jobs import JOBS, LARGE_JOINS, SHUFFLE_SEED, Job
from benchmarks.trial import Trial

_BATCH_BYTES = 8_000_000


def copy_known_rows(job: Job, trial: Trial) -> None:
    """Copies the known winning rows on all cores."""
    table = lance.dataset(f"{trial.data}/t.lance", storage_options=trial.storage_options)
    step, cores = max(1, int(_BATCH_BYTES / trial.row_bytes)), os.cpu_count() or 1

    def copy(rows: NDArray[np.int64]) -> list[FragmentMetadata]:
        taken = (b for at in range(0, len(rows), step) for b in table.take(rows[at : at + step]).to_batches())
        return write_fragments(
            pa.RecordBatchReader.from_batches(table.schema, taken),
            trial.target,
            mode="overwrite",
        )

    with ThreadPoolExecutor(cores) as pool:
        parts = list(pool.map(copy, np.array_split(np.load(trial.winners_file), cores)))
    fragments = [fragment for part in parts for fragment in part]
    lance.LanceDataset.commit(trial.target, lance.LanceOperation.Overwrite(table.schema, fragments))


def with_daft(job: Job, trial: Trial) -> None:
    """Finds the keys on the light columns and streams the table past them, as memory demands."""
    import daft

    daft.set_execution_config(default_morsel_size=max(1, int(_BATCH_BYTES / trial.row_bytes)))
    options = {"batch_size": max(1, int(_BATCH_BYTES / trial.row_bytes))}

    def table(name: str = "t") -> "daft.DataFrame":
        return daft.read_lance(f"{trial.data}/{name}.lance", default_scan_options=options)

    result = table()
    if job.where:
        result = result.where(job.where)
    if job.labels:
        result = table(job.labels).collect().join(result, on="id")
    if job.best_per:
        key = daft.col("value").hash() if job.hashes_value else daft.col(job.best_per)
        scored = table().select("id", "score", key.alias("key")).collect()
        best = scored.groupby("key").max("score").join(scored, on=["key", "score"]).select("id").collect()
        result = result.join(best, on="id", how="semi")
    if job.is_shuffle:
        # This is faster than its `shuffle`, which sorts too.
        result = result.sort(daft.col("id").hash(seed=SHUFFLE_SEED))
    result.write_lance(trial.target)


def large_join_with_daft(trial: Trial) -> None:
    import daft

    result = daft.read_lance(f"{trial.data}/a.lance").join(daft.read_lance(f"{trial.data}/b.lance"), on="k")
    if trial.job == "aggregate":
        total = (daft.col("x") + daft.col("y")).sum()
        result = result.agg(daft.col("k").count().alias("matches"), total.alias("total"))
    result.write_lance(trial.target)


def main() -> None:
    trial = Trial(**json.loads(sys.argv[1]))
    if trial.way == "daft":
        import daft  # noqa: F401  Its import is its start, and is not timed as part of the job.
    start = time.perf_counter()
    if trial.job in LARGE_JOINS:
        large_join_with_daft(trial)
    elif trial.way == "daft":
        with_daft(JOBS[trial.job], trial)
    else:
        copy_known_rows(JOBS[trial.job], trial)
    trial.report(time.perf_counter() - start)


if __name__ == "__main__":
    main()
