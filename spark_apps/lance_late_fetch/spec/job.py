"""A job is all that the driver is asked to do. It holds no secret."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from lance_late_fetch.spec.attempt import Attempt
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.hashing import digest, without_defaults
from lance_late_fetch.spec.modes import INCIDENTAL_FIELDS, Mode, Revert, mode_from_json, mode_to_json
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.table import TableRef
from lance_late_fetch.spec.values import partition_values


@dataclass(frozen=True)
class Target:
    table: TableRef
    mode: Mode
    checks: Checks | None = None

    def to_json(self) -> dict[str, Any]:
        checks = without_defaults(asdict(self.checks)) if self.checks else None
        return {"table": asdict(self.table), "mode": mode_to_json(self.mode), "checks": checks}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        checks = None if data["checks"] is None else Checks(**data["checks"])
        return cls(TableRef.from_json(data["table"]), mode_from_json(data["mode"]), checks)


@dataclass(frozen=True)
class Job:
    query: Query
    target: Target
    attempt: Attempt = field(default_factory=Attempt)
    #: A hash of the Spark settings that its launcher passes. None if they are not known.
    settings: str | None = None
    #: The rows and stored bytes that it may read. The runner sets it for the launcher, where it is known.
    size: tuple[int, int] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.target.mode.check(self.query)

    @property
    def why_nothing_ran(self) -> str:
        return f"{', '.join(self.query.pins_with_since)} has no rows that {self.target.table.name} lacks."

    @property
    def runs(self) -> list["Job"]:
        """The jobs that each leave one receipt."""
        return [self]

    def credentials(self, options_of: Callable[[TableRef], Mapping[str, str]]) -> Credentials:
        return credentials_for(self.query, self.target, options_of)

    def draft_receipt(self) -> Receipt:
        """Returns the receipt as far as it is known before any row is read."""
        attempt = self.attempt
        return Receipt(
            operation=self.target.mode.operation,
            target_uri=self.target.table.uri,
            sources={name: source.to_json() for name, source in self.query.sources.items()},
            query_hash=query_hash(self.query, self.target),
            run=dict(attempt.run),
            run_key=attempt.run_key,
            task_key=attempt.task_key,
            attempt_id=attempt.id,
            try_number=attempt.try_number,
            sequence=attempt.sequence,
            started_at=attempt.started_at.isoformat(),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "query": self.query.to_json(),
            "target": self.target.to_json(),
            "attempt": self.attempt.to_json(),
            "settings": self.settings,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(
            Query.from_json(data["query"]),
            Target.from_json(data["target"]),
            Attempt.from_json(data["attempt"]),
            data["settings"],
        )


def credentials_for(
    query: Query, target: Target | None, options_of: Callable[[TableRef], Mapping[str, str]]
) -> Credentials:
    """Asks `options_of` for the keys of each source that Lance reads, and of the target."""
    sources = {name: source.table for name, source in (query.pins | query.files).items()}
    return Credentials(
        {name: options_of(table) for name, table in sources.items()},
        options_of(target.table) if target else {},
    )


def revert_job(table: TableRef, partition: Mapping[str, object], version: int, *, force: bool) -> Job:
    """Returns the job that puts a partition back. The runner narrows its query to that partition."""
    old = Pin(table.uri, version, table.conn_id, chosen=True, name=table.entry.name if table.entry else None)
    query = Query({"old": old}, "SELECT * FROM old")
    return Job(query, Target(table, Revert(partition_values(partition), force)))


def query_hash(query: Query, target: Target) -> str:
    """Returns a hash of the query and its write settings, whichever versions they run on."""
    written = target.to_json()
    for name in INCIDENTAL_FIELDS:
        written["mode"].pop(name, None)
    settings = {
        "require_late": list(query.require_late),
        "mode": written["mode"],
        "checks": written["checks"],
    }
    return digest({**query.computation(), **without_defaults(settings), "target": target.table.uri})
