"""Peak memory of a Python worker at 1 and at 10 times the data: `python -m benchmarks.memory`."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import lance
import numpy as np
import pyarrow as pa

from airflow_lance.launchers.local import LocalLauncher
from benchmarks.meter import metered
from lance_late_fetch import runner
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import Overwrite
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.table import TableRef
from lance_late_fetch.table.pins import pin_version
from lance_late_fetch.table.store import Store

QUERIES = {
    "fetched late": "SELECT * FROM t DISTRIBUTE BY id",
    "hashed by the scan": "SELECT id, md5(value) AS h, length(value) AS n FROM t",
    "read by Spark": "SELECT id, contains(value, X'0001020304') AS found, sha1(value) AS h FROM t",
}
#: Spark holds ten times a value's size for each core. Only the last query gives it one.
MEMORY = {"read by Spark": "4g"}
#: One unit of data, as (count, bytes of each value).
_MIX = ((20_000, 10), (2, 200_000_000), (20_000, 10), (2_000, 10_000), (50, 1_000_000))
_SCHEMA = pa.schema([("id", pa.int64()), ("value", pa.large_binary())])


def write_mixed(uri: Path, units: int) -> lance.LanceDataset:
    """One fragment of incompressible values from 10 bytes to 200 MB."""

    def batches() -> Iterator[pa.RecordBatch]:
        chance, first = np.random.default_rng(0), 0
        for _ in range(units):
            values = [chance.bytes(size) for count, size in _MIX for _ in range(count)]
            yield pa.record_batch([range(first, first + len(values)), values], schema=_SCHEMA)
            first += len(values)

    return lance.write_dataset(pa.RecordBatchReader.from_batches(_SCHEMA, batches()), uri)


def worker_peak(source: lance.LanceDataset, sql: str, target: Path, memory: str = "1g") -> int:
    """Runs a job on two cores, with Spark's default memory unless another is given."""
    job = Job(
        Query({"t": pin_version(Store.at(source.uri))}, sql), Target(TableRef(str(target)), Overwrite())
    )
    with metered() as peaks:
        runner.run(
            job, Credentials(), LocalLauncher(lambda _: None, "local[2]", {"spark.driver.memory": memory})
        )
    return peaks.worker_bytes


@click.command()
def main() -> None:
    for units in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            source = write_mixed(Path(folder, "source"), units)
            size = units * sum(count * size for count, size in _MIX)
            for name, sql in QUERIES.items():
                peak = worker_peak(source, sql, Path(folder, "target"), MEMORY.get(name, "1g"))
                click.echo(f"{size / 1e9:.1f} GB, {name}: {peak / 1e6:.0f} MB")
                shutil.rmtree(Path(folder, "target"))


if __name__ == "__main__":
    main()
