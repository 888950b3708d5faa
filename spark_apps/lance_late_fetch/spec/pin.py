"""A pin: one version of one table, as it travels through XCom."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Final, Literal, Self

from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.table import clean_uri

#: As `since`: where the increments of the job's target ended.
TARGET: Final = "target"
Since = int | Literal["target"]


@dataclass(frozen=True)
class Pin:
    uri: str
    version: int
    conn_id: str | None = None
    #: The id of the commit that made this version. It tells a table from a later one at the same URI.
    commit_id: str | None = None
    #: Exposes only the rows that were added after this version. 0 is before the first.
    since: Since | None = None
    since_commit_id: str | None = None

    def whole(self) -> Self:
        return replace(self, since=None, since_commit_id=None)

    def starting(self, since: "Since | Pin") -> Self:
        """The same version, with only the rows that were added after an earlier one."""
        if isinstance(since, Pin) and since.uri != self.uri:
            raise JobError(f"since is a pin of {since.uri}. Give one of {self.uri}.")
        start, commit_id = (since.version, since.commit_id) if isinstance(since, Pin) else (since, None)
        if isinstance(start, int) and start > self.version:
            raise JobError(
                f"since is version {start}, which is later than version {self.version} of {self.uri}."
            )
        return replace(self, since=start, since_commit_id=commit_id)

    def to_json(self) -> dict[str, Any]:
        return {
            key: value for key, value in asdict(self).items() if self.since is not None or "since" not in key
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(
            uri=clean_uri(data["uri"]),
            version=parse_version(data["version"]),
            conn_id=data.get("conn_id"),
            commit_id=data.get("commit_id"),
            since=None if data.get("since") is None else parse_since(data["since"]),
            since_commit_id=data.get("since_commit_id"),
        )


def parse_version(value: object) -> int:
    """Lance would look a string up as a tag, and templates render numbers as strings."""
    text = str(value).strip()
    if not text.isdecimal() or int(text) < 1:
        raise JobError(f"A version is a whole number from 1, not {value!r}. To pin by name, use a tag.")
    return int(text)


def parse_since(value: object) -> Since:
    text = str(value).strip().lower()
    if text == TARGET:
        return TARGET
    if not text.isdecimal():
        raise JobError(f'since is {value!r}. Give a version, an earlier pin, or "{TARGET}".')
    return int(text)
