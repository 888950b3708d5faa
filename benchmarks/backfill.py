"""Times a backfill of 30 days against 30 runs of the last release: `python -m benchmarks.backfill`."""

import json
import statistics
import tempfile
from pathlib import Path

import click
import lance

from benchmarks import data
from benchmarks.processes import AIRFLOW_LANCE, release, timed, wait_for_class_archive

_SQL = "SELECT * FROM t WHERE ds = :ds QUALIFY row_number() OVER (PARTITION BY url ORDER BY score DESC) = 1"
_DAYS = [f"2026-01-{day + 1:02}" for day in range(data.DAYS)]


@click.command()
@click.option("--gb", default=4.0, show_default=True, help="The size of all days together.")
@click.option("--folder", type=Path, default=data.FOLDER, help="Keeps the tables.")
def main(gb: float, folder: Path) -> None:
    wait_for_class_archive()
    query = ["--source", f"t={data.tables(folder, 'crawl', gb, data.DEBIAN_PAGES)}/t.lance", "--sql", _SQL]
    whole, unchanged, single = list[float](), list[float](), list[float]()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for number, day in enumerate(_DAYS):
            one_day = [
                "--param",
                f"ds={day}",
                "--replace-partition",
                f"ds={day}",
                "--target",
                f"{scratch}/runs",
            ]
            single.append(timed([*AIRFLOW_LANCE, "run", *query, *one_day], release(folder))[0])
            if number % 10 == 0:  # the ways take turns
                days = ["--partitions", f"ds={_DAYS[0]}..{_DAYS[-1]}", "--skip-unchanged", "--json"]
                command = [
                    *AIRFLOW_LANCE,
                    "backfill",
                    *query,
                    *days,
                    "--target",
                    target := f"{scratch}/{day}",
                ]
                for times, outcome in ((whole, "published"), (unchanged, "skipped")):
                    seconds, output = timed(command, {})
                    times.append(seconds)
                    if len(json.loads(output)[outcome]) != len(_DAYS):
                        raise AssertionError(f"Not all days were {outcome}")
        if _ids(target) != _ids(f"{scratch}/runs"):
            raise AssertionError("The backfill and the runs have published different rows")
    click.echo(
        f"30 runs of the release: {sum(single):.1f} s, with a median of {statistics.median(single):.1f} s"
    )
    for name, times in (("One backfill", whole), ("Again, with nothing changed", unchanged)):
        click.echo(f"{name}: {statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})")


def _ids(uri: str) -> list[int]:
    return sorted(lance.dataset(uri).to_table(["id"])["id"].to_pylist())


if __name__ == "__main__":
    main()
