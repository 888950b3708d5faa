"""A scan keeps the digests and lengths of heavy values beside its target, and gives what it gives without them."""

import hashlib
import random
import shutil
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import lance
import pyarrow as pa
import pytest

from lance_late_fetch.maintenance import maintain
from lance_late_fetch.reading import hash_cache
from lance_late_fetch.reading.fetch import ColumnReader
from lance_late_fetch.reading.scan import Form, Scan, ScanColumn, Tally
from lance_late_fetch.reading.source import Column, Table
from lance_late_fetch.table import layout
from lance_late_fetch.table.pins import pin_version
from lance_late_fetch.table.store import Store
from tests.support.splicing import with_overlay

KEPT = [Form.MD5, Form.SHA256, Form.CHARACTERS, Form.BYTES]


def rows(ids, salt=""):
    html = [{0: None, 1: ""}.get(n % 7, f"é{n}{salt}" * (n % 5 + 1)) for n in ids]
    return pa.table({"id": ids, "html": pa.array(html, pa.string()), "other": [f"o{n}{salt}" for n in ids]})


def scan_of(source, target, forms=(Form.MD5,), *more, version=None, **changes):
    """Scans addresses, some forms of html, and more pairs of a form and a column. All columns count as heavy."""
    table = Table(pin_version(source, version=version), source)
    schema = table.open().schema
    pairs = [*((form, "html") for form in forms), *more]
    columns = [ScanColumn(form, Column("t", schema.field(name), 1000, True, False)) for form, name in pairs]
    scan = Scan(table, (ScanColumn(Form.ADDRESS), *columns), None, None, 1, 10**9, 1 << 30, hashes_in=target)
    return replace(scan, **changes)


def result(scan):
    batches = [batch for task in range(scan.tasks) for batch in scan.read(task, Tally())]
    return pa.Table.from_batches(batches, scan.schema)


def checked(scan):
    found = result(scan)
    assert found == result(replace(scan, hashes_in=None))
    return found


def parts(store):
    return [path for path in store.list(layout.HASHES) if not path.endswith(hash_cache.TABLE_NOTE)]


def look_after(store, purge=False):
    maintain(store, compaction={}, keep_versions_for=timedelta(0), update_indexes=False, purge=purge)


@pytest.fixture
def source(tmp_path):
    return Store.at(lance.write_dataset(rows(range(30)), tmp_path / "source.lance", max_rows_per_file=10).uri)


@pytest.fixture
def target(tmp_path):
    return Store.at(str(tmp_path / "target.lance"))


@pytest.fixture
def values_read(monkeypatch):
    """Runs a scan, and gives the number of heavy values that it has read."""
    sizes = []
    read = ColumnReader.read

    def counting(self, addresses, stored):
        sizes.append(len(addresses))
        return read(self, addresses, stored)

    def count(scan):
        sizes.clear()
        result(scan)
        return sum(sizes)

    monkeypatch.setattr(ColumnReader, "read", counting)
    return count


