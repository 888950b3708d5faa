"""Serves a folder as a read-only S3 bucket on loopback, with added latency, and counts what is read.

moto loads a whole object to answer for one range, so it would be the only thing measured.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

BUCKET = "s3://bench"


@dataclass
class Traffic:
    storage_options: dict[str, str] = field(default_factory=dict)
    #: The size of each answer.
    answers: list[int] = field(default_factory=list)


@contextlib.contextmanager
def serving(folder: Path, latency: float) -> Iterator[Traffic]:
    traffic = Traffic()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            time.sleep(latency)
            url = urlsplit(self.path)
            path = folder / unquote(url.path).removeprefix("/bench").lstrip("/")
            if "list-type" in url.query:
                listing = _listing(folder, parse_qs(url.query)["prefix"][0])
                self.begin(200, len(listing))
                self.wfile.write(listing)
            elif not path.is_file():
                self.begin(404, 0)
            else:
                self.send_file(path)

        do_HEAD = do_GET

        def send_file(self, path: Path) -> None:
            size, wanted = path.stat().st_size, self.headers.get("Range")
            first, _, last = (wanted or "bytes=0-").removeprefix("bytes=").partition("-")
            start = int(first) if first else max(0, size - int(last))
            stop = min(size, int(last) + 1) if first and last else size
            self.begin(206 if wanted else 200, stop - start, f"bytes {start}-{stop - 1}/{size}")
            if self.command == "GET" and stop > start:
                with path.open("rb") as file:
                    self.connection.sendfile(file, start, stop - start)

        def begin(self, status: int, length: int, content_range: str = "") -> None:
            traffic.answers.append(length if self.command == "GET" else 0)
            self.send_response_only(status)
            self.send_header("Content-Length", str(length))
            self.send_header("ETag", '"unchanging"')
            self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
            if status == 206:
                self.send_header("Content-Range", content_range)
            self.end_headers()

    class Server(ThreadingHTTPServer):
        request_queue_size = 512

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        traffic.storage_options = {
            "aws_endpoint": f"http://127.0.0.1:{server.server_port}",
            "aws_access_key_id": "dummy",
            "aws_secret_access_key": "dummy",
            "aws_region": "us-east-1",
            "allow_http": "true",
        }
        try:
            yield traffic
        finally:
            server.shutdown()


def _listing(folder: Path, prefix: str) -> bytes:
    contents = "".join(
        f"<Contents><Key>{path.relative_to(folder)}</Key><Size>{path.stat().st_size}</Size>"
        "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
        for path in sorted((folder / prefix).rglob("*"))
        if path.is_file()
    )
    return f"<ListBucketResult>{contents}</ListBucketResult>".encode()
