"""What the engine relies on in Lance, beyond its documented API. After an upgrade, look here first."""

import inspect
import os
from datetime import timedelta

import lance
import pyarrow as pa
import pytest
from lance import LanceOperation
from lance.fragment import write_fragments

from lance_late_fetch.commit.atomicity import conflict_token
from lance_late_fetch.maintenance.compaction import rewrite
from lance_late_fetch.reading.page_index import DataFiles, PageKind, read_pages
from lance_late_fetch.reading.row_sizes import is_compressed_by_value, is_narrow, sizes_in_page
from lance_late_fetch.table import lance_errors
from lance_late_fetch.table.effects import Effect, describe
from lance_late_fetch.table.fields import column_ids, without_columns
from lance_late_fetch.table.store import Store


def rows(count=4):
    return pa.table({"id": range(count), "text": ["x"] * count})


@pytest.fixture
def table(tmp_path):
    return lance.write_dataset(rows(12), tmp_path, max_rows_per_file=4, enable_stable_row_ids=True)


def update(table, token, listed=()):
    return LanceOperation.Update(
        updated_fragments=[table.get_fragment(number).metadata for number in listed],
        new_fragments=write_fragments(rows(), table),
        inserted_rows_filter=conflict_token() if token else None,
    )


def commit(table, operation):
    return lance.LanceDataset.commit(table.uri, lance.Transaction(1, operation), max_retries=0)


OTHERS = {
    "append": lambda table: table.insert(rows()),
    "delete in fragment 1": lambda table: table.delete("id = 5"),
    "token": lambda table: commit(table, update(table, True)),
    "lists fragment 1": lambda table: commit(table, update(table, False, [1])),
    "new column": lambda table: table.add_columns(pa.field("new", pa.int8())),
    "restore": lambda table: table.restore(),
}


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize(
    ("token", "listed", "passes"),
    [(True, [], {"delete in fragment 1"}), (True, [1], set()), (False, [1], {"append", "token"})],
)
def test_which_commits_conflict(table, token, listed, passes, other):
    operation = update(table, token, listed)
    OTHERS[other](lance.dataset(table.uri))
    if other in passes:
        commit(table, operation)
    else:
        with pytest.raises(lance.commit.CommitConflictError):
            commit(table, operation)


def test_listing_a_fragment_as_updated_changes_nothing_in_it(table):
    table.create_scalar_index("id", "BTREE")
    columns = ["id", "_rowid", "_row_created_at_version", "_row_last_updated_at_version"]
    after = lance.LanceDataset.commit(table.uri, update(table, True, [0, 1]), table.version)
    assert after.to_table(columns)[:12] == table.to_table(columns)
    assert after.stats.index_stats("id_idx")["num_indexed_rows"] == 12


def test_every_operation_has_been_considered():
    """A new one counts as unknown, which is safe. It may deserve a better effect in table/effects.py."""
    operations = {
        n
        for n, c in vars(LanceOperation).items()
        if inspect.isclass(c) and issubclass(c, LanceOperation.BaseOperation)
    }
    assert operations == {
        *("BaseOperation", "Overwrite", "Append", "Delete", "Update", "Merge", "Restore", "Clone", "Rewrite"),
        *("CreateIndex", "DataReplacement", "DataOverlay", "Project", "UpdateConfig", "UpdateMemWalState"),
    }
    assert describe(2, lance.Transaction(1, LanceOperation.BaseOperation())).effect is Effect.UNKNOWN


def test_compaction_keeps_the_order_of_rows_and_names_its_old_fragments(table):
    table.optimize.compact_files()
    table.cleanup_old_versions(timedelta(0))
    ((old, _),) = describe(table.version, table.read_transaction(table.version)).groups
    assert ([fragment.id for fragment in old], table.to_table()["id"].to_pylist()) == (
        [0, 1, 2],
        list(range(12)),
    )


def test_fragment_ids_are_not_given_out_again_after_a_restore(table):
    table.insert(rows())
    table.checkout_version(1).restore()
    (table := lance.dataset(table.uri)).insert(rows())
    assert list(table.fragment_ids()) == [0, 1, 2, 4]


