"""How a target is created if it is missing."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.hashing import without_defaults

_FILE_VERSIONS = ("2.0", "2.1", "2.2")
#: Each run writes a file for each bucket.
_MOST_BUCKETS = 4096


@dataclass(frozen=True)
class NewTable:
    """How a missing target is created. It has no effect on a table that exists.

    :param schema: A `pyarrow.Schema`, or each column's type by name, such as `{"embedding": "float32[768]"}`.
        The default is the result's columns.
    :param stable_row_ids: Lets a row keep its id through updates and compactions.
    :param file_version: The version of Lance's file format, for older readers. The default is Lance's own.
    :param bucket_by: The key by whose hash rows are stored, sorted. A join or grouping on it needs no shuffle.
    :param buckets: How many buckets the key has. Give tables that are joined the same number.
    """

    schema: Any = None
    stable_row_ids: bool = False
    file_version: str | None = None
    bucket_by: Sequence[str] = ()
    buckets: int | None = None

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
        self._read_buckets()

    def _read_buckets(self) -> None:
        given = [self.bucket_by] if isinstance(self.bucket_by, str) else self.bucket_by or ()
        names = tuple(str(name).strip() for name in given)
        object.__setattr__(self, "bucket_by", names)
        if bool(names) != (self.buckets is not None):
            raise JobError(
                'Give bucket_by and buckets together, as in NewTable(bucket_by=["url"], buckets=64).'
            )
        if not names:
            return
        count = str(self.buckets).strip()
        if not (count.isdecimal() and 1 <= int(count) <= _MOST_BUCKETS):
            raise JobError(f"buckets is {self.buckets!r}. Give a whole number from 1 to {_MOST_BUCKETS:,}.")
        object.__setattr__(self, "buckets", int(count))

    def to_json(self) -> dict[str, Any]:
        schema = self.schema
        if schema is not None and not isinstance(schema, Mapping):
            schema = base64.b64encode(schema if isinstance(schema, bytes) else schema.serialize()).decode()
        return without_defaults(
            {
                "schema": schema,
                "stable_row_ids": self.stable_row_ids,
                "file_version": self.file_version,
                "bucket_by": list(self.bucket_by),
                "buckets": self.buckets,
            }
        )

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        schema = data.get("schema")
        return cls(**{**data, "schema": base64.b64decode(schema) if isinstance(schema, str) else schema})
