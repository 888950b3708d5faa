"""Races between real processes. Run many rounds with `python -m tests.support.races --rounds 500`."""

import contextlib
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import click

from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.errors import JobError
from lance_late_fetch.table.store import Store
from tests.support import s3
from tests.support.runs import ROWS, data, head, publish, published, staged, writers

PROCESSES = 4
_barrier = None


def _remember(barrier):
    global _barrier
    _barrier = barrier


def process_pool():
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(PROCESSES, context, _remember, (context.Barrier(PROCESSES),))


def _together():
    _barrier.wait(120)
    time.sleep(random.random() * 0.01)


def run(location, number, partition, early=False, **options):
    """Runs start in the order of their numbers. Returns whether this one was superseded."""
    if early:
        _together()
    publication = staged(location, f"w{number}", partition, sequence=100 + number, **options)
    if not early:
        _together()
    try:
        publish(publication)
    except JobError as error:
        if "Superseded" not in str(error):
            raise
        return True
    return False


def other_writer(location, action):
    _together()
    while True:
        with contextlib.suppress(OSError):  # Lance gives up on some conflicts, and a user would try again
            table = head(location)
            if action == "append":
                return table.insert(data("them", 1))
            if action == "delete":
                return table.delete("ds = 'z' AND n = 0")
            table.optimize.compact_files()
            return None


def _all(pool, calls):
    futures = [pool.submit(function, *args, **kwargs) for function, args, kwargs in calls]
    return [future.result() for future in futures]


def same_partition(pool, at, exists=True):
    if exists:
        published(at, "old", {"ds": "z"})
    superseded = _all(pool, [(run, (at, n, {"ds": "a"}), {}) for n in range(PROCESSES)])
    assert not superseded[-1]
    return {("a", "w3"): ROWS} | ({("z", "old"): ROWS} if exists else {})


def same_partition_of_a_new_table(pool, at):
    return same_partition(pool, at, exists=False)


def different_partitions_of_a_new_table(pool, at):
    assert not any(_all(pool, [(run, (at, n, {"ds": str(n)}), {"early": n % 2}) for n in range(PROCESSES)]))
    assert len(at.files.list("data")) == 2 * PROCESSES, "a run wrote its rows twice"
    return {(str(n), f"w{n}"): ROWS for n in range(PROCESSES)}


def overlapping_partitions(pool, at):
    published(at, "old", {"ds": "a"})
    partitions = [{"lang": "en", "ds": "a"}, {"ds": "a"}, {"lang": "en", "ds": "a"}, {"ds": "b"}]
    _all(pool, [(run, (at, n, partition), {}) for n, partition in enumerate(partitions)])
    return {("a", "w2"): ROWS, ("b", "w3"): ROWS}


def tries_of_one_run(pool, at):
    published(at, "old", {"ds": "a"})
    keys = {"run_key": "run", "task_key": "task"}
    assert not any(
        _all(pool, [(run, (at, n, {"ds": "a"}), {**keys, "try_number": n}) for n in range(PROCESSES)])
    )
    assert head(at).version == 2
    return {("a", ReceiptLog(at).receipt_of("run").run["user"]): ROWS}


def days_that_add_one_column(pool, at):
    published(at, "old", {"ds": "z"})
    options = {"early": True, "columns": {"extra": 1}, "target_options": {"merge_schema": True}}
    assert not any(_all(pool, [(run, (at, n, {"ds": str(n)}), options) for n in range(PROCESSES)]))
    assert head(at).count_rows("extra = 1") == PROCESSES * ROWS
    return {("z", "old"): ROWS} | {(str(n), f"w{n}"): ROWS for n in range(PROCESSES)}


def beside_append_delete_and_compaction(pool, at):
    published(at, "old", {"ds": "a"})
    published(at, "old", {"ds": "z"})
    head(at).optimize.compact_files()
    published(at, "old", {"ds": "y"})
    others = [(other_writer, (at, action), {}) for action in ("append", "delete", "compact")]
    assert not _all(pool, [(run, (at, 0, {"ds": "a"}), {}), *others])[0]
    return {("a", "w0"): ROWS, ("z", "old"): ROWS - 1, ("y", "old"): ROWS, ("other", "them"): 1}


RACES = [
    same_partition,
    same_partition_of_a_new_table,
    different_partitions_of_a_new_table,
    overlapping_partitions,
    tries_of_one_run,
    days_that_add_one_column,
    beside_append_delete_and_compaction,
]


def play(race, pool, location):
    expected = race(pool, location)
    assert writers(location) == expected
    for version in range(1, head(location).version):  # a reader never sees both, or a part
        seen = [
            (ds, rows) for (ds, _), rows in writers(location, version).items() if ds not in ("z", "other")
        ]
        assert len(dict(seen)) == len(seen)
        assert all(rows == ROWS for _, rows in seen)


@click.command()
@click.option("--rounds", default=500, help="Spread over the races. Every fourth is on S3.")
def main(rounds):
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", LANCE_LOG="error")
    _, endpoint = s3.start_moto()
    with process_pool() as pool, tempfile.TemporaryDirectory() as folder:
        for number in range(rounds):
            location = Store.at(f"{folder}/{number}")
            if number % 4 == 3:
                location = Store.at(f"{s3.new_bucket(endpoint)}/t", s3.storage_options(endpoint))
            play(RACES[number % len(RACES)], pool, location)
    click.echo(f"{rounds} rounds, {rounds // 4} of them on S3: no row doubled or lost.")


if __name__ == "__main__":
    main()
