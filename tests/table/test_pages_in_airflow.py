"""From the list of tables to the task that fixes one, without a scheduler."""

import json
import runpy
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import lance
import pyarrow as pa
import pytest
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
from click.testing import CliRunner
from sqlalchemy import event, text

import lance_late_fetch
from airflow_lance.cli import main
from airflow_lance.operators import (
    LanceBackfillOperator,
    LanceDeleteOperator,
    LanceLateFetchSparkOperator,
    LanceMaintenanceOperator,
    LanceSnapshotOperator,
    LanceStatusOperator,
)
from airflow_lance.report import html
from airflow_lance.report.contents import before_a_job
from airflow_lance.report.known_tables import with_authors_hidden
from airflow_lance.report.link import TableLink
from airflow_lance.sensors import LanceRowsSensor
from lance_late_fetch.errors import JobError, TransientError
from lance_late_fetch.spec.receipt import author_label
from tests.support.days import COPY, Days, day, numbers
from tests.support.manual import ROOT
from tests.support.site import Site
from tests.support.without_spark import Filtered
from tests.table.test_backfill import failing_on

PIN = "/dags/d/runs/r/tasks/pin"


@pytest.fixture
def site(tmp_path, monkeypatch):
    return Site(tmp_path, monkeypatch)


@pytest.fixture
def days(tmp_path):
    days = Days(tmp_path)
    days.append(*range(5))
    return days


@pytest.fixture
def pin(site, days):
    """Of a run that has published three days."""
    pin = site.pin(days.source)
    site.backfill(pin, days.target, range(3))
    return pin


def table_link(site, task, **where):
    return site.open(TableLink().get_link(task, ti_key=site.start(task, **where)["ti"]))


def test_late_rows_show_in_the_list_and_the_pages_advice_fixes_them(site, days, pin, caplog):
    assert "None of 2 tables needs a look" in site.open("/tables").text
    days.append(1)
    site.status(days.target)
    listed = site.open("/tables")
    assert f"{days.target} 6 ↻ 1 out of date just now, by d.job" in listed.text
    assert list(listed.links) == [days.target, days.source]
    page = site.table(days.target)
    assert page.cells[1] == ("2 rows, out of date", PIN)
    assert (page.links["d.pin (r)"], page.links["watch.status (r)"]) == (
        PIN,
        "/dags/watch/runs/r/tasks/status",
    )

    assert numbers(site.backfill(pin, days.target, range(3), skip_unchanged=True)["left_out_of_date"]) == [1]
    for told in (caplog.text, site.report().text):
        assert f"Left out of date: ds={day(1)}. The input has changed only after this run's pin" in told
        assert "To compute that, clear the task pin, with its downstream." in told
    assert site.table(days.target).cells[1] == ("2 rows, out of date", PIN)

    site.backfill(site.pin(days.source), days.target, range(3), skip_unchanged=True)
    assert site.table(days.target).cells[1] == ("4 rows", "/dags/d/runs/r/tasks/job?try_number=3")
    assert "None of 2 tables needs a look" in site.open("/tables").text


def overwrite(site, source, target, name="job", dag="d", **options):
    task = LanceLateFetchSparkOperator(
        task_id=name,
        sources={"t": source},
        sql="q",
        parameters={"ds": day(0)},
        target_uri=target,
        overwrite=True,
        **options,
    )
    return site.run(task, dag=dag)


def test_table_that_is_written_as_a_whole_has_a_state_and_a_remedy(site, days):
    overwrite(site, site.pin(days.source), days.target)
    assert site.status(days.target, fail_on="out of date")["up_to_date"] == [{}]
    days.append(0)
    with pytest.raises(AirflowFailException, match=r"Out of date: all rows\.$"):
        site.status(days.target, fail_on="out of date")
    assert f"{days.target} 2 ↻ out of date just now" in site.open("/tables").text
    assert site.table(days.target).links["d.pin (r)"] == PIN


