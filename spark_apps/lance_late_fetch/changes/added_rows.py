"""Finds the rows of a version that were added after an earlier one.

The rows are followed through each step in between, so that a compaction neither repeats nor hides one. Where a
cleanup has removed steps, what is left must prove that they only added rows. Otherwise the job is refused.
"""

from collections.abc import Sequence

import lance
import numpy as np
from lance.fragment import FragmentMetadata

from lance_late_fetch.errors import JobError
from lance_late_fetch.reading.addresses import (
    ADDRESS,
    WHOLE,
    Addresses,
    addresses_of,
    live_offsets,
    runs,
    within,
)
from lance_late_fetch.spec.pin import Fingerprint, Pin
from lance_late_fetch.spec.query import Bounds
from lance_late_fetch.table.effects import Commit, Effect
from lance_late_fetch.table.fragments import data_files, fragment_at, row_files
from lance_late_fetch.table.history import History, Step, hash_of
from lance_late_fetch.table.pins import open_pinned
from lance_late_fetch.table.store import Store

REBUILD = "rebuild the target, by one run with overwrite=True on a pin without since"

_WHAT_HAPPENED = {
    Effect.UPDATED: "updated or replaced rows",
    Effect.REPLACED: "replaced rows",
    Effect.OVERWRITTEN: "overwrote the table",
    Effect.RESTORED: "restored an earlier version",
    Effect.UNKNOWN: "changed rows in a way that is not known",
}
#: After these, a row that Lance takes for new may stand in for one that was published.
_HIDES_FROM_ROW_IDS = (Effect.REPLACED, Effect.OVERWRITTEN, Effect.UNKNOWN)


class _CannotTell(Exception):
    def __init__(self, what: str, *, row_ids_tell: bool = False) -> None:
        self.what, self.row_ids_tell = what, row_ids_tell


def added_rows(pin: Pin, store: Store, seen: Fingerprint | None = None) -> Bounds | None:
    """Returns where the pin's rows are, or None for the whole version.

    `seen` is what a receipt remembers of version `since`. If the pin has the id of that version's commit, the
    table must be shown to be the one that had it.
    """
    if not pin.since:
        return None
    assert isinstance(pin.since, int), "The runner has resolved where the target left off"
    with store.access("read the history of"):
        history = History(store, open_pinned(pin, store))
        is_same = history.has(Pin(pin.uri, pin.since, commit_id=pin.since_commit_id, fingerprint=seen))
        if is_same is False:
            raise JobError(
                f"The table at {pin.uri} was dropped and recreated after the pin that is given as since."
            )
        walk = _Walk(history, pin.since, seen)
        for steps in _between_readable_versions(history, pin.since):
            before = walk.version
            try:
                walk.advance(steps)
            except _CannotTell as doubt:
                if not (doubt.row_ids_tell and walk.has_row_versions):
                    raise _refusal(pin, doubt, before, steps[-1].after) from None
                walk.needs_row_versions = True
        if pin.since_commit_id and not is_same and not (seen and seen.last_fragment < 0):
            raise JobError(
                f"Version {pin.since} of {pin.uri} was cleaned away, and nothing that is left shows that the table "
                f"was not dropped and recreated since. If it is the same table, run once with since={pin.since}. "
                f"Otherwise {REBUILD}."
            )
        return walk.bounds()


def _between_readable_versions(history: History, since: int) -> list[list[Step]]:
    """Returns the steps in order, in groups that each end at a version that Lance still has."""
    groups: list[list[Step]] = [[]]
    for step in reversed(list(history.steps(since))):
        groups[-1].append(step)
        if history.is_readable(step.after):
            groups.append([])
    return groups[:-1]


