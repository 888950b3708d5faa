"""Times a join of two large tables of light rows, with and without buckets: `python -m benchmarks.large_join`."""

import math
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import click
import lance
import numpy as np
import pyarrow as pa

from benchmarks import data
from benchmarks.figures import Figures, header, row
from benchmarks.jobs import LARGE_JOINS
from benchmarks.processes import wait_for_class_archive
from benchmarks.runner import PEERS, peers_python_option, run_peer, run_product
from benchmarks.trial import Trial
from benchmarks.xxhash import xxhash64

JOBS = ("write", *LARGE_JOINS)
WAYS = ("plain", "bucketed", "release", *PEERS)

#: So many rows of each table have no partner in the other.
_UNMATCHED = 1000
_ROW_BYTES = 16


@dataclass(frozen=True)
class Comparison:
    #: It has the plain tables `a.lance` and `b.lance`, and their bucketed copies.
    tables: Path
    rows: int
    buckets: int
    peers_python: str

    def write_plain_tables(self) -> dict[str, pa.Table]:
        """Returns the right answer of each job. Those with many rows are sorted by `k`."""
        keys = xxhash64(np.arange(self.rows + _UNMATCHED), 0)
        x, y = np.random.default_rng(0).random((2, self.rows))
        a = pa.table({"k": keys[:-_UNMATCHED], "x": x})
        b = pa.table({"k": keys[_UNMATCHED:], "y": y})
        lance.write_dataset(a, self.tables / "a.lance")
        lance.write_dataset(b, self.tables / "b.lance")
        joined = a.slice(_UNMATCHED).append_column("y", pa.array(y[:-_UNMATCHED]))
        total = x[_UNMATCHED:].sum() + y[:-_UNMATCHED].sum()
        return {
            "write": a.sort_by("k"),
            "aggregate": pa.table({"matches": [len(joined)], "total": [total]}),
            "rows": joined.sort_by("k"),
        }

    def write_bucketed_tables(self) -> None:
        for name in ("a", "b"):
            self._copy(name, self._trial("write", "bucketed", self.tables / f"{name}-bucketed.lance"))

    def run(self, job: str, way: str, target: Path) -> Figures:
        trial = self._trial(job, way, target)
        if way in PEERS:
            return run_peer(trial, self.peers_python)
        if job == "write":
            return self._copy("a", trial)
        suffix = "-bucketed" if way == "bucketed" else ""
        sources = {name: f"{self.tables}/{name}{suffix}.lance" for name in ("a", "b")}
        return run_product(trial, LARGE_JOINS[job], sources)

    def _copy(self, name: str, trial: Trial) -> Figures:
        flags = ["--bucket-by", "k", "--buckets", str(self.buckets)] if trial.way == "bucketed" else []
        return run_product(trial, "SELECT * FROM t", {"t": f"{self.tables}/{name}.lance"}, flags)

    def _trial(self, job: str, way: str, target: Path) -> Trial:
        size = self.rows * _ROW_BYTES
        return Trial(way, job, str(self.tables), {}, size, _ROW_BYTES, str(target.parent), str(target))


@click.command()
@click.option("--rows", default=20_000_000, type=click.IntRange(min=_UNMATCHED + 1), show_default=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--buckets", default=32, show_default=True)
@click.option("--job", "jobs", multiple=True, type=click.Choice(JOBS), default=JOBS, help="Default: all.")
@click.option("--way", "ways", multiple=True, type=click.Choice(WAYS), default=WAYS, help="Default: all.")
@click.option("--folder", type=Path, default=data.FOLDER, help="Has the tables while it runs.")
@peers_python_option
def main(
    rows: int,
    rounds: int,
    buckets: int,
    jobs: tuple[str, ...],
    ways: tuple[str, ...],
    folder: Path,
    peers_python: str,
) -> None:
    wait_for_class_archive()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.absolute()) as tables:
        comparison = Comparison(Path(tables), rows, buckets, peers_python)
        answers = comparison.write_plain_tables()
        if "bucketed" in ways and set(jobs) & set(LARGE_JOINS):
            comparison.write_bucketed_tables()
        click.echo(header())
        for job in jobs:
            # Writing is timed to show what buckets cost, and the peers have none.
            turns = [way for way in ways if job != "write" or way not in PEERS] * rounds
            for way, trials in _compare(comparison, job, turns, answers[job]).items():
                click.echo(row(job, way, trials))


def _compare(
    comparison: Comparison, job: str, turns: list[str], answer: pa.Table
) -> dict[str, list[Figures]]:
    figures = defaultdict(list)
    for way in turns:
        with tempfile.TemporaryDirectory(dir=comparison.tables.parent) as scratch:
            target = Path(scratch, "result")
            data.load_into_memory(comparison.tables)
            figures[way].append(comparison.run(job, way, target))
            if not is_right(job, lance.dataset(target).to_table(), answer):
                raise AssertionError(f"{way} has a wrong result in the job {job}")
        click.echo(row(job, way, figures[way][-1:]), err=True)
    return figures


def is_right(job: str, result: pa.Table, answer: pa.Table) -> bool:
    """Compares every value. Only a sum may differ, by its rounding."""
    if result.column_names != answer.column_names or len(result) != len(answer):
        return False
    if job == "aggregate":
        [got], [expected] = result.to_pylist(), answer.to_pylist()
        return got["matches"] == expected["matches"] and math.isclose(got["total"], expected["total"])
    order = np.argsort(result["k"].to_numpy())
    return all(result[name].take(order).equals(answer[name]) for name in answer.column_names)


if __name__ == "__main__":
    main()