@pytest.mark.parametrize("is_recorded", [False, True])
def test_single_run_with_an_old_pin_stays_out_of_date_and_names_the_task(site, days, caplog, is_recorded):
    def run(pin, **options):
        return overwrite(site, pin, days.target, skip_unchanged=True, **options)

    pin = site.pin(days.source)
    run(pin)
    days.append(0)
    if is_recorded:
        site.backfill(site.pin(days.source, "other"), days.target, [], "other")
    result = run(pin)
    assert (result["left_out_of_date"], lance.dataset(days.target).version) == ([{}], 1)
    for told in (caplog.text, site.report().text):
        assert "Left out of date: all rows. The input has changed only after this run's pin" in told
        assert "To compute that, clear the task pin, with its downstream." in told
        assert "up to date" not in told.lower()
    with pytest.raises(AirflowSkipException, match="Left out of date.*clear the task pin"):
        run(pin, staging_uri=f"{days.target}-staging")

    assert run(site.pin(days.source))["rows"] == 4
    result = run(pin)  # the old pin does not undo that
    assert (result["left_out_of_date"], result["was_up_to_date"], len(days.rows())) == ([], True, 4)


def test_failed_overwrite_shows(site, days):
    pin = site.pin(days.source)
    overwrite(site, pin, days.target)
    site.query = failing_on(0, JobError("Bad row."))
    with pytest.raises(AirflowFailException):
        overwrite(site, pin, days.target, "bad")
    with pytest.raises(AirflowFailException, match="Failed: all rows"):
        site.status(days.target, fail_on="failed")
    assert "failed" in site.open("/tables").text
    assert site.table(days.target).links["d.bad (r)"] == "/dags/d/runs/r/tasks/bad?try_number=1"
    site.query = COPY
    overwrite(site, pin, days.target, "bad")
    assert "None of 2 tables needs a look" in site.open("/tables").text


def test_staleness_leads_up_to_where_it_starts_and_then_down(site, days, tmp_path):
    tables = {"c": days.target, "b": str(tmp_path / "b.lance"), "a": str(tmp_path / "a.lance")}
    sources = dict(zip(tables, [days.source, *tables.values()], strict=False))

    def run(dag):
        site.backfill(site.pin(sources[dag], dag), tables[dag], [0, 1], dag, skip_unchanged=True)

    for dag in tables:
        run(dag)
    days.append(1)
    for dag, uri in tables.items():
        assert site.status(uri, f"watch {dag}")["stale_from"] == [days.target]
    for dag, uri in tables.items():
        listed = site.open("/tables")
        assert next(iter(listed.links)) == uri
        if dag != "a":
            assert site.table(tables["a"]).cells[1][1] == listed.links[uri]
        assert site.table(uri).cells[1][1] == f"/dags/{dag}/runs/r/tasks/pin"
        run(dag)
    assert "None of 4 tables needs a look" in site.open("/tables").text


def test_look_from_further_down_marks_the_start_but_names_no_hidden_table(site, days, tmp_path):
    secret, middle = str(tmp_path / "secret.lance"), str(tmp_path / "middle.lance")
    site.backfill(site.pin(days.source, "secret"), secret, [0], "secret")
    site.backfill(site.pin(secret, "secret", "2"), middle, [0], "secret", "2")
    site.backfill(site.pin(middle), days.target, [0])
    days.append(0)
    site.status(days.target, "d")
    assert f"{secret} 2 ↻ out of date" in site.open("/tables").text
    assert "a look at a table further down has found this one out of date" in site.table(secret).text
    page = site.table(days.target, "d")
    assert "in a table that no DAG which you may see has recorded" in page.text
    assert "secret" not in page.html + site.open("/tables", "d").html


