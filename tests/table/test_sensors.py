"""Sensors and triggers on real tables. test_native.py runs them in Airflow's triggerer."""

import asyncio
import shutil
from datetime import date, timedelta

import lance
import pyarrow as pa
import pytest
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException, TaskDeferred

from airflow_lance.assets import watched_lance_asset
from airflow_lance.operators import LanceSnapshotOperator
from airflow_lance.sensors import LanceRowsSensor, LanceVersionSensor
from tests.support import s3
from tests.support.engine import crawl
from tests.support.fixtures import unpacked
from tests.support.tasks import connect, context, lake_connection


def pin(uri, **options):
    """As a snapshot task in the sensor's place gives it."""
    return LanceSnapshotOperator(task_id="pin", uri=str(uri), **options).execute(context())


def repack(table):
    table.optimize.compact_files(max_data_files_per_fragment=1, scope="repack_columns")


NO_CHANGE = {
    "compaction": lambda table: table.optimize.compact_files(),
    "repack": repack,
    "index": lambda table: table.create_scalar_index("id", "BTREE"),
    "metadata": lambda table: table.update_metadata({"owner": "crawler"}),
    "config": lambda table: table.update_config({"a": "b"}),
    "null column": lambda table: table.add_columns(pa.field("new", pa.int8())),
    "dropped column": lambda table: table.drop_columns(["twice"]),
    "empty append": lambda table: table.insert(table.schema.empty_table()),
    "delete of nothing": lambda table: table.delete("id < 0"),
    "restore of the same rows": lambda table: table.restore(),
}
CHANGE = {
    "append": lambda table: table.insert(table.head(1)),
    "delete": lambda table: table.delete("id = 1"),
    "update": lambda table: table.update({"score": "2.0"}, "id = 1"),
    "filled column": lambda table: table.add_columns({"next": "id + 1"}),
    "overwrite": lambda table: lance.write_dataset(table.head(1), table.uri, mode="overwrite"),
    "recreation": lambda table: (shutil.rmtree(table.uri), crawl(table.uri)),
}


@pytest.fixture
def table(tmp_path):
    dataset = crawl(tmp_path / "t", max_rows_per_file=5)
    dataset.add_columns({"twice": "id * 2"})
    return dataset


def poked(sensor, shared=None):
    result = sensor.poke(shared or context())
    return result.xcom_value if result else None


def rebuilt(trigger):
    return type(trigger)(**trigger.serialize()[1])


def deferred(sensor):
    with pytest.raises(TaskDeferred) as deferral:
        sensor.execute(context())
    assert deferral.value.timeout == timedelta(seconds=sensor.timeout)
    return rebuilt(deferral.value.trigger)


def first_event(trigger):
    return asyncio.run(asyncio.wait_for(anext(trigger.run()), 60)).payload


@pytest.mark.parametrize("what", [*NO_CHANGE, *CHANGE])
def test_only_a_change_of_rows_is_a_new_version(table, what):
    before = pin(table.uri)
    (NO_CHANGE | CHANGE)[what](table)
    assert pin(table.uri) != before or what == "empty append"
    found = poked(LanceVersionSensor(task_id="s", uri=table.uri, after=before))
    assert found == (pin(table.uri) if what in CHANGE else None)


def test_change_behind_a_compaction_and_a_cleanup_is_seen(table):
    before = pin(table.uri)
    table.delete("id = 1")
    table.optimize.compact_files()
    table.cleanup_old_versions(timedelta(0))
    assert poked(LanceVersionSensor(task_id="s", uri=table.uri, after=before))


def test_rescheduled_sensor_remembers_its_first_look(table):
    shared = context()
    assert not poked(LanceVersionSensor(task_id="s", uri=table.uri), shared)
    table.delete("id = 1")
    assert poked(LanceVersionSensor(task_id="s", uri=table.uri), shared)["version"] == table.version


def test_version_that_has_yet_to_come(table):
    sensor = LanceVersionSensor(task_id="s", uri=table.uri, after=" 3 ")
    for n in (1, 2):
        assert not poked(sensor)
        table.delete(f"id = {n}")
    assert poked(sensor)["version"] == 4


