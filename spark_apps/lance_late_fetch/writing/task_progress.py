"""How a long task tells the driver how far it is. Spark itself passes nothing on before a task ends."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import PurePosixPath

from lance_late_fetch.errors import LateFetchError
from lance_late_fetch.table import layout
from lance_late_fetch.table.store import Store


@dataclass
class TaskProgress:
    """One empty file per task in the target's folder. The figures are in its name, so one listing has all."""

    target: Store
    attempt_id: str
    seconds_apart: float
    _due: float | None = None
    _path: str | None = None

    def signal(self, task: int, rows: int, size: int) -> None:
        now = time.monotonic()
        self._due = self._due or now + self.seconds_apart
        path = f"{layout.PROGRESS}/{self.attempt_id}-{task}-{rows}-{size}"
        if now >= self._due and path != self._path:
            with contextlib.suppress(LateFetchError):
                self.target.write_json(path, {})
            self.clear()
            self._due, self._path = now + self.seconds_apart, path

    def clear(self) -> None:
        if self._path:
            with contextlib.suppress(LateFetchError):
                self.target.delete(self._path)

    def read(self) -> dict[int, tuple[int, int]]:
        """Returns the rows and bytes of each task so far."""
        with contextlib.suppress(LateFetchError):
            names = [PurePosixPath(path).name.split("-") for path in self.target.list(layout.PROGRESS)]
            figures = sorted(tuple(map(int, name[1:])) for name in names if name[0] == self.attempt_id)
            return {task: (rows, size) for task, rows, size in figures}
        return {}
