"""Columns in the names of folders, such as `ds=2026-01-03/`."""

import contextlib
from collections.abc import Collection, Iterable
from urllib.parse import unquote

import pyarrow as pa

NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"


def values_in(uri: str, folder: str) -> dict[str, str | None]:
    """Returns the values in the folders between `folder` and a file."""
    pairs = (name.partition("=") for name in uri[len(folder) :].split("/")[:-1])
    return {unquote(k): None if v == NULL_FOLDER else unquote(v) for k, equals, v in pairs if k and equals}


def folder_columns(uris: Iterable[str], folder: str, taken: Collection[str]) -> list[pa.Field]:
    """Returns those that the files themselves lack."""
    texts: dict[str, set[str | None]] = {}
    for uri in uris:
        for name, text in values_in(uri, folder).items():
            texts.setdefault(name, set()).add(text)
    lower = {name.lower() for name in taken}
    return [pa.field(name, _type_of(found)) for name, found in texts.items() if name.lower() not in lower]


def _type_of(texts: Collection[str | None]) -> pa.DataType:
    """A value becomes a number or a date only if all print back as they are written."""
    given = pa.array([*texts], pa.string())
    for kind in (pa.int32(), pa.int64(), pa.date32()):
        with contextlib.suppress(pa.ArrowInvalid):
            if given.cast(kind).cast(pa.string()) == given:
                return kind
    return pa.string()
