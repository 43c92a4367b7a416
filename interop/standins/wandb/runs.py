"""Projects, runs, and the streams of lines that a run appends to.

The schema keeps its older names: a "model" is a project, and a "bucket" is a run. Methods in camelCase are mutations.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from standins.wandb.faults import Faults
from standins.wandb.uploads import Uploads
from standins.wandb.validation import ENTITY, Json, b64, fields, json_object, need

MAX_LINE = (10 << 20) - (100 << 10)
STREAMS = {
    "wandb-history.jsonl": "history",
    "wandb-events.jsonl": "events",
    "wandb-summary.json": "summary",
    "output.log": "console",
}


class Runs:
    def __init__(
        self, uploads: Uploads, faults: Faults, errors: list[Json], find_artifact: Callable[[str, str], Json | None]
    ) -> None:
        self.uploads = uploads
        self.faults = faults
        self.errors = errors
        self.find_artifact = find_artifact
        # The runs, by "entity/project/id".
        self.runs: dict[str, Json] = {}

    def run(self, entity: str, project: str, name: str) -> Json:
        key = f"{entity}/{project}/{name}"
        need(key in self.runs, f"run {key} does not exist", 404)
        return self.runs[key]

    def project(self, name: str | None = None, entityName: str | None = None) -> Json | None:
        entity, project = entityName or ENTITY, name or "uncategorized"
        if not any(key.startswith(f"{entity}/{project}/") for key in self.runs):
            return None

        def find(name: str, missingOk: bool = False) -> Json | None:
            run = self.runs.get(f"{entity}/{project}/{name}")
            return run and self.run_node(run)

        return {
            "id": f"{entity}/{project}",
            "name": project,
            "bucket": find,
            "run": find,
            "artifact": lambda name: self.find_artifact(f"{entity}/{project}", name),
            "entity": {"id": entity, "name": entity},
        }

    def run_node(self, run: Json) -> Json:
        lines = run["lines"]
        internal = json.loads(run["config"]).get("_wandb", {}).get("value", {})
        return {
            "id": run["storage_id"],
            "name": run["id"],
            "displayName": run["displayName"],
            "description": run.get("description"),
            "notes": run.get("notes"),
            "sweepName": run.get("sweep"),
            "tags": run.get("tags", []),
            "config": run["config"],
            "project": self.project(run["project"], run["entity"]),
            "stopped": self.faults.is_stop_pressed(),
            "summaryMetrics": (lines["summary"] or [run.get("summaryMetrics", "{}")])[-1],
            "historyLineCount": len(lines["history"]),
            "eventsLineCount": len(lines["events"]),
            "logLineCount": len(lines["console"]),
            "historyTail": json.dumps(lines["history"][-1:]),
            "eventsTail": json.dumps(lines["events"][-1:]),
            "wandbConfig": lambda keys: json.dumps({k: internal[k] for k in keys if k in internal}),
        }

    def upsertBucket(self, input: Any) -> Json:
        given = fields(
            input,
            "",
            "id name modelName entityName groupName description displayName "
            "notes config commit host debug jobProgram jobRepo jobType state sweep tags "
            "summaryMetrics",
        )
        for key, value in given.items():
            need(isinstance(value, {"tags": list, "debug": bool}.get(key, str)), f"bad type of {key}")
        for key, item in json_object(given.get("config", "{}"), "config").items():
            need(isinstance(item, dict) and "value" in item, f'config {key!r} is not {{"value": ...}}')
        json_object(given.get("summaryMetrics", "{}"), "summaryMetrics")
        need(all(1 <= len(tag) <= 64 for tag in given.get("tags", [])), "a tag has 1 to 64 characters")
        entity = given.pop("entityName", "") or ENTITY
        project = given.pop("modelName", "") or "uncategorized"
        name, storage_id = given.pop("name", ""), given.pop("id", "")
        if storage_id:
            run = next((r for r in self.runs.values() if r["storage_id"] == storage_id), None)
            need(run, "id is the server's id of an existing run; the run id goes in name", 404)
        else:
            need(re.fullmatch(r"[^:;,#?/']+", name), f"bad run id {name!r}")
            need(re.fullmatch(r"[^/\\#?%:]{1,128}", project), f"bad project name {project!r}")
            run = self.runs.get(f"{entity}/{project}/{name}")
        inserted = run is None
        if run is None:
            run = self.runs[f"{entity}/{project}/{name}"] = {
                "entity": entity,
                "project": project,
                "id": name,
                "config": "{}",
                "storage_id": b64(f"run:{len(self.runs)}".encode()),
                "displayName": f"generated-name-{len(self.runs) + 1}",
                "state": "running",
                "exit_code": None,
                "heartbeats": 0,
                "history_lines_changed": 0,
                "alerts": [],
                "files": {},
                "uploaded": [],
                "lines": {kind: [] for kind in STREAMS.values()},
            }
        run.update(given)
        return {"bucket": self.run_node(run), "inserted": inserted}

    def file_stream(self, run: Json, body: Any) -> Json:
        body = fields(body, "", "files complete exitcode uploaded preempting dropped failed")
        if body.get("complete"):
            need(type(body.get("exitcode")) is int, "complete needs an integer exitcode")
        # Nothing is applied unless all of the request is valid.
        updated, changed = {}, 0
        for name, chunk in body.get("files", {}).items():
            need(name in STREAMS, f"unknown stream {name!r}")
            fields(chunk, "offset content")
            kind, offset, new = STREAMS[name], chunk["offset"], chunk["content"]
            old = run["lines"][kind]
            need(type(offset) is int and offset >= 0, f"{name}: bad offset {offset!r}")
            need(offset <= len(old), f"{name}: gap, offset {offset} after {len(old)} lines")
            need(
                isinstance(new, list) and all(isinstance(line, str) for line in new),
                f"{name}: content must be a list of strings",
            )
            need(all(len(line.encode()) <= MAX_LINE for line in new), f"{name}: line too long", 413)
            updated[kind] = old[:offset] + new + old[offset + len(new) :]
            if kind == "console":
                continue
            rows = [json_object(line, name) for line in updated[kind][max(offset - 1, 0) :][: len(new) + 1]]
            if kind != "summary":
                need(
                    all(type(r.get(k)) in (int, float) for r in rows for k in ("_timestamp", "_runtime")),
                    f"{name}: every row needs a numeric _timestamp and _runtime",
                )
            if kind == "history":
                steps = [row.get("_step", "none") for row in rows]
                need(all(type(step) is int for step in steps), f"{name}: every row needs an integer _step")
                if steps != sorted(set(steps)):
                    # This is recorded but accepted, since W&B's own client can cause it.
                    self.errors.append(
                        {"path": name, "status": 200, "message": f"_step must increase, got {steps[:10]}"}
                    )
                changed = sum(a != b for a, b in zip(old[offset:], new, strict=False))
        run["lines"].update(updated)
        run["history_lines_changed"] += changed
        run["uploaded"] = sorted({*run["uploaded"], *body.get("uploaded", [])})
        run["heartbeats"] += not any(body.values())
        run["exit_code"] = body["exitcode"] if body.get("complete") else None
        run["state"] = {None: "preempting" if body.get("preempting") else "running", 0: "finished"}.get(
            run["exit_code"], "failed"
        )
        return {"exitcode": None, "limits": {}, "stopped": self.faults.is_stop_pressed()}

    def notifyScriptableRunAlert(self, input: Any) -> Json:
        a = fields(input, "entityName projectName runName title text", "severity waitDuration")
        need(a.get("severity", "INFO") in ("INFO", "WARN", "ERROR"), "bad severity")
        self.run(a.pop("entityName"), a.pop("projectName"), a.pop("runName"))["alerts"].append(a)
        return {"success": True}

    def createRunFiles(self, input: Any) -> Json:
        a = fields(input, "entityName projectName runName files")
        run = self.run(a["entityName"], a["projectName"], a["runName"])
        return {
            "runID": run["storage_id"],
            "uploadHeaders": ["Content-Type:application/octet-stream"],
            "files": [{"name": name, **self.uploads.slot(run["files"], name)} for name in a["files"]],
        }

    def markRunFilesUploaded(self, input: Any) -> Json:
        a = fields(input, "entityName projectName runName files")
        run = self.run(a["entityName"], a["projectName"], a["runName"])
        run["uploaded"] = sorted({*run["uploaded"], *a["files"]})
        return {"success": True}

    def state(self) -> Json:
        runs = {}
        for key, run in self.runs.items():
            lines, out = run["lines"], {k: v for k, v in run.items() if k != "lines"}
            out["config"] = {k: v["value"] for k, v in json_object(run["config"], "config").items()}
            out["summary"] = json_object(self.run_node(run)["summaryMetrics"], "summary")
            out.update({k: [json_object(x, k) for x in lines[k]] for k in ("history", "events")})
            runs[key] = {**out, "console": lines["console"]}
        return runs
