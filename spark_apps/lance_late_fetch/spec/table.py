"""How a table is named."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from lance_late_fetch.errors import JobError


@dataclass(frozen=True)
class TableRef:
    """A table's URI, and the Airflow connection that has its keys. It holds no secret itself."""

    uri: str
    conn_id: str | None = None

    @property
    def is_local(self) -> bool:
        return "://" not in self.uri


def clean_uri(uri: object) -> str:
    """Returns one spelling of a URI or path, which means the same in any working directory."""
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


def folder_of(uri: str) -> str:
    """Returns a URI without the parts that only say how to commit, so that `s3+ddb://` equals `s3://`."""
    if uri.startswith("s3+ddb://"):
        return "s3" + uri.removeprefix("s3+ddb").partition("?")[0].rstrip("/")
    return uri