def test_source_that_is_a_tasks_output_leads_to_the_pin_above_that_task(site, days, tmp_path):
    upper = overwrite(site, site.pin(days.source), days.target, "upper")
    overwrite(site, upper, lower := str(tmp_path / "lower.lance"), "lower")
    days.append(0)
    overwrite(site, site.pin(days.source, "other"), days.target, dag="other")
    site.status(lower)
    assert "Clear d.pin (r) with its downstream" in site.table(lower).text


def test_pin_that_a_clear_would_not_renew_leads_to_a_new_run(site, days):
    site.backfill(site.pin(days.source, version=1), days.target, [0])
    sensed = site.run(LanceRowsSensor(task_id="wait", uri=days.source), run="later")
    site.backfill(sensed, days.target, [1], run="later")
    days.append(0, 1)
    site.status(days.target)
    page = site.table(days.target)
    assert [address for _, address in page.cells] == ["#out-of-date", "/dags/d/runs/later/tasks/wait"]
    assert f"ds={day(0)}: A clear would read the old rows, because pin pins a given version" in page.text


def test_deleted_run_gets_no_link(site, days, pin):
    days.append(1)
    site.run(LanceStatusOperator(task_id="status", uri=days.target), run="other")
    site.delete_run("r")
    page = site.table(days.target)
    assert "/runs/r/" not in page.html
    assert "Its run has been deleted. Start a new run of d that covers it." in page.text
    assert (site.report().status, list(site.report().links)) == (404, ["Open the DAG"])


def test_missing_empty_and_edited_days_say_what_to_do(site, days, pin):
    site.backfill(pin, days.target, [4, 5], run="more")
    lance.dataset(days.target).delete("n IN (0, 2)")
    days.append(1)
    site.status(days.target)
    page = site.table(days.target)
    assert page.cells == [
        ("1 row, edited", "#edited"),
        ("1 row, out of date, edited", "#edited"),
        ("2 rows", "/dags/d/runs/r/tasks/job?try_number=1"),
        ("0 rows, missing", "#missing"),
        ("2 rows", "/dags/d/runs/more/tasks/job?try_number=1"),
        ("0 rows, empty", "#empty"),
    ]
    assert all(f'id="{name}"' in page.html for name in ("edited", "missing", "empty"))
    assert "Computing it again undoes the edit" in page.text
    assert "LanceTakedownOperator" in page.text
    assert page.links["d"] == "/dags/d"
    assert "No rows" in site.open(page.links["The run's report"]).text


def test_backfill_that_fails_shows_what_it_changed_and_did_not_reach(site, days, pin, caplog):
    site.query = failing_on(1, JobError("Bad row."))
    with pytest.raises(AirflowFailException):
        site.backfill(pin, days.target, range(5), run="bad")
    assert f"Failed: ds={day(1)}: Bad row. The backfill stopped there" in caplog.text
    report = site.report(run="bad").text
    for told in (report, caplog.text):
        assert f"has published ds={day(0)} with 2 rows, as version 4. Added 2 rows and removed 2" in told
        assert f"It stopped at ds={day(1)}. It did not reach ds={day(2)}..{day(4)}." in told
    assert f"ds={day(1)} failed ds={day(2)}..{day(4)} not reached" in report
    task = "/dags/d/runs/bad/tasks/job?try_number=1"
    assert site.table(days.target).cells[1:] == [
        ("2 rows, failed", task),
        ("2 rows, not reached", task),
        *[("0 rows, not reached", task)] * 2,
    ]
    site.query = COPY
    site.backfill(pin, days.target, [1], run="one day")
    titles = [title for title, _ in site.table(days.target).cells]
    assert titles == [*["2 rows"] * 3, *["0 rows, missing"] * 2]


def test_backfill_that_fails_before_its_table_exists(site, days):
    site.query = failing_on(0, JobError("Bad row."))
    with pytest.raises(AirflowFailException):
        site.backfill(site.pin(days.source), days.target, range(3))
    assert f"ds={day(0)} failed ds={day(1)}..{day(2)} not reached" in site.report().text


