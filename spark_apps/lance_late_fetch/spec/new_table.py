"""How a target is created if it is missing."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.hashing import without_defaults

_FILE_VERSIONS = ("2.0", "2.1", "2.2")


@dataclass(frozen=True)
class NewTable:
    """How a missing target is created. It has no effect on a table that exists.

    :param schema: A `pyarrow.Schema`, or each column's type by name, such as `{"embedding": "float32[768]"}`.
        The default is the result's columns.
    :param stable_row_ids: Lets a row keep its id through updates and compactions.
    :param file_version: The version of Lance's file format, for older readers. The default is Lance's own.
    """

    schema: Any = None
    stable_row_ids: bool = False
    file_version: str | None = None

    def __post_init__(self) -> None:
        is_by_name = isinstance(self.schema, Mapping) and all(
            isinstance(t, str) for t in self.schema.values()
        )
        if not (
            self.schema is None
            or is_by_name
            or isinstance(self.schema, bytes)
            or hasattr(self.schema, "serialize")
        ):
            raise JobError(
                'The schema of a new table is a pyarrow.Schema, or names and types such as {"id": "int64"}.'
            )
        if self.file_version is not None:
            object.__setattr__(self, "file_version", str(self.file_version).strip())
            if self.file_version not in _FILE_VERSIONS:
                raise JobError(
                    f"file_version is {self.file_version!r}. Give one of {', '.join(_FILE_VERSIONS)}."
                )

    def to_json(self) -> dict[str, Any]:
        schema = self.schema
        if schema is not None and not isinstance(schema, Mapping):
            schema = base64.b64encode(schema if isinstance(schema, bytes) else schema.serialize()).decode()
        return without_defaults(
            {"schema": schema, "stable_row_ids": self.stable_row_ids, "file_version": self.file_version}
        )

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        schema = data.get("schema")
        return cls(**{**data, "schema": base64.b64decode(schema) if isinstance(schema, str) else schema})
