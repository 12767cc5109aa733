"""A set behind HTTP on loopback, with the faults of real stores."""

import os
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        folder, _, name = url.path.rpartition("/")
        first, _, last = self.headers.get("Range", "0").removeprefix("bytes=").partition("-")
        start = int(first)
        server.asked.append((name, start))
        fault = server.faults[name].pop(0) if server.faults.get(name) else None
        if folder != "/set" or url.query != server.query:
            fault = 404 if folder != "/set" else 403
        if isinstance(fault, int):
            self.send_response(fault)
            self.send_header("Retry-After", server.retry_after)
            self.end_headers()
        elif fault == "mute":
            self.rfile.read()  # until the client gives up
        elif last and server.ranges and fault != "hang up":
            self.send_range((server.folder / name).read_bytes()[start : int(last) + 1], fault)
        elif fault != "hang up":
            self.send_file((server.folder / name).read_bytes(), start if server.ranges else 0, fault)

    def send_range(self, content, fault):
        time.sleep(self.server.delay)
        self.send_response(206)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write({"break": content[:9], "garble": content[::-1]}.get(fault, content))

    def send_file(self, content, start, fault):
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start : start + 1024])
        if fault == "silence":
            self.rfile.read()  # until the client gives up
        elif fault != "break":
            rest = content[start + 1024 :]
            for _ in range(15 if fault == "trickle" else 0):
                time.sleep(0.1)
                rest = rest[self.wfile.write(rest[:1]) :]
            self.wfile.write(rest)

    def log_message(self, *arguments):
        pass


class SetServer(ThreadingHTTPServer):
    """`faults` gives, by file, what its next requests meet.

    That is a status, hang up, mute, break, silence or trickle, or for a range garble.
    """

    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}/set"
        self.asked, self.faults, self.ranges, self.query = [], {}, True, ""
        self.retry_after, self.delay = "0", 0

    def starts(self, name):
        """The byte at which each request for a file began."""
        return [start for asked, start in self.asked if asked == name]


@contextmanager
def serving(folder):
    with SetServer(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def s3_on_loopback(monkeypatch):
    """A real S3 server with the bucket `sets`, and dummy credentials for it in place of the user's. Yields a client.

    A test may set `client.refuse` to a function of the request, which returns an S3 error code to refuse it with.
    """
    import boto3
    from moto.server import DomainDispatcherApplication, create_backend_app
    from s3fs import S3FileSystem
    from werkzeug import Request, Response
    from werkzeug.serving import make_server

    moto = DomainDispatcherApplication(create_backend_app)

    def application(environment, respond):
        if code := client.refuse(Request(environment, populate_request=False)):
            error = f"<Error><Code>{code}</Code><Message>Refused</Message></Error>"
            return Response(error, 501 if code == "NotImplemented" else 403)(environment, respond)
        return moto(environment, respond)

    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        settings = {"ENDPOINT_URL": endpoint, "DEFAULT_REGION": "us-east-1", "EC2_METADATA_DISABLED": "true"}
        keys = {"ACCESS_KEY_ID": "x", "SECRET_ACCESS_KEY": "x"}
        files = {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
        for name, value in (settings | keys | files).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        S3FileSystem.clear_instance_cache()
        client = boto3.client("s3", endpoint_url=endpoint)
        client.refuse = lambda request: None
        client.create_bucket(Bucket="sets")
        yield client
    finally:
        server.shutdown()
