"""Runs a job. The operators, the command line and the library all come through `run`."""

from dataclasses import replace

from lance_late_fetch.freshness.for_a_job import check_after
from lance_late_fetch.runner.backfill import run_backfill
from lance_late_fetch.runner.in_two_steps import after_submitting, before_submitting
from lance_late_fetch.runner.once import Launcher, prepare, run_once
from lance_late_fetch.spec.backfill import Backfill, Backfilled
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.secrets import Credentials

__all__ = ["Launcher", "after_submitting", "before_submitting", "prepare", "run"]


def run(job: Job, credentials: Credentials, launcher: Launcher) -> Receipt | Backfilled | None:
    """Returns what has been published, or None if the job had nothing to do."""
    outcome = (
        run_backfill(job, credentials, launcher)
        if isinstance(job, Backfill)
        else run_once(job, credentials, launcher)
    )
    return outcome and replace(outcome, outdated=check_after(job, credentials))
