"""Where a table is, and how to reach it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from lance_late_fetch.errors import JobError

_SECRET_OPTION = re.compile(r"secret|token|password|credential|authorization|sas|key$", re.IGNORECASE)
_SHORTEST_SECRET = 4  # masking a shorter value would garble ordinary words


@dataclass(frozen=True)
class Location:
    """A table's URI with Lance's `storage_options`, which may hold secrets."""

    uri: str
    options: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def is_local(self) -> bool:
        return "://" not in self.uri

    @property
    def storage_options(self) -> dict[str, str]:
        return dict(self.options)

    def child(self, path: str) -> "Location":
        base, mark, query = (self.uri, "", "") if self.is_local else self.uri.partition("?")
        return Location(f"{base}/{path}{mark}{query}", self.options)

    def is_same_as(self, other: "Location") -> bool:
        if self.is_local and other.is_local:
            return Path(self.uri).resolve() == Path(other.uri).resolve()
        return self.uri == other.uri and self._endpoints == other._endpoints

    @property
    def _endpoints(self) -> set[str]:
        return {value.rstrip("/") for key, value in self.options.items() if key.endswith("endpoint")}


def clean_uri(uri: object) -> str:
    """One spelling per table, which also means the same in another process's working directory."""
    text = "" if uri is None else str(uri).strip()
    if text in ("", "None"):
        raise JobError(f"The table's URI is {uri!r}. Give a path, or a URI such as s3://bucket/table.lance.")
    scheme, separator, rest = text.partition("://")
    if not separator:
        return str(Path(text).expanduser().absolute())
    if scheme.lower() == "file":
        return str(Path(unquote(urlsplit(text).path)))
    if urlsplit(text).password:
        raise JobError("A table's URI must hold no password. Put the keys in a Lance connection.")
    return f"{'s3' if scheme.lower() == 's3a' else scheme.lower()}://{rest.rstrip('/')}"


def secrets_in(options: Mapping[str, str]) -> list[str]:
    return [v for key, v in options.items() if _SECRET_OPTION.search(key) and len(v) >= _SHORTEST_SECRET]


def redact(text: str, secrets: Iterable[str]) -> str:
    """Stores echo parts of a refused request, its session token among them."""
    for secret in secrets:
        text = text.replace(secret, "***")
    return text
