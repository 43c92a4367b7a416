"""On a stand-in Hub, shardtune and Hugging Face's `hf` upload the same bytes, and read each other's cache."""

import base64
import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from support.harness import Tally, run, scratch, sft_command

CASE = Path("crates/shardtune/tests/fixtures/llama")
BASE = {file.name: file.read_bytes() for file in (CASE / "model").iterdir()}
TOKEN, XET_TOKEN, COMMIT = "hf_" + "x" * 34, "for_xet", "a" * 40
created: list[dict[str, Any]] = []
committed: dict[str, bytes | str] = {}
xorbs: dict[str, bytes] = {}
downloaded: list[str] = []


def is_large(name: str) -> bool:
    return name.endswith(".safetensors")


def entry(name: str) -> dict[str, Any]:
    """Of a tree."""
    size = len(BASE[name])
    file = {
        "type": "file",
        "path": name,
        "size": size,
        "oid": hashlib.sha1(b"blob %d\0" % size + BASE[name]).hexdigest(),
    }
    lfs = {"oid": hashlib.sha256(BASE[name]).hexdigest(), "size": size, "pointerSize": 130}
    return file | ({"lfs": lfs} if is_large(name) else {})


class Hub(BaseHTTPRequestHandler):
    """Serves `me/base`. For `me/tuned` it takes weights by Xet, and the rest inside the commit."""

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        repository = f"http://{self.headers['Host']}/me/tuned"
        is_xet = self.path.startswith(("/v1/", "/v2/"))
        if self.headers["Authorization"] != f"Bearer {XET_TOKEN if is_xet else TOKEN}":
            self.answer(401, {"error": "Invalid credentials"})
        elif self.path == "/api/repos/create":
            created.append(json.loads(body))
            self.answer(200, {"url": repository})
        elif self.path == "/api/models/me/tuned/preupload/main":
            modes = {file["path"]: "lfs" if is_large(file["path"]) else "regular" for file in json.loads(body)["files"]}
            files = [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
            self.answer(200, {"files": files})
        elif self.path == "/me/tuned.git/info/lfs/objects/batch":
            self.answer(200, {"transfer": "xet", "objects": json.loads(body)["objects"]})
        elif self.path.startswith("/v1/xorbs/"):
            xorbs[self.path] = body
            self.answer(200, {"was_inserted": True})
        elif self.path in ("/v1/shards", "/v2/shards"):
            self.answer(200, {"type": "result", "result": 1})
        elif self.path == "/api/models/me/tuned/commit/main":
            for file in (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] != "header"):
                committed[file["path"]] = file.get("oid") or base64.b64decode(file["content"])
            self.answer(200, {"commitUrl": f"{repository}/commit/{COMMIT}", "commitOid": COMMIT})
        else:
            self.answer(200 if self.path == "/api/validate-yaml" else 404, {})

    def do_GET(self) -> None:
        if "/xet-write-token/" in self.path:
            url, end = f"http://{self.headers['Host']}", 4_000_000_000
            headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": XET_TOKEN, "X-Xet-Token-Expiration": str(end)}
            self.answer(200, {"casUrl": url, "accessToken": XET_TOKEN, "exp": end}, headers)
        elif self.path.startswith("/api/models/me/base/tree/"):
            self.answer(200, [entry(name) for name in BASE])
        elif self.path.startswith("/api/models/me/"):
            self.answer(200, {"id": "me/" + self.path.split("/")[4], "sha": COMMIT})
        elif self.path.startswith("/me/base/resolve/"):
            name = self.path.rsplit("/", 1)[1]
            downloaded.extend([name] if self.command == "GET" else [])
            etag = entry(name).get("lfs", entry(name))["oid"]
            self.answer(200, BASE[name], {"ETag": f'"{etag}"', "X-Repo-Commit": COMMIT})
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


def sft(model: str | Path, out: Path) -> list[str]:
    return sft_command(
        model_name_or_path=model, dataset_name=CASE / "train.jsonl", max_length=48, max_steps=1, output_dir=out
    )


def check_upload(home: Path, env: dict[str, str], tally: Tally) -> None:
    out = home / "tuned"
    command = [*sft(CASE / "model", out), "--push_to_hub", "--hub_private_repo", "true"]
    refused = subprocess.run([*command, "--hub_token", "hf_wrong"], env=env, capture_output=True)
    tally.expect(refused.returncode == 1 and not out.exists(), "a wrong token stops the job before it starts")
    said = run([*command, "--hub_token", TOKEN], env | {"PATH": ""})
    tally.expect("/me/tuned/" in said and TOKEN not in said, "with no `hf` on the PATH, the job uploads and says where")

    ours = dict(committed), dict(xorbs)
    committed.clear()
    xorbs.clear()
    kept_back = ["events.jsonl", "shardtune_export.json", "trainer_state.json", ".*", "checkpoint-*"]
    # With a cache of its own, since Xet sends no chunk that it remembers having sent.
    their_env = env | {"HF_TOKEN": TOKEN, "HF_HOME": str(home / "theirs")}
    run(["hf", "upload", "--private", *(f"--exclude={name}" for name in kept_back), "tuned", str(out), "."], their_env)
    tally.expect(ours[0] == committed and "model.safetensors" in committed, f"both commit {sorted(committed)}")
    tally.expect(ours[1] == xorbs and len(xorbs) > 0, "both send the same chunks of the weights by Xet")
    tally.expect(created[0] == created[-1] and created[0]["visibility"] == "private", "to the same private repository")


def check_cache(home: Path, env: dict[str, str], tally: Tally) -> None:
    commands = {
        "shardtune": [*sft("me/base", home / "out"), "--overwrite_output_dir"],
        "hf": ["hf", "download", "me/base"],
    }
    for first, second in (("shardtune", "hf"), ("hf", "shardtune")):
        cache = env | {"HF_HOME": str(home / first)}
        downloaded.clear()
        run(commands[first], cache)
        run(commands[second], cache | {"HF_HUB_OFFLINE": "1"})
        run(commands[second], cache)
        run(["hf", "cache", "verify", "me/base"], cache)
        tally.expect(sorted(downloaded) == sorted(BASE), f"{second} downloads nothing that {first} has")


def main() -> None:
    server, tally = ThreadingHTTPServer(("127.0.0.1", 0), Hub), Tally()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with scratch() as home:
        # None of the user's own settings or tokens may reach either program.
        env = {"HOME": str(home), "PATH": str(Path(sys.executable).parent) + os.pathsep + os.defpath}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        env |= {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        for check in (check_upload, check_cache):
            with tally.attempt(check.__name__):
                check(home, env, tally)
    tally.exit()


if __name__ == "__main__":
    main()
