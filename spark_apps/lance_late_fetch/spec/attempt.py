"""Who is publishing: the run, its try, and this start of a driver."""

import getpass
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Self

from lance_late_fetch.spec.hashing import digest


def _random_key() -> str:
    return uuid.uuid4().hex[:16]


@dataclass(frozen=True)
class Attempt:
    """One start of a driver. The defaults make it a run of its own."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    #: Only for people to read. No decision rests on a clock.
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    #: Shared by the tries of a run. Only one of them commits.
    run_key: str = field(default_factory=_random_key)
    #: Shared by all tries of a task instance, before and after a clear.
    task_key: str = field(default_factory=_random_key)
    #: Shared by the tries that have one place in the order, even if the query is edited between them.
    #: None stands for the run key.
    order_key: str | None = None
    try_number: int = 1
    #: Whether someone cleared the task, and so asked for its rows to be replaced.
    is_cleared: bool = False
    #: Whether a scheduler may try again even after an error that no retry can mend.
    is_always_retried: bool = False
    #: Its place in the order of the target's runs. The runner sets it.
    sequence: int = 0
    #: Who ran it, for the receipt.
    run: Mapping[str, str | int] = field(default_factory=dict)

    @classmethod
    def by_user(cls, run_key: object, write: Mapping[str, Any]) -> Self:
        """Returns an attempt outside Airflow. Calls with one `run_key` that `write` the same rows are one run."""
        attempt = cls(run={"user": getpass.getuser()})
        if run_key is None:
            return attempt
        # A retry may have mended an option, such as `merge_schema`.
        rows = {name: write.get(name) for name in ("operation", "partition", "columns", "series")}
        key = digest({"run_key": str(run_key), "write": rows})
        return replace(
            attempt,
            run_key=key,
            task_key=key,
            is_always_retried=True,
            run={**attempt.run, "run_key": str(run_key)},
        )

    def restarted(self) -> Self:
        """Returns the same try with a new id. A cluster may start a driver twice on the same files."""
        return replace(self, id=uuid.uuid4().hex)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"started_at": self.started_at.isoformat()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(**{**data, "started_at": datetime.fromisoformat(data["started_at"])})
