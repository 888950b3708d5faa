"""Runs one try of a job. Only the target tells how it has ended, because exit codes can be lost."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Protocol

from lance_late_fetch.commit.order import leaving_no_trace_if_refused
from lance_late_fetch.driver_protocol import error_from_json
from lance_late_fetch.errors import JobError, LateFetchError, NoWordFromDriver
from lance_late_fetch.freshness.failed_tries import noting_failure
from lance_late_fetch.runner.procedure import Outcome, Workspace
from lance_late_fetch.runner.procedures import procedure_for
from lance_late_fetch.runner.size import size_of
from lance_late_fetch.spec.job import Job, PreparedJob
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.status import TableStatus
from lance_late_fetch.spec.values import PartitionText
from lance_late_fetch.table import layout
from lance_late_fetch.table.pins import pin_of

_OTHER_FORMATS = re.compile(r"\.(parquet|pq|orc|avro|csv|tsv|json|jsonl|ndjson|arrow|gz)")


class Launcher(Protocol):
    def launch(self, job: PreparedJob, credentials: Credentials) -> None:
        """Starts a driver for the job, and waits for it. Raises if it sees the job fail."""


def run(job: Job, credentials: Credentials, launcher: Launcher) -> Outcome | None:
    return Runner(job, credentials).run(launcher)


class Runner:
    def __init__(self, job: Job, credentials: Credentials) -> None:
        self.job = job
        self.credentials = credentials
        self._workspace = Workspace(job, credentials)
        self._procedure = procedure_for(job, self._workspace)
        #: Set if `before_submitting` finds nothing to submit. See `Receipt`.
        self.left_out_of_date: list[PartitionText] = []

    def run(self, launcher: Launcher) -> Outcome | None:
        """Returns what has been published, or None if the job had nothing to do."""
        with self._cleaning_up_after_failure():
            prepared = self.prepare()
            if prepared is None:
                return None
            if prepared.needs_driver:
                outcome = self._launch(prepared, launcher)
            else:
                outcome = self._procedure.outcome(prepared)
        with contextlib.suppress(LateFetchError):
            self._workspace.target.delete(layout.skipped(self.job.attempt.id))
        return self._completed(outcome)

    def before_submitting(self) -> PreparedJob | None:
        """Returns the job for a driver that someone else starts. None if there is nothing to publish or to announce."""
        with self._cleaning_up_after_failure():
            prepared = self.prepare()
            if prepared is None or prepared.needs_driver:
                return prepared
            outcome = self._procedure.outcome(prepared)
            if outcome.receipts or outcome.before_a_clear:
                return prepared
            self.left_out_of_date = outcome.left_out_of_date
            return None

    def after_submitting(self, prepared: PreparedJob) -> Outcome:
        """Returns what such a driver has published. Otherwise it raises the error that the driver has left."""
        target = self._workspace.target
        failure_path = layout.failure(self.job.attempt.run_key)
        with noting_failure(self.job, self._workspace.log):
            try:
                outcome = self._procedure.outcome(prepared)
            except NoWordFromDriver:
                failure = target.read_json(failure_path)
                if failure:
                    raise error_from_json(failure) from None
                raise NoWordFromDriver(
                    f"{target.table.name} lacks a receipt of this run, and its driver has left no error. So the "
                    "job was not submitted, is still running, was killed, or cannot reach the table. See the "
                    "submitter's log."
                ) from None
        with contextlib.suppress(LateFetchError):
            target.delete(failure_path)
        return self._completed(outcome)

    def status(self) -> TableStatus | None:
        """Returns what the target holds now. None if it is missing."""
        self._workspace.log.refresh()
        return self._workspace.freshness.status()

    def prepare(self) -> PreparedJob | None:
        """Does what needs no Spark. Returns None if there is nothing to publish."""
        self._require_table_name()
        prepared = self._procedure.prepare()
        if prepared is None or not prepared.needs_driver:
            return prepared
        return replace(prepared, size=size_of(prepared, self._workspace))

    def _launch(self, prepared: PreparedJob, launcher: Launcher) -> Outcome:
        try:
            launcher.launch(prepared, self.credentials)
        except Exception:
            with contextlib.suppress(LateFetchError):  # the driver may have died after its commit
                self._workspace.log.refresh()
                return self._procedure.outcome(prepared)
            raise
        self._workspace.log.refresh()
        return self._procedure.outcome(prepared)

    def _completed(self, outcome: Outcome) -> Outcome:
        """Adds what is known only after the commit."""
        history = self._workspace.log.history
        pin = None
        if history is not None:
            pin = pin_of(history.head, history.store).to_json()
        return replace(outcome, outdated=self._workspace.freshness.outdated(), pin=pin)

    @contextlib.contextmanager
    def _cleaning_up_after_failure(self) -> Iterator[None]:
        log = self._workspace.log
        with noting_failure(self.job, log), leaving_no_trace_if_refused(log, self.job.attempt):
            yield

    def _require_table_name(self) -> None:
        target = self._workspace.target
        suffix = PurePosixPath(target.folder[1]).suffix.lower()
        if self._workspace.log.history is None and _OTHER_FORMATS.fullmatch(suffix):
            raise JobError(
                f"The target {target.uri} is named like a {suffix} file, but a run writes only Lance tables. "
                "Give it a name that ends in .lance."
            )
