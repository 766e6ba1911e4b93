"""A server on loopback that answers for one data set as the Hugging Face Hub does."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

COMMIT = "c" * 40


@contextmanager
def hub(name, files):
    listing = [
        {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for path, content in files.items()
    ]
    facts = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            path = unquote(urlparse(self.path).path)
            asked = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()).get("paths", [])
            status, body = 200, None
            if found := re.fullmatch(f"/datasets/{name}/resolve/[^/]+/(.+)", path):
                body = files.get(found[1])
            elif re.fullmatch(f"/api/datasets/{name}(/revision/[^/]+)?", path):
                body = json.dumps(facts).encode()
            elif re.fullmatch(f"/api/datasets/{name}/tree/[^/]+/?", path):
                body = json.dumps(listing).encode()
            elif "/paths-info/" in path:
                body = json.dumps([entry for entry in listing if entry["path"] in asked]).encode()
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body or b"").hexdigest()}
            if body is None:
                status, body, headers["X-Error-Code"] = 404, b"", "EntryNotFound"
            elif span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        do_GET = do_HEAD = do_POST = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
