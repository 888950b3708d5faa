"""What release 0.2.0 has stored is read, and its series go on. tests/support/release_0_2_0.py made the archive."""

import json
from datetime import timedelta

import lance
import pyarrow as pa
import pytest

from airflow_lance.report.contents import stored_report
from airflow_lance.report.page import render
from airflow_lance.triggers import state_key
from lance_late_fetch.commit.receipt_log import Outcome, ReceiptLog
from lance_late_fetch.errors import Superseded
from lance_late_fetch.maintenance import maintain
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.table.pins import open_pinned
from lance_late_fetch.table.store import Store
from tests.support.fixtures import FIXTURES, unpacked
from tests.support.runs import copy
from tests.support.series import Series

QUERY = {"sql": "SELECT * FROM t WHERE id >= :low", "parameters": {"low": 0}}


@pytest.fixture
def lake(tmp_path):
    unpacked("release-0.2.0", tmp_path)
    for file in tmp_path.rglob("*.json"):
        file.write_text(file.read_text().replace('"/lake', f'"{tmp_path}'))
    return tmp_path


def at(lake, name):
    return Store.at(str(lake / name))


@pytest.mark.parametrize(
    ("source", "target"), [("crawl", "increments"), ("crawl", "rebuilt"), ("idle", "cleaned")]
)
def test_series_goes_on_without_being_taken_over(lake, source, target):
    series = Series(lake)
    series.source, series.target = at(lake, source), at(lake, target)
    for first in (8, 10):
        lance.write_dataset(
            pa.table({"id": [first, first + 1], "ds": ["a", "b"], "html": ["page"] * 2}),
            series.source.uri,
            mode="append",
        )
        assert series.increment(**QUERY).rows == 2
    assert series.ids() == list(range(12))


def test_receipts_are_read_whole(lake):
    stored = [json.loads(file.read_text()) for file in sorted(lake.glob("days/_airflow_lance/receipts/*"))]
    log = ReceiptLog(at(lake, "days"))
    assert [entry.receipt.operation for entry in log.entries()] == ["replace_partition"] * 2 + ["add_columns"]
    for entry, data in zip(log.entries(), stored, strict=True):
        assert log.settle(entry).outcome is Outcome.COMMITTED
        internal = ("format", "after_version", "witness", "footprint")
        assert entry.receipt.to_json().items() >= {k: v for k, v in data.items() if k not in internal}.items()


def test_pin_and_hold_outlast_maintenance(lake):
    pin, crawl = Pin.from_json(json.loads((lake / "pin.json").read_text())), at(lake, "crawl")
    assert (
        maintain(crawl, compaction={}, update_indexes=False, keep_versions_for=timedelta(0)).holds_dropped
        == 0
    )
    assert open_pinned(pin, crawl).to_table()["id"].to_pylist() == [0, 1, 2, 3]
    with pytest.raises(Superseded, match="from version 2"):
        copy(pin, at(lake, "rebuilt"), partition={})


def test_report_and_watcher_state_in_airflow():
    receipt = json.loads((FIXTURES / "receipt_format_1.json").read_text())
    report = {key: receipt[key] for key in ("run", "try_number", "started_at", "target_uri", "sources")}
    report |= {"query": "SELECT 1", "transform": None, "parameters": {}, "error": None, "measurements": None}
    assert "ds=2026-01-02" in render(stored_report(report | {"receipt": receipt}))
    assert state_key("lance_seen", "s3://lake/t") == "lance_seen:a10eba5534829c75"
