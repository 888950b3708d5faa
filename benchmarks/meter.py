"""Peak memory of the processes that a piece of work starts."""

import contextlib
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.2
_HIGH_WATER_MARK = re.compile(r"VmHWM:\s*(\d+) kB")


@dataclass
class Peaks:
    #: The kernel's high-water mark of the largest Spark Python worker, so no spike is missed.
    worker_bytes: int = 0
    #: The largest sampled sum over all processes.
    total_bytes: int = 0


@contextlib.contextmanager
def metered() -> Iterator[Peaks]:
    peaks, done = Peaks(), threading.Event()
    older = set(psutil.Process().children(recursive=True))

    def watch() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            total = 0
            for process in set(psutil.Process().children(recursive=True)) - older:
                with contextlib.suppress(psutil.Error, OSError):
                    total += process.memory_info().rss
                    mark = _HIGH_WATER_MARK.search(Path(f"/proc/{process.pid}/status").read_text())
                    if mark and any(word.endswith(".daemon") for word in process.cmdline()):
                        peaks.worker_bytes = max(peaks.worker_bytes, int(mark[1]) << 10)
            peaks.total_bytes = max(peaks.total_bytes, total)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()
