"""A Hub on loopback that serves one folder, with a second server in the place of its file store."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

REPOSITORY = "lab/model"
COMMIT = "c0ffee" + "0" * 34
PAGE = 3


class Request(NamedTuple):
    at_store: bool
    path: str
    authorization: str | None
    range: str | None


class MockHub:
    """`fault(request)` may name what goes wrong: a status with headers, or one of the words in `answer`."""

    def __init__(self, folder):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        self.files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self.requests, self.weight_bytes, self.fault = [], 0, lambda request: None
        self.servers = [self.serve(at_store) for at_store in (False, True)]
        self.url, self.store = (f"http://127.0.0.1:{server.server_port}" for server in self.servers)

    def serve(self, at_store):
        hub = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self):
                hub.answer(
                    self, Request(at_store, self.path, self.headers["Authorization"], self.headers["Range"])
                )

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.handle_error = lambda *_: None  # A client may hang up.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    def close(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def entry(self, name):
        content = self.files[name]
        git = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
        large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
        entry = {"type": "file", "path": name, "size": len(content), "oid": git}
        return entry | ({"lfs": large} if name.endswith(".safetensors") else {})

    def route(self, request, ranges):
        url = urlsplit(request.path)
        found = re.fullmatch(f"(?:/api/models)?/{REPOSITORY}/(revision|tree|resolve)/([^/]+)/?(.*)", url.path)
        if not found:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        route, revision, name = map(unquote, found.groups())
        if revision not in ("main", "refs/pr/1", COMMIT):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if route == "revision":
            siblings = [{"rfilename": name} for name in self.files]
            return 200, {}, json.dumps({"id": REPOSITORY, "sha": COMMIT, "siblings": siblings}).encode()
        if route == "tree":
            first = int(url.query.partition("cursor=")[2] or 0)
            more = {"Link": f'<{self.url}{url.path}?cursor={first + PAGE}>; rel="next"'}
            entries = [self.entry(name) for name in list(self.files)[first : first + PAGE]]
            return 200, more if first + PAGE < len(self.files) else {}, json.dumps(entries).encode()
        content, entry = self.files[name], self.entry(name)
        if "lfs" in entry and not request.at_store:
            linked = {"X-Linked-Etag": f'"{entry["lfs"]["oid"]}"', "X-Linked-Size": len(content)}
            return (
                302,
                linked | {"Location": f"{self.store}/{REPOSITORY}/resolve/{COMMIT}/{quote(name)}?signed"},
                b"",
            )
        if not (ranges and request.range):
            return 200, {"ETag": f'"{entry["oid"]}"'}, content
        first, last = map(int, request.range.removeprefix("bytes=").split("-"))
        return 206, {"Content-Range": f"bytes {first}-{last}/{len(content)}"}, content[first : last + 1]

    def answer(self, handler, request):
        self.requests.append(request)
        fault = self.fault(request)
        handler.close_connection = fault in ("hang up", "cut short")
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
        handler.wfile.write(body)
