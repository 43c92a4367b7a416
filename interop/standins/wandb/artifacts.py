"""Artifacts, with their manifests, files and versions. Methods in camelCase are mutations."""

import hashlib
import re
from collections.abc import Callable
from typing import IO, Any

from standins.wandb.uploads import Uploads, describe
from standins.wandb.validation import Json, b64, fields, json_object, need


class Artifacts:
    def __init__(self, uploads: Uploads, need_run: Callable[[str, str, str], Json]) -> None:
        self.uploads = uploads
        self.need_run = need_run
        # The artifacts, by id.
        self.artifacts: dict[str, Json] = {}

    def find(self, project: str, name: str) -> Json | None:
        """Looks up "collection:alias" in "entity/project"."""
        collection, _, alias = name.partition(":")
        for artifact in self.versions(f"{project}/{collection}"):
            if alias in (*artifact["aliases"], f"v{artifact['version']}"):
                return self.artifact_node(artifact)
        return None

    def artifact(self, id: str) -> Json:
        need(id in self.artifacts, f"artifact {id!r} does not exist", 404)
        return self.artifacts[id]

    def versions(self, collection: str) -> list[Json]:
        return [a for a in self.artifacts.values() if a["collection"] == collection and a["state"] == "COMMITTED"]

    def artifact_node(self, artifact: Json) -> Json:
        latest = max(self.versions(artifact["collection"]), key=lambda a: a["version"], default=None)
        return {
            "id": artifact["id"],
            "digest": artifact["digest"],
            "state": artifact["state"],
            "artifactType": {"name": artifact["type"]},
            "artifactSequence": {"latestArtifact": latest and {"id": latest["id"]}},
        }

    def createArtifact(self, input: Any) -> Json:
        a = fields(
            input,
            "entityName projectName artifactTypeName artifactCollectionName digest "
            "digestAlgorithm enableDigestDeduplication clientID sequenceClientID",
            "runName aliases artifactCollectionNames clientMutationId description distributedID "
            "historyStep labels metadata storageRegion tags ttlDurationSeconds",
        )
        name = a["artifactCollectionName"]
        need(re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", name), f"bad artifact name {name!r}")
        need(a["digestAlgorithm"] == "MANIFEST_MD5", "digestAlgorithm must be MANIFEST_MD5")
        if "runName" in a:
            self.need_run(a["entityName"], a["projectName"], a["runName"])
        aliases = [fields(x, "artifactCollectionName alias")["alias"] for x in a.get("aliases", [])]
        collection = f"{a['entityName']}/{a['projectName']}/{name}"
        artifact = next(
            (
                x
                for x in self.artifacts.values()
                if a["enableDigestDeduplication"] and (x["collection"], x["digest"]) == (collection, a["digest"])
            ),
            None,
        )
        if artifact is None:
            id = b64(f"Artifact:{len(self.artifacts)}".encode())
            artifact = self.artifacts[id] = {
                "id": id,
                "collection": collection,
                "type": a["artifactTypeName"],
                "version": None,
                "run": a.get("runName"),
                "digest": a["digest"],
                "state": "PENDING",
                "aliases": aliases,
                "metadata": json_object(a.get("metadata", "{}"), "metadata"),
                "files": {},
                "manifest": None,
                "client_ids": [],
                "sequence_client_ids": [],
            }
        # A history row names an artifact by these ids.
        artifact["client_ids"].append(a["clientID"])
        artifact["sequence_client_ids"].append(a["sequenceClientID"])
        return {"artifact": self.artifact_node(artifact)}

    def createArtifactManifest(self, input: Any) -> Json:
        a = fields(input, "artifactID name digest entityName projectName runName", "baseArtifactID type")
        artifact = self.artifact(a["artifactID"])
        need(a["name"] == "wandb_manifest.json" and a.get("type", "FULL") == "FULL", "full manifests only")
        file = {"id": f"file-{artifact['id']}", **self.uploads.slot(artifact, "manifest", a["digest"])}
        return {"artifactManifest": {"id": f"manifest-{artifact['id']}", "file": file}}

    def createArtifactFiles(self, input: Any) -> Json:
        a = fields(input, "artifactFiles storageLayout", "clientMutationId cloudRegionID")
        need(a["storageLayout"] == "V2", "storageLayout must be V2")
        edges = []
        for spec in a["artifactFiles"]:
            f = fields(spec, "artifactID name md5", "artifactManifestID mimetype uploadPartsInput")
            artifact = self.artifact(f["artifactID"])
            need(re.fullmatch(r"[A-Za-z0-9+/]{22}==", f["md5"]), f"{f['name']}: md5 must be base64")
            node = {
                "storagePath": f"{artifact['id']}/{f['name']}",
                "artifact": {"id": artifact["id"]},
                "uploadMultipartUrls": None,
                **self.uploads.slot(artifact["files"], f["name"], f["md5"]),
            }
            duplicate = next(
                (
                    old
                    for old in self.versions(artifact["collection"])
                    if old["files"].get(f["name"], {}).get("md5") == f["md5"]
                ),
                None,
            )
            if duplicate:  # A stored file gets no URL, and the client must skip its upload.
                artifact["files"][f["name"]] = duplicate["files"][f["name"]]
                node.update(uploadUrl=None, uploadHeaders=[], artifact={"id": duplicate["id"]})
            elif f.get("uploadPartsInput"):
                parts: dict[int, IO[bytes]] = {}
                urls = []
                for p in (fields(p, "partNumber hexMD5") for p in f["uploadPartsInput"]):
                    slot = self.uploads.slot(parts, p["partNumber"], b64(bytes.fromhex(p["hexMD5"])), keep=True)
                    urls.append({"partNumber": p["partNumber"], "uploadUrl": slot["uploadUrl"]})
                upload_id = f"multipart-{len(self.uploads.slots)}"
                self.uploads.slots[upload_id] = {"file": f, "parts": parts}
                node["uploadMultipartUrls"] = {"uploadID": upload_id, "uploadUrlParts": urls}
            edges.append({"node": node})
        return {"files": {"edges": edges}}

    def completeMultipartUploadArtifact(self, input: Any) -> Json:
        a = fields(input, "completeMultipartAction completedParts artifactID storagePath uploadID")
        need(a["completeMultipartAction"] == "Complete", "completeMultipartAction must be Complete")
        spec, parts = (self.uploads.slots[a["uploadID"]][k] for k in ("file", "parts"))
        sent = [(p["partNumber"], p["hexMD5"].strip('"')) for p in a["completedParts"]]
        need(
            sent == [(p["partNumber"], p["hexMD5"]) for p in spec["uploadPartsInput"]] and len(parts) == len(sent),
            f"{spec['name']}: parts are missing or out of order",
        )
        got = describe(parts[number] for number, _ in sent)
        need(got["md5"] == spec["md5"], f"{spec['name']}: the joined parts do not match the md5")
        self.artifact(a["artifactID"])["files"][spec["name"]] = got
        return {"digest": got["md5"]}

    def commitArtifact(self, input: Any) -> Json:
        artifact = self.artifact(fields(input, "artifactID")["artifactID"])
        need(artifact["manifest"], "the manifest was not uploaded")
        manifest = fields(
            json_object(artifact["manifest"].get("text"), "manifest"),
            "version storagePolicy storagePolicyConfig contents",
        )
        listing = "wandb-artifact-manifest-v1\n"
        for path, entry in sorted(manifest["contents"].items()):
            got = artifact["files"].get(path, {})
            need(
                (got.get("md5"), got.get("size")) == (entry["digest"], entry["size"]),
                f"{path}: not uploaded, or not as the manifest describes it",
            )
            listing += f"{path}:{entry['digest']}\n"
        need(hashlib.md5(listing.encode()).hexdigest() == artifact["digest"], "wrong artifact digest")
        if artifact["state"] != "COMMITTED":
            older = self.versions(artifact["collection"])
            for old in older:  # An alias names one version.
                old["aliases"] = [x for x in old["aliases"] if x not in artifact["aliases"]]
            artifact.update(state="COMMITTED", version=len(older))
        return {"artifact": self.artifact_node(artifact)}
