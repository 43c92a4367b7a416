//! Samples as a W&B table, in the form of `run.log({"samples": wandb.Table(...)})`.
//!
//! A table is stored twice: as a file of the run, and with its columns' types in an artifact. Its value in the history
//! row points to both. The row is sent first, so it names the artifact by an id that the client has chosen.

use std::fs;
use std::path::Path;

use anyhow::Result;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use crc::{CRC_32_ISO_HDLC, Crc};
use ring::digest::{SHA256, SHA512, digest};
use serde_json::{Value, json};

use super::artifact::{Artifact, MAX_NAME_CHARS, ManifestEntry, hex, is_allowed_in_name};
use super::python_json::Object;
use super::run_path::WandbRunPath;
use crate::journal::{Header, Samples};
use crate::sinks::context::SinkContext;

/// The table's key in the history and the summary.
pub(super) const KEY: &str = "samples";
const NAME_IN_ARTIFACT: &str = "samples.table.json";
const LOG_MODE: &str = "IMMUTABLE";

pub(super) struct Table {
    /// The path of the run's file. It is a function of the contents.
    pub(super) media_path: String,
    pub(super) media_text: String,
    sha256: String,
    rows: Vec<[Value; Samples::COLUMNS.len()]>,
    step: u64,
    history_step: i64,
    collection: String,
    client_id: String,
    sequence_client_id: String,
}

impl Table {
    /// `header` is that of the samples' event, and `history_step` is the `_step` of their row in the W&B run `run`.
    pub(super) fn new(samples: &Samples, header: &Header, run: &WandbRunPath, history_step: i64) -> Self {
        let rows: Vec<_> = samples.rows().collect();
        let media_text = json!({"columns": Samples::COLUMNS, "data": rows}).to_string();
        let sha256 = hex(digest(&SHA256, media_text.as_bytes()).as_ref());
        // W&B's client draws these ids at random. Ours are hashes, since a row must be the same on every try.
        let id = |purpose: &str| {
            let identity = json!([purpose, run, header.run, header.seq]).to_string();
            hex(digest(&SHA512, identity.as_bytes()).as_ref())
        };
        Self {
            media_path: format!("media/table/{KEY}_{}_{}.table.json", samples.step, &sha256[..20]),
            media_text,
            sha256,
            rows,
            step: samples.step,
            history_step,
            collection: collection_name(run.id.as_deref().unwrap_or_default()),
            client_id: id("artifact"),
            sequence_client_id: id("sequence"),
        }
    }

    pub(super) fn history_value(&self) -> Value {
        json!({
            "_type": "table-file",
            "path": self.media_path,
            "sha256": self.sha256,
            "size": self.media_text.len(),
            "artifact_path": format!("wandb-client-artifact://{}/{NAME_IN_ARTIFACT}", self.client_id),
            "_latest_artifact_path":
                format!("wandb-client-artifact://{}:latest/{NAME_IN_ARTIFACT}", self.sequence_client_id),
            "ncols": Samples::COLUMNS.len(),
            "nrows": self.rows.len(),
            "log_mode": LOG_MODE,
        })
    }

    /// Writes the artifact's one file at `path`.
    pub(super) fn write_artifact(&self, path: &Path, ctx: &SinkContext) -> Result<Artifact> {
        let contents = json!({
            "_type": "table",
            "column_types": column_types(),
            "columns": Samples::COLUMNS,
            "data": self.rows,
            "log_mode": LOG_MODE,
            "ncols": Samples::COLUMNS.len(),
            "nrows": self.rows.len(),
        });
        fs::write(path, contents.to_string())?;
        let label = format!("the samples of step {}", self.step);
        let entry = ManifestEntry::read(NAME_IN_ARTIFACT.into(), path.canonicalize()?, &label, ctx)?;
        Ok(Artifact {
            label,
            kind: "run_table",
            collection: self.collection.clone(),
            aliases: vec!["latest".into()],
            metadata: None,
            history_step: Some(self.history_step),
            client_id: self.client_id.clone(),
            sequence_client_id: self.sequence_client_id.clone(),
            entries: vec![entry],
        })
    }
}

fn column_types() -> Value {
    let optional = |column: &str| {
        let kind = if column == "step" { "number" } else { "string" };
        json!({"params": {"allowed_types": [{"wb_type": "none"}, {"wb_type": kind}]}, "wb_type": "union"})
    };
    let types: Object =
        Samples::COLUMNS.into_iter().map(|column| (column.into(), optional(column))).collect();
    json!({"params": {"type_map": types}, "wb_type": "typedDict"})
}

/// As in W&B's client, a name that has lost characters ends with a checksum, which keeps two runs apart.
fn collection_name(run_id: &str) -> String {
    let name = format!("run-{run_id}-{KEY}");
    if name.len() <= MAX_NAME_CHARS && name.chars().all(is_allowed_in_name) {
        return name;
    }
    let checksum = Crc::<u32>::new(&CRC_32_ISO_HDLC).checksum(name.as_bytes());
    let suffix = format!("-{}", BASE64_URL_SAFE_NO_PAD.encode(checksum.to_be_bytes()));
    let allowed = name.chars().filter(|&c| is_allowed_in_name(c));
    allowed.take(MAX_NAME_CHARS - suffix.len()).chain(suffix.chars()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_artifact_has_the_name_that_wandbs_client_gives_it() {
        assert_eq!(collection_name("k3x9q2ab"), "run-k3x9q2ab-samples");
        assert_eq!(collection_name("ab-c.d_e f"), "run-ab-c.d_ef-samples-LOTqtQ");
        assert_eq!(collection_name(&"x".repeat(128)).len(), MAX_NAME_CHARS);
    }
}
