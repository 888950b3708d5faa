"""Files that are no Lance table, on any store that Lance reaches. A file is named by its whole URI, unescaped."""

import contextlib
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import lance
import pyarrow as pa
from lance.file import LanceFileSession

from lance_late_fetch.table.store import Store

#: Lance escapes any other character in a path, and then looks for the wrong file.
_PLAIN_PATH = re.compile(r"[A-Za-z0-9 _./=+,:@()!-]*")


@dataclass(frozen=True)
class PlainFiles:
    #: Of any folder in the bucket.
    store: Store

    def below(self, folder: str) -> Iterator[tuple[str, int, int]]:
        """Yields the path, size and time of change in milliseconds of each file, at any depth."""
        with self.store.access("list"):
            yield from _on_disk(folder) if self.store.is_local else self._in_the_bucket(folder)

    def single(self, uri: str) -> dict[str, list[int]]:
        """Returns the size and time of change of the file at a URI, by that URI. Nothing if there is no such file."""
        folder, _, name = uri.rpartition("/")
        with self.store.access("list"):
            if self.store.is_local:
                return {uri: [*_stamp(Path(uri))]} if Path(uri).is_file() else {}
            listed = self._in_the_bucket(folder) if uri != self._bucket.uri and self._exists(uri) else ()
            return next(({uri: [size, changed]} for path, size, changed in listed if path == name), {})

    def read(self, uri: str, size: int) -> bytes:
        with self.store.access(f"read {uri} in"):
            if self.store.is_local:
                return Path(uri).read_bytes()
            session, path = self._reach(uri)
            return session.read_range(path, 0, size) if size else b""

    @contextlib.contextmanager
    def on_this_machine(self, uri: str) -> Iterator[str]:
        """Gives a file's path, or that of a temporary copy."""
        if self.store.is_local:
            yield uri
            return
        with tempfile.TemporaryDirectory() as folder:
            with self.store.access(f"read {uri} in"):
                session, path = self._reach(uri)
                session.download_file(path, copy := f"{folder}/file")
            yield copy

    def _in_the_bucket(self, folder: str) -> Iterator[tuple[str, int, int]]:
        # Only a dataset lists files with their sizes and times. Given a manifest, Lance opens one in any folder.
        model = lance.write_dataset(pa.table({"n": [1]}), f"memory://{uuid.uuid4().hex}")
        manifest = model._ds.serialized_manifest()
        dataset = lance.LanceDataset(
            self._escaped(folder), 1, serialized_manifest=manifest, storage_options=self.store.storage_options
        )
        for file in (file for batch in dataset.all_files() for file in batch.to_pylist()):
            path, size = file["path"], file["size_bytes"]
            # An empty object whose name ends in a slash marks a folder. It is listed without that slash.
            if path and (size or self._exists(f"{folder}/{path}")):
                yield path, size, round(file["last_modified"].timestamp() * 1000)

    def _exists(self, uri: str) -> bool:
        session, path = self._reach(uri)
        return session.contains(path)

    def _reach(self, uri: str) -> tuple[LanceFileSession, str]:
        if _PLAIN_PATH.fullmatch(path := uri.removeprefix(f"{self._bucket.uri}/")):
            return self._bucket.files, path
        return LanceFileSession(self._escaped(uri), self.store.storage_options, session=self._connections), ""

    def _escaped(self, uri: str) -> str:
        return self._bucket.uri + quote(uri.removeprefix(self._bucket.uri))

    @cached_property
    def _bucket(self) -> Store:
        return self.store.beside("/".join(self.store.uri.split("/")[:3]))

    @cached_property
    def _connections(self) -> Any:
        return lance.Session()  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[type["PlainFiles"], tuple[Store]]:
        return type(self), (self.store,)  # what is cached belongs to this process


def _on_disk(folder: str) -> Iterator[tuple[str, int, int]]:
    def refuse(error: OSError) -> None:
        raise error

    root = Path(folder).resolve()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True) if root.is_dir() else ():
        # A link such as `latest` would give the same files twice.
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for name in (name for name in links if Path(parent, name).resolve().is_relative_to(root)):
            folders.remove(name)
        for path in (Path(parent, name) for name in names):
            yield path.relative_to(folder).as_posix(), *_stamp(path)


def _stamp(path: Path) -> tuple[int, int]:
    stat = path.stat(follow_symlinks=path.exists())  # a broken link fails only if it is read
    return stat.st_size, stat.st_mtime_ns // 10**6
