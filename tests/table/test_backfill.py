"""Backfills and runs that read their own target, without Spark."""

import json
import shlex
from dataclasses import replace

import lance
import pytest
from click.testing import CliRunner

from airflow_lance.cli import main
from airflow_lance.mending import rerun_words, with_command
from lance_late_fetch import runner, verbs
from lance_late_fetch.errors import JobError, TransientError
from lance_late_fetch.spec.attempt import Attempt
from lance_late_fetch.spec.backfilled import Skip
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.table import rounds
from tests.support.days import UNSEEN, Days, day, numbers
from tests.support.without_spark import Filtered, LocalLauncher


@pytest.fixture
def days(tmp_path):
    days = Days(tmp_path)
    days.append(*range(5))
    return days


@pytest.fixture
def unseen(tmp_path):
    days = Days(tmp_path, UNSEEN)
    for number in range(4):
        days.append(number)
        days.append(number, n=-1)
    return days


def failing_on(number, error):
    def combine(t):
        if day(number) in t["ds"].to_pylist():
            raise error
        return t

    return Filtered(combine, t="`ds` = :ds")


def test_each_partition_is_one_commit_in_the_order_given(days):
    assert days.backfill([2, 0, 1], skip=False) == [2, 0, 1]
    assert [(r.target_version, r.rows) for r in days.outcome.receipts] == [(1, 2), (2, 2), (3, 2)]
    assert (days.launcher.launches, days.rows()) == (1, days.rows(days.source)[:6])


@pytest.mark.parametrize("error", [JobError("Bad row."), TransientError("Bad luck.")])
def test_failure_names_its_partition_and_a_retry_goes_on_there(days, error):
    job = days.job(range(5), skip=False, attempt=Attempt(run={"user": "u", "run_key": "k"}))
    with pytest.raises(type(error), match=f"^ds={day(2)}: {error}.*stopped there"):
        days.run(job, query=failing_on(2, error))
    assert days.rows() == days.rows(days.source)[:4]
    outcome = days.run(replace(job, attempt=replace(job.attempt.restarted(), try_number=2)))
    assert [receipt.try_number for receipt in outcome.receipts] == [1, 1, 2, 2, 2]
    assert days.rows() == days.rows(days.source)
    assert (days.run(job).receipts, days.launcher.launches) == (outcome.receipts, 0)


@pytest.mark.parametrize("when", ["between two tries", "during the commit"])
def test_partition_that_a_later_run_has_published_is_skipped(days, before_commit, when):
    job = days.job(range(4), skip=False)

    def later():
        days.append(0, 2)
        days.daily(0), days.daily(2)

    if when == "between two tries":
        with pytest.raises(TransientError):
            days.run(job, query=failing_on(0, TransientError("Bad luck.")))
        later()
    else:
        before_commit(later, days.target)
    result = days.run(job).to_json()
    assert [numbers(result[key]) for key in ("published", "skipped", "superseded")] == [
        [1, 3],
        [0, 2],
        [0, 2],
    ]
    assert days.rows() == [row for row in days.rows(days.source) if row[0] < day(4)]


def test_driver_that_ends_early_is_no_success(days):
    class Idle:
        def launch(self, job, credentials):
            pass

    with pytest.raises(TransientError, match=f"ds={day(0)} is not published"):
        runner.run(days.job(range(2)), Credentials(), Idle())


def test_each_day_reads_what_the_days_before_have_left(unseen):
    assert unseen.backfill(range(4)) == [0, 1, 2, 3]
    assert [row[0] for row in unseen.rows() if row[1] == -1] == [day(0)] * 2
    assert ["seen" in receipt.sources for receipt in unseen.outcome.receipts] == [False, True, True, True]
    assert unseen.outcome.outdated is None


@pytest.mark.parametrize("exists", [True, False])
def test_run_computes_again_until_the_rows_that_it_read_stay(unseen, before_commit, exists):
    exists and unseen.daily(2, query={"sql": "other"})
    earlier = iter([1, 0])

    def publish_an_earlier_day():
        if (number := next(earlier, None)) is not None:
            unseen.daily(number)
            before_commit(publish_an_earlier_day, unseen.target)

    before_commit(publish_an_earlier_day, unseen.target)
    receipt = unseen.daily(3)
    assert (receipt.rows, receipt.sources["seen"]["version"]) == (2, 2 + exists)
    assert [row[0] for row in unseen.rows()].count(day(3)) == 2


