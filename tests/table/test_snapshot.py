import json
import shutil
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import lance
import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException

from airflow_lance.hooks import LanceHook
from airflow_lance.operators import LanceSnapshotOperator
from tests.support import s3
from tests.support.engine import crawl
from tests.support.tasks import connect, context, lake_connection, late_fetch, pin


@pytest.fixture
def table(tmp_path):
    """Versions 1 to 3, with a tag named "1" on version 2."""
    dataset = crawl(tmp_path / "t")
    for number in (1, 2):
        time.sleep(0.01)
        dataset.delete(f"id = {number}")
    dataset.tags.create("1", 2)
    return dataset


def time_of(table, version):
    return table.versions()[version - 1]["timestamp"].astimezone(UTC) + timedelta(milliseconds=1)


@pytest.mark.parametrize(
    ("choice", "version"),
    [
        ({}, 3),
        ({"version": 1}, 1),
        ({"version": " 1\n"}, 1),
        ({"tag": "1"}, 2),
        ({"version": "None", "tag": ""}, 3),
    ],
)
def test_chosen_version(table, choice, version):
    before = sorted(Path(table.uri).rglob("*"))
    assert pin(table.uri + "/", **choice).items() >= {"uri": table.uri, "version": version}.items()
    assert sorted(Path(table.uri).rglob("*")) == before


def test_asof_means_the_same_in_any_zone(table, monkeypatch):
    moment = time_of(table, 2)
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Shanghai")
        time.tzset()
        spellings = moment, moment.isoformat(), str(moment.replace(tzinfo=None)), str(moment.astimezone())
        versions = [pin(table.uri, asof=spelling)["version"] for spelling in spellings]
    time.tzset()
    assert versions == [2] * 4


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"version": 9}, "no version 9: the latest is 3"),
        ({"version": "v1"}, "whole number"),
        ({"version": 0}, "whole number"),
        ({"tag": "nope"}, "no tag 'nope'. There are: 1"),
        ({"asof": "2001-01-01"}, "no version as of 2001"),
        ({"asof": "yesterday"}, "Give a time such as"),
        ({"version": 1, "tag": "1"}, "at most one"),
    ],
)
def test_bad_choice_fails_at_once(table, choice, message):
    with pytest.raises(AirflowFailException, match=message):
        pin(table.uri, **choice)


def test_missing_table(tmp_path):
    with pytest.raises(AirflowFailException, match="no Lance table at"):
        pin(tmp_path / "nope")


def test_asof_never_gives_an_older_version_for_one_that_was_cleaned(table):
    moment = time_of(table, 3)
    table.delete("id = 3")
    table.cleanup_old_versions(older_than=timedelta(0), error_if_tagged_old_versions=False)
    with pytest.raises(AirflowFailException, match="may have been cleaned away"):
        pin(table.uri, asof=moment)


def test_read_only_source_on_s3(monkeypatch, proxy):
    uri = f"{s3.new_bucket(proxy.upstream)}/t"
    crawl(uri, storage_options=s3.storage_options(proxy.upstream))
    conn_id = connect(monkeypatch, **lake_connection(proxy.endpoint))
    pinned = pin(uri, lance_conn_id=conn_id)
    assert (pinned["version"], pinned["conn_id"]) == (1, conn_id)
    assert "dummy" not in json.dumps(pinned)
    assert {request.method for request in proxy.seen} <= {"GET", "HEAD"}


@pytest.mark.parametrize(
    ("fate", "message"), [("cleaned", "was cleaned away"), ("recreated", "dropped and recreated")]
)
def test_pin_never_gives_other_data(tmp_path, monkeypatch, fate, message):
    table = crawl(tmp_path / "t")
    pinned = pin(table.uri)
    if fate == "cleaned":
        table.delete("id = 1")
        table.cleanup_old_versions(older_than=timedelta(0))
    else:
        shutil.rmtree(table.uri)
        crawl(table.uri)
    spark = connect(monkeypatch, conn_type="spark", host="local[1]")
    with pytest.raises(AirflowFailException, match=message):
        late_fetch(pinned, tmp_path / "out", conn_id=spark).execute(context())


