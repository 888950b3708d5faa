"""An S3 server on loopback, and a proxy in front of it that injects faults."""

import http.client
import logging
import threading
import time
import urllib.request
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET_KEY = "dummy/secret+key\\with=oddities0123456789"
SESSION_TOKEN = "dummy-session-token-9876543210"


def start_moto():
    """Returns the server and its endpoint."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app, lock = DomainDispatcherApplication(create_backend_app), threading.Lock()

    def one_at_a_time(environ, start_response):
        # moto checks If-None-Match and writes in two steps, where S3 does both in one.
        with lock:
            return list(app(environ, start_response))

    server = make_server("127.0.0.1", 0, one_at_a_time, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server, f"http://127.0.0.1:{server.server_port}"


def new_bucket(endpoint, name=None):
    name = name or f"bucket-{uuid.uuid4().hex[:12]}"
    urllib.request.urlopen(urllib.request.Request(f"{endpoint}/{name}", method="PUT")).close()
    return f"s3://{name}"


def client(endpoint):
    import boto3

    keys = {"aws_access_key_id": "dummy-key-id", "aws_secret_access_key": SECRET_KEY}
    return boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)


def storage_options(endpoint):
    return {
        "aws_access_key_id": "dummy-key-id",
        "aws_secret_access_key": SECRET_KEY,
        "aws_session_token": SESSION_TOKEN,
        "aws_endpoint": endpoint,
        "aws_region": "us-east-1",
        "allow_http": "true",
    }


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes
    #: Set by a rule: answer with this status and the request's headers, as S3 does for a bad signature.
    refuse: int | None = None
    #: Set by a rule: let the request through, and then close the connection.
    lose_reply: bool = False


@dataclass
class Proxy:
    upstream: str
    rule: object = None
    latency: float = 0
    seen: list = field(default_factory=list)
    bytes_read: int = 0

    def __enter__(self):
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def relay(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                request = Request(
                    self.command, self.path, {k.lower(): v for k, v in self.headers.items()}, body
                )
                if proxy.rule:
                    proxy.rule(request)
                proxy.seen.append(request)
                time.sleep(proxy.latency)
                status, headers, content = proxy.answer(request)
                if request.lose_reply:
                    self.close_connection = True
                    return
                self.send_response_only(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

            do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # a killed client is no news here
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, request):
        if request.refuse:
            content = f"<Error><Code>Injected</Code><Message>{request.headers}</Message></Error>".encode()
            content = b"" if request.method == "HEAD" else content
            return request.refuse, {"Content-Length": len(content)}, content
        connection = http.client.HTTPConnection(self.upstream.removeprefix("http://"))
        connection.request(request.method, request.path, request.body, request.headers)
        response = connection.getresponse()
        content = response.read()
        connection.close()
        self.bytes_read += len(content)
        dropped = ("connection", "transfer-encoding")
        headers = {k.lower(): v for k, v in response.getheaders() if k.lower() not in dropped}
        return response.status, {"content-length": len(content), **headers}, content
