"""All that the stand-in knows, and the root of its GraphQL schema. It has only the fields that W&B's client uses."""

from typing import Any

from standins.wandb.artifacts import Artifacts
from standins.wandb.faults import Faults
from standins.wandb.graphql import Document
from standins.wandb.runs import Runs
from standins.wandb.uploads import Uploads
from standins.wandb.validation import ENTITY, Json, fields

RUN_MUTATIONS = ["upsertBucket", "createRunFiles", "markRunFilesUploaded", "notifyScriptableRunAlert"]
ARTIFACT_MUTATIONS = [
    "createArtifact",
    "createArtifactManifest",
    "createArtifactFiles",
    "completeMultipartUploadArtifact",
    "commitArtifact",
]


class Service:
    def __init__(self, url: str) -> None:
        self.url = url
        self.errors: list[Json] = []
        self.requests: list[Json] = []
        self.faults = Faults()
        self.uploads = Uploads(url)
        self.runs: Runs = Runs(
            self.uploads, self.faults, self.errors, lambda project, name: self.artifacts.find(project, name)
        )
        self.artifacts: Artifacts = Artifacts(self.uploads, self.runs.run)

    def graphql(self, body: Any, entry: Json) -> Json:
        request = fields(body, "query", "variables operationName")
        doc = Document(request["query"], request.get("variables", {}), request.get("operationName"))
        entry["fields"] = [name for _, name, _, _ in doc.root]
        queries = {
            "viewer": {
                "id": "user-1",
                "entity": ENTITY,
                "username": "tester",
                "name": "Tester",
                "email": "tester@example.invalid",
                "flags": "{}",
                "teams": {"edges": []},
            },
            "serverInfo": {"features": [], "cliVersionInfo": None, "latestLocalVersionInfo": None},
            "entity": lambda name: {"id": name, "name": name, "organization": None},
            "model": self.runs.project,
            "project": self.runs.project,
        }
        mutations = {name: getattr(self.runs, name) for name in RUN_MUTATIONS}
        mutations |= {name: getattr(self.artifacts, name) for name in ARTIFACT_MUTATIONS}
        return {"data": doc.answer(queries if doc.kind == "query" else mutations, doc.root)}

    def state(self) -> Json:
        artifacts = list(self.artifacts.artifacts.values())
        return {"runs": self.runs.state(), "artifacts": artifacts, "errors": self.errors, "requests": self.requests}
