"""The files of a source that has no versions."""

import os
from pathlib import Path
from typing import Any

from lance_late_fetch.spec.hashing import digest
from lance_late_fetch.spec.query import Parquet

#: File → its size and time of change.
Listing = dict[str, list[int]]


def describe_files(uri: str, listing: Listing) -> dict[str, Any]:
    """Returns a source of files as the receipt names it."""
    return {"uri": uri, "files": len(listing), "files_hash": digest(listing)}


def local_files_hash(_: str, source: Parquet) -> str | None:
    """Lists a local Parquet source as Spark would. If the two differ, that only makes a driver start and look."""
    if "://" in source.uri or not Path(source.uri).exists():
        return None
    paths = [Path(source.uri)] if Path(source.uri).is_file() else []
    for folder, folders, files in os.walk(source.uri, followlinks=True):
        folders[:] = filter(_is_visible, folders)
        paths += [Path(folder, name) for name in files if _is_visible(name)]
    uris = {path.as_uri().replace("%3D", "="): path.stat() for path in paths if path.exists()}
    return digest({uri: [stat.st_size, stat.st_mtime_ns // 10**6] for uri, stat in uris.items()})


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and (not name.startswith("_") or "=" in name)
