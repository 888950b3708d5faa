"""What the driver is asked to do. Plain values, without secrets."""

import hashlib
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal

from lance_late_fetch.errors import JobError
from lance_late_fetch.location import secrets_in
from lance_late_fetch.snapshot import Pin

Value = str | bool | int | float | Decimal | bytes | date | datetime | list["Value"] | None
PartitionValue = str | bool | int | date | datetime


@dataclass(frozen=True)
class Query:
    sources: Mapping[str, Pin]
    sql: str
    parameters: Mapping[str, Value] = field(default_factory=dict)
    require_late: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.sources:
            raise JobError("The job has no source. Name at least one table.")
        if len({name.lower() for name in self.sources}) < len(self.sources):
            raise JobError(
                f"Spark ignores case, so the source names {list(self.sources)} must differ by more."
            )
        # Editors on Windows start a file with a byte-order mark, which Spark takes for a token.
        object.__setattr__(self, "sql", self.sql.lstrip("\ufeff").strip())
        if not self.sql:
            raise JobError("The SQL is empty. Give one query.")
        parameters = {name: _plain(value, f"parameter {name!r}") for name, value in self.parameters.items()}
        object.__setattr__(self, "parameters", parameters)


@dataclass(frozen=True)
class Target:
    uri: str
    #: The rows that the run replaces. Empty means all of them.
    partition: Mapping[str, PartitionValue]
    allow_empty: bool = False
    merge_schema: bool = False


@dataclass(frozen=True)
class Attempt:
    """One try at a run, with what is needed to order it against other tries."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    #: Shared by the retries of a run, and by nothing else: of these, only one commits.
    run_key: str = field(default_factory=lambda: digest(uuid.uuid4()))
    #: Shared by all tries of a task instance, which are ordered by number rather than by clock.
    task_key: str = field(default_factory=lambda: digest(uuid.uuid4()))
    try_number: int = 1
    #: Who ran it, for the receipt.
    run: Mapping[str, str | int] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    query: Query
    #: None only explains the query.
    target: Target | None
    attempt: Attempt = field(default_factory=Attempt)


@dataclass(frozen=True)
class Credentials:
    """Lance's storage options for each table. They reach the driver apart from the job."""

    sources: Mapping[str, Mapping[str, str]] = field(default_factory=dict, repr=False)
    target: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def secrets(self) -> list[str]:
        return [secret for options in (*self.sources.values(), self.target) for secret in secrets_in(options)]


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def query_hash(query: Query, target: Target) -> str:
    """Names the query and its settings, whichever versions they run on."""
    return digest(query.sql, sorted(query.parameters.items()), query.require_late, target)


def partition_to_replace(
    replace_partition: Mapping[str, object] | None, overwrite: bool
) -> dict[str, PartitionValue]:
    """Checks that exactly one way to write is named, and that its values are real."""
    if bool(replace_partition) == overwrite:
        raise JobError(
            "Name exactly one way to write: replace_partition with at least one column, or overwrite."
        )
    partition: dict[str, PartitionValue] = {}
    for column, raw in sorted((replace_partition or {}).items()):
        value = _plain(raw, f"partition column {column!r}")
        if value is None or (isinstance(value, str) and value.strip() in ("", "None")):
            raise JobError(
                f"The value for partition column {column!r} is {value!r}. If it comes from a template, "
                "the run may have no logical date: trigger it with one, or pass the value as a parameter."
            )
        if not isinstance(value, str | int | date):
            raise JobError(
                f"The value for partition column {column!r} is a {type(value).__name__}. "
                "Use a string, an integer, a boolean, a date or a timestamp."
            )
        partition[column] = value
    return partition


def _plain(value: object, what: str) -> Value:
    """Standard types only, because the cluster has neither pendulum nor the user's classes."""
    if isinstance(value, datetime):
        moment = value.astimezone(UTC) if value.tzinfo else value
        return datetime(*moment.timetuple()[:6], moment.microsecond, tzinfo=UTC)
    if isinstance(value, date):
        return date(value.year, value.month, value.day)
    if isinstance(value, list | tuple):
        return [_plain(item, what) for item in value]
    if isinstance(value, str):
        return "".join(value)
    if value is None or isinstance(value, bool | Decimal | bytes):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    raise JobError(
        f"The {what} is a {type(value).__name__}. "
        "Use a string, number, boolean, date, datetime, bytes, None or a list of those."
    )
