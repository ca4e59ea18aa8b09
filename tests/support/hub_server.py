"""A loopback server with the part of the hub's HTTP API that downloads use."""

import collections
import hashlib
import http.server
import json
import re
from urllib.parse import unquote, urlsplit


class HubServer(http.server.ThreadingHTTPServer):
    """Serves one repository. `failures` maps a request kind to its next failure responses."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main_commit = {}, None
        self.failures = collections.defaultdict(list)

    def add_commit(self, files):
        self.main_commit = f"{len(self.commits) + 1:040x}"
        self.commits[self.main_commit] = files
        return self.main_commit


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path, server = unquote(urlsplit(self.path).path), self.server
        match = re.search(r"/(revision|tree|resolve|paths-info)/([^/]+)/?(.*)", path)
        action, revision, name = match.groups() if match else ("revision", "main", "")
        commit = server.main_commit if revision == "main" else revision
        failures = server.failures[self.command if action == "resolve" else "api"]
        failure = failures.pop(0) if failures else None
        if failure == "gated":
            explanation = "Accept the license to access it."
            return self._send_response(
                401, {"X-Error-Code": "GatedRepo", "X-Error-Message": explanation}
            )
        if isinstance(failure, int):
            return self._send_response(failure, {"Retry-After": "7"} if failure == 429 else {})
        if commit not in server.commits:
            return self._send_response(404, {"X-Error-Code": "RevisionNotFound"})
        files = server.commits[commit]
        if action == "revision":
            return self._send_response(
                200, {}, json.dumps({"id": "owner/name", "sha": commit}).encode()
            )
        if action != "resolve":
            entries = [
                {"type": "file", "path": file, "size": len(content), "oid": _compute_etag(content)}
                for file, content in files.items()
            ]
            return self._send_response(200, {}, json.dumps([] if name else entries).encode())
        if name not in files:
            return self._send_response(
                404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            )
        headers = {"X-Repo-Commit": commit, "ETag": _compute_etag(files[name])}
        return self._send_response(200, headers, files[name], is_truncated=failure == "truncated")

    do_HEAD = do_POST = do_GET

    def _send_response(self, status, headers, body=b"", is_truncated=False):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if is_truncated else body)

    def log_message(self, *_):
        pass


def _compute_etag(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
