"""A stand-in for the Hugging Face Hub, on loopback.

It serves the model `me/base`. For `me/tuned` it takes weights by Xet, and the other files inside the commit.
"""

from __future__ import annotations

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

TOKEN = "hf_" + "x" * 34
XET_TOKEN = "for_xet"
COMMIT = "a" * 40


def is_large(name: str) -> bool:
    return name.endswith(".safetensors")


def tree_entry(name: str, content: bytes) -> dict[str, Any]:
    """Describes a file as a repository's listing does."""
    size = len(content)
    file = {
        "type": "file",
        "path": name,
        "size": size,
        "oid": hashlib.sha1(b"blob %d\0" % size + content).hexdigest(),
    }
    lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": size, "pointerSize": 130}
    return file | ({"lfs": lfs} if is_large(name) else {})


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        repository = f"http://{self.headers['Host']}/me/tuned"
        is_xet = self.path.startswith(("/v1/", "/v2/"))
        if self.headers["Authorization"] != f"Bearer {XET_TOKEN if is_xet else TOKEN}":
            self.answer(401, {"error": "Invalid credentials"})
        elif self.path == "/api/repos/create":
            self.server.created.append(json.loads(body))
            self.answer(200, {"url": repository})
        elif self.path == "/api/models/me/tuned/preupload/main":
            modes = {file["path"]: "lfs" if is_large(file["path"]) else "regular" for file in json.loads(body)["files"]}
            files = [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
            self.answer(200, {"files": files})
        elif self.path == "/me/tuned.git/info/lfs/objects/batch":
            self.answer(200, {"transfer": "xet", "objects": json.loads(body)["objects"]})
        elif self.path.startswith("/v1/xorbs/"):
            self.server.xorbs[self.path] = body
            self.answer(200, {"was_inserted": True})
        elif self.path in ("/v1/shards", "/v2/shards"):
            self.answer(200, {"type": "result", "result": 1})
        elif self.path == "/api/models/me/tuned/commit/main":
            for file in (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] != "header"):
                self.server.committed[file["path"]] = file.get("oid") or base64.b64decode(file["content"])
            self.answer(200, {"commitUrl": f"{repository}/commit/{COMMIT}", "commitOid": COMMIT})
        else:
            self.answer(200 if self.path == "/api/validate-yaml" else 404, {})

    def do_GET(self) -> None:
        if "/xet-write-token/" in self.path:
            url, end = f"http://{self.headers['Host']}", 4_000_000_000
            headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": XET_TOKEN, "X-Xet-Token-Expiration": str(end)}
            self.answer(200, {"casUrl": url, "accessToken": XET_TOKEN, "exp": end}, headers)
        elif self.path.startswith("/api/models/me/base/tree/"):
            self.answer(200, [tree_entry(name, content) for name, content in self.server.files.items()])
        elif self.path.startswith("/api/models/me/"):
            self.answer(200, {"id": "me/" + self.path.split("/")[4], "sha": COMMIT})
        elif self.path.startswith("/me/base/resolve/"):
            name = self.path.rsplit("/", 1)[1]
            if self.command == "GET":
                self.server.downloaded.append(name)
            entry = tree_entry(name, self.server.files[name])
            etag = entry.get("lfs", entry)["oid"]
            self.answer(200, self.server.files[name], {"ETag": f'"{etag}"', "X-Repo-Commit": COMMIT})
        else:
            self.answer(404, {})

    def do_HEAD(self) -> None:
        self.do_GET()

    def answer(self, status: int, reply: object, headers: dict[str, str] | None = None) -> None:
        body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, format: str, *args: object) -> None:
        pass


class Hub(ThreadingHTTPServer):
    """A running server, and the record of what it was asked. `files` are those of `me/base`, by name."""

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = files
        self.created: list[dict[str, Any]] = []
        # The content of each committed file, or the hash of a large one, by path.
        self.committed: dict[str, bytes | str] = {}
        self.xorbs: dict[str, bytes] = {}
        self.downloaded: list[str] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()
