"""Serves a Hugging Face hub on this machine, with just enough of the protocol for `huggingface_hub` to fetch models."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

ID = "some/model"


class Hub(http.server.ThreadingHTTPServer):
    """A `Hub` serves folders as the revisions of one repository."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches = {}, {}
        self.downloaded = set()  # the files that were sent whole
        self.broken = None  # a pattern for the paths that give an error

    def serve(self, folder, branch="main"):
        commit = self.branches[branch] = hashlib.sha1(str(folder).encode()).hexdigest()
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.commits[commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.commits[commit][".gitattributes"] = b"every repository has one"


@contextlib.contextmanager
def running():
    with Hub() as hub:
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        if hub.broken and re.search(hub.broken, path):
            return self._reply(403)
        match = re.fullmatch(rf"(?:/api/models)?/{ID}(?:/(revision|tree|resolve|paths-info)/([^/]+)/?(.*))?", path)
        if not match:
            return self._reply(404, **{"X-Error-Code": "RepoNotFound"})
        action, revision, name = match[1] or "revision", match[2] or "main", match[3]
        if (files := hub.commits.get(commit := hub.branches.get(revision, revision))) is None:
            return self._reply(404, **{"X-Error-Code": "RevisionNotFound"})
        if action == "revision":
            return self._reply(200, {"id": ID, "sha": commit, "siblings": [{"rfilename": each} for each in files]})
        if action != "resolve":
            listed = [{"type": "file", "path": each, "size": len(x), "oid": _oid(x)} for each, x in files.items()]
            return self._reply(200, listed)
        if name not in files:
            return self._reply(404, **{"X-Error-Code": "EntryNotFound"})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_oid(files[name])}"'}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._reply(206, files[name][int(part[1]) : int(part[2]) + 1], **headers)
        if self.command == "GET":
            hub.downloaded.add(name)
        return self._reply(200, files[name], **headers)

    do_HEAD = do_POST = do_GET

    def _reply(self, status, body=b"", **headers):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _oid(contents):
    return hashlib.sha1(contents).hexdigest()
