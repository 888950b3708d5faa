"""Times the product against the other ways. docs/contributing/benchmarks.md has the method."""

import contextlib
import tempfile
from collections import defaultdict
from pathlib import Path

import click
import lance
import numpy as np

from benchmarks import answers, data, jobs, slow_s3
from benchmarks.figures import Figures, header, row
from benchmarks.processes import wait_for_class_archive
from benchmarks.runner import SPARK_WAYS, WAYS, peers_python_option, run_trial
from benchmarks.trial import Trial

_PARQUET_WAYS = {"eager_parquet", "semi_join"}


@click.command()
@click.option("--gb", default=4.0, show_default=True, help="The size of each table's heavy values.")
@click.option("--job", "job_names", multiple=True, type=click.Choice(list(jobs.JOBS)), help="Default: all.")
@click.option("--way", "ways", multiple=True, type=click.Choice(WAYS), help="Default: all.")
@click.option("--rounds", default=3, show_default=True)
@click.option(
    "--once", multiple=True, type=click.Choice(WAYS), help="A slow way to run in the first round only."
)
@click.option("--fragments", type=int, help="The number of fragments in the source.")
@click.option(
    "--s3-latency-ms", type=float, help="Keep the sources and the result on S3, with this much latency."
)
@click.option("--pages", multiple=True, type=Path, default=data.DEBIAN_PAGES, help="Folders of HTML.")
@click.option("--folder", type=Path, default=data.FOLDER, help="Keeps the tables.")
@peers_python_option
def main(
    gb: float,
    job_names: tuple[str, ...],
    ways: tuple[str, ...],
    rounds: int,
    once: tuple[str, ...],
    fragments: int | None,
    s3_latency_ms: float | None,
    pages: tuple[Path, ...],
    folder: Path,
    peers_python: str,
) -> None:
    wait_for_class_archive()
    on_s3 = s3_latency_ms is not None
    # pip's Spark cannot read Parquet from S3.
    ways = ways or tuple(way for way in WAYS if not (on_s3 and way in _PARQUET_WAYS))
    with_spark_ways = any(way in SPARK_WAYS for way in ways)
    click.echo(header(on_s3))
    for name in job_names or jobs.JOBS:
        tables = data.tables(folder, jobs.JOBS[name].table, gb, pages, fragments, with_spark_ways)
        if _PARQUET_WAYS & set(ways) and not (tables / "t.parquet").exists():
            data.write_parquet(tables)
        # The ways take turns, so that a slow minute falls on all of them.
        turns = [way for turn in range(rounds) for way in ways if turn == 0 or way not in once]
        if not jobs.JOBS[name].best_per:  # with no keys to find first, a semi-join is eager Parquet
            turns = [way for way in turns if way != "semi_join"]
        for way, trials in _compare(name, turns, tables, gb * 1e9, s3_latency_ms, peers_python).items():
            click.echo(row(name, way, trials))


def _compare(
    name: str, turns: list[str], tables: Path, size: float, latency_ms: float | None, peers_python: str
) -> dict[str, list[Figures]]:
    job, figures = jobs.JOBS[name], defaultdict(list)
    expected = answers.winners(job, tables)
    row_bytes = size / lance.dataset(tables / "t.lance").count_rows()

    def run_and_check(way: str) -> Figures:
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=tables.parent))
            s3 = (
                None
                if latency_ms is None
                else stack.enter_context(slow_s3.serving(tables.parent, latency_ms / 1000))
            )
            root, options = (slow_s3.BUCKET, s3.storage_options) if s3 else (str(tables.parent), {})
            target = f"{root}/{Path(scratch).name}/result"
            trial = Trial(way, name, f"{root}/{tables.name}", options, size, row_bytes, scratch, target)
            np.save(trial.winners_file, expected)
            if job.is_second_run and way == "product":  # no other way keeps anything beside its target
                run_trial(trial, peers_python)
            if s3:
                s3.requests.clear()
            data.load_into_memory(tables)
            measured = run_trial(trial, peers_python)
            if s3:
                measured["requests"] = len(s3.requests)
                measured["read"] = sum(request.bytes_read for request in s3.requests)
            answers.check(job, way, tables, Path(scratch, "result"), expected)
        return measured

    for way in turns:
        figures[way].append(run_and_check(way))
        click.echo(row(name, way, figures[way][-1:]), err=True)
    return figures


if __name__ == "__main__":
    main()
