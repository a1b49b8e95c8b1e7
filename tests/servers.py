"""Servers on loopback: S3, Google Cloud Storage and plain HTTP. Their credentials are made up."""

import contextlib
import dataclasses
import functools
import http.server
import logging
import socket
import socketserver
import threading
import uuid

import fsspec


@dataclasses.dataclass
class Traffic:
    """What has passed through a proxy."""

    port: int = 0
    downloaded: int = 0


@contextlib.contextmanager
def serving(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server.server_address[1]
    finally:
        server.shutdown()
        server.server_close()


@contextlib.contextmanager
def counting_proxy(port):
    traffic = Traffic()

    def pass_on(source, target, counts):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                traffic.downloaded += len(data) * counts
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as server:
                for each in (server, self.request):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                threading.Thread(
                    target=pass_on, args=(self.request, server, 0), daemon=True
                ).start()
                pass_on(server, self.request, 1)

    with serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)) as traffic.port:
        yield traffic


@dataclasses.dataclass
class Bucket:
    url: str
    traffic: Traffic
    settings: dict  # Of fsspec, for this scheme.

    @property
    def filesystem(self):
        return fsspec.core.url_to_fs(self.url, use_listings_cache=False)[0]


@contextlib.contextmanager
def bucket(scheme, monkeypatch):
    """An empty bucket, to which `scheme`:// leads in this process and in those that it starts."""
    name = f"b{uuid.uuid4().hex[:8]}"
    with _s3() if scheme == "s3" else _gcs(name) as port, counting_proxy(port) as traffic:
        settings = {"key": "test", "secret": "test"} if scheme == "s3" else {"token": "anon"}
        settings["endpoint_url"] = f"http://127.0.0.1:{traffic.port}"
        for protocol in (scheme, "gcs") if scheme == "gs" else (scheme,):
            monkeypatch.setitem(fsspec.config.conf, protocol, settings)
            for key, value in settings.items():
                monkeypatch.setenv(f"FSSPEC_{protocol}_{key}".upper(), value)
        made = Bucket(f"{scheme}://{name}", traffic, settings)
        if scheme == "s3":
            made.filesystem.mkdir(name)
        yield made


@contextlib.contextmanager
def _s3():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield server.get_host_and_port()[1]
    finally:
        server.stop()


@contextlib.contextmanager
def _gcs(name):
    from gcp_storage_emulator.server import create_server

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with create_server("127.0.0.1", port, in_memory=True, default_bucket=name):
        yield port


@dataclasses.dataclass
class Site:
    """The state of a web server. Tests change it."""

    url: str = ""
    has_ranges: bool = True
    tells_sizes: bool = True
    fails: object = staticmethod(lambda method, number: False)  # Whether to answer 503.
    requests: int = 0
    downloaded: int = 0


@contextlib.contextmanager
def website(folder):
    site = Site()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def send_header(self, name, value):
            if site.tells_sizes or name != "Content-Length":
                super().send_header(name, value)

        def send_head(self):
            site.requests += 1
            if site.fails(self.command, site.requests):
                return self.send_error(503)
            if not (site.has_ranges and self.headers["Range"]):
                return super().send_head()
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            with open(self.translate_path(self.path), "rb") as file:
                data = file.read()[start : last + 1]
            self.send_response(206)
            self.send_header("Content-Length", len(data))
            self.send_header("Content-Range", f"bytes {start}-{last}/*")
            self.end_headers()
            site.downloaded += self.wfile.write(data)

        def copyfile(self, source, target):
            with contextlib.suppress(ConnectionError):
                site.downloaded += target.write(source.read())

    handler = functools.partial(Handler, directory=str(folder))
    with serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)) as port:
        site.url = f"http://127.0.0.1:{port}"
        yield site