def test_report_and_last_log_line_cover_the_whole_backfill(site, days, caplog):
    pin = site.pin(days.source)
    site.backfill(pin, days.target, [3, 4, 5])
    said = f"Published 3 partitions with 4 rows to {days.target} as versions 1 to 3"
    assert caplog.messages[-1].startswith(said)
    assert "the table has 4." in caplog.messages[-1]
    report = site.report()
    assert (said in report.text, "4 rows added" in report.text, report.html.count("<svg")) == (True, True, 2)
    assert report.html.count('class="badge slowest"') == 1

    assert site.backfill(pin, days.target, [3, 4, 5], skip_unchanged=True)["total_rows"] == 4
    for told in (caplog.messages[-1], site.report().text):
        assert (
            f"Published nothing to {days.target}: every partition was skipped. The table has 4 rows." in told
        )


def test_status_returns_partitions_that_a_backfill_takes(site, days, pin):
    site.backfill(pin, days.target, [4], run="more")
    for missing in ([3], []):
        found = site.status(days.target)
        assert (
            numbers(site.backfill(pin, days.target, [], partitions=found["missing"])["published"]) == missing
        )
    assert {state: numbers(each) for state, each in found.items() if each} == {"up_to_date": [0, 1, 2, 3, 4]}
    assert LanceStatusOperator(task_id="status", uri="t").multiple_outputs


@pytest.mark.parametrize("fail_on", ["out of date", ["Missing", "OUT_OF_DATE"], "failed, out-of-date"])
def test_fail_on_fails_after_the_page_is_recorded(site, days, pin, fail_on, caplog):
    site.status(days.target, fail_on=fail_on)
    days.append(1)
    with pytest.raises(AirflowFailException, match=f"needs a look. Out of date: ds={day(1)}.$"):
        site.status(days.target, fail_on=fail_on)
    assert "Failed: " in caplog.text
    assert "1 out of date" in site.open("/tables").text


def test_fail_on_in_the_command_and_the_library(days):
    days.backfill([0, 2])
    done = CliRunner().invoke(main, ["status", days.target, "--fail-on", "missing", "--json"])
    assert (done.exit_code, numbers(json.loads(done.stdout)["missing"])) == (1, [1])
    assert CliRunner().invoke(main, ["status", days.target, "--fail-on", "edited"]).exit_code == 0
    with pytest.raises(JobError, match="Missing"):
        lance_late_fetch.status(days.target, fail_on="missing")
    with pytest.raises(ValueError, match="fail_on is 'stale'. Give one of failed, not reached, out of date,"):
        LanceStatusOperator(task_id="status", uri="t", fail_on=["stale"])