class History:
    """What other programs and our maintenance do to a source and to the cache."""

    def __init__(self, seed, source, target):
        self.chance, self.source, self.target = random.Random(seed), source, target
        self.options = {"data_storage_version": ["2.0", "2.1", "2.2"][seed % 3], "max_rows_per_file": 12}
        self.options["enable_stable_row_ids"] = seed % 4 == 3
        self.last_id = 30
        self.recreate(None)
        lance.write_dataset(rows([0]), target.uri)

    def fresh(self, ids):
        return rows(ids, self.chance.randrange(10**6))

    def some(self):
        return f"id % 5 = {self.chance.randrange(5)}"

    def append(self, head):
        self.last_id += 9
        new = self.fresh(range(self.last_id - 9, self.last_id)).select(head.schema.names)
        lance.write_dataset(new.cast(head.schema), head.uri, mode="append")

    def update(self, head):
        head.update({"html": self.chance.choice(["NULL", "other"])}, self.some())

    def delete(self, head):
        head.delete(self.some())

    def merge(self, head):
        columns = self.chance.choice([["id", "html"], head.schema.names])
        new = self.fresh(self.chance.sample(range(self.last_id), 6)).select(columns)
        head.merge_insert("id").when_matched_update_all().execute(new)

    def replace_column(self, head):
        head.drop_columns(["html"])
        head.add_columns({"html": f"concat(other, '{self.chance.random()}')"})

    def swap_names(self, head):
        for old, new in [("html", "spare"), ("other", "html"), ("spare", "other")]:
            head.alter_columns({"path": old, "name": new})

    def compact(self, head):
        head.optimize.compact_files(target_rows_per_fragment=self.chance.choice([20, 1000]))

    def restore(self, head):
        head.checkout_version(self.chance.choice(self.versions(head))).restore()

    def recreate(self, head):
        shutil.rmtree(self.source.uri)
        lance.write_dataset(self.fresh(range(30)), self.source.uri, **self.options)

    def maintain(self, head):
        look_after(self.chance.choice([self.source, self.target]), purge=self.chance.random() < 0.3)

    def spoil(self, head):
        paths = [Path(self.target.uri, part) for part in sorted(parts(self.target))]
        contents = [path.read_bytes() for path in paths]
        for path, own in zip(paths, contents, strict=True):
            path.write_bytes(
                self.chance.choice([own, own[:-1], own[::-1], b"", self.chance.choice(contents)])
            )

    STEPS = (
        append,
        update,
        delete,
        merge,
        replace_column,
        swap_names,
        compact,
        restore,
        recreate,
        maintain,
        spoil,
    )

    def versions(self, head):
        numbers = [each["version"] for each in head.versions()]
        return [n for n in numbers if {"html", "other"} <= set(head.checkout_version(n).schema.names)]

    def scan(self, forms):
        chance = self.chance
        return scan_of(
            self.source,
            self.target,
            forms,
            *chance.choice([[], [(Form.MD5, "other")], [(Form.VALUE, "other")]]),
            version=chance.choice([None, None, chance.choice(self.versions(self.source.head()))]),
            filter=chance.choice([None, None, self.some()]),
            limit=chance.choice([None, None, 7]),
            tasks=chance.choice([1, 3]),
            piece_rows=chance.choice([5, 1000]),
        )


@pytest.mark.parametrize("seed", range(8))
def test_random_histories_equal_a_scan_without_the_cache(seed, source, target, values_read, monkeypatch):
    if seed % 2:  # so that a few rows fill several blocks, and the memory
        for name, value in {"_BLOCK_BITS": 3, "_BLOCKS_AT_ONCE": 2, "_MOST_BLOCKS_IN_MEMORY": 3}.items():
            monkeypatch.setattr(hash_cache, name, value)
    history = History(seed, source, target)
    chance = history.chance
    forms = [*chance.sample(KEPT, chance.randint(1, 4)), Form.IS_NULL]
    for step in chance.sample(History.STEPS, 7):
        checked(history.scan(chance.sample([*KEPT, Form.IS_NULL], 2)))
        step(history, source.head())
        checked(scan_of(source, target, forms))
    assert values_read(scan_of(source, target, forms)) == 0


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary(), pa.large_binary()], ids=str)
def test_kept_measures_are_those_that_python_computes(source, target, kind):
    texts = [None, "", "é" * 300]
    lance.write_dataset(pa.table({"html": pa.array(texts).cast(kind)}), source.uri, mode="overwrite")
    scan = scan_of(source, target, [*KEPT, Form.IS_NULL])
    result(scan)
    assert [column.to_pylist() for column in result(scan).columns[1:]] == [
        [None, *(hashlib.md5(text.encode()).hexdigest() for text in texts[1:])],
        [None, *(hashlib.sha256(text.encode()).hexdigest() for text in texts[1:])],
        [None, 0, 300 if "string" in str(kind) else 600],
        [None, 0, 600],
        [True, False, False],
    ]


def test_only_the_rows_scanned_are_read_and_each_once_for_all_forms(source, target, values_read):
    scan = scan_of(source, target, [*KEPT, Form.IS_NULL])
    files = source.list()
    assert values_read(replace(scan, limit=4)) == 4
    assert values_read(replace(scan, filter="id < 15")) == 11
    assert [values_read(scan), values_read(scan)] == [15, 0]
    assert [values_read(scan_of(source, target, [form])) for form in KEPT] == [0, 0, 0, 0]
    assert values_read(scan_of(source, target, [Form.MD5, Form.VALUE])) == 30
    assert source.list() == files
    assert target.open() is None