def test_schema_can_be_rebuilt_without_a_column(tmp_path):
    table = lance.write_dataset(
        pa.table({"a": [{"x": 1}], "b": [[1]], "c": [1]}, metadata={"k": "v"}), tmp_path
    )
    schema = without_columns(table.lance_schema, ["b"])
    assert (column_ids(schema), schema.to_pyarrow().metadata) == ({"a": {0, 1}, "c": {4}}, {b"k": b"v"})


def error_of(action):
    with pytest.raises((OSError, ValueError)) as failure:
        action()
    return failure.value


def test_wording_of_errors(table):
    for missing in (lambda: lance.dataset(f"{table.uri}/none"), lambda: table.read_transaction(9)):
        assert lance_errors.is_missing(error_of(missing))
    assert lance_errors.is_invalid(error_of(lambda: table.scanner(filter="nope = 1").explain_plan()))
    lance.dataset(table.uri).delete("id = 1")
    assert lance_errors.is_conflict(error_of(table.optimize.compact_files))
    lance.write_dataset(rows(), table.uri, mode="overwrite")
    assert lance_errors.is_conflict(error_of(lambda: table.insert(rows())))


def test_lance_mixes_the_environment_into_given_options(monkeypatch, proxy, proxied):
    """If it stops doing so, table/environment.py can go."""
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-the-machine")
    options = {name: value for name, value in proxied.options.items() if name != "aws_session_token"}
    error_of(lambda: lance.dataset(proxied.uri, storage_options=options))
    assert proxy.seen[0].headers["x-amz-security-token"] == "of-the-machine"


@pytest.mark.parametrize(
    ("values", "kind", "narrow", "by_value"),
    [
        ([os.urandom(255) for _ in range(200)], PageKind.MINI_BLOCK, True, False),
        ([os.urandom(256) for _ in range(200)], PageKind.FULL_ZIP, False, False),
        ([b"%02d" % n * 20_000 for n in range(50)], PageKind.FULL_ZIP, False, True),
        ([b"x" * 5000] * 200, PageKind.CONSTANT, False, False),
        ([b"x" * 5000, b"y" * 5000] * 500, PageKind.MINI_BLOCK, False, False),
    ],
    ids=["narrow", "wide", "over 32 kB", "constant", "dictionary"],
)
def test_page_layouts(tmp_path, values, kind, narrow, by_value):
    table = lance.write_dataset(pa.table({"v": values}), tmp_path)
    file = DataFiles(table, Store.at(table.uri)).locate(table.get_fragment(0).data_files()[0])
    (page,) = read_pages(file, {0})[0]
    assert (page.kind, is_narrow(page), is_compressed_by_value(page)) == (kind, narrow, by_value)
    assert sizes_in_page(page).tolist() == pytest.approx(list(map(len, values)), abs=30)


def test_compaction_task_can_be_made_for_any_fragment(tmp_path):
    dataset = lance.write_dataset(
        pa.table({"n": [1, 2, 3]}), tmp_path, max_rows_per_file=2, enable_stable_row_ids=True
    )
    assert rewrite(Store.at(dataset.uri), dataset, [dataset.get_fragments()[1].metadata]) == (1, 1)
    head = lance.dataset(tmp_path)
    assert isinstance(head.read_transaction(head.version).operation, lance.LanceOperation.Rewrite)
    assert head.to_table(with_row_id=True) == dataset.checkout_version(1).to_table(with_row_id=True)


def test_tracked_files_has_those_of_indexes_and_of_old_versions(tmp_path):
    lance.write_dataset(pa.table({"n": [1]}), tmp_path).create_scalar_index("n", "BTREE")
    dataset = lance.write_dataset(pa.table({"n": [2]}), tmp_path, mode="overwrite")
    tracked, every = (
        set(files.read_all()["path"].to_pylist()) for files in (dataset.tracked_files(), dataset.all_files())
    )
    assert {path.partition("/")[0] for path in every - tracked} <= {"_versions"}


def test_dataset_with_any_manifest_lists_a_folder_with_sizes_and_times(tmp_path):
    (tmp_path / "a.json").write_text("{}")
    manifest = lance.write_dataset(pa.table({"n": [1]}), "memory://model")._ds.serialized_manifest()
    (batch,) = lance.LanceDataset(str(tmp_path), 1, serialized_manifest=manifest).all_files()
    (file,) = batch.to_pylist()
    assert (file["path"], file["size_bytes"]) == ("a.json", 2)
    assert file["last_modified"].timestamp() == pytest.approx((tmp_path / "a.json").stat().st_mtime)
