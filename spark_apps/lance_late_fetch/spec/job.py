"""What the driver is asked to do. Plain values, without secrets."""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.increment import DEFAULT_SERIES, Increment
from lance_late_fetch.spec.pin import TARGET, Pin
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.table import clean_uri, secrets_in
from lance_late_fetch.user_code import checked_name

Value = str | bool | int | float | Decimal | bytes | date | datetime | list["Value"] | None
PartitionValue = str | bool | int | date | datetime


@dataclass(frozen=True)
class Parquet:
    """A side input. It has no versions, so the first try records its files."""

    uri: str


@dataclass(frozen=True)
class Query:
    sources: Mapping[str, Pin | Parquet]
    sql: str | None = None
    parameters: Mapping[str, Value] = field(default_factory=dict)
    require_late: tuple[str, ...] = ()
    #: "module:function" that makes a DataFrame, in place of `sql`.
    job: str | None = None
    #: "module:function" or "module:Class" that is run on each batch of the result.
    transform: str | None = None

    @property
    def pins(self) -> dict[str, Pin]:
        return {name: source for name, source in self.sources.items() if isinstance(source, Pin)}

    @property
    def increments(self) -> dict[str, Pin]:
        return {name: pin for name, pin in self.pins.items() if pin.since is not None}

    def __post_init__(self) -> None:
        if (self.sql is None) == (self.job is None):
            raise JobError("Give exactly one of sql and job.")
        for name in ("job", "transform"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, checked_name(getattr(self, name), name))
        if not self.sources:
            raise JobError("The job has no source. Name at least one table.")
        if len({name.lower() for name in self.sources}) < len(self.sources):
            raise JobError(
                f"Spark ignores case, so the source names {list(self.sources)} must differ by more."
            )
        # Editors on Windows start a file with a byte-order mark, which Spark takes for a token.
        object.__setattr__(self, "sql", self.sql and self.sql.lstrip("\ufeff").strip())
        if self.sql == "":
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
    checks: Checks | None = None
    #: Before an incremental run is submitted, it gets its `increment` and `partition`.
    incremental: bool = False
    #: The increments that the run adds to, or that go on from its overwrite.
    series: str = DEFAULT_SERIES
    increment: Increment | None = None

    @property
    def only_adds(self) -> bool:
        return self.increment is not None and not self.increment.is_repeat

    def marked(self, receipt: Receipt) -> Receipt:
        """With its place in the series."""
        series = self.series if self.incremental or not self.partition else None
        return replace(receipt, series=series, increment=self.increment.to_json() if self.increment else None)


@dataclass(frozen=True)
class Backfill:
    """The target of a job that writes its transform's columns back to the rows of its one source."""

    uri: str
    checks: Checks | None = None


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

    def receipt(
        self, target_uri: str, rows: int, sources: dict[str, dict[str, Any]], query_hash: str
    ) -> Receipt:
        return Receipt(
            target_uri=target_uri,
            partition={},
            rows=rows,
            sources=sources,
            query_hash=query_hash,
            run=dict(self.run),
            run_key=self.run_key,
            task_key=self.task_key,
            attempt_id=self.id,
            try_number=self.try_number,
            started_at=self.started_at.isoformat(),
        )


@dataclass(frozen=True)
class Job:
    query: Query
    #: None only explains the query.
    target: Target | Backfill | None
    attempt: Attempt = field(default_factory=Attempt)

    @property
    def is_incremental(self) -> bool:
        return isinstance(self.target, Target) and self.target.incremental

    def __post_init__(self) -> None:
        increments = self.query.increments
        if self.is_incremental and len(increments) != 1:
            raise JobError(
                f"An incremental run needs exactly one source pinned with since, not {len(increments)}."
            )
        if increments and isinstance(self.target, Target) and not self.is_incremental:
            raise JobError(
                f"Source {next(iter(increments))!r} has only the rows added since a version, so its result must "
                "not replace others. Write with incremental=True (--incremental), or pin without since."
            )
        if not self.is_incremental and any(pin.since == TARGET for pin in increments.values()):
            raise JobError(
                f'Only an incremental run has a target for since="{TARGET}". Give a version; or for a column '
                "backfill, choose the rows by a condition such as `embedding IS NULL`."
            )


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


def query_hash(query: Query, target: Target | Backfill) -> str:
    """Names the query and its settings, whichever versions they run on."""
    return digest(
        query.sql, sorted(query.parameters.items()), query.require_late, query.job, query.transform, target
    )


def is_parquet(uri: str) -> bool:
    return uri.strip().rstrip("/").lower().endswith(".parquet")


def parquet(uri: str) -> Parquet:
    """Spark reads it, so the scheme stays as it is given: s3a is not s3 there."""
    return Parquet(uri.strip().rstrip("/") if "://" in uri else clean_uri(uri))


def backfill_query(
    pin: Pin, where: str | None, read_columns: Sequence[str], transform: str, parameters: Mapping[str, Value]
) -> Query:
    columns = ", ".join(map(quoted, read_columns)) or "*"
    condition = "" if where is None else f" WHERE (\n{where.strip().rstrip(';')}\n)"
    return Query({"source": pin}, f"SELECT {columns} FROM source{condition}", parameters, transform=transform)


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def partition_to_replace(
    replace_partition: Mapping[str, object] | None, overwrite: bool, incremental: bool = False
) -> dict[str, PartitionValue]:
    """Checks that exactly one way to write is named, and that its values are real."""
    if (bool(replace_partition), overwrite, incremental).count(True) != 1:
        raise JobError(
            "Name exactly one way to write: replace_partition with at least one column, overwrite or incremental."
        )
    return partition_values(replace_partition)


def series_named(name: str | None, partition: Mapping[str, PartitionValue]) -> str:
    if name and partition:
        raise JobError(f"The series {name!r} is for an incremental run or an overwrite, not for a partition.")
    return (name or "").strip() or DEFAULT_SERIES


def partition_text(value: PartitionValue) -> str:
    return value.isoformat() if isinstance(value, date) else str(value)


def partition_values(given: Mapping[str, object] | None) -> dict[str, PartitionValue]:
    partition: dict[str, PartitionValue] = {}
    for column, raw in sorted((given or {}).items()):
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
