"""The files of a source that has no versions."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lance_late_fetch.errors import JobError, LateFetchError
from lance_late_fetch.spec.files import Files, Parquet
from lance_late_fetch.spec.hashing import digest
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.table import layout
from lance_late_fetch.table.plain_files import PlainFiles
from lance_late_fetch.table.store import Store

#: File → its size and time of change.
Listing = dict[str, list[int]]
#: Returns the hash of a source's list of files, or None if they cannot be listed here.
FilesHash = Callable[[str, Files | Parquet], str | None]

#: Hidden files, and what Hadoop's writers leave beside their output. A name such as _DSC0001.jpg is data.
_NO_DATA = re.compile(
    r"(^|/)(\.[^/]*|_SUCCESS|_temporary|_(common_|spark_)?metadata|_(started|committed)_\d+|__MACOSX|Thumbs\.db"
    r"|[^/]*_\$folder\$)(/|$)"
)
#: The files of a Lance table, such as the run's own target, are no data either.
_IN_A_TABLE = re.compile(rf"(.*?/)??({layout.FOLDER}/|_versions/[^/]*\.manifest$)", re.DOTALL)
_NOT_TEXT = re.compile("[\ud800-\udfff]")


def describe_files(source: Mapping[str, Any], listing: Listing) -> dict[str, Any]:
    """Returns a source of files as the receipt names it."""
    return {**source, "files": len(listing), "files_hash": digest(listing)}


def files_of_source(name: str, source: Files, credentials: Credentials) -> PlainFiles:
    return PlainFiles(Store(source.table, credentials.sources.get(name, {})))


def list_files(source: Files, files: PlainFiles) -> Listing:
    """Lists a folder, a file or a pattern, in the order of the names."""
    folder, pattern = split_pattern(source.uri)
    wanted = re.compile(f"{_as_regex(pattern)}(/.*)?" if pattern else ".*", re.DOTALL)
    found = list(files.below(folder))
    tables = tuple({match[1] or "" for path, _, _ in found if (match := _IN_A_TABLE.match(path))})
    listing = {
        f"{folder}/{path}": [size, changed]
        for path, size, changed in found
        if wanted.fullmatch(path) and not _NO_DATA.search(path) and not path.startswith(tables)
    }
    for uri in (uri for uri in listing if _NOT_TEXT.search(uri)):
        raise JobError(f"The name of {uri!a} is not UTF-8. Rename it, or leave it out by a pattern.")
    return dict(sorted((listing or files.single(source.uri)).items()))


def require_unchanged(source: Files, files: PlainFiles, recorded: Listing) -> None:
    require_same(source.uri, recorded, list_files(source, files))


def require_same(uri: str, recorded: Listing, now: Listing) -> None:
    if changed := [file for file in recorded if now.get(file) != recorded[file]]:
        raise JobError(
            f"{len(changed)} files of {uri}, such as {changed[0]}, have changed or gone since this run's "
            "first try listed them, so it would read other data. To read them as they are now, clear the task, or give "
            "another --run-key."
        )


def split_pattern(uri: str) -> tuple[str, str]:
    """Returns the folder before the first `*`, and the pattern below it."""
    folder = uri.partition("*")[0].rpartition("/")[0] if "*" in uri else uri
    return folder, uri[len(folder) + 1 :]


def hasher_without_spark(credentials: Credentials) -> FilesHash:
    """Returns a FilesHash that lists each source once."""
    known: dict[str, str | None] = {}

    def files_hash(name: str, source: Files | Parquet) -> str | None:
        if source.uri not in known:
            known[source.uri] = listed(name, source)
        return known[source.uri]

    def listed(name: str, source: Files | Parquet) -> str | None:
        if isinstance(source, Parquet):
            return _local_parquet_hash(source)
        with contextlib.suppress(LateFetchError):
            return digest(list_files(source, files_of_source(name, source, credentials)))
        return None

    return files_hash


def _as_regex(pattern: str) -> str:
    """`*` stands for part of a name, and `**/` for any folders."""
    return re.escape(pattern).replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")


def _local_parquet_hash(source: Parquet) -> str | None:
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
