"""Which grain a table's partitions have, and which are missing."""

import pytest

from lance_late_fetch.spec.timeline import timeline_of


def partitions(texts):
    return [{"t": text} for text in texts.split(", ") if text]


@pytest.mark.parametrize(
    ("given", "grain", "missing"),
    [
        ("2026-01-01", "day", ""),
        ("2026-01-01, 2026-01-03, 2026-01-05", "day", "2026-01-02, 2026-01-04"),
        ("1970-01-01, 2026-01-01, 2026-01-03, 9999-12-31", "day", "2026-01-02"),
        ("20260130, 20260202", "day", "20260131, 20260201"),
        ("2026-01-01 06:00:00, 2026-01-03 06:00:00", "day", "2026-01-02 06:00:00"),
        ("2026-01-05, 2026-01-12, 2026-01-26", "week", "2026-01-19"),
        ("2026-W52, 2027-W01", "week", "2026-W53"),
        ("2025-12-01, 2026-01-01, 2026-03-01", "month", "2026-02-01"),
        ("2026-01-01, 2026-01-15, 2026-02-01, 2026-04-01", "month", "2026-03-01"),
        ("2028-01-31, 2028-03-31", "month", "2028-02-29"),
        ("2026-01-15, 2026-02-15, 2026-04-15", "month", "2026-03-15"),
        ("2025-03-31, 2025-06-30, 2025-12-31", "month", "2025-09-30"),
        ("2026-01-05, 2026-01-19, 2026-02-02, 2026-03-02", "week", "2026-02-16"),
        ("2026-01", "month", ""),
        ("202511, 202601", "month", "202512"),
        ("2025-01-01, 2025-04-01, 2025-10-01", "month", "2025-07-01"),
        ("2026-01-01 23:00:00+00:00, 2026-01-02 01:00:00+00:00", "hour", "2026-01-02 00:00:00+00:00"),
        ("2026-01-01T00, 2026-01-01T06, 2026-01-01T18, 2026-01-02T00", "hour", "2026-01-01T12"),
        ("en, de", None, ""),
        ("123401, 123403", None, ""),
        ("2026-1-1, 2026-1-3", None, ""),
        ("2026-01-01 00:10:00, 2026-01-01 00:30:00", None, ""),
    ],
)
def test_grain_and_gaps(given, grain, missing):
    listed = partitions(given)
    timeline = timeline_of(listed)
    gaps = list(timeline.gaps(listed)) if timeline else []
    assert (timeline and timeline.grain, gaps) == (grain, partitions(missing))
    assert (again := timeline_of(listed + gaps)) == timeline, again


@pytest.mark.parametrize("spelled", [str, "{:02}".format])
def test_day_and_hour_in_two_columns(spelled):
    listed = [{"ds": "2026-01-01", "hour": "22"}, {"ds": "2026-01-02", "hour": spelled(1)}]
    timeline = timeline_of(listed)
    gaps = list(timeline.gaps(listed))
    assert gaps == [{"ds": "2026-01-01", "hour": "23"}, {"ds": "2026-01-02", "hour": spelled(0)}]
    assert timeline.ranges(gaps) == [f"ds=2026-01-01, hour=23 to ds=2026-01-02, hour={spelled(0)}"]


def test_neighbours_are_one_range_and_a_null_is_on_no_timeline():
    listed = [{"t": None}, *partitions("2025-11, 2025-12, 2026-01, 2026-03")]
    assert timeline_of(listed).ranges(listed) == ["t=null", "t=2025-11..2026-01", "t=2026-03"]
