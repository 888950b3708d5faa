import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.answers import check_ids
from benchmarks.jobs import JOBS
from benchmarks.large_join import is_right
from benchmarks.meter import metered
from benchmarks.xxhash import xxhash64
from tests.support.engine import page
from tests.support.manual import ROOT

IDS = np.arange(10_000)
HASH_ORDER = np.argsort(xxhash64(IDS, 42))
OTHER_ORDER = np.random.default_rng(0).permutation(IDS)


@pytest.mark.slow
def test_benchmark_runs_and_its_ways_agree(tmp_path):
    for number in range(20):
        (tmp_path / f"{number}.html").write_text(page(number, 5000))
    options = [
        "--gb",
        "0.002",
        "--job",
        "best",
        "--rounds",
        "1",
        "--pages",
        tmp_path,
        "--folder",
        tmp_path / "data",
    ]
    ways = ["product", "copy", "recipe"]
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        *options,
        "--s3-latency-ms",
        "1",
        *(f"--way={way}" for way in ways),
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert [line.split(" | ")[1] for line in done.stdout.splitlines()[2:]] == ways, done.stderr


def test_only_the_peers_may_shuffle_in_an_order_of_their_own():
    check_ids(JOBS["shuffle"], "product", HASH_ORDER, HASH_ORDER)
    check_ids(JOBS["shuffle"], "duckdb", OTHER_ORDER, HASH_ORDER)
    with pytest.raises(AssertionError, match="wrong order"):
        check_ids(JOBS["shuffle"], "product", OTHER_ORDER, HASH_ORDER)


@pytest.mark.parametrize(
    ("ids", "complaint"),
    [
        pytest.param(IDS, "not shuffled", id="in the source's order"),
        pytest.param(
            OTHER_ORDER[np.argsort(OTHER_ORDER // 5000, kind="stable")], "not shuffled", id="within halves"
        ),
        pytest.param(
            np.random.default_rng(0).permutation(IDS.reshape(-1, 10)).ravel(), "not shuffled", id="by batch"
        ),
        pytest.param(np.maximum(OTHER_ORDER, 1), "wrong rows", id="a row twice"),
    ],
)
def test_a_poor_shuffle_is_refused(ids, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_ids(JOBS["shuffle"], "duckdb", ids, HASH_ORDER)


def test_a_large_join_may_have_any_order_but_no_other_rows():
    answer = pa.table({"k": [1, 2], "x": [0.1, 0.2]})
    assert is_right("rows", answer.take([1, 0]), answer)
    assert not is_right("rows", answer.slice(1), answer)
    assert not is_right("rows", pa.table({"k": [2, 1], "x": [0.1, 0.2]}), answer)
    total = pa.table({"matches": [20_000_000], "total": [2e7]})
    assert is_right("aggregate", pa.table({"matches": [20_000_000], "total": [2e7 + 1e-6]}), total)
    assert not is_right("aggregate", pa.table({"matches": [20_000_000], "total": [2e7 + 1]}), total)


def test_memory_is_the_sum_over_the_whole_tree_of_processes(tmp_path):
    script = tmp_path / "hold.py"
    script.write_text(
        "import subprocess, sys, time\n"
        "held, depth = b'x' * 100_000_000, int(sys.argv[1])\n"
        "subprocess.run([sys.executable, __file__, str(depth - 1)]) if depth > 1 else time.sleep(1.5)\n"
    )
    with metered() as peaks:
        subprocess.run([sys.executable, script, "3"], check=True)
    assert peaks.total_bytes > 300e6
