"""Tasks that follow each other: a task's output as a source, `skip_unchanged` on a single run, and status upstream."""

import random
from datetime import timedelta
from unittest.mock import Mock

import lance
import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
from airflow.sdk.execution_time.context import OutletEventAccessors
from click.testing import CliRunner

import lance_late_fetch
from airflow_lance.assets import lance_asset
from airflow_lance.cli.commands import main
from airflow_lance.operators import LanceLateFetchSparkOperator
from airflow_lance.operators.spark_job import LanceSparkJobOperator
from airflow_lance.report.table_page import render_table
from lance_late_fetch.runner import Workspace
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.status import State
from tests.support.days import Days, day
from tests.support.duck import Sql
from tests.support.keeping import ALL, Pair, pages
from tests.support.tasks import context, pin, report_of
from tests.support.without_spark import LocalLauncher

WAYS = {
    "overwrite": {"overwrite": True},
    "partition": {"replace_partition": {"ds": "a"}},
    "dynamic": {"dynamic_partitions": ("ds",)},
}


class Skipping(Pair):
    def is_skipped(self, *arguments, settings="s", **options):
        launches = self.launcher.launches
        job = self.job(*arguments, skip_unchanged=True, **options).by_user(None, settings)
        self.receipt = self.publish(job)
        assert self.receipt.was_up_to_date == (self.launcher.launches == launches)
        return self.receipt.was_up_to_date


@pytest.mark.parametrize("way", WAYS)
def test_single_run_is_left_out_until_something_changes(tmp_path, way):
    pair, options = Skipping(tmp_path), WAYS[way]
    assert not pair.is_skipped(**options)
    first, version = pair.receipt, pair.target.version
    assert pair.is_skipped(**options)
    assert (pair.receipt.attempt_id, pair.target.version) == (first.attempt_id, version)
    assert "is up to date" in pair.receipt.summary()
    pair.source.optimize.compact_files()
    assert pair.is_skipped(**options)
    pair.source.delete("id = 3")
    assert not pair.is_skipped(**options)
    assert pair.target.count_rows() == 19
    assert not pair.is_skipped(f"{ALL} WHERE id > 0", **options)
    assert not pair.is_skipped(**options)
    assert not pair.is_skipped(settings="other", **options)
    pair.target.checkout_version(version).restore()
    assert not pair.is_skipped(settings="other", **options)


def test_dynamic_run_is_repeated_if_another_has_replaced_one_of_its_partitions(tmp_path):
    pair = Skipping(tmp_path)
    pair.append(pages([50], "b"))
    assert [pair.is_skipped(**WAYS["dynamic"]) for _ in range(2)] == [False, True]
    pair.run(f"{ALL} WHERE id = 50", replace_partition={"ds": "b"})
    assert [pair.is_skipped(**WAYS["dynamic"]) for _ in range(2)] == [False, True]


def test_each_partition_of_a_single_run_is_checked_once(tmp_path, monkeypatch):
    pair = Skipping(tmp_path)
    pair.append(pages([50], "b"))
    pair.is_skipped(**WAYS["dynamic"])
    freshness = Workspace(pair.job(**WAYS["dynamic"]), Credentials()).freshness
    check = Mock(wraps=freshness.check)
    monkeypatch.setattr(freshness, "check", check)
    assert len(freshness.result_of_the_job()) == check.call_count == 2


@pytest.mark.parametrize("seed", range(6))
def test_skipping_leaves_what_always_running_leaves(tmp_path, seed):
    chance, pair = random.Random(seed), Skipping(tmp_path)
    options = WAYS[list(WAYS)[seed % 3]] | {"keep_unchanged": seed % 2 == 0}
    steps = [
        lambda: None,
        lambda: pair.append(pages([chance.randrange(100, 10**6)])),
        lambda: pair.source.delete(f"id = {chance.randrange(20)}"),
        lambda: pair.source.update({"title": f"'{chance.random()}'"}, f"id = {chance.randrange(20)}"),
        lambda: pair.source.optimize.compact_files(),
        lambda: pair.source.checkout_version(chance.choice(pair.source.versions())["version"]).restore(),
        lambda: pair.target.checkout_version(chance.choice(pair.target.versions())["version"]).restore(),
        lambda: lance_late_fetch.maintain(pair.source.uri, keep_versions_for=timedelta(0)),
        lambda: lance_late_fetch.maintain(pair.target.uri, keep_versions_for=timedelta(0)),
        pair.compact_and_purge,
    ]
    pair.is_skipped(**options)
    skipped = 0
    for _ in range(12):
        chance.choice(steps)()
        skipped += pair.is_skipped(**options)
        assert pair.column("title") == pair.column("title", pair.source)
    assert skipped >= 2


