"""A loopback stand-in for the parts of the Hugging Face Hub that reading a dataset uses."""

import hashlib
import http.server
import json
import os
import re
from urllib.parse import parse_qs, unquote, urlsplit

from tests.servers import running

_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info|commits)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


class Hub(http.server.ThreadingHTTPServer):
    """Serves `folder/user/name/revision/...`. A repository whose name starts with "private" needs `token`.

    Files from `large` bytes on are handed over to signed addresses at `cdn_url`, which `serve_cdn` sets.
    """

    request_queue_size = 512

    def __init__(self, folder, token):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.token = folder, token
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sent = []  # each body of a file: its name and its size
        self.asked = []  # each request's kind: "api", "resolve" or "cdn"
        self.large = float("inf")
        self.signature = 0  # addresses with another have expired
        self.cdn_got_token = False
        self.limited = {}  # by a request's number in `asked`, the headers of a 429

    def environment(self, home):
        """For a new process, so that no Hugging Face library has been imported before it is set."""
        kept = {name: value for name, value in os.environ.items() if not name.upper().endswith(("_PROXY", "_TOKEN"))}
        return kept | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }

    def serve_cdn(self):
        """The same server behind another port."""
        cdn = http.server.ThreadingHTTPServer(("127.0.0.1", 0), lambda request, peer, _: _Handler(request, peer, self))
        cdn.socket.listen(512)
        self.cdn_url = f"http://127.0.0.1:{cdn.server_port}"
        return running(cdn)


def _hash(text):
    return hashlib.sha1(str(text).encode()).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        address = urlsplit(self.path)
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        kind = "api" if address.path.startswith("/api/") else "cdn" if "Signature" in address.query else "resolve"
        self.server.asked.append(kind)
        if limit := self.server.limited.pop(len(self.server.asked) - 1, None):
            return self._answer(429, limit)
        if kind == "cdn":
            self.server.cdn_got_token |= "Authorization" in self.headers
            if address.query != f"Signature={self.server.signature}":
                return self._answer(403)
        if not (match := _API.fullmatch(address.path) or _FILE.fullmatch(address.path)):
            return self._answer(404)
        name, action, revision, path = (unquote(part or "") for part in match.groups())
        repository = self.server.folder / name
        allowed = "/private" not in name or self.headers["Authorization"] == f"Bearer {self.server.token}"
        if not (repository.is_dir() and (allowed or kind == "cdn")):
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        root = next((tree for tree in repository.iterdir() if (revision or "main") in (tree.name, _hash(tree))), None)
        if root is None:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, target = {"X-Repo-Commit": _hash(root)}, root / path

        if action in ("", "revision"):
            return self._json({"id": name, "sha": _hash(root), **_description(root)})
        if action == "commits":
            words = dict.fromkeys(("title", "message"), "")
            return self._json([{"id": _hash(root), "authors": [], "date": "2024-01-01T00:00:00.000Z", **words}])
        if action == "paths-info":
            paths = json.loads(body)["paths"] if body.startswith("{") else parse_qs(body)["paths"]
            return self._json([_entry(root, root / path) for path in paths if (root / path).exists()])
        if action == "tree" and target.is_dir():
            recursive = parse_qs(address.query.lower()).get("recursive") == ["true"]
            return self._json([_entry(root, found) for found in sorted(target.glob("**/*" if recursive else "*"))])
        if action == "tree" or not target.is_file():
            return self._answer(404, {"X-Error-Code": "EntryNotFound", **commit})
        data, headers = target.read_bytes(), {"ETag": f'"{_hash(target)}"', **commit}
        if kind == "resolve" and len(data) >= self.server.large:
            signed = f"{self.server.cdn_url}{address.path}?Signature={self.server.signature}"
            linked = {"X-Linked-Etag": headers["ETag"], "X-Linked-Size": len(data)}
            return self._answer(302, {"Location": signed, **linked, **commit})
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or ""):
            start, stop = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            data = data[start:stop]
        if self.command == "GET":
            self.server.sent.append((f"{name}/{path}", len(data)))
        return self._answer(206 if asked else 200, headers, data)

    do_HEAD = do_POST = do_GET

    def _json(self, value):
        self._answer(200, {"Content-Type": "application/json"}, json.dumps(value).encode())

    def _answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _description(root):
    import yaml

    card = (root / "README.md").read_text() if (root / "README.md").exists() else ""
    files = [{"rfilename": str(path.relative_to(root))} for path in sorted(root.rglob("*")) if path.is_file()]
    return {"siblings": files, "cardData": yaml.safe_load(card.split("---")[1]) if card.startswith("---") else None}


def _entry(root, path):
    kind, size = ("file", path.stat().st_size) if path.is_file() else ("directory", 0)
    return {"type": kind, "path": str(path.relative_to(root)), "size": size, "oid": _hash(path)}
