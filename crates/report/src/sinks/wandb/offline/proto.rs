//! The fields that we write of `Record` and its parts, from wandb's `wandb_internal.proto`.

use prost::{Enumeration, Message, Oneof};

/// The `oneof` that is all of a `Record`, so its encoding is that of the whole message.
#[derive(Oneof)]
pub(super) enum Record {
    #[prost(message, tag = "2")]
    History(HistoryRecord),
    #[prost(message, tag = "3")]
    Summary(Update),
    #[prost(message, tag = "6")]
    Files(FilesRecord),
    #[prost(message, tag = "7")]
    Stats(StatsRecord),
    #[prost(message, tag = "8")]
    Artifact(ArtifactRecord),
    #[prost(message, tag = "12")]
    Metric(MetricRecord),
    #[prost(message, tag = "13")]
    OutputRaw(OutputRawRecord),
    #[prost(message, tag = "17")]
    Run(RunRecord),
    #[prost(message, tag = "18")]
    Exit(RunExitRecord),
}

/// `HistoryItem`, `SummaryItem`, `StatsItem` and `ConfigItem` all have these fields.
#[derive(Message)]
pub(super) struct Item {
    #[prost(string, tag = "1")]
    pub(super) key: String,
    #[prost(string, tag = "16")]
    pub(super) value_json: String,
}

/// `SummaryRecord` and `ConfigRecord` both have this field.
#[derive(Message)]
pub(super) struct Update {
    #[prost(message, repeated, tag = "1")]
    pub(super) update: Vec<Item>,
}

/// `google.protobuf.Timestamp`.
#[derive(Message)]
pub(super) struct Timestamp {
    #[prost(int64, tag = "1")]
    pub(super) seconds: i64,
    #[prost(int32, tag = "2")]
    pub(super) nanos: i32,
}

#[derive(Message)]
pub(super) struct HistoryRecord {
    #[prost(message, repeated, tag = "1")]
    pub(super) item: Vec<Item>,
    #[prost(message, optional, tag = "2")]
    pub(super) step: Option<HistoryStep>,
}

#[derive(Message)]
pub(super) struct HistoryStep {
    #[prost(int64, tag = "1")]
    pub(super) num: i64,
}

#[derive(Message)]
pub(super) struct FilesRecord {
    #[prost(message, repeated, tag = "1")]
    pub(super) files: Vec<FilesItem>,
}

#[derive(Message)]
pub(super) struct FilesItem {
    #[prost(string, tag = "1")]
    pub(super) path: String,
}

#[derive(Message)]
pub(super) struct StatsRecord {
    #[prost(message, optional, tag = "2")]
    pub(super) timestamp: Option<Timestamp>,
    #[prost(message, repeated, tag = "3")]
    pub(super) item: Vec<Item>,
}

#[derive(Message)]
pub(super) struct ArtifactRecord {
    #[prost(string, tag = "1")]
    pub(super) run_id: String,
    #[prost(string, tag = "2")]
    pub(super) project: String,
    #[prost(string, optional, tag = "3")]
    pub(super) entity: Option<String>,
    #[prost(string, tag = "4")]
    pub(super) r#type: String,
    #[prost(string, tag = "5")]
    pub(super) name: String,
    #[prost(string, tag = "6")]
    pub(super) digest: String,
    #[prost(string, tag = "8")]
    pub(super) metadata: String,
    #[prost(string, repeated, tag = "11")]
    pub(super) aliases: Vec<String>,
    #[prost(message, optional, tag = "12")]
    pub(super) manifest: Option<ArtifactManifest>,
    #[prost(bool, tag = "14")]
    pub(super) finalize: bool,
    #[prost(string, tag = "15")]
    pub(super) client_id: String,
    #[prost(string, tag = "16")]
    pub(super) sequence_client_id: String,
}

#[derive(Message)]
pub(super) struct ArtifactManifest {
    #[prost(int32, tag = "1")]
    pub(super) version: i32,
    #[prost(string, tag = "2")]
    pub(super) storage_policy: String,
    #[prost(message, repeated, tag = "4")]
    pub(super) contents: Vec<ArtifactManifestEntry>,
}

#[derive(Message)]
pub(super) struct ArtifactManifestEntry {
    #[prost(string, tag = "1")]
    pub(super) path: String,
    #[prost(string, tag = "2")]
    pub(super) digest: String,
    #[prost(int64, tag = "4")]
    pub(super) size: i64,
    /// wandb declares a string, which has the same encoding. A path need not be UTF-8.
    #[prost(bytes = "vec", tag = "6")]
    pub(super) local_path: Vec<u8>,
    #[prost(bool, tag = "8")]
    pub(super) skip_cache: bool,
}

#[derive(Message)]
pub(super) struct MetricRecord {
    #[prost(string, tag = "1")]
    pub(super) name: String,
    #[prost(string, tag = "2")]
    pub(super) glob_name: String,
    #[prost(string, tag = "4")]
    pub(super) step_metric: String,
    #[prost(message, optional, tag = "6")]
    pub(super) options: Option<MetricOptions>,
}

#[derive(Message)]
pub(super) struct MetricOptions {
    #[prost(bool, tag = "1")]
    pub(super) step_sync: bool,
    #[prost(bool, tag = "3")]
    pub(super) defined: bool,
}

#[derive(Message)]
pub(super) struct OutputRawRecord {
    #[prost(enumeration = "OutputType", tag = "1")]
    pub(super) output_type: i32,
    #[prost(message, optional, tag = "2")]
    pub(super) timestamp: Option<Timestamp>,
    #[prost(string, tag = "3")]
    pub(super) line: String,
}

#[derive(Clone, Copy, Debug, Enumeration)]
pub(super) enum OutputType {
    Stderr = 0,
    Stdout = 1,
}

#[derive(Message)]
pub(super) struct RunRecord {
    #[prost(string, tag = "1")]
    pub(super) run_id: String,
    #[prost(string, optional, tag = "2")]
    pub(super) entity: Option<String>,
    #[prost(string, tag = "3")]
    pub(super) project: String,
    #[prost(message, optional, tag = "4")]
    pub(super) config: Option<Update>,
    #[prost(string, optional, tag = "6")]
    pub(super) run_group: Option<String>,
    #[prost(string, optional, tag = "7")]
    pub(super) job_type: Option<String>,
    #[prost(string, optional, tag = "8")]
    pub(super) display_name: Option<String>,
    #[prost(string, optional, tag = "9")]
    pub(super) notes: Option<String>,
    #[prost(string, repeated, tag = "10")]
    pub(super) tags: Vec<String>,
    #[prost(string, optional, tag = "12")]
    pub(super) sweep_id: Option<String>,
    #[prost(string, tag = "13")]
    pub(super) host: String,
    #[prost(message, optional, tag = "17")]
    pub(super) start_time: Option<Timestamp>,
    #[prost(bool, tag = "24")]
    pub(super) resume: bool,
}

#[derive(Message)]
pub(super) struct RunExitRecord {
    #[prost(int32, tag = "1")]
    pub(super) exit_code: i32,
}
