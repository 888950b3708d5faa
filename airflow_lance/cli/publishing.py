"""Runs or stages a command's job, and prints how it ended."""

import json
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import click

from airflow_lance.cli.catalog import catalog_arguments, options_of, store_at
from airflow_lance.launchers.bundle import carried_settings, write_bundle
from airflow_lance.launchers.local import LocalLauncher
from airflow_lance.report.advice import advice, warnings
from airflow_lance.report.contents import Outcome, gather
from airflow_lance.report.page import render
from lance_late_fetch.errors import LateFetchError, brief
from lance_late_fetch.spec.attempt import Attempt
from lance_late_fetch.spec.backfill import Backfilled
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.modes import mode_to_json
from lance_late_fetch.spec.receipt import Receipt


def progress(message: str) -> None:
    click.echo(message, err=True)


@dataclass(frozen=True)
class Publisher:
    spark: LocalLauncher
    run_key: str | None
    report: Path | None
    staging: str | None
    as_json: bool

    def publish(self, job: Job) -> None:
        from lance_late_fetch import runner

        attempt = Attempt.by_user(self.run_key, mode_to_json(job.target.mode))
        job = replace(job, attempt=attempt, settings=self.spark.settings)
        credentials = job.credentials(options_of)
        if self.staging is None:
            tell_outcome(
                job, lambda: runner.run(job, credentials, self.spark), self.report, as_json=self.as_json
            )
            return
        if self.report:
            raise click.UsageError(
                "A staged job has no report yet. Give --report to `airflow-lance receipt`."
            )
        prepared = runner.before_submitting(job, credentials)
        conf, store = carried_settings(self.spark.conf), store_at(self.staging)
        bundle = write_bundle(
            store,
            self.staging,
            prepared or job,
            credentials,
            conf,
            self.spark.py_files,
            has_work=bool(prepared),
        )
        submit = [
            "spark-submit",
            "--py-files",
            ",".join(bundle.py_files),
            bundle.application,
            *bundle.arguments,
        ]
        lines = [
            shlex.join(submit),
            shlex.join(["airflow-lance", "receipt", bundle.uri, *catalog_arguments()]),
        ]
        if prepared is None:
            progress(f"{job.why_nothing_ran} The bundle does nothing, and need not be submitted.")
        skipped = {} if prepared else {"skipped": job.why_nothing_ran}
        click.echo(json.dumps(asdict(bundle) | skipped) if self.as_json else "\n".join(lines))


def tell_outcome(
    job: Job, run: Callable[[], Receipt | Backfilled | None], report: Path | None, *, as_json: bool
) -> None:
    """Prints how `run` ends, and writes the report."""
    try:
        outcome = run()
    except LateFetchError as error:
        _report(job, error, report)
        raise
    if outcome is None:
        click.echo(
            json.dumps({"rows": 0, "skipped": job.why_nothing_ran}) if as_json else job.why_nothing_ran
        )
        if report:
            progress(f"Nothing ran, so {report} was not written.")
        return
    _report(job, outcome, report)
    click.echo(json.dumps(outcome.to_json()) if as_json else outcome.summary())


def _report(job: Job, outcome: Outcome, file: Path | None) -> None:
    """Prints the warnings and advice, and writes the page. Nothing about a report changes how the run ends."""
    try:
        report = gather(job, job.credentials(options_of), outcome)
        for line in (*(f"Warning: {w}" for w in warnings(report)), *(f"Advice: {a}" for a in advice(report))):
            progress(line)
        if file:
            file.write_text(render(report), encoding="utf-8")
    except Exception as error:  # noqa: BLE001
        if file:
            progress(f"This run has no report: {brief(error)}")
