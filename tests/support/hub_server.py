"""A server on loopback that answers for some data sets and models as the Hugging Face Hub does."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

_ADDRESS = re.compile(r"/(api/)?(?:models/)?((?:datasets/)?[^/]+/[^/]+)(?:/([^/]+)/([^/]+)/?(.*))?")


def hub(name, files):
    """With one data set."""
    return serving({f"datasets/{name}": {"main": files}}, [])


def _commit(name, revision):
    return hashlib.sha1(f"{name}@{revision}".encode()).hexdigest()


def _content(repositories, path, asked):
    """The body or None, and the commit."""
    found = _ADDRESS.fullmatch(path)
    is_api, name, verb, wanted, inside = found.groups() if found else [None] * 5
    revisions = repositories.get(name, {})
    revision = next((key for key in revisions if (wanted or "main") in (key, _commit(name, key))), None)
    if revision is None:
        return None, ""
    files, commit = revisions[revision], _commit(name, revision)
    if not is_api:
        return files.get(inside), commit
    listing = [
        {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for path, content in files.items()
    ]
    facts = {"id": name.removeprefix("datasets/"), "sha": commit, "siblings": [{"rfilename": path} for path in files]}
    answers = {None: facts, "revision": facts, "tree": listing}
    answers["paths-info"] = [entry for entry in listing if entry["path"] in asked]
    return json.dumps(answers[verb]).encode() if verb in answers and not inside else None, commit


@contextmanager
def serving(repositories, requests):
    """`{name: {revision: {path: bytes}}}`, where a data set's name begins with `datasets/`. Adds to `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            path = unquote(urlparse(self.path).path)
            requests.append(f"{self.command} {path}")
            asked = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()).get("paths", [])
            status, (body, commit) = 200, _content(repositories, path, asked)
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body or b"").hexdigest()}
            if body is None:
                status, body, headers["X-Error-Code"] = 404, b"", "EntryNotFound" if commit else "RepoNotFound"
            elif span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        do_GET = do_HEAD = do_POST = answer

        def log_message(self, *_):
            """`requests` is the log."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
