"""The mode that removes rows by a condition."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.attempt import Attempt
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.modes.base import Mode, require_fixed_since
from lance_late_fetch.spec.query import DELETED_FROM, Input, Query
from lance_late_fetch.spec.values import Value, counted

if TYPE_CHECKING:
    from lance_late_fetch.spec.receipt import Receipt


_WHERE = re.compile(r"\Awhere\b\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Delete(Mode):
    """Removes the rows that the query's condition chooses."""

    operation: ClassVar[str] = "delete"
    removes_for_good: ClassVar[bool] = True
    is_often_empty: ClassVar[bool] = True

    #: Lets it remove every row.
    allow_empty: bool = False

    def check(self, query: Query, checks: Checks | None) -> None:
        require_fixed_since(query)
        if checks and checks != Checks(checks.min_rows, checks.max_rows):
            raise JobError(
                "A delete has only the checks min_rows and max_rows, which count the rows that it removes."
            )

    def must_confirm(self, receipt: "Receipt", attempt: Attempt) -> bool:
        """The condition is in no hash, so two deletes under one key of the user's look alike."""
        return attempt.users_key is not None and receipt.started_at != attempt.started_at.isoformat()

    @classmethod
    def subject(cls, receipt: "Receipt") -> str:
        return f"a delete of {counted(receipt.rows_removed, 'row')}"

    @classmethod
    def effect(cls, receipt: "Receipt") -> tuple[str, str]:
        return (
            "Deleted",
            f"{counted(receipt.rows_removed, 'row')} from {receipt.target_uri} as version {receipt.target_version}",
        )

    @classmethod
    def is_news(cls, receipt: "Receipt") -> bool:
        return bool(receipt.rows_removed)


def rows_to_delete(
    where: str, sources: Mapping[str, Input], parameters: Mapping[str, Value], **options: Any
) -> Query:
    """Returns the query of a delete. Its condition sees the table as `target`. `options` are those of Query."""
    if any(name.lower() == DELETED_FROM for name in sources):
        raise JobError(f"In a delete, {DELETED_FROM!r} is the table itself. Give the source another name.")
    condition = _WHERE.sub("", str(where).lstrip("\ufeff").strip()).rstrip("; \t\r\n")
    if not condition:
        raise JobError("The condition is empty. To delete every row, give `true` and set allow_empty.")
    return Query(
        sources, None, parameters, target_as=DELETED_FROM, where=condition, is_withheld=True, **options
    )
