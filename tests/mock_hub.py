"""A Hub on loopback that serves one folder, a second server as its file store, and a proxy."""

import contextlib
import hashlib
import http.client
import json
import re
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

REPOSITORY = "lab/model"
COMMIT = "c0ffee" + "0" * 34
PAGE = 3
XET_CHUNK = 1 << 16


class Request(NamedTuple):
    at_store: bool
    path: str
    authorization: str | None
    range: str | None
    method: str


class Quiet(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass


def listen(handler, tls=None):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.socket.listen(64)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.handle_error = lambda *_: None  # A client may hang up.
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return server


def private_authority(folder):
    """Writes `ca.pem`, and returns a server's TLS context with a certificate that it signed."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    leaf = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -CA ca.pem -CAkey ca.key"
    for command in [
        f"{new} -subj /CN=authority -keyout ca.key -out ca.pem",
        f"{new} -subj /CN=hub -keyout hub.key -out hub.pem {leaf}",
    ]:
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "hub.pem", folder / "hub.key")
    return tls


class MockProxy:
    """Passes plain requests on to one mock Hub, and tunnels to it. `seen` has each request's headers."""

    def __init__(self, hub):
        self.seen = seen = []
        ports = {server.server_port for server in hub.servers}

        class Handler(Quiet):
            def connect(self, address):
                seen.append(self.headers)
                assert address.port in ports
                upstream = http.client.HTTPConnection("127.0.0.1", address.port)
                upstream.connect()
                return upstream

            def do_GET(self):
                url = urlsplit(self.path)
                upstream = self.connect(url)
                upstream.request(self.command, f"{url.path}?{url.query}", headers=dict(self.headers))
                answer = upstream.getresponse()
                self.send_response_only(answer.status)
                for name, value in answer.getheaders():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(answer.read())
                upstream.close()

            do_HEAD = do_GET

            def do_CONNECT(self):
                def pump(source, target):
                    with contextlib.suppress(OSError):
                        while data := source.recv(1 << 16):
                            target.sendall(data)

                with self.connect(urlsplit(f"//{self.path}")).sock as upstream:
                    self.send_response(200)
                    self.end_headers()
                    threading.Thread(target=pump, args=(upstream, self.connection), daemon=True).start()
                    pump(self.connection, upstream)
                self.close_connection = True

        self.server = listen(Handler)
        self.address = f"127.0.0.1:{self.server.server_port}"

    def close(self):
        self.server.shutdown()
        self.server.server_close()


class MockHub:
    """`fault(request)` may name what goes wrong: a status with headers, or one of the words in `answer`.

    With `xet` set, the large files are also offered through Xet, whose server is the file store.
    """

    def __init__(self, folder, tls=None):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        self.files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self.requests, self.weight_bytes, self.fault = [], 0, lambda request: None
        self.commit, self.xet = COMMIT, False
        self.go_on = threading.Event()  # Ends every stall.
        self.servers = [self.serve(at_store, tls) for at_store in (False, True)]
        scheme = "https" if tls else "http"
        self.url, self.store = (f"{scheme}://127.0.0.1:{server.server_port}" for server in self.servers)

    def serve(self, at_store, tls):
        hub = self

        class Handler(Quiet):
            def do_GET(self):
                headers = self.headers["Authorization"], self.headers["Range"]
                hub.answer(self, Request(at_store, self.path, *headers, self.command))

            do_HEAD = do_GET

        return listen(Handler, tls)

    def close(self):
        self.go_on.set()
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def entry(self, name):
        content = self.files[name]
        git = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
        large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
        entry = {"type": "file", "path": name, "size": len(content), "oid": git}
        return entry | ({"lfs": large} if name.endswith(".safetensors") else {})

    def route_xet(self, request, kind, name):
        """A file is one xorb of uncompressed chunks. Both have the file's SHA-256 in place of a Xet hash."""
        (content,) = {data for data in self.files.values() if hashlib.sha256(data).hexdigest() == name}
        chunks = [content[start : start + XET_CHUNK] for start in range(0, len(content), XET_CHUNK)]
        xorb = b"".join(2 * (b"\0" + len(chunk).to_bytes(3, "little")) + chunk for chunk in chunks)
        if kind == "xorbs":
            return 206, {"Content-Range": f"bytes 0-{len(xorb) - 1}/{len(xorb)}"}, xorb
        if request.range and not request.range.startswith("bytes=0-"):
            return 416, {}, b""
        every = {"start": 0, "end": len(chunks)}
        ranges = [{"chunks": every, "bytes": {"start": 0, "end": len(xorb) - 1}}]
        reconstruction = {
            "offset_into_first_range": 0,
            "terms": [{"hash": name, "unpacked_length": len(content), "range": every}],
            "xorbs": {name: [{"url": f"{self.store}/v2/xorbs/{name}", "ranges": ranges}]},
        }
        return 200, {}, json.dumps(reconstruction).encode()

    def route(self, request, ranges):
        url = urlsplit(request.path)
        if "/xet-read-token/" in url.path:
            access = {"accessToken": "xet", "exp": 1 << 32, "casUrl": self.store}
            names = ["X-Xet-Access-Token", "X-Xet-Token-Expiration", "X-Xet-Cas-Url"]
            return 200, dict(zip(names, access.values(), strict=True)), json.dumps(access).encode()
        if url.path.startswith("/v2/"):
            return self.route_xet(request, *url.path.split("/")[2:])
        found = re.fullmatch(f"(?:/api/models)?/{REPOSITORY}/(revision|tree|resolve)/([^/]+)/?(.*)", url.path)
        if not found:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        route, revision, name = map(unquote, found.groups())
        if revision not in ("main", "refs/pr/1", self.commit):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if route == "revision":
            siblings = [{"rfilename": name} for name in self.files]
            return 200, {}, json.dumps({"id": REPOSITORY, "sha": self.commit, "siblings": siblings}).encode()
        if route == "tree":
            first = int(url.query.partition("cursor=")[2] or 0)
            more = {"Link": f'<{self.url}{url.path}?cursor={first + PAGE}>; rel="next"'}
            entries = [self.entry(name) for name in list(self.files)[first : first + PAGE]]
            return 200, more if first + PAGE < len(self.files) else {}, json.dumps(entries).encode()
        content, entry = self.files[name], self.entry(name)
        commit = {} if request.at_store else {"X-Repo-Commit": self.commit}
        if "lfs" in entry and not request.at_store:
            linked = {"X-Linked-Etag": f'"{entry["lfs"]["oid"]}"', "X-Linked-Size": len(content)}
            if self.xet:
                refresh = f"{self.url}/api/models/{REPOSITORY}/xet-read-token/{self.commit}"
                linked |= {"X-Xet-Hash": entry["lfs"]["oid"], "X-Xet-Refresh-Route": refresh}
            location = f"{self.store}/{REPOSITORY}/resolve/{self.commit}/{quote(name)}?signed"
            return 302, commit | linked | {"Location": location}, b""
        if not (ranges and request.range):
            return 200, commit | {"ETag": f'"{entry["oid"]}"'}, content
        first, last = map(int, request.range.removeprefix("bytes=").split("-"))
        return 206, {"Content-Range": f"bytes {first}-{last}/{len(content)}"}, content[first : last + 1]

    def answer(self, handler, request):
        self.requests.append(request)
        fault = self.fault(request)
        handler.close_connection = fault in ("hang up", "cut short")
        if fault == "silence":
            self.go_on.wait(60)
        if fault == "hang up":
            return
        status, headers, body = (
            (*fault, b"") if isinstance(fault, tuple) else self.route(request, fault != "no ranges")
        )
        handler.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            handler.send_header(name, value)
        handler.end_headers()
        if handler.command == "HEAD":
            return
        if fault == "cut short":
            body = body[: (len(body) + 1) // 2]
        elif fault == "corrupt":
            body = body[:-1] + b"?"
        self.weight_bytes += len(body) * request.at_store
        if fault == "stall":
            handler.wfile.write(body[: len(body) // 2])
            body = body[len(body) // 2 :]
            self.go_on.wait(60)
        handler.wfile.write(body)
