"""A hub on loopback that takes commits, by the requests that huggingface_hub makes without Xet."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub.hf_api
from huggingface_hub import constants

WRITER, READER = "mock-writer", "mock-reader"  # the tokens of the user `me`


@contextmanager
def serving(handler, monkeypatch, folder):
    """With this process's client pointed at it, and that client's files in `folder`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.url = url = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(folder / "cache"),
        "HF_TOKEN_PATH": str(folder / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_XET": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    server.asked = []
    server.go_offline = lambda offline=True: setattr(constants, "HF_HUB_OFFLINE", offline)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


class Replying(BaseHTTPRequestHandler):
    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@dataclass
class Repo:
    private: bool = False
    commits: dict = field(default_factory=dict)  # each one's files, oldest first

    @property
    def head(self):
        return next(reversed(self.commits))

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, changes):
        """None deletes a file."""
        files = (self.files if self.commits else {".gitattributes": b"*"}) | changes
        name = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[name] = {path: data for path, data in files.items() if data is not None}
        return self


def is_large(path):
    return path.endswith(".safetensors")


def oid(path, data):
    if is_large(path):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


class Refusal(Exception):
    """A status, and the hub's code for it."""


class Hub(Replying):
    """Its server has `repos` by name, `large` files by hash, and a count of the bytes `served`."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.asked.append(f"{self.command} {path}")
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.token = (self.headers["Authorization"] or "").removeprefix("Bearer ")
        repo = "([^/]+/[^/]+)"
        routes = {
            "/api/validate-yaml": dict,
            "/api/repos/create": self.create,
            f"/api/models/{repo}(?:/revision/(.+))?": self.describe,
            f"/api/models/{repo}/tree/([^/]+)": self.tree,
            f"/api/models/{repo}/preupload/main": self.preupload,
            f"/api/models/{repo}/commit/main": self.commit,
            f"/{repo}.git/info/lfs/objects/batch": self.batch,
            "/storage/(.+)": self.keep,
            f"/{repo}/resolve/([^/]+)/(.+)": self.resolve,
        }
        try:
            for pattern, route in routes.items():
                if match := re.fullmatch(pattern, path):
                    if (answer := route(*match.groups())) is not None:
                        self.reply(200, json.dumps(answer).encode(), {})
                    return
            raise Refusal(404, "")
        except Refusal as refusal:
            status, code = refusal.args
            self.reply(status, b"{}", {"X-Error-Code": code, "X-Error-Message": code})

    do_HEAD = do_POST = do_PUT = do_GET

    def found(self, name, revision=None):
        repo = self.server.repos.get(name)
        if not repo or (repo.private and self.token not in (WRITER, READER)):
            raise Refusal(404 if self.token else 401, "RepoNotFound")
        commit = repo.head if revision in (None, "main") else revision
        if commit not in repo.commits:
            raise Refusal(404, "RevisionNotFound")
        return repo, commit, repo.commits[commit]

    def check_writer(self, name):
        if self.token != WRITER or not name.startswith("me/"):
            raise Refusal(403 if self.token in (WRITER, READER) else 401, "No rights")

    def create(self):
        asked = json.loads(self.body)
        self.check_writer(name := f"{asked['organization']}/{asked['name']}")
        if name in self.server.repos:
            raise Refusal(409, "It exists")
        private = asked.get("visibility") == "private" or asked.get("private", False)
        self.server.repos[name] = Repo(private).commit({})
        return {"url": f"{self.server.url}/{name}"}

    def describe(self, name, revision):
        repo, commit, files = self.found(name, revision)
        siblings = [{"rfilename": path, "size": len(data)} for path, data in files.items()]
        for file in siblings:
            if is_large(path := file["rfilename"]):
                pointer = {"sha256": oid(path, files[path]), "pointerSize": 130}
                file["lfs"] = pointer | {"size": file["size"]}
        return {"id": name, "sha": commit, "private": repo.private, "siblings": siblings}

    def tree(self, name, revision):
        files = self.found(name, revision)[2].items()
        return [{"type": "file", "path": p, "size": len(d), "oid": oid(p, d)} for p, d in files]

    def preupload(self, name):
        self.check_writer(name)
        held = self.found(name)[2]
        answers = [
            {
                "path": path,
                "uploadMode": "lfs" if is_large(path) else "regular",
                "shouldIgnore": path.encode() in held.get(".gitignore", b"").split(),
                "oid": oid(path, held[path]) if path in held else None,
            }
            for path in (file["path"] for file in json.loads(self.body)["files"])
        ]
        return {"files": answers}

    def batch(self, name):
        self.check_writer(name)
        objects = json.loads(self.body)["objects"]
        for each in objects:
            if each["oid"] not in self.server.large:
                each["actions"] = {"upload": {"href": f"{self.server.url}/storage/{each['oid']}"}}
        return {"objects": objects}

    def keep(self, name):
        self.server.large[name] = self.body
        return {}

    def commit(self, name):
        self.check_writer(name)
        repo, head, _ = self.found(name)
        changes = {}
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", head) != head:
                raise Refusal(412, "A commit has happened since")
            if kind == "file":
                changes[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                changes[value["path"]] = self.server.large[value["oid"]]
            elif kind == "deletedFile":
                changes[value["path"]] = None
        new = repo.commit(changes).head
        return {"commitOid": new, "commitUrl": f"{self.server.url}/{name}/commit/{new}"}

    def resolve(self, name, revision, path):
        _, commit, files = self.found(name, revision)
        if path not in files:
            raise Refusal(404, "EntryNotFound")
        data, headers = files[path], {"X-Repo-Commit": commit, "ETag": oid(path, files[path])}
        if start := int(re.sub(r"\D", "", self.headers["Range"] or "0")):
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self.server.served += len(data[start:]) * (is_large(path) and self.command == "GET")
        self.reply(206 if start else 200, data[start:], headers)


@contextmanager
def writable_hub(monkeypatch, folder):
    """Signed in as `me`. Child processes find it too."""
    with serving(Hub, monkeypatch, folder) as server:
        server.repos, server.large, server.served = {}, {}, 0
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        environment = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(folder),
            "HF_TOKEN": WRITER,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield server