def test_large_fragment_is_kept_in_blocks_and_a_task_loads_only_its_own(
    source, target, values_read, monkeypatch
):
    lance.write_dataset(
        pa.table({"html": pa.array(range(140_000)).cast(pa.string())}), source.uri, mode="overwrite"
    )
    scan = scan_of(source, target, [Form.BYTES], tasks=4, piece_rows=35_000)
    checked(scan)
    assert len(parts(target)) == 3
    assert values_read(scan) == 0
    loaded = []
    read_bytes = Store.read_bytes
    monkeypatch.setattr(Store, "read_bytes", lambda self, path: loaded.append(path) or read_bytes(self, path))
    assert sum(map(len, scan.read(0, Tally()))) == 35_000
    assert len(loaded) == 1


def test_parts_of_tasks_that_ran_at_once_are_joined(source, target, values_read):
    scan = scan_of(source, target, filter="id < 10", tasks=6, piece_rows=2, fragment_ids=(0,))
    tasks = [scan.read(task, Tally()) for task in range(5)]
    for finish in (next, list):
        list(map(finish, tasks))
    assert len(parts(target)) == 5
    assert (values_read(scan), len(parts(target))) == (0, 1)
    checked(scan)


def test_values_that_can_change_under_a_files_name_are_read_each_time(source, target, tmp_path, monkeypatch):
    monkeypatch.setenv("LANCE_ENABLE_UNSTABLE_DATA_OVERLAY_FILES", "1")
    scan = scan_of(source, target)
    checked(replace(scan, table=replace(scan.table, is_loaded=True)))
    assert parts(target) == []

    file = tmp_path / "blob"
    blobs = pa.table([lance.blob_array([file.as_uri()])], schema=pa.schema([lance.blob_field("html")]))
    file.write_bytes(b"12345")
    options = {"data_storage_version": "2.2", "allow_external_blob_outside_bases": True}
    external = Store.at(lance.write_dataset(blobs, tmp_path / "external.lance", **options).uri)
    assert checked(scan_of(external, target, [Form.BYTES]))["c1"].to_pylist() == [5]
    assert parts(target) == []

    lance.write_dataset(pa.table({"v": ["a", "b"]}), source.uri, mode="overwrite")
    before = checked(scan_of(source, target, [], (Form.MD5, "v")))
    with_overlay(source.head(), source.head().get_fragments()[0].fragment_id, 1, "patched")
    assert checked(scan_of(source, target, [], (Form.MD5, "v"))) != before


def test_maintenance_trims_the_hashes_of_files_that_the_source_has_lost(source, target):
    lance.write_dataset(rows([0]), target.uri)
    result(scan_of(source, target))
    source.head().delete("id < 10")
    look_after(target)
    assert len(parts(target)) == 2


@pytest.mark.parametrize("is_own", [True, False], ids=["of the table itself", "of its source"])
def test_purge_leaves_no_hash_even_of_a_scan_that_runs_beside_it(source, target, is_own):
    lance.write_dataset(rows(range(30)), target.uri)
    scan = scan_of(target if is_own else source, target)
    erased = hashlib.md5(rows([2])["html"][0].as_py().encode()).digest()

    def is_stored():
        return any(erased in path.read_bytes() for path in Path(target.uri).rglob("*") if path.is_file())

    result(replace(scan, limit=5))
    assert is_stored()
    running = scan.read(0, Tally())
    assert len(next(running)) == 30
    target.head().delete("id = 2")
    look_after(target, purge=True)
    assert not is_stored()
    running.close()
    assert not is_stored()


def test_requests_are_few_and_a_store_that_refuses_costs_only_time(source, proxy, proxied, values_read):
    def refuse_writes(request):
        request.refuse = 403 if request.method == "PUT" else None

    def requests():
        return [request.method for request in proxy.seen if "hashes" in request.path]

    scan = scan_of(source, proxied)
    for rule in (refuse_writes, lambda request: setattr(request, "refuse", 403)):
        proxy.rule = rule
        checked(scan)
    proxy.rule = None
    proxy.seen.clear()
    assert values_read(scan) == 30
    assert requests().count("PUT") == 3 + 1
    proxy.seen.clear()
    assert values_read(scan) == 0
    assert 3 <= len(requests()) <= 3 * 3