class _Walk:
    def __init__(self, history: History, since: int, seen: Fingerprint | None) -> None:
        self._history, self._since, self._seen = history, since, seen
        self.version = since
        #: Fragment id → the bounds of its new rows' offsets.
        self._new: dict[int, Addresses] = {}
        #: Set once old and new rows can be told apart only by the version that Lance keeps for each row.
        self.needs_row_versions = False
        head = history.head
        self.has_row_versions = bool(head.has_stable_row_ids) and head.data_storage_version != "0.1"

    def bounds(self) -> Bounds:
        head = self._history.head
        if self.needs_row_versions:
            return _by_row_version(head, self._since)
        live = sorted(self._new.keys() & set(head.fragment_ids()))
        return tuple(int(bound) for number in live for bound in self._new[number] + (number << 32))

    def advance(self, steps: Sequence[Step]) -> None:
        """Moves on to the next version that Lance still has. All steps but the last are of cleaned versions."""
        before, self.version = self.version, steps[-1].after
        *cleaned, last = steps
        if steps[0].before < before:
            self._require_none_back(before, steps[0])
        elif self._history.is_readable(before) and not cleaned:
            self._follow(before, last)
        elif not self._match_fingerprint(before, last):
            if any(
                step.effect.may_add_rows or (self._new and step.effect is Effect.COMPACTED)
                for step in cleaned
            ):
                self._cross_cleaned_versions(before, steps)
            else:
                self._follow(last.before, last)

    def _follow(self, before: int, step: Step) -> None:
        if step.effect is Effect.APPENDED:
            self._new |= dict.fromkeys(self._appended_ids(step), WHOLE)
        elif step.effect is Effect.COMPACTED and step.commit:
            self._compact(before, step.commit)
        elif step.effect in _WHAT_HAPPENED and step.effect is not Effect.RESTORED:
            doubt = _CannotTell(
                f"version {step.after} {_WHAT_HAPPENED[step.effect]}",
                row_ids_tell=step.effect is Effect.UPDATED,
            )
            self._require_old_rows_stayed(before, doubt)

    def _appended_ids(self, step: Step) -> list[int]:
        if step.commit:
            return self._ids_of(step.commit.added)
        earlier, later = (
            self._history.checkout(version).fragment_ids() for version in (step.before, step.after)
        )
        return sorted(set(later) - set(earlier))

    def _ids_of(self, written: Sequence[FragmentMetadata]) -> list[int]:
        """A transaction may lack the ids that its fragments got. As a rule they are the highest."""
        dataset, paths = self._history.checkout(self.version), [f.files[0].path for f in written]
        wanted, found = set(paths), dict[str, int]()
        for number in sorted(dataset.fragment_ids(), reverse=True):
            if len(found) == len(wanted):
                break
            found |= dict.fromkeys(wanted & data_files([fragment_at(dataset, number).metadata]), number)
        if len(found) < len(wanted):
            raise _CannotTell(
                f"version {self.version} has other files than its transaction names", row_ids_tell=True
            )
        return [found[path] for path in paths]

    def _compact(self, before: int, commit: Commit) -> None:
        """A compaction writes the live rows of its fragments in their order."""
        for old, made in commit.groups:
            if not any(fragment.id in self._new for fragment in old):
                continue
            is_new = np.concatenate([self._take_new_mask(before, fragment) for fragment in old])
            ends = np.cumsum([fragment.physical_rows for fragment in made], dtype=np.int64)
            is_sorted_anew = any(fragment.clustering_id is not None for fragment in made)
            if sum(f.physical_rows for f in made) != len(is_new) or (is_sorted_anew and not is_new.all()):
                raise _CannotTell(
                    f"version {self.version} rewrote old and new rows in another order", row_ids_tell=True
                )
            for number, part in zip(self._ids_of(made), np.split(is_new, ends[:-1]), strict=False):
                if part.any():
                    self._new[number] = WHOLE if part.all() else runs(np.flatnonzero(part))

    def _take_new_mask(self, before: int, fragment: FragmentMetadata) -> np.ndarray:
        """Returns for each live row of a fragment whether it is new, and forgets the fragment."""
        bounds = self._new.pop(fragment.id, None)
        if self._history.is_readable(before):
            offsets = live_offsets(fragment_at(self._history.checkout(before), fragment.id))
            return within(() if bounds is None else bounds, offsets)
        if bounds is None or bounds is WHOLE:
            return np.full(fragment.num_rows, bounds is WHOLE)
        raise _CannotTell(f"version {before} was cleaned away", row_ids_tell=True)

    def _match_fingerprint(self, before: int, last: Step) -> bool:
        """If the fragments of `before` are all there unchanged, marks the others as new and returns True."""
        history = self._history
        seen = history.fingerprint(before) if history.is_readable(before) else self._seen
        if seen is None:
            return False
        for fragments, compaction in (
            (history.fragments(self.version), None),
            (history.fragments_before(self.version), last.commit),
        ):
            files = row_files(fragments)
            appeared = [number for number in files if number > seen.last_fragment]
            kept = {number: names for number, names in files.items() if number <= seen.last_fragment}
            if hash_of(kept) == seen.fragments_hash and (seen.is_distinct or not appeared):
                self._new |= dict.fromkeys(appeared, WHOLE)
                if compaction:
                    self._compact(last.before, compaction)
                return True
        return False

    def _cross_cleaned_versions(self, before: int, steps: Sequence[Step]) -> None:
        what = f"versions between {before} and {self.version} were cleaned away"
        history = self._history
        if history.is_readable(before) and not _rows_only_in(
            history.checkout(self.version), history.checkout(before)
        ):
            return
        if not any(step.effect in _HIDES_FROM_ROW_IDS for step in steps):  # maintenance has recorded them all
            raise _CannotTell(what, row_ids_tell=True)
        can_compare = self.has_row_versions and history.is_readable(before)
        raise _CannotTell(what, row_ids_tell=can_compare and self._same_old_rows(before))

    def _same_old_rows(self, before: int) -> bool:
        """Whether, by their stable ids, the rows from up to `since` are the same as in an earlier version."""
        old = f"_row_created_at_version <= {self._since}"
        earlier, later = (
            np.sort(self._history.checkout(version).to_table([], old, with_row_id=True)["_rowid"].to_numpy())
            for version in (before, self.version)
        )
        return np.array_equal(earlier, later)

    def _require_old_rows_stayed(self, before: int, doubt: _CannotTell) -> None:
        """Fragments that appeared are new, unless an old row has left: it may have moved into them."""
        if not self._history.is_readable(before) or (self.needs_row_versions and doubt.row_ids_tell):
            raise doubt
        earlier, later = self._history.checkout(before), self._history.checkout(self.version)
        appeared = _rows_only_in(later, earlier)
        if not appeared:
            return
        if any(
            len(offsets) < fragment_at(later, number).count_rows() for number, offsets in appeared.items()
        ):
            raise doubt  # a deletion was undone
        if self.needs_row_versions:
            if not self._same_old_rows(before):
                raise doubt
        elif not all(
            within(self._new.get(n, ()), offsets).all()
            for n, offsets in _rows_only_in(earlier, later).items()
        ):
            raise doubt
        self._new |= dict.fromkeys(appeared, WHOLE)

    def _require_none_back(self, before: int, restore: Step) -> None:
        """A row that a restore brings back may or may not have been published."""
        history, doubt = (
            self._history,
            _CannotTell(f"version {restore.after} restored version {restore.before}"),
        )
        if not history.is_readable(before) or restore.after != self.version:
            raise _CannotTell(f"{doubt.what}, and the versions around it were cleaned away")
        if _rows_only_in(history.checkout(self.version), history.checkout(before)):
            raise doubt


