"""The `lance` connection."""

import json
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from airflow.sdk import BaseHook
from airflow.sdk.log import mask_secret

from lance_late_fetch.errors import STORE_ERRORS, JobError, LateFetchError, brief
from lance_late_fetch.spec.table import Location, clean_uri, redact, secrets_in

if TYPE_CHECKING:
    import lance

#: Lance takes several names for one option, and would pick at random among two that differ.
_CANONICAL = {
    "access_key_id": "aws_access_key_id",
    "secret_access_key": "aws_secret_access_key",
    "session_token": "aws_session_token",
    "region": "aws_region",
    "region_name": "aws_region",
    "endpoint": "aws_endpoint",
    "endpoint_url": "aws_endpoint",
    "virtual_hosted_style_request": "aws_virtual_hosted_style_request",
}
_VIRTUAL = "aws_virtual_hosted_style_request"


class LanceHook(BaseHook):
    """Turns a connection into Lance's `storage_options`.

    :param lance_conn_id: A `lance` connection. Local paths need none, and without one Lance reads its
        usual environment variables.
    """

    conn_name_attr = "lance_conn_id"
    default_conn_name = "lance_default"
    conn_type = "lance"
    hook_name = "Lance"

    def __init__(self, lance_conn_id: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.lance_conn_id = lance_conn_id

    def get_storage_options(self, uri: str | None = None) -> dict[str, str]:
        """With virtual-hosted addressing, the endpoint includes the bucket of `uri`."""
        if not self.lance_conn_id:
            return {}
        connection = self.get_connection(self.lance_conn_id)
        extra = {key: value for key, value in connection.extra_dejson.items() if key != "test_uri"}
        extra |= extra.pop("storage_options", None) or {}
        style = str(extra.pop("addressing_style", None) or "path").strip().lower()
        if style not in ("path", "virtual"):
            raise JobError(
                f"The addressing_style of {self.lance_conn_id!r} is {style!r}, not path or virtual."
            )
        given = {
            "aws_access_key_id": connection.login,
            "aws_secret_access_key": connection.password,
            "aws_endpoint": _endpoint(connection.host, connection.port, connection.schema),
            _VIRTUAL: "true" if style == "virtual" else None,
        }
        is_s3 = uri is None or uri.lower().startswith("s3")
        for key, value in extra.items():
            if value not in (None, ""):
                given[_CANONICAL.get(key.lower(), key) if is_s3 else key] = value
        options = {
            k: v.strip() if isinstance(v, str) else json.dumps(v) for k, v in given.items() if v is not None
        }
        options = {key: value for key, value in options.items() if value}
        for secret in secrets_in(options):
            mask_secret(secret)
        return _completed(options, uri)

    def location(self, uri: object) -> Location:
        cleaned = clean_uri(uri)
        return Location(cleaned, self.get_storage_options(cleaned))

    def get_dataset(self, uri: str, version: int | None = None) -> "lance.LanceDataset":
        from lance_late_fetch.spec.pin import Pin
        from lance_late_fetch.table.pins import open_latest, open_pinned

        location = self.location(uri)
        return open_latest(location) if version is None else open_pinned(Pin(location.uri, version), location)

    def test_connection(self) -> tuple[bool, str]:
        from lance.file import LanceFileSession

        uri = self.get_connection(self.lance_conn_id or self.default_conn_name).extra_dejson.get("test_uri")
        if not uri:
            return False, "Set Test URI to a bucket or table, such as s3://bucket, for the test to list."
        try:
            location = self.location(uri)
        except LateFetchError as error:
            return False, str(error)
        try:
            impatient = {"client_max_retries": "0", **location.options}
            LanceFileSession(location.uri, impatient).list_with_delimiter()
        except STORE_ERRORS as error:
            return False, redact(f"Cannot list {location.uri}: {brief(error)}", secrets_in(location.options))
        return True, f"Listed {location.uri}."


def _endpoint(host: str | None, port: int | None, scheme: str | None) -> str | None:
    if not host or not host.strip():
        return None
    url = host.strip().rstrip("/")
    if "://" not in url:
        url = f"{'http' if scheme == 'http' else 'https'}://{url}"
    return f"{url}:{port}" if port and urlsplit(url).port is None else url


def _completed(options: dict[str, str], uri: str | None) -> dict[str, str]:
    if "aws_endpoint" not in options:
        return options
    endpoint = urlsplit(options["aws_endpoint"])
    bucket = urlsplit(uri or "").netloc
    if (
        options.get(_VIRTUAL, "").lower() == "true"
        and bucket
        and not endpoint.netloc.startswith(f"{bucket}.")
    ):
        endpoint = endpoint._replace(netloc=f"{bucket}.{endpoint.netloc}")
    plain_http = {"allow_http": "true"} if endpoint.scheme == "http" else {}
    return {"aws_region": "us-east-1", **plain_http, **options, "aws_endpoint": endpoint.geturl()}
