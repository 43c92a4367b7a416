//! Uploads one version of an artifact.
//!
//! The server identifies a version by its digest, so uploading it twice stores it once.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};
use serde_json::{Value, json};

use super::client::{Client, UploadUrl};
use super::remote_run::RemoteRun;
use crate::sinks::wandb::artifact::{Artifact, ManifestEntry, STORAGE_POLICY, hex};
use crate::sinks::wandb::python_json::Object;
use crate::sinks::wandb::readers::section;

const CREATE_ARTIFACT: &str = "mutation CreateArtifact($input: CreateArtifactInput!) {
  createArtifact(input: $input) { artifact { id state artifactSequence { latestArtifact { id } } } } }";

const CREATE_MANIFEST: &str = "mutation CreateArtifactManifest($input: CreateArtifactManifestInput!) {
  createArtifactManifest(input: $input) { artifactManifest { id file { uploadUrl uploadHeaders } } } }";

const CREATE_FILES: &str = "mutation CreateArtifactFiles($input: CreateArtifactFilesInput!) {
  createArtifactFiles(input: $input) { files { edges { node { uploadUrl uploadHeaders storagePath artifact { id }
    uploadMultipartUrls { uploadID uploadUrlParts { partNumber uploadUrl } } } } } } }";

const COMPLETE_MULTIPART_UPLOAD: &str =
    "mutation CompleteMultipartUploadArtifact($input: CompleteMultipartUploadArtifactInput!) {
  completeMultipartUploadArtifact(input: $input) { digest } }";

const COMMIT_ARTIFACT: &str = "mutation CommitArtifact($input: CommitArtifactInput!) {
  commitArtifact(input: $input) { artifact { id } } }";

pub(super) struct ArtifactUpload<'a> {
    client: &'a Client<'a>,
    remote: &'a RemoteRun,
    artifact: &'a Artifact,
    /// The server's reply to the artifact's creation.
    created: Value,
}

impl<'a> ArtifactUpload<'a> {
    /// Announces `artifact` to the server. Returns `None` if that has all of it already.
    pub(super) fn begin(
        client: &'a Client,
        remote: &'a RemoteRun,
        artifact: &'a Artifact,
    ) -> Result<Option<Self>> {
        let alias = |alias| json!({"artifactCollectionName": artifact.collection, "alias": alias});
        let input = remote.variables(json!({
            "artifactTypeName": artifact.kind,
            "artifactCollectionName": artifact.collection,
            "aliases": artifact.aliases.iter().map(alias).collect::<Value>(),
            "digest": artifact.digest(),
            "digestAlgorithm": "MANIFEST_MD5",
            "enableDigestDeduplication": true,
            "clientID": artifact.client_id,
            "sequenceClientID": artifact.sequence_client_id,
            "metadata": artifact.metadata,
            "historyStep": artifact.history_step,
        }));
        let what = format!("announcing {}", artifact.label);
        let created = client.graphql(&what, CREATE_ARTIFACT, input)?["artifact"].take();
        Ok((created["state"] != "COMMITTED").then_some(Self { client, remote, artifact, created }))
    }

    /// Uploads the files and their manifest, and commits the version.
    pub(super) fn finish(self) -> Result<()> {
        let manifest_id = self.manifest("opening", "")?["id"].take();
        let mut contents = Object::new();
        for entry in &self.artifact.entries {
            let birth_artifact_id = self.file(entry, &manifest_id)?;
            contents.insert(
                entry.name.clone(),
                json!({"digest": entry.digest, "size": entry.size, "birthArtifactID": birth_artifact_id}),
            );
        }
        let manifest = json!({
            "version": 1, "storagePolicy": STORAGE_POLICY, "storagePolicyConfig": {"storageLayout": "V2"},
            "contents": contents,
        })
        .to_string();
        let file = self.manifest("closing", &BASE64_STANDARD.encode(Md5::digest(&manifest)))?["file"].take();
        if let Some(destination) = UploadUrl::new(&file["uploadUrl"], &file["uploadHeaders"]) {
            let what = format!("uploading the manifest of {}", self.artifact.label);
            self.client.put(&what, &destination, manifest.len() as u64, || manifest.as_bytes())?;
        }
        let input = json!({"input": {"artifactID": self.created["id"]}});
        self.client.graphql(&format!("committing {}", self.artifact.label), COMMIT_ARTIFACT, input).map(drop)
    }

