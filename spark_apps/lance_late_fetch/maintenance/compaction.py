"""Has Lance rewrite fragments, with sizes that suit heavy rows."""

import json
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import lance
import pyarrow as pa
from lance.fragment import DataFile, FragmentMetadata
from lance.optimize import Compaction, CompactionTask, RewriteResult

from lance_late_fetch.errors import STORE_ERRORS, Conflict, JobError, brief
from lance_late_fetch.maintenance.buckets import BucketKeeper
from lance_late_fetch.reading.buckets import Label
from lance_late_fetch.reading.source import Source, Table
from lance_late_fetch.table import lance_errors
from lance_late_fetch.table.fragments import fragment_at, ids_by_state, state_of
from lance_late_fetch.table.own_files import Workshop, purge_number, workshop
from lance_late_fetch.table.pins import pin_of
from lance_late_fetch.table.store import Store

#: Lance would take a thread, and some 600 MB with heavy rows, for each core of the Airflow worker.
_THREADS = 2
_BATCH_BYTES = 16 << 20
_LARGEST_BATCH_ROWS = 8192
#: Lance's own would rewrite a table of heavy rows whole, on one machine, to reach a million rows a fragment.
_COMPACTION = {"max_bytes_per_file": 1 << 30, "min_bytes_per_file": 256 << 20}
#: One of Lance's compaction tasks, as JSON.
_Task = dict[str, Any]


def compact(store: Store, given: Mapping[str, Any]) -> tuple[int, int]:
    """Returns how many fragments it has removed and added."""
    dataset = store.head()
    try:
        return _carry_out(store, dataset, _plan(store, dataset, given), remaps_indexes=True)
    except STORE_ERRORS as error:
        # Once a table's owner has deferred a remap of its indexes, Lance compacts only that way.
        if "pending remaps" in str(error) and "defer_index_remap" not in given:
            return compact(store, {**given, "defer_index_remap": True})
        raise


def compact_for_a_purge(store: Store, head: lance.LanceDataset, given: Mapping[str, Any]) -> tuple[int, int]:
    """Leaves the indexes to be built anew."""
    return _carry_out(store, head, _plan(store, head, given), remaps_indexes=False)


def rewrite(
    store: Store, dataset: lance.LanceDataset, fragments: Sequence[FragmentMetadata]
) -> tuple[int, int]:
    """Decodes the live values of some fragments and writes them anew, as a compaction that changes no row."""
    # Lance plans no task for a fragment that it sees no fault in. So the tasks are modelled on one that it does plan.
    model = lance.write_dataset(pa.table({"n": [1, 2]}), f"memory://{uuid.uuid4().hex}", max_rows_per_file=1)
    options: Any = {"compaction_mode": "reencode", "batch_size": _batch_rows(dataset, store)}
    task = json.loads(Compaction.plan(model, options).tasks[0].json())
    task["read_version"] = dataset.version
    task["options"]["data_storage_version"] = dataset.data_storage_version
    tasks = [task | {"task": task["task"] | {"fragments": [fragment.to_json()]}} for fragment in fragments]
    return _carry_out(store, dataset, tasks, remaps_indexes=False)


def _plan(store: Store, dataset: lance.LanceDataset, given: Mapping[str, Any]) -> list[_Task]:
    options = _options(dataset, store, given)
    keeper = BucketKeeper(dataset)
    if not keeper.has_buckets:
        return _planned_by_lance(dataset, options, given)
    with workshop(store, dataset) as shop:
        views = keeper.views(shop.clone(dataset))
        tasks = [task for view in views for task in _planned_by_lance(view, options, given)]
    for task in tasks:
        task["read_version"] = dataset.version
        planned = task["task"]["fragments"]
        task["task"]["fragments"] = [fragment_at(dataset, each["id"]).metadata.to_json() for each in planned]
    return tasks


def _planned_by_lance(dataset: lance.LanceDataset, options: Any, given: Mapping[str, Any]) -> list[_Task]:
    try:
        plan = Compaction.plan(dataset, options)
    except (*STORE_ERRORS, TypeError, OverflowError) as error:
        is_invalid = lance_errors.is_invalid(error) or str(error).startswith("Invalid")
        is_about_options = is_invalid or not isinstance(error, STORE_ERRORS)
        if given and is_about_options and "pending remaps" not in str(error):
            raise _wrong_options(given, error) from None
        raise
    return [json.loads(task.json()) for task in plan.tasks]


