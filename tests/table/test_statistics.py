"""What is kept of data files never hides a row."""

import random
from datetime import UTC, date, datetime

import lance
import pyarrow as pa
import pytest

from lance_late_fetch.reading.conditions import conditions_in
from lance_late_fetch.reading.statistics import Statistics
from lance_late_fetch.table.fragments import fragments_of
from lance_late_fetch.table.store import Store
from tests.support.runs import ROWS, data, published, writers

#: Type → some values, and how each is written in a filter.
COLUMNS = {
    pa.string(): (
        ["", "a", "a'b", "b, 'c", "é", "😀", "true", "7"],
        lambda v: "'" + v.replace("'", "''") + "'",
    ),
    pa.int8(): ([-100, -1, 0, 7], str),
    pa.uint64(): ([0, 7, 2**62], str),
    pa.bool_(): ([False, True], lambda v: str(v).lower()),
    pa.date32(): ([date(1969, 12, 31), date(2026, 1, 1), date(2026, 1, 2)], "date '{}'".format),
    pa.timestamp("ms", "UTC"): (
        [datetime(2026, 1, 1, 0, 0, 0, 1000 * n, tzinfo=UTC) for n in range(3)],
        lambda v: f"timestamp(3) '{v.replace(tzinfo=None)}'",
    ),
}


def candidates(statistics, dataset, text):
    found = statistics.of(Store.at(dataset.uri)).candidates(
        dataset, fragments_of(dataset), conditions_in([text])
    )
    return {fragment.id for fragment in found}


@pytest.mark.parametrize("kind", COLUMNS, ids=str)
def test_fragment_is_left_out_only_if_lance_finds_no_row_there(tmp_path, kind):
    (values, literal), chance, left_out = COLUMNS[kind], random.Random(0), 0
    column = pa.array(chance.choices([*values, None], k=40), kind)
    dataset = lance.write_dataset(pa.table({"a 'b": column}), tmp_path, max_rows_per_file=2)
    statistics = Statistics(None, ["a 'b"])
    filters = [
        f"{operator} {literal(value)}" for operator in ("=", "<", "<=", ">", ">=", "!=") for value in values
    ]
    filters += [f"IN ({', '.join(map(literal, chance.sample(values, 2)))})" for _ in range(5)]
    for text in (f"`a 'b` {each}" for each in filters):
        addresses = dataset.to_table([], text, with_row_address=True)[0].to_pylist()
        assert candidates(statistics, dataset, text) >= {address >> 32 for address in addresses}, text
        left_out += 20 - len(candidates(statistics, dataset, text))
    assert left_out > 20


def test_what_is_kept_outlasts_a_restore_and_not_a_new_file(tmp_path):
    store, wanted = Store.at(str(tmp_path)), "`ds` = '2026-01-09'"
    days = [f"2026-01-0{n // 2 % 9 + 1}" for n in range(1, 19)]
    dataset = lance.write_dataset(pa.table({"id": range(18), "ds": days}), tmp_path, max_rows_per_file=2)
    dataset.delete("ds = '2026-01-09'")
    candidates(first := Statistics(store), dataset, wanted)
    first.save()
    dataset.checkout_version(1).restore()
    assert candidates(Statistics(store), store.head(), wanted) == {7, 8}
    store.head().merge_insert("id").when_matched_update_all().execute(
        pa.table({"id": [0], "ds": ["2026-01-09"]})
    )
    head = store.head()
    found = {address >> 32 for address in head.to_table([], wanted, with_row_address=True)[0].to_pylist()}
    assert candidates(Statistics(store), head, wanted) == found


def test_values_of_other_columns_are_not_kept(tmp_path):
    dataset = lance.write_dataset(pa.table({"email": list("abcdefghij")}), tmp_path, max_rows_per_file=1)
    statistics = Statistics(Store.at(dataset.uri))
    assert len(candidates(statistics, dataset, "`email` = 'a'")) == 10
    statistics.save()
    assert not (tmp_path / "_airflow_lance").exists()


def test_replacing_one_partition_reads_no_file_of_the_others(proxy, proxied):
    days = pa.concat_tables(data("first", 2, ds=f"day {n}") for n in range(120))
    lance.write_dataset(days, proxied.uri, storage_options=proxied.options, max_rows_per_file=2)
    published(proxied, "second", {"ds": "day 7"})
    proxy.seen.clear()
    published(proxied, "third", {"ds": "day 8"})
    assert sum("/data/" in request.path for request in proxy.seen) < 15
    assert writers(proxied).items() >= {("day 8", "third"): ROWS, ("day 9", "first"): 2}.items()
