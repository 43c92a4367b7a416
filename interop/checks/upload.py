"""With Hugging Face's real `hf`, --push_to_hub commits the export's bytes, and only those, to a stand-in Hub."""

import base64
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from harness import Tally, run, scratch, sft_command

CASE = Path("crates/shardtune/tests/fixtures/llama")
TOKEN = "hf_" + "x" * 34
created: list[dict[str, Any]] = []
committed: dict[str, bytes] = {}


class Hub(BaseHTTPRequestHandler):
    """Takes every file inline, as the Hub does small ones."""

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        repository = f"http://{self.headers['Host']}/me/tuned"
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer(401, {"error": "Invalid credentials"})
        elif self.path == "/api/repos/create":
            created.append(json.loads(body))
            self.answer(200, {"url": repository})
        elif self.path == "/api/models/me/tuned/preupload/main":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer(200, {"files": [{"path": file["path"], **mode} for file in json.loads(body)["files"]]})
        elif self.path == "/api/models/me/tuned/commit/main":
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            committed.update((file["path"], base64.b64decode(file["content"])) for file in files)
            self.answer(200, {"commitUrl": f"{repository}/commit/{'a' * 40}", "commitOid": "a" * 40})
        else:
            self.answer(200 if self.path == "/api/validate-yaml" else 404, {})

    def do_GET(self) -> None:
        self.answer(200 if self.path.startswith("/api/models/me/tuned") else 404, {"id": "me/tuned", "sha": "0" * 40})

    def answer(self, status: int, reply: object) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


def main() -> None:
    server, tally = ThreadingHTTPServer(("127.0.0.1", 0), Hub), Tally()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with scratch() as home, tally.attempt("upload"):
        # None of the user's own settings or tokens may reach `hf`.
        env = {"HOME": str(home), "PATH": str(Path(sys.executable).parent) + os.pathsep + os.defpath}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        env |= {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        out = home / "tuned"
        command = sft_command(model_name_or_path=CASE / "model", dataset_name=CASE, max_length=48, max_steps=1)
        command += ["--output_dir", str(out), "--push_to_hub", "--hub_private_repo", "true"]
        refused = subprocess.run([*command, "--hub_token", "hf_wrong"], env=env, capture_output=True)
        tally.expect(refused.returncode == 1 and not out.exists(), "a wrong token stops the job before it starts")
        said = run([*command, "--hub_token", TOKEN], env)
        kept_back = {"events.jsonl", "shardtune_export.json", "trainer_state.json"}
        export = {file.name: file.read_bytes() for file in out.iterdir() if file.is_file()}
        export = {name: content for name, content in export.items() if name not in kept_back and name[0] != "."}
        tally.expect(committed == export and "model.safetensors" in export, f"the Hub has {sorted(committed)}")
        is_private = created[0].get("private") or created[0].get("visibility") == "private"
        tally.expect(created[0]["name"] == "tuned" and is_private, "in a private repository with the folder's name")
        tally.expect("/me/tuned/" in said and TOKEN not in said, "and the job says where")
    tally.exit()


if __name__ == "__main__":
    main()
