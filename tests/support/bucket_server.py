"""An in-memory emulator, on loopback, of the Cloud Storage JSON API for gcsfs and TensorStore.

It has three buckets: `runs` is writable, `read-only` rejects writes, and `private` rejects reads.
"""

import base64
import contextlib
import hashlib
import http.server
import itertools
import json
import re
import threading
import urllib.parse

_ROUTE = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?(.*)")
_TIMESTAMP = "2025-01-01T00:00:00.000Z"


@contextlib.contextmanager
def start_emulator():
    """Yields environment variables with which Google's libraries connect only to this server."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        try:
            yield {
                "STORAGE_EMULATOR_HOST": f"http://{host}",
                "TENSORSTORE_GCS_HTTP_URL": f"http://{host}",
                # The others disable the discovery of credentials and of a metadata server.
                "FSSPEC_GCS_TOKEN": "anon",
                "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
                "GCSFS_NO_TELEMETRY": "true",
                "NO_GCE_CHECK": "true",
                **{f"GCE_METADATA_{name}": host for name in ("HOST", "ROOT", "IP")},
            }
        finally:
            server.shutdown()


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.objects = {}  # (bucket, name): (generation, data)
        self.generations, self.mutex = itertools.count(1), threading.Lock()

    def handle_error(self, request, client_address):
        """Logs nothing, since gcsfs closes connections whose response it no longer needs."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.mutex:
            status, content, headers = self.route_request(body)
        if status >= 400:
            content = {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_DELETE = handle_request

    def log_message(self, *_):
        pass

    def route_request(self, body):
        url = urllib.parse.urlsplit(self.path)
        query, route = dict(urllib.parse.parse_qsl(url.query)), _ROUTE.fullmatch(url.path)
        if not route or route[1] not in ("runs", "read-only", "private"):
            return 404, None, {}
        self.bucket, name = route[1], urllib.parse.unquote(route[3])
        if self.bucket == "private" or (self.bucket == "read-only" and self.command != "GET"):
            return 403, None, {}
        if self.command == "POST":
            return self.upload_object(query, body)
        if not name:
            return 200, self.list_objects(query) if route[2] else {"name": self.bucket}, {}
        if not self.meets_precondition(name, query):
            return 412, None, {}
        if (self.bucket, name) not in self.server.objects:
            return 404, None, {}
        if self.command == "DELETE":
            del self.server.objects[self.bucket, name]
            return 204, b"", {}
        if query.get("alt") == "media":
            return self.download_object(name, query)
        return 200, self.get_metadata(name), {}

    def meets_precondition(self, name, query):
        generation, _ = self.server.objects.get((self.bucket, name), (0, b""))
        return int(query.get("ifGenerationMatch", generation)) == generation

    def upload_object(self, query, body):
        name = query.get("name")
        if query["uploadType"] == "resumable":  # The data must follow in a single request.
            target = query | {"uploadType": "media", "name": name or json.loads(body)["name"]}
            url = f"http://{self.headers['Host']}/upload/storage/v1/b/{self.bucket}/o"
            return 200, b"", {"Location": f"{url}?{urllib.parse.urlencode(target)}"}
        if query["uploadType"] == "multipart":
            boundary = body.split(b"\n", 1)[0]
            parts = body.split(boundary)[1:3]
            metadata, body = (part.split(b"\n\n", 1)[1].removesuffix(b"\n") for part in parts)
            name = json.loads(metadata)["name"]
        if not self.meets_precondition(name, query):
            return 412, None, {}
        self.server.objects[self.bucket, name] = next(self.server.generations), body
        return 200, self.get_metadata(name), {}

    def download_object(self, name, query):
        generation, data = self.server.objects[self.bucket, name]
        headers = {"x-goog-generation": generation}
        if query.get("ifGenerationNotMatch") == str(generation):
            return 304, b"", headers
        if not (byte_range := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, headers
        first, last = byte_range.groups()
        span = slice(int(first), int(last or len(data)) + 1) if first else slice(-int(last), None)
        start, stop, _ = span.indices(len(data))
        return 206, data[span], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}

    def list_objects(self, query):
        prefix, items, prefixes = query.get("prefix", ""), [], set()
        for bucket, name in sorted(self.server.objects):
            if bucket == self.bucket and name.startswith(prefix):
                head, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    prefixes.add(f"{prefix}{head}/")
                else:
                    items.append(self.get_metadata(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}

    def get_metadata(self, name):
        generation, data = self.server.objects[self.bucket, name]
        return {
            "kind": "storage#object",
            "bucket": self.bucket,
            "name": name,
            "size": str(len(data)),
            "generation": str(generation),
            "md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode(),
            "timeCreated": _TIMESTAMP,
            "updated": _TIMESTAMP,
        }