def _rows_only_in(dataset: lance.LanceDataset, other: lance.LanceDataset) -> dict[int, Addresses]:
    """Returns, by fragment id, the offsets of the rows that `other` does not have at that address."""
    others = {fragment.fragment_id: fragment for fragment in other.get_fragments()}
    found = {}
    for fragment in dataset.get_fragments():
        twin = others.get(fragment.fragment_id)
        # Older releases of Lance give out the same ids again after an overwrite.
        if twin is None or data_files([twin.metadata]).isdisjoint(data_files([fragment.metadata])):
            found[fragment.fragment_id] = live_offsets(fragment)
        elif twin.deletion_file() != fragment.deletion_file():
            found[fragment.fragment_id] = np.setdiff1d(live_offsets(fragment), live_offsets(twin), True)
    return {number: offsets for number, offsets in found.items() if len(offsets)}


def _by_row_version(dataset: lance.LanceDataset, since: int) -> Bounds:
    """With stable row ids, each row knows the version that added it."""
    batches = dataset.to_batches([], f"_row_created_at_version > {since}", with_row_address=True)
    found = [runs(np.sort(addresses_of(batch[ADDRESS]))) for batch in batches if batch.num_rows]
    bounds, counts = np.unique(np.concatenate([np.empty(0, np.int64), *found]), return_counts=True)
    return tuple(bounds[counts == 1].tolist())  # two runs that meet are one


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
