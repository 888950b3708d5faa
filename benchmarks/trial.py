"""One timed run of one way, in a process of its own."""

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Trial:
    way: str
    job: str
    #: The folder or bucket with the tables.
    data: str
    storage_options: dict[str, str]
    size: float
    row_bytes: float
    scratch: str
    target: str

    @property
    def winners_file(self) -> Path:
        return Path(self.scratch, "winners.npy")

    @property
    def report_file(self) -> Path:
        return Path(self.scratch, "report.json")

    def report(self, seconds: float, shuffled: int = 0, spilled: int = 0) -> None:
        self.report_file.write_text(json.dumps({"job": seconds, "shuffled": shuffled, "spilled": spilled}))
