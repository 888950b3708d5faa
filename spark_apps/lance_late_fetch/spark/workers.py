"""The functions that run in Spark's Python workers. They get plain values, and open tables themselves."""

import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from lance_late_fetch.errors import STORE_ERRORS, TransientError, brief
from lance_late_fetch.location import redact
from lance_late_fetch.storage.destination import Destination
from lance_late_fetch.storage.scan import Scan
from lance_late_fetch.storage.write import Assembler, Output, stage


@dataclass(frozen=True)
class ScanTask:
    scan: Scan
    secrets: tuple[str, ...]

    def __call__(self, task_numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with _store_errors_without(self.secrets):
            for batch in task_numbers:
                for task in batch[0].to_pylist():
                    yield from self.scan.read(task)


@dataclass(frozen=True)
class WriteTask:
    outputs: tuple[Output, ...]
    destination: Destination
    secrets: tuple[str, ...]

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with _store_errors_without(self.secrets):
            staged = stage(batches, Assembler(self.outputs), self.destination)
        yield pa.record_batch({"staged": [pickle.dumps(staged)]})


@contextmanager
def _store_errors_without(secrets: tuple[str, ...]) -> Iterator[None]:
    """Spark copies a worker's exception into its log, its UI and the event log."""
    try:
        yield
    except STORE_ERRORS as error:
        raise TransientError(redact(brief(error), secrets)) from None