def test_computing_again_has_a_time_limit(unseen, monkeypatch):
    monkeypatch.setattr(rounds, "_RECOMPUTING_SECONDS", 0.01)
    unseen.daily(0)

    def and_change_the_target(t, seen):
        lance.write_dataset(seen, unseen.target, mode="append")
        return t

    job = unseen.job([1])
    with pytest.raises(TransientError, match="other writers kept changing it"):
        unseen.run(
            job.runs[0],
            query=Filtered(and_change_the_target, t="`ds` = :ds", seen="`ds` < :ds"),
        )


def outdated_by(days, number, **options):
    """Publishes a day, and returns `outdated` as an operator or a command does."""
    job = days.job([number], **options).runs[0]
    query = {name: getattr(job.query, name) for name in ("sources", "sql", "target_as")}
    verb = verbs.Publish(
        **query, target_uri=job.target.table, allow_empty=True, replace_partition={"ds": day(number)}
    )
    return with_command(days.run(job), job, rerun_words(verb, job, {}, []), print).outdated


def test_day_that_finishes_late_names_the_days_that_should_have_seen_it(unseen, caplog):
    assert [unseen.daily(number).outdated for number in (0, 2, 3)] == [None] * 3
    outdated = outdated_by(unseen, 1)
    assert numbers(outdated["partitions"]) == [2, 3]
    assert f"ds={day(2)}..{day(3)}" in caplog.text
    assert shlex.split(outdated["command"]) == [
        *("airflow-lance", "backfill", "--target", unseen.target, "--partitions", f"ds={day(2)}..{day(3)}"),
        *("--source", f"t={unseen.source}", "--sql", "q", "--target-as", "seen", "--allow-empty"),
    ]
    assert (unseen.backfill(range(4)), unseen.outcome.outdated) == ([2, 3], None)


@pytest.mark.parametrize("query", [{"sql": "another"}, {"has_secrets": True}])
def test_command_shows_no_query_that_is_secret_or_did_not_make_those_days(unseen, query):
    unseen.daily(2)
    assert outdated_by(unseen, 1, query=query)["command"].endswith("--sql QUERY")


def test_partition_value_cannot_also_be_a_parameter(days):
    with pytest.raises(JobError, match="bound as :ds"):
        days.job([0], query={"parameters": {"DS": "x"}})


def test_summary_of_ten_years_is_short(days):
    days.backfill([0])
    skipped = [({"ds": day(n)}, Skip.UNCHANGED) for n in range(1, 3653, 2)]
    assert len(replace(days.outcome, skipped=skipped).summary()) < 600


def test_printed_command_is_the_same_job(unseen, monkeypatch):
    """The command's own launcher plays the query, and notes each job."""
    jobs = []

    def launch(self, job, credentials):
        jobs.append(job)
        LocalLauncher(query=UNSEEN).launch(job, credentials)

    def command(*words):
        done = CliRunner().invoke(main, [*words, "--json"], catch_exceptions=False)
        return json.loads(done.stdout)

    monkeypatch.setattr("airflow_lance.launchers.local.LocalLauncher.launch", launch)
    options = shlex.split(
        f"run --source t={unseen.source} --target {unseen.target} --target-as seen --sql q --require-late v --code-version 7 "
        "--trust-index n_idx --function tests.steps:site --param low:int=3 --merge-schema --conf spark.sql.session.timeZone=CET"
    )
    for number in (2, 1):
        receipt = command(*options, f"--param=ds={day(number)}", f"--replace-partition=ds={day(number)}")
    assert numbers(command(*shlex.split(receipt["outdated"]["command"])[1:])["published"]) == [2]
    first, again = (getattr(job, "job", job).runs[0] for job in (jobs[0], jobs[-1]))
    assert (again.query, again.target, again.settings) == (first.query, first.target, first.settings)