def test_source_whose_connection_is_gone_is_unchecked(site, days, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_OLD", '{"conn_type": "lance"}')
    site.backfill(site.pin(days.source, lance_conn_id="old"), days.target, [0])
    monkeypatch.delenv("AIRFLOW_CONN_OLD")
    assert numbers(site.status(days.target)["unchecked"]) == [0]


def test_snapshot_and_maintenance_link_to_their_table_and_maintenance_records_it(site, days, pin):
    days.append(1)
    task = LanceMaintenanceOperator(task_id="maintain", uri=days.target)
    site.run(task)
    assert "1 out of date" in table_link(site, task).text
    source = table_link(site, LanceSnapshotOperator(task_id="pin", uri=days.source))
    assert f"Read to make {days.target} ↻ 1 out of date" in source.text
    assert site.open(source.links[days.target]).links[days.source].startswith("/lance/table?key=")


def test_page_that_is_not_fresh_says_how_to_refresh_it(site, days, pin, monkeypatch):
    assert '<p class="soft" id="refresh">' in site.table(days.target).html
    days.append(1)
    site.pin(days.source, run="next")
    assert "before a source's last change" in site.open("/tables").text
    page = site.table(days.target)
    assert (
        f"Since then, {days.source} has reached version 2. To refresh this page, run a task such as"
        in page.text
    )
    site.status(days.target)
    later = datetime.now(UTC) + timedelta(days=3)
    monkeypatch.setattr(html, "datetime", type("Later", (datetime,), {"now": lambda _: later}))
    page = site.table(days.target)
    assert '<p class="advice" id="refresh">' in page.html
    assert "Recorded 3 days ago" in page.text
    assert "To refresh this page, clear watch.status (r)." in page.text


def test_page_stays_while_its_only_task_runs_again(site, days):
    task = LanceStatusOperator(task_id="status", uri=f"{{{{ {days.source!r} }}}}")
    site.run(task)
    again = LanceStatusOperator(task_id="status", uri="{{ 'the same' }}")
    assert days.source in table_link(site, again).text
    assert list(site.open("/tables").links) == [days.source]


def test_link_never_opens_another_runs_table(site, days, pin):
    def job(target):
        options = {"sql": "q", "parameters": {"ds": day(0)}, "overwrite": True}
        return LanceLateFetchSparkOperator(task_id="job", sources={"t": pin}, target_uri=target, **options)

    def link_of(task, run, map_index=-1):
        never_run = type("Key", (), {"dag_id": "d", "task_id": "job", "run_id": run, "map_index": map_index})
        return site.open(TableLink().get_link(task, ti_key=never_run))

    for number in (0, 1):
        site.run(job(f"{days.target}{{{{ {number} }}}}"), run="mapped", map_index=number)
    templated = job("{{ params.target }}")
    for number in (0, 1):
        assert f"<h1>{days.target}{number}</h1>" in link_of(templated, "mapped", number).html
    assert len(site.open("/tables").links) == 4
    assert link_of(templated, "its pin has failed").status == 404
    assert f"<h1>{days.target}</h1>" in link_of(job(days.target + "/"), "its pin has failed").html


def test_viewer_of_one_dag_sees_nothing_of_the_others_tables(site, days, pin, tmp_path):
    (private := Days(tmp_path / "secret-folder")).append(3)
    site.backfill(site.pin(private.source, "secret-dag"), private.target, [3], "secret-dag")
    site.backfill(site.pin(private.source, "secret-dag", "2"), days.target, [3], "secret-dag", "2")
    site.backfill(pin, f"{private.target}-below", [0], "secret-dag", "3")
    private.append(3)
    site.status(days.target, dag="d")
    assert all("secret" in site.table(uri).html for uri in (days.source, days.target))

    listed = site.open("/tables", "d")
    assert list(listed.links) == [days.target, days.source]
    pages = [listed, *(site.table(uri, "d") for uri in listed.links)]
    assert [page.text for page in pages if "secret" in page.html] == []
    assert "That is up to a DAG that you may not see" in pages[1].text
    assert site.open(site.open("/tables").links[private.target], "d").status == 404
    for page in ("table", "report"):
        assert site.open(f"/{page}?dag_id=secret-dag&run_id=r&task_id=job", "d").status == 403


def test_list_takes_as_many_queries_for_any_number_of_tables(site, days):
    statements = []
    event.listen(site.engine, "before_cursor_execute", lambda *arguments: statements.append(arguments[2:4]))
    counts = []
    for number in range(3):
        site.backfill(site.pin(days.source, f"d{number}"), f"{days.target}{number}", [0], f"d{number}")
        statements.clear()
        assert len(site.open("/tables").links) == 2 + number
        counts.append(len(statements))
    assert len(set(counts)) == 1
    with site.engine.connect() as database:
        plan = database.exec_driver_sql(f"EXPLAIN QUERY PLAN {statements[-1][0]}", statements[-1][1]).all()
    assert "COVERING INDEX idx_xcom_key" in str(plan)


def test_pages_and_reports_that_release_0_3_0_has_kept_open(site):
    """That release has made the fixture on Spark, by a backfill, a single run, and a backfill that failed."""
    kept_by_task = json.loads((Path(__file__).parent / "fixtures/xcoms-0.3.0.json").read_text())
    for name, xcoms in kept_by_task.items():
        instance = site.start(EmptyOperator(task_id=name))["ti"]
        for key, value in xcoms.items():
            site.set_xcom(key, value, instance)
    assert "Published 2 partitions with 4 rows to /tmp/lake/best.lance" in site.report("backfill").text
    assert f"Published: ds={day(0)}..{day(1)}." in site.report("backfill").text
    assert "2 rows added 0 rows removed 6 rows in the table" in site.report("day").text
    assert "min_rows: the result has 2 rows" in site.report("failed").text
    page = site.open(site.report("failed").links["The table"])
    titles = [title for title, _ in page.cells]
    assert titles == ["2 rows", "2 rows, out of date", "0 rows, missing", "2 rows", "0 rows, failed"]
    assert "In the run d r, clear the task that pinned its source" in page.text


def test_edited_xcom_costs_the_list_only_its_own_table(site, days, pin):
    with site.engine.begin() as database:
        database.execute(text("UPDATE xcom SET value = '[1]' WHERE task_id = 'pin'"))
    assert list(site.open("/tables").links) == [days.target]


@pytest.mark.parametrize(
    "wrong", [f"map_index={10**30}", "map_index=x", "run_id=%00", f"try_number={10**30}"]
)
@pytest.mark.parametrize("page", ["table", "report"])
def test_wrong_address_is_not_found(site, page, wrong):
    assert site.open(f"/{page}?dag_id=d&run_id=r&task_id=job&{wrong}").status == 404


def test_failed_pin_has_its_line(site, tmp_path, caplog):
    with pytest.raises(AirflowFailException):
        site.pin(str(tmp_path / "nothing"))
    assert caplog.messages[-1].startswith("Failed: There is no Lance table at")


def test_mapped_delete_is_rendered_and_its_failure_has_a_report(site, days):
    with DAG("d"):
        mapped = LanceDeleteOperator.partial(task_id="job", where="{{ 1 / 0 }}").expand(uri=[days.source])
    with pytest.raises(TransientError, match="The template in where has failed"):
        site.start(mapped, map_index=0)
    assert "ZeroDivisionError" in site.open("/report?dag_id=d&run_id=r&task_id=job&map_index=0").text


def test_example_dag_fails_for_the_table_that_has_a_gap(site, days, tmp_path, monkeypatch):
    monkeypatch.setenv("LANCE_EXAMPLE_ROOT", str(tmp_path))
    example = runpy.run_path(ROOT / "dags/lance_status.py")["dag"]
    days.backfill([0, 1], target=str(tmp_path / "best.lance"))
    days.backfill([0, 2], target=str(tmp_path / "first_seen.lance"))
    assert numbers(site.run(example.get_task("best"))["up_to_date"]) == [0, 1]
    with pytest.raises(AirflowFailException, match=f"Missing: ds={day(1)}"):
        site.run(example.get_task("first_seen"))


def test_one_new_pin_of_two_undoes_no_later_run(site, days, tmp_path, caplog):
    other = Days(tmp_path / "other")
    other.append(0, 1)
    site.query = Filtered(lambda t, u: pa.concat_tables([t, u]), t="`ds` = :ds", u="`ds` = :ds")

    def pin_other(run, **options):
        return site.run(LanceSnapshotOperator(task_id="pin_u", uri=other.source, **options), run=run)

    def job(t, u, run, numbers):
        partitions = [{"ds": day(number)} for number in numbers]
        options = {"sql": ":ds", "partitions": partitions, "target_uri": days.target, "skip_unchanged": True}
        return site.run(LanceBackfillOperator(task_id="job", sources={"t": t, "u": u}, **options), run=run)

    old = site.pin(days.source)
    job(old, pin_other("r"), "r", [0, 1])
    days.append(1)
    job(site.pin(days.source, run="later"), pin_other("later"), "later", [1])
    other.append(0, 1)
    site.status(days.target)
    assert site.table(days.target).links["d r"] == "/dags/d/runs/r"
    result = job(old, pin_other("r"), "r", [0, 1])
    assert (numbers(result["published"]), numbers(result["left_out_of_date"])) == ([0], [1])
    assert numbers(job(site.pin(days.source), pin_other("r"), "r", [0, 1])["published"]) == [1]

    fixed = pin_other("r", version=2)
    other.append(0)
    job(site.pin(days.source), fixed, "r", [0])
    assert "No clear shows a change after the version that pin_u is given" in caplog.text


def test_old_pin_undoes_no_later_run_after_a_cleanup(site, days):
    old = site.pin(days.source, hold=timedelta(days=1))
    days.append(0)
    site.backfill(site.pin(days.source, run="later"), days.target, [0], run="later", skip_unchanged=True)
    lance.dataset(days.source).optimize.compact_files()
    days.append(3)
    lance.dataset(days.source).cleanup_old_versions(
        timedelta(0), retain_versions=1, error_if_tagged_old_versions=False
    )
    result = site.backfill(old, days.target, [0], skip_unchanged=True)
    assert (result["published"], len(days.rows())) == ([], 4)


def test_failed_task_shows_if_no_partition_does_also_after_maintenance(site, days, pin):
    with pytest.raises(AirflowFailException):
        site.run(LanceDeleteOperator(task_id="bad", uri=days.target, where="true"))
    site.run(LanceMaintenanceOperator(task_id="tidy", uri=days.target))
    assert "last task failed" in site.open("/tables").text
    assert site.table(days.target).links["d.bad (r)"] == "/dags/d/runs/r/tasks/bad"


def test_table_that_a_status_task_cannot_open_needs_a_look(site, days, pin):
    shutil.rmtree(days.target)
    for uri in (days.target, f"{days.target}-misspelt"):
        with pytest.raises((AirflowFailException, TransientError)):
            site.status(uri)
        assert "last task failed" in site.table(uri).text


def test_status_by_other_columns_leaves_the_page_its_partitions(site, days, pin):
    days.append(1)
    assert site.status(days.target, by=["v"])["out_of_date"] == []
    assert "1 out of date" in site.open("/tables").text


def test_backfill_takes_what_there_is_to_compute(site, days, pin, caplog):
    site.backfill(pin, days.target, [4], run="last")
    days.append(1)
    status = site.status(days.target)
    assert numbers(status["to_compute"]) == [1, 3]
    with pytest.raises(AirflowFailException, match="Give one of those lists"):
        site.backfill(pin, days.target, [], run="whole", partitions=status)
    site.query = failing_on(1, JobError("Bad row."))
    with pytest.raises(AirflowFailException):
        site.backfill(site.pin(days.source), days.target, [], partitions=status["to_compute"])
    assert f"It did not reach ds={day(3)}" in caplog.text
    with pytest.raises(AirflowFailException, match=f"Not reached: ds={day(3)}"):
        site.status(days.target, fail_on="not reached")


def test_report_names_no_hidden_dag(site, days):
    overwrite(site, site.pin(days.source, "secret.one"), days.target, dag="secret.one", skip_unchanged=True)
    overwrite(site, site.pin(days.source), days.target, skip_unchanged=True)
    address = "/report?dag_id=d&run_id=r&task_id=job"
    assert ("secret" in site.open(address).html, "secret" in site.open(address, "d").html) == (True, False)
    error = f"Superseded: {author_label({'dag_id': 'secret.one', 'task_id': 'job', 'run_id': 'r'}, 1)}, and d.job r try 2."
    report = with_authors_hidden(before_a_job("t", JobError(error), may_have_launched=False), "d".__eq__)
    assert report.error == "Superseded: a DAG that you may not see, and d.job r try 2."
