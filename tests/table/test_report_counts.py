"""What a run's report says of the rows that were kept, and of a transform's."""

import re
from dataclasses import replace

import pytest
from pydantic import TypeAdapter

from airflow_lance.report.contents import Report, gather, stored_report
from airflow_lance.report.page import render
from lance_late_fetch import verbs
from lance_late_fetch.spec.calls import CallLimits
from lance_late_fetch.spec.measurements import Measurements
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.table.pins import pin_version
from tests.support.keeping import EMBEDS, Pair, pages


@pytest.fixture
def pair(tmp_path):
    return Pair(tmp_path)


def report_of(pair, job):
    """As it comes back from XCom."""
    report = gather(job, Credentials(), pair.publish(job))
    return stored_report(TypeAdapter(Report).dump_python(report, mode="json"))


def measured(fetched_rows, failed_rows=()):
    """What only Spark's driver leaves."""
    return Measurements([], [], [], [], [], [], [], fetched_rows, fetched_rows, 0, 0, list(failed_rows))


def figures(report):
    found = re.findall(r"<b>(\d+)</b>rows? (\w+)</div>", render(report))
    return {name: int(count) for count, name in found}


def test_rows_kept_added_and_removed(pair):
    assert figures(report_of(pair, pair.job(keep_unchanged=False))) == {"added": 20, "removed": 0}
    pair.source.delete("id < 3")
    pair.append(pages([20]))
    report = report_of(pair, pair.job())
    assert figures(report) == {"kept": 17, "added": 1, "removed": 3}
    page = render(replace(report, measurements=measured(fetched_rows=1)))
    steps = re.findall(r"<b>(Query|Fetch)</b>.*?(\d+) rows?", page, re.DOTALL)
    assert steps == [("Query", "18"), ("Fetch", "1")]


def test_run_that_was_up_to_date_shows_no_figures_of_the_one_before(pair):
    first, second = (report_of(pair, pair.job(skip_unchanged=True).by_user(None, "settings")) for _ in "12")
    assert (figures(first)["added"], figures(second)) == (20, {})
    assert "Spark was not needed" in render(second)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (EMBEDS, {"added": 3, "reused": 20}),
        (EMBEDS | {"verb": verbs.Backfill, "partitions": [{"ds": "a"}]}, {"added": 3, "reused": 20}),
        ({"transform": "keeps"}, {"added": 2}),
    ],
    ids=["run", "backfill", "may drop rows"],
)
def test_rows_transformed_reused_and_failed(pair, options, expected):
    options = options | {"keep_unchanged": True, "max_failed_rows": 1}
    pair.run(**options)
    pair.append(pages([20, 21, 22]))
    pair.meter.fail_on(21)
    shown = figures(report_of(pair, pair.job(**options)))
    assert shown == {"kept": 20, "removed": 0, "transformed": 3, "failed": 1, **expected}


def test_columns_that_were_filled_before_count_as_reused(pair):
    pair.add_columns(transform="tags")
    pair.append(pages([20]))
    verb = verbs.AddColumns(
        source=pin_version(pair.source_store),
        transform="tests.models:tags",
        transform_arguments=pair.meter.arguments,
        calls=CallLimits(),
        code_version="1",
        keep_unchanged=True,
    )
    shown = figures(report_of(pair, verb.to_job()))
    assert (shown["transformed"], shown["reused"]) == (1, 20)


def test_failed_rows_stay_text(pair):
    failed = ["url='<script>alert(1)</script>': ValueError: </pre>"]
    page = render(replace(report_of(pair, pair.job()), measurements=measured(20, failed)))
    assert "&lt;script&gt;alert(1)&lt;/script&gt;&#39;: ValueError: &lt;/pre&gt;" in page
    assert "<script>" not in page


def test_delete_shows_the_row_that_it_removed(pair):
    report = report_of(pair, pair.job())
    receipt = replace(report.receipt, operation="delete", rows=0, rows_added=0, rows_removed=1)
    page = render(replace(report, receipt=receipt, measurements=measured(1)))
    assert re.search(r"<b>Commit</b>.*?(\d+ rows? \w+)", page, re.DOTALL)[1] == "1 row removed"
    assert "1 rows" not in page + receipt.summary() + replace(report.receipt, rows=1).summary()