@pytest.mark.parametrize(
    ("options", "is_there"),
    [
        ({"partition": {"DS": "a"}}, True),
        ({"partition": {"ds": "a' OR 'x' = 'x"}}, False),
        ({"partition": {"ds": "a", "id": "3"}}, False),
        ({"partition": {"ds": "a"}, "min_rows": "10"}, True),
        ({"partition": {"ds": "a"}, "min_rows": 11}, False),
        ({"partition": {"ds": "a"}, "filter": "id > 18"}, False),
        ({"filter": "id > 18;"}, True),
        ({}, True),
    ],
    ids=str,
)
def test_rows_sensor(table, options, is_there):
    table.create_scalar_index("id", "BTREE")
    assert poked(LanceRowsSensor(task_id="s", uri=table.uri, **options)) == (
        pin(table.uri) if is_there else None
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition": {"day": "a"}}, "no column 'day'"),
        ({"partition": {"id": "a"}}, "no value of partition column"),
        ({"partition": {"ds": "None"}}, "no logical date"),
        ({"filter": "day = 1"}, "cannot apply the filter"),
        ({"filter": "id = = 1"}, "cannot apply the filter"),
        ({"filter": "id + 1"}, "cannot apply the filter"),
        ({"filter": " "}, "Give a condition"),
        ({"min_rows": "many"}, "whole number"),
        ({"after": "yesterday"}, "Give a version"),
        ({"after": {"uri": "/other", "version": 1}}, "a pin of /other"),
    ],
    ids=str,
)
def test_mistake_fails_at_once(table, options, message):
    kind = LanceVersionSensor if "after" in options else LanceRowsSensor
    with pytest.raises(AirflowFailException, match=message):
        kind(task_id="s", uri=table.uri, **options).execute(context())
    with pytest.raises(AirflowSkipException):
        kind(task_id="s", uri=table.uri, soft_fail=True, deferrable=True, **options).execute(context())


def test_deferred_sensor_outlasts_a_missing_table_and_an_outage(proxy, proxied, monkeypatch):
    conn_id = connect(monkeypatch, **lake_connection(proxy.endpoint, client_max_retries="0"))
    sensor = LanceRowsSensor(
        task_id="s",
        uri=proxied.uri,
        lance_conn_id=conn_id,
        partition={"day": date(2026, 1, 3)},
        deferrable=True,
        poke_interval=0.01,
    )
    trigger = deferred(sensor)
    assert s3.SECRET_KEY not in str(trigger.serialize())
    lance.write_dataset(
        pa.table({"day": [date(2026, 1, 3)]}), proxied.uri, storage_options=proxied.storage_options
    )
    refusals = iter([503] * 8)
    proxy.rule = lambda request: setattr(request, "refuse", next(refusals, None))
    assert sensor.execute_complete(context(), first_event(trigger)) == pin(proxied.uri, lance_conn_id=conn_id)
    assert next(refusals, None) is None


def test_mistake_that_only_the_trigger_can_see(tmp_path):
    sensor = LanceRowsSensor(task_id="s", uri=str(tmp_path), partition={"day": "a"}, deferrable=True)
    trigger = deferred(sensor)
    crawl(tmp_path)
    with pytest.raises(AirflowFailException, match="no column 'day'"):
        sensor.execute_complete(context(), first_event(trigger))


class AssetState(dict):
    def __bool__(self):
        return True

    async def aget(self, key):
        return self.get(key)

    async def aset(self, key, value):
        self[key] = value


def test_watcher_fires_once_for_each_change_also_over_restarts(table):
    state = AssetState()

    async def events_of_a_triggerer():
        trigger = rebuilt(watched_lance_asset(table.uri, poll_interval=0.01).watchers[0].trigger)
        trigger.asset_state_store, events = state, []

        async def collect():
            async for event in trigger.run():
                events.append(event.payload["version"])

        task = asyncio.create_task(collect())
        while [seen["version"] for seen in state.values()] != [table.version] and not task.done():
            await asyncio.sleep(0.01)
        task.cancel()
        return events

    assert asyncio.run(events_of_a_triggerer()) == [2]
    table.optimize.compact_files()
    assert asyncio.run(events_of_a_triggerer()) == []
    table.delete("id = 1")
    table.update_metadata({"a": "b"})
    assert asyncio.run(events_of_a_triggerer()) == [table.version]


def test_rows_sensor_trusts_no_index(tmp_path):
    uri = str(unpacked("pylance-10.0.0", tmp_path))
    assert poked(LanceRowsSensor(task_id="s", uri=uri, filter="ds = 'd1'", min_rows=42))