def test_table_without_partitions_is_fresh_or_out_of_date(tmp_path):
    pair = Skipping(tmp_path)
    pair.is_skipped()
    assert lance_late_fetch.status(pair.store.uri).all_rows.state is State.UP_TO_DATE
    pair.append(pages([50]))
    found = lance_late_fetch.status(pair.store.uri)
    assert (found.all_rows.state, found.stale_from) == (State.OUT_OF_DATE, [pair.store.uri])
    assert "It is <b>out of date</b>" in render_table(found)
    assert "It is out of date." in CliRunner().invoke(main, ["status", pair.store.uri]).stdout


def test_status_names_the_table_where_the_staleness_starts(tmp_path):
    first, second, third = Days(tmp_path), Days(tmp_path), Days(tmp_path)
    second.source, second.target = first.target, str(tmp_path / "second.lance")
    third.source, third.target = second.target, str(tmp_path / "third.lance")
    first.append(0, 1)
    for days in (first, second, third):
        days.backfill([0, 1])
    first.append(1)
    for days in (first, second, third):
        found = lance_late_fetch.status(third.target)
        assert (found.having(State.OUT_OF_DATE), found.stale_from) == ([{"ds": day(1)}], [days.target])
        printed = CliRunner().invoke(main, ["status", third.target]).stdout
        assert (f"starts in {days.target}." in printed) == (days is not third)
        assert ("staleness starts in" in render_table(found)) == (days is not third)
        assert days.backfill([0, 1]) == [1]
    assert lance_late_fetch.status(third.target).stale_from == []


@pytest.fixture
def task(monkeypatch, tmp_path):
    """Runs a task on what another has returned, and gives its result."""
    launcher, runs = LocalLauncher(query=Sql()), iter(range(100))
    monkeypatch.setattr(LanceSparkJobOperator, "submit", lambda _, __, job, keys: launcher.launch(job, keys))

    def run(source, target, **options):
        run.context = context() | {"outlet_events": OutletEventAccessors()}
        run.context["ti"].run_id = f"run {next(runs)}"
        run.operator = LanceLateFetchSparkOperator(
            task_id=target,
            sources={"t": source},
            target_uri=str(tmp_path / target),
            **{"sql": ALL, "overwrite": True, "skip_unchanged": True, "keep_unchanged": True} | options,
        )
        return run.operator.execute(run.context)

    return run


def test_output_of_a_task_is_its_targets_head_also_if_that_was_up_to_date(task, tmp_path):
    pair = Pair(tmp_path)
    upper = task(pin(pair.source.uri), "upper")
    assert task(upper, "lower")["rows"] == 20
    lance.dataset(tmp_path / "upper").add_columns({"twice": "id * 2"})
    upper = task(pin(pair.source.uri), "upper")
    assert (upper["was_up_to_date"], task.operator.outlets) == (True, [])
    assert report_of(task.context).receipt.was_up_to_date
    assert upper["pin"]["version"] == lance.dataset(tmp_path / "upper").version > upper["target_version"]
    assert not task(upper, "lower", merge_schema=True)["was_up_to_date"]
    assert "twice" in lance.dataset(tmp_path / "lower").schema.names


def test_run_in_which_nothing_differs_lets_the_next_table_be_skipped(task, tmp_path):
    pair = Pair(tmp_path)
    sql = f"{ALL} WHERE id < 10"
    task(task(pin(pair.source.uri), "upper", sql=sql), "lower")
    pair.append(pages([50]))
    upper = task(pin(pair.source.uri), "upper", sql=sql)
    assert (upper["was_up_to_date"], task(upper, "lower")["was_up_to_date"]) == (False, True)


def test_staged_run_that_is_up_to_date_is_skipped_and_gives_no_source(task, tmp_path):
    source = pin(Pair(tmp_path).source.uri)
    task(source, "upper")
    with pytest.raises(AirflowSkipException, match="is up to date"):
        task(source, "upper", staging_uri=str(tmp_path / "staging"))
    with pytest.raises(AirflowFailException, match="was skipped"):
        task(None, "lower")


def test_table_of_the_task_above_is_an_inlet():
    options = {"sql": ALL, "overwrite": True}
    with DAG("dag"):
        upper = LanceLateFetchSparkOperator(
            task_id="upper", sources={"t": "/a.parquet"}, target_uri="/upper.lance", **options
        )
        lower = LanceLateFetchSparkOperator(
            task_id="lower", sources={"t": upper.output}, target_uri="/lower.lance", **options
        )
    assert (lower.inlets, lower.upstream_task_ids) == ([lance_asset("/upper.lance")], {"upper"})
