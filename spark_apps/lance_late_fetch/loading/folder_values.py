"""Columns in the names of folders, such as `ds=2026-01-03/`."""

import contextlib
from collections.abc import Collection, Iterable, Mapping
from urllib.parse import unquote

import pyarrow as pa

from lance_late_fetch.arrow.types import is_text

NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"


def values_in(uri: str, folder: str) -> dict[str, str | None]:
    """Returns the values in the folders between `folder` and a file."""
    pairs = (name.partition("=") for name in uri[len(folder) :].split("/")[:-1])
    return {unquote(k): None if v == NULL_FOLDER else unquote(v) for k, equals, v in pairs if k and equals}


def with_folder_columns(
    own: pa.Schema, uris: Iterable[str], folder: str, stored: Mapping[str, pa.DataType]
) -> pa.Schema:
    """Adds those that the files themselves lack. One that is text in the target stays text, such as `hour=10`."""
    texts: dict[str, set[str | None]] = {}
    for uri in uris:
        for name, text in values_in(uri, folder).items():
            texts.setdefault(name, set()).add(text)
    fields = {field.name.lower(): field for field in own}
    for name, found in texts.items():
        known, kind = fields.get(name.lower()), stored.get(name.lower())
        if known is None or known.type == pa.null():
            field = pa.field(
                known.name if known else name, pa.string() if kind and is_text(kind) else _type_of(found)
            )
            own = own.set(own.get_field_index(known.name), field) if known else own.append(field)
    return own


def _type_of(texts: Collection[str | None]) -> pa.DataType:
    """A value becomes a number or a date only if all print back as they are written."""
    given = pa.array([*texts], pa.string())
    for kind in (pa.int32(), pa.int64(), pa.date32()):
        with contextlib.suppress(pa.ArrowInvalid):
            if given.cast(kind).cast(pa.string()) == given:
                return kind
    return pa.string()