    fn manifest(&self, verb: &str, digest: &str) -> Result<Value> {
        let input = self.remote.variables(json!({
            "artifactID": self.created["id"], "baseArtifactID": self.created["artifactSequence"]["latestArtifact"]["id"],
            "name": "wandb_manifest.json", "digest": digest, "type": "FULL",
        }));
        let what = format!("{verb} the manifest of {}", self.artifact.label);
        Ok(self.client.graphql(&what, CREATE_MANIFEST, input)?["artifactManifest"].take())
    }

    /// Returns the id of the artifact that first stored this content.
    ///
    /// Each file is announced just before its upload, because a signed URL expires.
    fn file(&self, entry: &ManifestEntry, manifest_id: &Value) -> Result<Value> {
        let name = format!("{} of {}", entry.name, self.artifact.label);
        let mut spec = json!({
            "artifactID": self.created["id"], "artifactManifestID": manifest_id, "name": entry.name, "md5": entry.digest,
        });
        if !entry.parts.is_empty() {
            let parts = entry
                .parts
                .iter()
                .zip(1..)
                .map(|(md5, number)| json!({"partNumber": number, "hexMD5": hex(md5)}));
            spec["uploadPartsInput"] = parts.collect();
        }
        let input = json!({"input": {"artifactFiles": [spec], "storageLayout": "V2"}});
        let created = self.client.graphql(&format!("announcing {name}"), CREATE_FILES, input)?;
        let node = created
            .pointer("/files/edges/0/node")
            .with_context(|| format!("W&B gave no address for {name}"))?;
        if let Some(destination) = UploadUrl::new(&node["uploadUrl"], &node["uploadHeaders"]) {
            match node["uploadMultipartUrls"]["uploadUrlParts"].as_array().filter(|urls| !urls.is_empty()) {
                Some(urls) => self.parts(entry, &name, node, &destination, urls)?,
                None => {
                    let open = || section(&entry.file, 0, entry.size);
                    self.client.put(&format!("uploading {name}"), &destination, entry.size, open)?;
                }
            }
        }
        Ok(node["artifact"]["id"].clone())
    }

    fn parts(
        &self,
        entry: &ManifestEntry,
        name: &str,
        node: &Value,
        whole: &UploadUrl,
        urls: &[Value],
    ) -> Result<()> {
        let content_type = whole.headers.iter().filter(|(key, _)| key.eq_ignore_ascii_case("content-type"));
        let mut completed = Vec::new();
        for (md5, number) in entry.parts.iter().zip(1..) {
            let what = format!("uploading part {number} of {name}");
            let url =
                urls.iter().find(|url| url["partNumber"] == number).and_then(|url| url["uploadUrl"].as_str());
            let headers =
                content_type.clone().cloned().chain([("Content-MD5".into(), BASE64_STANDARD.encode(md5))]);
            let destination = UploadUrl {
                url: url.with_context(|| format!("{what}: W&B gave no address"))?.into(),
                headers: headers.collect(),
            };
            let offset = (number - 1) * entry.part_size;
            let size = entry.part_size.min(entry.size - offset);
            let etag = self.client.put(&what, &destination, size, || section(&entry.file, offset, size))?;
            let etag = etag.with_context(|| format!("{what}: the reply has no ETag"))?;
            completed.push(json!({"partNumber": number, "hexMD5": etag}));
        }
        let input = json!({"input": {
            "completeMultipartAction": "Complete", "completedParts": completed, "artifactID": self.created["id"],
            "storagePath": node["storagePath"], "uploadID": node["uploadMultipartUrls"]["uploadID"],
        }});
        self.client
            .graphql(&format!("joining the parts of {name}"), COMPLETE_MULTIPART_UPLOAD, input)
            .map(drop)
    }
}
