"""How the pages show a partition that needs a look."""

from dataclasses import dataclass

from lance_late_fetch.spec import status
from lance_late_fetch.spec.status import PartitionStatus, State


@dataclass(frozen=True)
class Mark:
    name: str
    symbol: str
    meaning: str
    #: False for what is often meant, or cannot be helped.
    is_urgent: bool = True

    @property
    def style(self) -> str:
        return self.name.replace(" ", "-")


FAILED = Mark(status.FAILED, "\N{MULTIPLICATION X}", "Its last try failed. Any rows are from before.")
OUT_OF_DATE = Mark(State.OUT_OF_DATE, "\N{CLOCKWISE OPEN CIRCLE ARROW}", "What its run read has changed.")
NOT_REACHED = Mark(
    status.NOT_REACHED, "\N{HORIZONTAL ELLIPSIS}", "A backfill failed before it came this far."
)
MISSING = Mark(State.MISSING, "?", "It has no rows and no run.")
EMPTY = Mark(status.EMPTY, "\N{EMPTY SET}", "It has a run, but no rows.")
EDITED = Mark(State.EDITED, "*", "Its rows have changed since its run.")
UNCHECKED = Mark(State.UNCHECKED, "~", "It may or may not be up to date.", is_urgent=False)
UNRECORDED = Mark(State.UNRECORDED, "+", "No run has published its rows as a partition.", is_urgent=False)
#: The most urgent first.
MARKS = (FAILED, OUT_OF_DATE, NOT_REACHED, MISSING, EMPTY, EDITED, UNCHECKED, UNRECORDED)


def marks_of(partition: PartitionStatus) -> list[Mark]:
    names = set(partition.findings)
    if partition.failed or partition.not_reached_by:  # that says why it is missing
        names.discard(MISSING.name)
    return [mark for mark in MARKS if mark.name in names]
