"""Which rows of a version were added after an earlier one.

The rows are followed through each version in between, so that a compaction neither repeats nor hides one.
"""

import itertools

import lance
import numpy as np
from lance import LanceOperation
from lance.fragment import FragmentMetadata

from lance_late_fetch.commit.receipt_log import attempt_behind
from lance_late_fetch.errors import JobError
from lance_late_fetch.modes.series import REBUILD
from lance_late_fetch.reading.fetch import ADDRESS, OFFSET_MASK, Addresses, addresses_of, live_addresses
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.table import Location
from lance_late_fetch.table import history
from lance_late_fetch.table import pins as tables
from lance_late_fetch.table.cleaned_history import Erased

#: Ranges of addresses as start, stop, start, stop…, in order. None of them spans two fragments.
Bounds = tuple[int, ...]

_WHOLE = np.array([0, OFFSET_MASK])


class _CannotTell(Exception):
    def __init__(self, what: str, *, row_ids_tell: bool = True) -> None:
        self.what, self.row_ids_tell = what, row_ids_tell


def added_rows(pin: Pin, location: Location) -> Bounds | None:
    """Where the pin's rows are. None stands for the whole version."""
    if not pin.since:
        return None
    assert isinstance(pin.since, int), "The job has resolved where its target left off"
    dataset = tables.open_pinned(pin, location)
    if tables.is_same_table(Pin(pin.uri, pin.since, commit_id=pin.since_commit_id), location) is False:
        raise JobError(
            f"The table at {pin.uri} was dropped and recreated after the pin that is given as since."
        )
    erased = Erased.of(location)
    walk = _Walk(dataset, erased.skip_quiet_versions(dataset, pin.since), erased.last_replaced)
    for version, made_by in reversed(list(history.ancestry(dataset, walk.version))):
        before = walk.version
        try:
            walk.step(version, made_by)
        except _CannotTell as doubt:
            if not (doubt.row_ids_tell and _knows_row_versions(dataset)):
                raise _refusal(pin, doubt, before, version) from None
            walk.lost = walk.lost or (doubt.what, before)
    if walk.lost:
        what, last_clear = walk.lost
        bounds = _by_row_version(dataset, pin.since)
        # With no old row left, the versions that are gone may have held an overwrite.
        if walk.met_a_gap and bounds and sum(live_rows(dataset, bounds).values()) == dataset.count_rows():
            raise _refusal(pin, _CannotTell(what, row_ids_tell=False), last_clear, dataset.version)
        return bounds
    live = sorted(walk.new.keys() & set(dataset.fragment_ids()))
    return tuple(int(bound) for number in live for bound in walk.new[number] + (number << 32))


def within(bounds: Bounds | Addresses, addresses: Addresses) -> np.ndarray:
    return np.asarray(np.searchsorted(bounds, addresses, side="right") % 2 == 1)


def live_rows(dataset: lance.LanceDataset, bounds: Bounds | None) -> dict[lance.LanceFragment, int]:
    """Fragment → its rows within the bounds, for the fragments that have any."""
    if bounds is None:
        counts = {f: f.physical_rows - f.num_deletions for f in dataset.get_fragments()}
    else:
        counts = {}
        for number, group in itertools.groupby(bounds, lambda bound: bound >> 32):
            fragment, offsets = _fragment(dataset, number), np.fromiter(group, np.int64) & OFFSET_MASK
            counts[fragment] = (
                fragment.physical_rows - fragment.num_deletions
                if np.array_equal(offsets, _WHOLE)
                else int(within(offsets, _live_offsets(fragment)).sum())
            )
    return {fragment: rows for fragment, rows in counts.items() if rows}


