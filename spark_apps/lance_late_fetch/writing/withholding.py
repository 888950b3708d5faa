"""Leaves the rows with a taken-down key out of what a task writes."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from lance_late_fetch.reading.assemble import Rows
from lance_late_fetch.reading.key_hashes import Mask
from lance_late_fetch.reading.takedown_list import ListedKeys
from lance_late_fetch.writing.destination import Destination


@dataclass(frozen=True)
class Withholding:
    listed: ListedKeys
    destination: Destination

    @property
    def result_columns(self) -> set[str]:
        """The columns whose values it needs."""
        return set(filter(None, map(self.destination.filler_of, self.listed.columns)))

    def among(self, rows: Rows) -> Mask:
        return self.listed.among(self.destination.as_stored(rows, self.listed.columns), rows.count)

    def before_a_transform(self, passing: Collection[str]) -> "Withholding | None":
        """Returns it for the keys that a transform cannot change, if there are any."""
        columns_of = {
            key: names
            for key, names in self.listed.columns_of.items()
            if all(self.destination.filler_of(name) in (None, *passing) for name in names)
        }
        if not columns_of:
            return None
        return replace(self, listed=replace(self.listed, columns_of=columns_of))
