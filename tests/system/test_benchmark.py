import subprocess
import sys

import pytest

from tests.support.engine import page
from tests.support.manual import ROOT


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