def _carry_out(
    store: Store, dataset: lance.LanceDataset, tasks: Sequence[_Task], *, remaps_indexes: bool
) -> tuple[int, int]:
    """Runs Lance's compaction tasks into files of our own, and commits them."""
    if not tasks:
        return 0, 0
    settings = tasks[0]["options"]
    with workshop(store, dataset) as shop:
        try:
            with ThreadPoolExecutor(settings["num_threads"] or _THREADS) as pool:
                execute = partial(_execute, shop, shop.clone(dataset), BucketKeeper(dataset), remaps_indexes)
                results = list(pool.map(execute, tasks))
            _require_unchanged(store, dataset, tasks)
        except Exception:
            shop.withdraw()
            raise
    options: Any = {"defer_index_remap": remaps_indexes and settings["defer_index_remap"]}
    try:
        with store.access("compact"):
            metrics = Compaction.commit(dataset, results, options)
    except Conflict:
        shop.withdraw()
        raise
    return metrics.fragments_removed, metrics.fragments_added


def _require_unchanged(store: Store, dataset: lance.LanceDataset, tasks: Sequence[_Task]) -> None:
    """Lance would see a conflict only after it has remapped the indexes, into files that a purge must wait for."""
    head = store.head()
    read = {
        state_of(fragment_at(dataset, each["id"]).metadata)
        for task in tasks
        for each in task["task"]["fragments"]
    }
    if purge_number(head) != purge_number(dataset) or not read <= ids_by_state(head).keys():
        raise Conflict(f"{store.uri} has changed during its compaction.")


def _execute(
    shop: Workshop, clone: lance.LanceDataset, keeper: BucketKeeper, remaps_indexes: bool, task: _Task
) -> RewriteResult:
    originals = task["task"]["fragments"]
    cloned = [fragment_at(clone, each["id"]).metadata.to_json() for each in originals]
    in_the_clone = task | {"task": task["task"] | {"fragments": cloned}}
    done = CompactionTask.from_json(json.dumps(in_the_clone)).execute(clone)
    result = json.loads(done.json())
    result["original_fragments"] = originals
    old_ids = [each["id"] for each in originals]
    labels = keeper.labels_after(old_ids, done.new_fragments)
    for written, label in zip(result["new_fragments"], labels, strict=True):
        _deliver(written["files"], shop, keeper, label)
    if result["repacked_files"]:
        (repacked,) = old_ids
        _deliver(result["repacked_files"]["files"], shop, keeper, keeper.label_of(repacked))
    if not remaps_indexes:
        result["row_addrs"] = None  # with these, Lance would rewrite the indexes, under names of its own
    return RewriteResult.from_json(json.dumps(result))


def _deliver(files: list[dict[str, Any]], shop: Workshop, keeper: BucketKeeper, label: Label | None) -> None:
    for file in files:
        delivered = DataFile(file["path"], file["fields"], file["column_indices"])
        shop.deliver(delivered, keeper.in_name(label, delivered))
        file["path"] = delivered.path


def _options(dataset: lance.LanceDataset, store: Store, given: Mapping[str, Any]) -> Any:
    configured = {key.removeprefix("lance.compaction.") for key in dataset.config()} | given.keys()
    options: dict[str, Any] = {"num_threads": _THREADS}
    if configured.isdisjoint(_COMPACTION):
        options |= _COMPACTION
    if "batch_size" not in configured:
        options["batch_size"] = _batch_rows(dataset, store)
    return options | dict(given)


def _wrong_options(given: Mapping[str, Any], error: BaseException) -> JobError:
    return JobError(f"Lance does not take the compaction options {dict(given)}: {brief(error)}")


def _batch_rows(dataset: lance.LanceDataset, store: Store) -> int:
    columns = Source("table", Table(pin_of(dataset, store), store)).columns.values()
    return max(
        1, min(_LARGEST_BATCH_ROWS, int(_BATCH_BYTES / max(sum(column.width for column in columns), 1)))
    )
