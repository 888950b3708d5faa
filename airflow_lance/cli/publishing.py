"""The commands that publish: they run or stage a job, and print how it ended."""

import copy
import json
import shlex
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from airflow_lance.cli.catalog import catalog_arguments, options_of, store_at
from airflow_lance.cli.shared_options import json_option, progress, report_option, spark_options
from airflow_lance.cli.verb_options import options_of_verb
from airflow_lance.launchers.bundle import (
    NOT_KEPT_FOR_A_RETRY,
    Bundles,
    carried_settings,
    delete_bundle,
    record_in,
)
from airflow_lance.launchers.local import LocalLauncher
from airflow_lance.mending import rerun_words, with_command
from airflow_lance.report.advice import advice, warnings
from airflow_lance.report.contents import Outcome, gather
from airflow_lance.report.page import render
from lance_late_fetch.errors import LateFetchError, NoWordFromDriver, brief
from lance_late_fetch.quick_import import import_quickly
from lance_late_fetch.spec.backfilled import Backfilled
from lance_late_fetch.spec.job import Job, PreparedJob
from lance_late_fetch.spec.receipt import Receipt, left_out_of_date_label
from lance_late_fetch.verbs import SparkVerb

if TYPE_CHECKING:
    from lance_late_fetch.runner import Runner


def command_for(name: str, verb_type: type[SparkVerb]) -> click.Command:
    @click.command(name)
    @options_of_verb(verb_type)
    @spark_options
    @click.option("--run-key", help="Commands with one key are tries of one run, which publishes once.")
    @report_option
    @click.option(
        "--staging",
        metavar="URI",
        help="Stage the job below this URI for another submitter, and do not run it.",
    )
    @json_option
    def publish(
        verb: SparkVerb,
        spark: LocalLauncher,
        run_key: str | None,
        report: Path | None,
        staging: str | None,
        as_json: bool,
    ) -> None:
        job = verb.to_job().by_user(run_key, spark.settings)
        runner: Runner = import_quickly("lance_late_fetch.runner").Runner(job, job.credentials(options_of))
        rerun = rerun_words(verb, job, spark.conf, spark.py_files)
        if staging is None:
            _tell_outcome(job, lambda: runner.run(spark), rerun, report, as_json=as_json)
        elif report:
            raise click.UsageError(
                "A staged job has no report yet. Give --report to `airflow-lance receipt`."
            )
        else:
            _stage(runner, spark, staging, rerun, as_json=as_json)

    return publish


def bundle_command(run: click.Command) -> click.Command:
    """Returns `run` with a --staging that must be given."""
    options = [copy.copy(option) for option in run.params]
    for option in options:
        option.required |= option.name == "staging"
    text = "Stage the job of `run` for another submitter. The other commands that publish take --staging too."
    return click.Command("bundle", callback=run.callback, params=options, help=text)


@click.command()
@click.argument("bundle")
@report_option
@json_option
def receipt(bundle: str, report: Path | None, as_json: bool) -> None:
    """Read the receipt of the job that was staged at BUNDLE, and delete that. Fails if there is none."""
    from lance_late_fetch.runner import Runner

    store = store_at(bundle)
    record = record_in(store)
    prepared = PreparedJob.from_json(record["job"])
    runner = Runner(prepared.job, prepared.job.credentials(options_of))

    def conclude() -> Receipt | Backfilled | None:
        if record["has_work"]:
            return runner.after_submitting(prepared)
        return None

    try:
        _tell_outcome(prepared.job, conclude, record["rerun"], report, as_json=as_json)
    except LateFetchError as error:
        if prepared.query.is_withheld and not isinstance(error, NoWordFromDriver):
            delete_bundle(store)
            progress(NOT_KEPT_FOR_A_RETRY)
        raise
    delete_bundle(store)


def _stage(
    runner: "Runner", spark: LocalLauncher, uri: str, rerun: list[str] | None, *, as_json: bool
) -> None:
    job = runner.job
    prepared = runner.before_submitting()
    has_work = prepared is not None
    prepared = prepared or PreparedJob(job, needs_driver=False)
    bundles = Bundles(store_at(uri), uri, job)
    conf = carried_settings(spark.conf)
    bundle = bundles.write(prepared, runner.credentials, conf, spark.py_files, rerun, has_work=has_work)
    why = job.why_nothing_ran
    if runner.left_out_of_date:
        why = left_out_of_date_label(runner.left_out_of_date)
    if not has_work:
        progress(f"{why} The bundle does nothing, and need not be submitted.")
    if as_json:
        click.echo(json.dumps(asdict(bundle) | ({} if has_work else {"skipped": why})))
        return
    py_files = ",".join(bundle.py_files)
    click.echo(shlex.join(["spark-submit", "--py-files", py_files, bundle.application, *bundle.arguments]))
    click.echo(shlex.join(["airflow-lance", "receipt", bundle.uri, *catalog_arguments()]))


def _tell_outcome(
    job: Job,
    run: Callable[[], Receipt | Backfilled | None],
    rerun: list[str] | None,
    report: Path | None,
    *,
    as_json: bool,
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
    outcome = with_command(outcome, job, rerun, progress)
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