class _Walk:
    def __init__(self, dataset: lance.LanceDataset, since: int, last_replaced: int) -> None:
        self._dataset, self._known, self.version = dataset, set(history.versions(dataset)), since
        self._last_replaced, self.met_a_gap = last_replaced, False
        #: The first doubt that only stable row ids can settle, and the version before it.
        self.lost: tuple[str, int] | None = None
        #: Fragment id → the bounds of its new rows' offsets.
        self.new: dict[int, Addresses] = {}

    def step(self, version: int, made_by: lance.Transaction | None) -> None:
        before, self.version = self.version, version
        operation, parent = made_by and made_by.operation, history.parent_of(version, made_by)
        if parent < before:
            self._require_none_back(before, parent)
        elif isinstance(operation, LanceOperation.Overwrite | LanceOperation.Clone):
            self._compare(before, _CannotTell(f"version {version} overwrote the table", row_ids_tell=False))
        elif made_by is None or parent > before:
            what, self.met_a_gap = f"versions between {before} and {version} were cleaned away", True
            if before < self._last_replaced <= version:
                raise _CannotTell(
                    f"{what}, and version {self._last_replaced} replaced rows", row_ids_tell=False
                )
            self._compare(before, _CannotTell(what))
        elif isinstance(operation, LanceOperation.Rewrite):
            for group in operation.groups:
                self._compact(before, list(group.old_fragments), list(group.new_fragments))
        elif isinstance(operation, LanceOperation.Append):
            self._append(list(operation.fragments))
        elif isinstance(operation, LanceOperation.Update) and operation.new_fragments:
            if not operation.removed_fragment_ids and not operation.updated_fragments:
                self._append(operation.new_fragments)
            elif attempt_behind(made_by):
                self._compare(before, _CannotTell(f"version {version} replaced rows", row_ids_tell=False))
            else:
                self._compare(before, _CannotTell(f"version {version} updated or replaced rows"))

    def _append(self, added: list[FragmentMetadata]) -> None:
        self.new |= dict.fromkeys(self._ids_of(added), _WHOLE)

    def _ids_of(self, written: list[FragmentMetadata]) -> list[int]:
        """A transaction may lack the ids that its fragments got. As a rule they are the highest."""
        dataset, paths = self._dataset.checkout_version(self.version), [f.files[0].path for f in written]
        found: dict[str, int] = {}
        for number in sorted(dataset.fragment_ids(), reverse=True):
            if len(found) == len(paths):
                break
            found |= dict.fromkeys(_paths(_fragment(dataset, number)).intersection(paths), number)
        if len(found) < len(paths):
            raise _CannotTell(f"version {self.version} has other files than its transaction names")
        return [found[path] for path in paths]

    def _compact(self, before: int, old: list[FragmentMetadata], made: list[FragmentMetadata]) -> None:
        """A compaction writes the live rows of its fragments in their order."""
        if not any(fragment.id in self.new for fragment in old):
            return
        if before not in self._known:
            raise _CannotTell(f"version {before} was cleaned away")
        dataset = self._dataset.checkout_version(before)
        is_new = np.concatenate(
            [within(self.new.pop(f.id, ()), _live_offsets(_fragment(dataset, f.id))) for f in old]
        )
        ends = np.cumsum([fragment.physical_rows for fragment in made], dtype=np.int64)
        is_sorted_anew = any(fragment.clustering_id is not None for fragment in made)
        if sum(f.physical_rows for f in made) != len(is_new) or (is_sorted_anew and not is_new.all()):
            raise _CannotTell(f"version {self.version} rewrote old and new rows in another order")
        for number, part in zip(self._ids_of(made), np.split(is_new, ends[:-1]), strict=False):
            if part.any():
                self.new[number] = _WHOLE if part.all() else _runs(np.flatnonzero(part))

    def _compare(self, before: int, doubt: _CannotTell) -> None:
        """Fragments that appeared are new, unless an old row left: it may have moved into them."""
        if before not in self._known or (self.lost and doubt.row_ids_tell):
            raise doubt
        earlier, later = map(self._dataset.checkout_version, (before, self.version))
        appeared = _rows_only_in(later, earlier)
        if not appeared:
            return
        if any(len(offsets) < _fragment(later, number).count_rows() for number, offsets in appeared.items()):
            raise doubt  # a deletion was undone
        for number, offsets in _rows_only_in(earlier, later).items():
            if not within(self.new.get(number, ()), offsets).all():
                raise doubt
        self.new |= dict.fromkeys(appeared, _WHOLE)

    def _require_none_back(self, before: int, restored: int) -> None:
        """A row that a restore brings back may or may not have been seen."""
        checkout = self._dataset.checkout_version
        if before not in self._known or _rows_only_in(checkout(self.version), checkout(before)):
            raise _CannotTell(f"version {self.version} restored version {restored}", row_ids_tell=False)


def _rows_only_in(dataset: lance.LanceDataset, other: lance.LanceDataset) -> dict[int, Addresses]:
    others = {fragment.fragment_id: fragment for fragment in other.get_fragments()}
    found = {}
    for fragment in dataset.get_fragments():
        twin = others.get(fragment.fragment_id)
        # Older releases of Lance give out the same ids again after an overwrite.
        if twin is None or not _paths(twin) & _paths(fragment):
            found[fragment.fragment_id] = _live_offsets(fragment)
        elif twin.metadata.to_json()["deletion_file"] != fragment.metadata.to_json()["deletion_file"]:
            found[fragment.fragment_id] = np.setdiff1d(_live_offsets(fragment), _live_offsets(twin), True)
    return {number: offsets for number, offsets in found.items() if len(offsets)}


def _knows_row_versions(dataset: lance.LanceDataset) -> bool:
    return bool(dataset.has_stable_row_ids) and dataset.data_storage_version != "0.1"


def _by_row_version(dataset: lance.LanceDataset, since: int) -> Bounds:
    """With stable row ids, each row knows the version that added it."""
    batches = dataset.to_batches([], f"_row_created_at_version > {since}", with_row_address=True)
    runs = [_runs(np.sort(addresses_of(batch[ADDRESS]))) for batch in batches if batch.num_rows]
    bounds, counts = np.unique(np.concatenate([np.empty(0, np.int64), *runs]), return_counts=True)
    return tuple(bounds[counts == 1].tolist())  # two runs that meet are one


def _runs(ordered: Addresses) -> Addresses:
    breaks = np.flatnonzero(np.diff(ordered) > 1)
    starts, stops = ordered[np.append(0, breaks + 1)], ordered[np.append(breaks, -1)] + 1
    return np.column_stack([starts, stops]).ravel()


def _paths(fragment: lance.LanceFragment) -> set[str]:
    return {file.path for file in fragment.data_files()}


def _fragment(dataset: lance.LanceDataset, number: int) -> lance.LanceFragment:
    fragment = dataset.get_fragment(number)
    assert fragment is not None
    return fragment


def _live_offsets(fragment: lance.LanceFragment) -> Addresses:
    if not fragment.num_deletions:
        return np.arange(fragment.physical_rows)
    return live_addresses(fragment) & OFFSET_MASK


def _refusal(pin: Pin, doubt: _CannotTell, last_clear: int, version: int) -> JobError:
    steps = [*([f"version={last_clear}"] if last_clear != pin.since else []), f"since={version}"]
    return JobError(
        f"Lance cannot tell which rows of {pin.uri} were added after version {pin.since}: {doubt.what}. "
        f"Either {REBUILD}, after which increments go on. "
        f"Or leave out the rows written after version {last_clear} up to version {version}: "
        f"run once with {', and then once with '.join(steps)}."
        + (
            " A table made with enable_stable_row_ids=True can tell in this case."
            if doubt.row_ids_tell
            else ""
        )
    )
