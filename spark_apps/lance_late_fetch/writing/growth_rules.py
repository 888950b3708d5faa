"""Decides whether a target's column may grow so that a result fits it."""

from dataclasses import dataclass
from functools import cached_property

import lance
import pyarrow as pa

from lance_late_fetch.arrow.growth import CannotGrow, Grown, Step, grown
from lance_late_fetch.arrow.types import has_blob
from lance_late_fetch.errors import JobError
from lance_late_fetch.reading.survey import Width, survey
from lance_late_fetch.table.columns import portable, with_bucket_mark_of
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.file_versions import can_add_columns, can_add_members
from lance_late_fetch.writing.schema_growth import Growth, require_no_index

_ON_REQUEST = {
    Step.ADD: "add the new members",
    Step.WIDEN: "widen it",
    Step.LACK: "write null for the members that the result lacks",
    Step.CHECK: "write the whole numbers as floats, where they stay as they are",
}
_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class GrowthRules:
    store: Store
    #: None for a table that is only declared.
    head: lance.LanceDataset | None
    merge_schema: bool
    #: False if a null in place of a member that the result lacks would wipe a stored value.
    may_lack_members: bool = True

    def fit(self, stored: pa.Field, given: pa.Field) -> tuple[Growth, set[Step]]:
        """Refuses what is not allowed. It changes nothing."""
        try:
            found = grown(stored, portable(given) if pa.types.is_nested(given.type) else given)
        except CannotGrow as reason:
            raise Growth(stored, given).refusal(self.store, str(reason) or "that could lose data") from None
        rewrites = not found.steps.isdisjoint({Step.SETTLE, Step.WIDEN, Step.ADD_INSIDE})
        after = stored
        if found.field != stored:
            after = with_bucket_mark_of(stored, portable(found.field))
        growth = Growth(stored, after, rewrites)
        if self.head is not None and growth.changes_the_type:
            self._require_possible(self.head, growth, found)
        self._require_asked_for(stored, given, found.steps)
        return growth, found.steps

    def _require_asked_for(self, stored: pa.Field, given: pa.Field, steps: set[Step]) -> None:
        types = f"Column {given.name!r} is {given.type} in the result but {stored.type} in {self.store.uri}"
        if Step.LACK in steps and not self.may_lack_members:
            raise JobError(
                f"{types}, so the upsert would wipe the members that the result lacks. Add them to the query, or "
                'set merge_schema, and missing_columns to "null".'
            )
        needed = [effect for step, effect in _ON_REQUEST.items() if step in steps]
        if needed and not self.merge_schema:
            raise JobError(
                f"{types}, which could lose data. Cast it, or set merge_schema to {' and '.join(needed)}."
            )

    def _require_possible(self, head: lance.LanceDataset, growth: Growth, found: Grown) -> None:
        version = head.data_storage_version
        if not can_add_columns(version):
            raise growth.refusal(self.store, f"no type changes in file version {version}")
        if Step.ADD in found.steps and not can_add_members(version):
            raise growth.refusal(self.store, f"a struct gains no member in file version {version}")
        if not growth.rewrites:
            return
        if has_blob(growth.before):
            raise growth.refusal(self.store, "a column with blobs is never written anew")
        with self.store.access("read"):
            require_no_index(self.store, head, growth)
            if Step.WIDEN in found.steps and self._widths[growth.name].is_heavy:
                raise growth.refusal(self.store, "a heavy column is never widened")
            # All values are checked when they are converted. These fail most runs before their query.
            for fragment in head.get_fragments()[-1:]:
                for batch in fragment.to_batches(columns=[growth.name], limit=_SAMPLED_ROWS):
                    growth.converted(batch[0], self.store, version)

    @cached_property
    def _widths(self) -> dict[str, Width]:
        assert self.head is not None
        return survey(self.head, self.store, self.head.get_fragments())
