"""Tables that live only during a run, in the target's folder, where every executor can reach them."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import lance
import pyarrow as pa
from lance.fragment import DeletionFile, FragmentMetadata
from lance.schema import LanceSchema

from lance_late_fetch.reading.partition import RowsByValue
from lance_late_fetch.reading.source import Table
from lance_late_fetch.table import layout
from lance_late_fetch.table.columns import portable
from lance_late_fetch.table.fields import DROPPED_FIELD, layout_of
from lance_late_fetch.table.pins import pin_of
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.destination import Destination
from lance_late_fetch.writing.fragments import write_files
from lance_late_fetch.writing.write_task import Staged


class Staying(NamedTuple):
    """The rows of a target that a run leaves in place of writing them."""

    dataset: lance.LanceDataset
    #: Without the rows that the run removes. They may have other partitions too.
    fragments: Sequence[FragmentMetadata]
    scope: RowsByValue


def scratch_table(target: Store, name: str) -> AbstractContextManager[Store]:
    return target.child(layout.SCRATCH.path(name)).dropped_afterwards()


def in_scratch(destination: Destination, scratch: Store, without: Sequence[str] = ()) -> Destination:
    """Returns a destination with the same columns in a scratch table. It has no buckets."""
    fields = [field for field in destination.schema if field.name not in without]
    return Destination(
        scratch,
        pa.schema(map(portable, fields)),
        destination.partition,
        tuple(destination.filler_of(field.name) for field in fields),
        False,
        destination.file_version,
        counted_by=destination.counted_by,
        open_columns=destination.open_columns,
    )


def staged_table(
    at: Store, destination: Destination, staged: Sequence[Staged], staying: Staying | None = None
) -> Table:
    """Makes staged fragments readable, without copying them or committing to their target."""
    fragments = copy.deepcopy([fragment for task in staged for fragment in task.fragments])
    bases: list[lance.DatasetBasePath] = []
    schema: LanceSchema | pa.Schema = destination.schema
    if fragments or staying:
        _, schema = write_files([], destination)
    if staying:
        ids = _ids_in(schema, staying.dataset)
        old = [_renumbered(fragment, ids) for fragment in staying.fragments]
        for number, fragment in enumerate(fragments, max((each.id for each in old), default=0) + 1):
            fragment.id = number
        fragments = [*sorted(old, key=lambda fragment: fragment.id), *fragments]
        bases += staying.dataset.base_paths().values()
    if at != destination.store:
        base_id = max((base.id for base in bases), default=0) + 1
        bases.append(lance.DatasetBasePath(destination.store.uri, is_dataset_root=True, id=base_id))
        for fragment in fragments:
            _point_to(base_id, fragment)
    with at.access("write to"):
        creation = lance.LanceOperation.Overwrite(schema, [] if staying else fragments, bases or None)
        dataset = lance.LanceDataset.commit(at.uri, creation, **at.reaching)
        if staying:  # only a Merge keeps the fragments' ids, by which their deletion files are named
            merge = lance.LanceOperation.Merge(fragments, schema)
            dataset = lance.LanceDataset.commit(at.uri, merge, dataset.version, **at.reaching)
    return Table(pin_of(dataset, at), at, within=staying.scope if staying else None)


def _ids_in(schema: LanceSchema, target: lance.LanceDataset) -> dict[int, int]:
    """Returns the id that each field of the target has in another schema."""
    wanted = {place: number for number, place in layout_of(schema).items()}
    return {
        number: wanted[place] for number, place in layout_of(target.lance_schema).items() if place in wanted
    }


def _renumbered(fragment: FragmentMetadata, ids: Mapping[int, int]) -> FragmentMetadata:
    fragment = copy.deepcopy(fragment)
    for file in (*fragment.files, *(overlay.data_file for overlay in fragment.overlays)):
        file.fields = [ids.get(number, DROPPED_FIELD) for number in file.fields]
    files = [file for file in fragment.files if set(file.fields) != {DROPPED_FIELD}]
    return FragmentMetadata(
        fragment.id, files, fragment.physical_rows, fragment.deletion_file, overlays=fragment.overlays
    )


def _point_to(base_id: int, fragment: FragmentMetadata) -> None:
    """Says that the files which were in the fragment's own table are in another."""
    for file in (*fragment.files, *(overlay.data_file for overlay in fragment.overlays)):
        if file.base_id is None:
            file.base_id = base_id
    deletions = fragment.deletion_file
    if deletions and deletions.base_id is None:
        described: dict[str, Any] = {**deletions.asdict(), "base_id": base_id}
        fragment.deletion_file = DeletionFile(**described)
