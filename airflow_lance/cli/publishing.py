"""Runs a command's job, and prints how it ended."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import click

from airflow_lance.launchers.local import LocalLauncher
from airflow_lance.report.advice import advice
from airflow_lance.report.contents import Outcome, gather
from airflow_lance.report.page import render
from lance_late_fetch.errors import LateFetchError, brief
from lance_late_fetch.spec.attempt import Attempt
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.modes import mode_to_json
from lance_late_fetch.spec.secrets import Credentials


def progress(message: str) -> None:
    click.echo(message, err=True)


@dataclass(frozen=True)
class Publisher:
    spark: LocalLauncher
    run_key: str | None
    report: Path | None
    as_json: bool

    def publish(self, job: Job) -> None:
        from lance_late_fetch import runner

        attempt = Attempt.by_user(self.run_key, mode_to_json(job.target.mode))
        job = replace(job, attempt=attempt, settings=self.spark.settings)
        try:
            outcome = runner.run(job, Credentials(), self.spark)
        except LateFetchError as error:
            self._report(job, error)
            raise
        if outcome is None:
            click.echo(
                json.dumps({"rows": 0, "skipped": job.why_nothing_ran})
                if self.as_json
                else job.why_nothing_ran
            )
            if self.report:
                progress(f"Nothing ran, so {self.report} was not written.")
            return
        self._report(job, outcome)
        click.echo(json.dumps(outcome.to_json()) if self.as_json else outcome.summary())

    def _report(self, job: Job, outcome: Outcome) -> None:
        """Prints the advice and writes the page. Nothing about a report changes how the run ends."""
        try:
            report = gather(job, Credentials(), outcome)
            for line in advice(report):
                progress(f"Advice: {line}")
            if self.report:
                self.report.write_text(render(report), encoding="utf-8")
        except Exception as error:  # noqa: BLE001
            if self.report:
                progress(f"This run has no report: {brief(error)}")
