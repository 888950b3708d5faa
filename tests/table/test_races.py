"""Real processes that race or run out of disk."""

import multiprocessing
import resource

import lance
import pytest

from lance_late_fetch.errors import TransientError
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing import fragments as write
from tests.support import races
from tests.support.runs import ROWS, published, writers

A = {"ds": "a"}


@pytest.fixture(scope="module")
def pool():
    with races.process_pool() as running:
        yield running


@pytest.mark.parametrize("race", races.RACES)
def test_race(pool, store, race):
    for number in range(2):
        races.play(race, pool, Store.at(f"{store.uri}{number}", store.options))


def in_a_process(function, *args):
    process = multiprocessing.get_context("spawn").Process(target=function, args=args)
    process.start()
    process.join()
    return process.exitcode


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
