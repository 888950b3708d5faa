"""What a job reads, and what it computes from that."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.files import Files, Parquet, files_from_json
from lance_late_fetch.spec.hashing import without_defaults
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.values import Value, plain, value_from_json, value_to_json
from lance_late_fetch.user_code import checked_functions, checked_name

#: Ranges of row addresses as start, stop, start, stop…, in order. None of them spans two fragments.
Bounds = tuple[int, ...]
DELETED_FROM = "target"
#: What a source can be.
Input = Pin | Files | Parquet

_WHERE = re.compile(r"\Awhere\b\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Query:
    sources: Mapping[str, Input]
    sql: str | None = None
    parameters: Mapping[str, Value] = field(default_factory=dict)
    require_late: tuple[str, ...] = ()
    #: The "module:function" that makes a DataFrame, in place of `sql`.
    job: str | None = None
    #: The "module:function" or "module:Class" that is run on each batch of the result.
    transform: str | None = None
    #: The scalar indexes that scans may use, as `ds_idx` or `crawl.ds_idx`.
    trust_indexes: tuple[str, ...] = ()
    #: In place of `sql`: describes a DataFrame that the caller has built in its own Spark session.
    frame: str | None = None
    #: Where the rows of a source with `since` are, if the runner has already found that out.
    added_rows: Mapping[str, Bounds] = field(default_factory=dict)
    #: The columns that the transform gets, if not all. The others pass it by.
    read_columns: tuple[str, ...] = ()
    #: The name under which the query sees the head of its own target.
    target_as: str | None = None
    #: The user's word for the state of their Python code, and of what the query reads outside its sources.
    code_version: str | None = None
    #: Whether the SQL or a parameter holds something that must be stored nowhere.
    has_secrets: bool = False
    #: In place of `sql`: the condition that chooses the rows of a delete. It is stored nowhere, nor are its parameters.
    where: str | None = None
    #: The name that the SQL calls → the "module:function" that it stands for.
    functions: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if [self.sql, self.job, self.frame, self.where].count(None) != 3:
            raise JobError("Give exactly one of sql and job.")
        for name in ("job", "transform"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, checked_name(getattr(self, name), name))
        object.__setattr__(self, "functions", checked_functions(self.functions))
        if self.read_columns and not self.transform:
            raise JobError("read_columns names the columns that a transform gets, and this job has none.")
        if not self.sources and self.frame is None and not self.target_as:
            raise JobError("The job has no source. Name at least one table.")
        tables = [*self.sources, *filter(None, [self.target_as])]
        if len({name.lower() for name in tables}) < len(tables):
            raise JobError(f"Spark ignores case, so the source names {tables} must differ by more.")
        # Editors on Windows start a file with a byte-order mark, which Spark takes for a token.
        object.__setattr__(self, "sql", self.sql and self.sql.lstrip("\ufeff").strip())
        if self.sql == "":
            raise JobError("The SQL is empty. Give one query.")
        parameters = {name: plain(value, f"parameter {name!r}") for name, value in self.parameters.items()}
        object.__setattr__(self, "parameters", parameters)

    @property
    def pins(self) -> dict[str, Pin]:
        return {name: source for name, source in self.sources.items() if isinstance(source, Pin)}

    @property
    def files(self) -> dict[str, Files]:
        return {name: source for name, source in self.sources.items() if isinstance(source, Files)}

    @property
    def pins_with_since(self) -> dict[str, Pin]:
        return {name: pin for name, pin in self.pins.items() if pin.since is not None}

    def computation(self) -> dict[str, Any]:
        """Returns what decides the result's rows apart from the sources, as JSON."""
        return without_defaults(
            {
                "sql": self.sql,
                "parameters": self._parameters_as_json() if self.where is None else {},
                "job": self.job,
                "transform": self.transform,
                "frame": self.frame,
                "target_as": self.target_as,
                "read_columns": list(self.read_columns),
                "functions": dict(self.functions),
            }
        )

    def to_json(self) -> dict[str, Any]:
        return {
            **self.computation(),
            "where": self.where,
            "parameters": self._parameters_as_json(),
            "sources": {name: source.to_json() for name, source in self.sources.items()},
            "require_late": list(self.require_late),
            "trust_indexes": list(self.trust_indexes),
            "code_version": self.code_version,
            "has_secrets": self.has_secrets,
            "added_rows": {name: list(bounds) for name, bounds in self.added_rows.items()},
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(
            sources={
                name: Pin.from_json(source) if "version" in source else files_from_json(source)
                for name, source in data["sources"].items()
            },
            sql=data.get("sql"),
            parameters={name: value_from_json(value) for name, value in data.get("parameters", {}).items()},
            require_late=tuple(data["require_late"]),
            job=data.get("job"),
            transform=data.get("transform"),
            trust_indexes=tuple(data["trust_indexes"]),
            frame=data.get("frame"),
            added_rows={name: tuple(bounds) for name, bounds in data["added_rows"].items()},
            read_columns=tuple(data.get("read_columns", ())),
            target_as=data.get("target_as"),
            code_version=data["code_version"],
            has_secrets=data["has_secrets"],
            where=data["where"],
            functions=data.get("functions", {}),
        )

    def _parameters_as_json(self) -> dict[str, Any]:
        return {name: value_to_json(value) for name, value in self.parameters.items()}


def rows_for_new_columns(
    pin: Pin,
    where: str | None,
    read_columns: Sequence[str],
    transform: str,
    parameters: Mapping[str, Value],
    trust_indexes: Sequence[str] = (),
) -> Query:
    """Returns the query of a job that adds columns: it hands the chosen rows to the transform."""
    columns = ", ".join(map(quoted, read_columns)) or "*"
    condition = "" if where is None else f" WHERE (\n{where.strip().rstrip(';')}\n)"
    sql = f"SELECT {columns} FROM source{condition}"
    return Query({"source": pin}, sql, parameters, transform=transform, trust_indexes=tuple(trust_indexes))


def rows_to_delete(
    where: str,
    sources: Mapping[str, Input],
    parameters: Mapping[str, Value],
    trust_indexes: Sequence[str] = (),
) -> Query:
    """Returns the query of a delete. Its condition sees the table as `target`."""
    if any(name.lower() == DELETED_FROM for name in sources):
        raise JobError(f"In a delete, {DELETED_FROM!r} is the table itself. Give the source another name.")
    condition = _WHERE.sub("", str(where).lstrip("\ufeff").strip()).rstrip("; \t\r\n")
    if not condition:
        raise JobError("The condition is empty. To delete every row, give `true` and set allow_empty.")
    return Query(
        sources, None, parameters, trust_indexes=tuple(trust_indexes), target_as=DELETED_FROM, where=condition
    )


def quoted(name: str) -> str:
    """Returns a name as an identifier of Spark SQL."""
    return "`" + name.replace("`", "``") + "`"


def names(given: str | Sequence[str]) -> tuple[str, ...]:
    """Accepts one name in place of a list of them."""
    return (given,) if isinstance(given, str) else tuple(given)
