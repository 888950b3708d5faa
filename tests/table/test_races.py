"""Real processes that race, are killed, or run out of disk."""

import multiprocessing
import os
import resource
import signal

import lance
import pytest

from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.errors import TransientError
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing import fragments as write
from tests.support import races
from tests.support.runs import ROWS, head, published, writers

A = {"ds": "a"}


@pytest.fixture(scope="module")
def pool():
    with races.process_pool() as running:
        yield running


@pytest.mark.parametrize("race", races.RACES)
def test_race(pool, store, race):
    for number in range(2):
        races.play(race, pool, Store.at(f"{store.uri}{number}", store.options))


STEPS = {
    "while staging": (write, "write_fragments", 1),
    "after storing the receipt": (ReceiptLog, "store_entry", 1),
    "after the commit": (lance.LanceDataset, "commit", 1),
    "after completing the receipt": (ReceiptLog, "store_entry", 2),
}


def die(location, step):
    owner, name, calls = STEPS[step]
    real, done = getattr(owner, name), []

    def and_die(*args, **kwargs):
        result = real(*args, **kwargs)
        if "probe" not in str(args[0]):
            done.append(name)
        if len(done) == calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, name, and_die)
    published(location, "killed", A, run_key="run")


def in_a_process(function, *args):
    process = multiprocessing.get_context("spawn").Process(target=function, args=args)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.parametrize("step", STEPS)
def test_kill_at_each_step(store, step):
    published(store, "old", A)
    assert in_a_process(die, store, step) == -signal.SIGKILL
    committed = step in ("after the commit", "after completing the receipt")
    assert writers(store) == {("a", "killed" if committed else "old"): ROWS}
    assert (ReceiptLog(store).receipt_of("run") is not None) == committed
    assert published(store, "retry", A, run_key="run", try_number=2).target_version == 2
    assert (head(store).version, writers(store)) == (2, {("a", "killed" if committed else "retry"): ROWS})


def fill_disk(location, when):
    """A limit on file size makes each write fail part-way, as a full disk does, and needs no root."""
    owner, name = (write, "write_fragments") if when == "staging" else (lance.LanceDataset, "commit")
    real = getattr(owner, name)

    def when_full(*args, **kwargs):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
        return real(*args, **kwargs)

    setattr(owner, name, when_full)
    with pytest.raises(TransientError, match="File too large"):
        published(location, "new", A, run_key="run")


@pytest.mark.parametrize("when", ["staging", "committing"])
def test_full_disk(tmp_path, when):
    store = Store.at(str(tmp_path / "t"))
    published(store, "old", A)
    assert in_a_process(fill_disk, store, when) == 0
    assert writers(store) == {("a", "old"): ROWS}
    published(store, "retry", A, run_key="run")
    assert writers(store) == {("a", "retry"): ROWS}
