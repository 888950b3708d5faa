"""A pin: one version of one table, as it travels through XCom."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from lance_late_fetch.errors import JobError
from lance_late_fetch.location import clean_uri


@dataclass(frozen=True)
class Pin:
    uri: str
    version: int
    conn_id: str | None = None
    #: The id of the commit that made this version. It tells a table from a later one at the same URI.
    commit_id: str | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(
            uri=clean_uri(data["uri"]),
            version=parse_version(data["version"]),
            conn_id=data.get("conn_id"),
            commit_id=data.get("commit_id"),
        )


def parse_version(value: object) -> int:
    """Lance would look a string up as a tag, and templates render numbers as strings."""
    text = str(value).strip()
    if not text.isdecimal() or int(text) < 1:
        raise JobError(f"A version is a whole number from 1, not {value!r}. To pin by name, use a tag.")
    return int(text)
