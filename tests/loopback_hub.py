"""A Hub on 127.0.0.1, with the routes that pushing and downloading use. It has no LFS and no Xet.

The token "dummy" may do anything, and "reader" may read private repositories.
"""

import base64
import hashlib
import json
import os
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

# The client reads its address at import. This port is held for the whole run, and answers only while a Hub is open.
_HELD = socket.socket()
_HELD.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
_HELD.bind(("127.0.0.1", 0))
URL = f"http://127.0.0.1:{_HELD.getsockname()[1]}"
os.environ |= {"HF_ENDPOINT": URL, "NO_PROXY": "127.0.0.1"}


class Hub(ThreadingHTTPServer):
    allow_reuse_port = True

    def __init__(self):
        super().__init__(_HELD.getsockname(), _Handler)
        self.url = URL
        self.commits, self.heads = {}, {}  # files by commit; commits by (repository, branch)
        self.private, self.downloads = set(), []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def variables(self, home, token=""):
        """The environment of a client with an empty cache."""
        places = {"HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_DATASETS_CACHE": home / "datasets"}
        switches = {
            "HF_HUB_OFFLINE": 0,
            "HF_HUB_DISABLE_XET": 1,
            "HF_UPDATE_DOWNLOAD_COUNTS": 0,
            "HF_HUB_DISABLE_TELEMETRY": 1,
        }
        return {name: str(value) for name, value in (places | switches | {"HF_TOKEN": token}).items()}

    def shutdown(self):
        super().shutdown()
        self.server_close()

    def files(self, repository, branch="main"):
        return self.commits[self.heads[repository, branch]]

    def commit(self, repository, files, branch="main"):
        self.heads[repository, branch] = sha = f"{len(self.commits) + 1:040x}"
        self.commits[sha] = files
        return sha


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(data)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        writes = token == "dummy"
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            if not writes:
                return self.reply({"error": "No right to write"}, 403 if token else 401)
            return self.create(json.loads(body))
        route = re.fullmatch(r"(?:/api/models)?(?:/api)?(?:/datasets)?/([^/]+/[^/]+)/?([\w-]*)/?([^/]*)/?(.*)", path)
        name, action, revision, file = route.groups() if route else ("",) * 4
        if (name, "main") not in hub.heads or (name in hub.private and token not in ("dummy", "reader")):
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        if action in ("auth-check", "preupload", "commit", "branch") and not writes:
            return self.reply({"error": "No right to write"}, 403 if token else 401)
        if action == "auth-check":
            return self.reply({})
        if action == "branch":
            hub.heads.setdefault((name, revision), hub.heads[name, "main"])
        sha = hub.heads.get((name, revision or "main"), revision)
        if sha not in hub.commits:
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        return self.act(name, action, revision, sha, file, body)

    do_HEAD = do_POST = do_GET

    def create(self, asked):
        hub, name = self.server, f"{asked.get('organization') or 'me'}/{asked['name']}"
        if (name, "main") in hub.heads:  # its visibility stays as it is
            return self.reply({"error": "You already created this model repo", "url": f"{hub.url}/{name}"}, 409)
        hub.commit(name, {})
        if asked.get("private") or asked.get("visibility") == "private":
            hub.private.add(name)
        return self.reply({"url": f"{hub.url}/{name}"})

    def act(self, name, action, revision, sha, file, body):
        hub, files = self.server, self.server.commits[sha]
        if action == "preupload":
            rows = json.loads(body)["files"]
            return self.reply(
                {"files": [{"path": r["path"], "uploadMode": "regular", "shouldIgnore": False} for r in rows]}
            )
        if action == "commit":
            files = dict(files)
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            sha = hub.commit(name, files, revision)
            return self.reply({"commitUrl": f"{hub.url}/{name}/commit/{sha}", "commitOid": sha})
        missing = (
            file not in files if action == "resolve" else file and not any(p.startswith(f"{file}/") for p in files)
        )
        if missing:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        if action == "resolve":
            hub.downloads += [(name, file)] * (self.command == "GET")
            return self.reply(files[file], ETag=f'"{_oid(files[file])}"', X_Repo_Commit=sha)
        if action in ("tree", "paths-info"):
            listed = [{"type": "file", "path": p, "size": len(data), "oid": _oid(data)} for p, data in files.items()]
            return self.reply([row for row in listed if row["path"].startswith(file)])
        siblings = [{"rfilename": path} for path in files]
        return self.reply({"id": name, "sha": sha, "private": name in hub.private, "siblings": siblings})


def _oid(data):
    return hashlib.sha1(data).hexdigest()