def test_hold_protects_a_version_until_it_ends(tmp_path):
    table = crawl(tmp_path / "t")
    pin(table.uri, hold=timedelta(seconds=1))
    expired = datetime.now(UTC) + timedelta(seconds=1.5)
    table = crawl(table.uri, rows=1, mode="overwrite")
    table.cleanup_old_versions(older_than=timedelta(0))
    assert LanceHook().get_dataset(table.uri, version=1).to_table().num_rows == 20

    time.sleep(max(0, (expired - datetime.now(UTC)).total_seconds()))
    pin(table.uri, hold=timedelta(days=1))
    table.cleanup_old_versions(older_than=timedelta(0))
    assert [version["version"] for version in lance.dataset(table.uri).versions()] == [2]


@pytest.mark.parametrize(
    ("since", "expected"),
    [(1, 1), (" 1 ", 1), ("0", 0), ("Target", "target"), ("None", None), ("pin", 1), ("rendered pin", 1)],
)
def test_since(tmp_path, since, expected):
    earlier = pin(crawl(tmp_path).uri)
    crawl(tmp_path, mode="append")
    found = pin(tmp_path, since={"pin": earlier, "rendered pin": str(earlier)}.get(since, since))
    assert (found["version"], found.get("since")) == (2, expected)
    assert found.get("since_commit_id") == (earlier["commit_id"] if "pin" in str(since) else None)


@pytest.mark.parametrize(
    ("since", "message"),
    [
        ("yesterday", "Give a version"),
        (-1, "Give a version"),
        (2, "later than version 1"),
        ({"uri": "/t", "version": 1}, "a pin of /t"),
    ],
)
def test_since_that_is_wrong(tmp_path, since, message):
    with pytest.raises(AirflowFailException, match=message):
        pin(crawl(tmp_path).uri, since=since)


def test_since_from_a_skipped_task_never_means_every_row(tmp_path):
    with DAG("d"):
        earlier = LanceSnapshotOperator(task_id="earlier", uri=crawl(tmp_path).uri)
        task = LanceSnapshotOperator(task_id="pin", uri=str(tmp_path), since=earlier.output)
    task.since = None
    with pytest.raises(AirflowFailException, match="missing from XCom"):
        task.execute({})


def test_version_from_the_runs_events(tmp_path):
    pins = [pin(crawl(tmp_path, mode="overwrite").uri) for _ in range(4)]
    extras = [
        {"from_trigger": True, "payload": pins[1]},
        pins[0],
        pins[3] | {"commit_id": "of a table that was dropped"},
        pins[2] | {"uri": "/other"},
        {},
        {"from_trigger": True, "payload": 7},
    ]
    events = {"triggering_asset_events": {"asset": [SimpleNamespace(extra=extra) for extra in extras]}}
    task = partial(LanceSnapshotOperator, task_id="pin", uri=f"{tmp_path}/", from_event=True)
    assert [task().execute(events), task().execute({}), task(version=3).execute(events)] == [
        pins[1],
        pins[3],
        pins[2] | {"chosen": True},
    ]


@pytest.mark.parametrize("history", ["kept", "cleaned"])
def test_event_of_a_version_that_a_restore_has_undone(tmp_path, history):
    pins = [pin(crawl(tmp_path, mode=mode).uri, hold=timedelta(days=1)) for mode in ("create", "append")]
    lance.dataset(tmp_path, version=1).restore()
    if history == "cleaned":
        crawl(tmp_path, mode="append").cleanup_old_versions(timedelta(0))

    def pinned(*announced):
        events = {"triggering_asset_events": {"asset": [SimpleNamespace(extra=extra) for extra in announced]}}
        return LanceSnapshotOperator(task_id="pin", uri=str(tmp_path), from_event=True).execute(events)

    with pytest.raises(AirflowFailException, match="undone by a restore"):
        pinned(pins[1])
    assert pinned(*pins) == pins[0]
