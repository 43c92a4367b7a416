//! Creates or resumes the run on the server, and works out which of our lines it already has.
//!
//! A stream is a numbered list of lines, and writing a line again replaces it. Nothing is duplicated as long as each
//! of our lines always gets the same number. The request that opens the run therefore also records our [`Segment`].

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::client::{Client, escape_path_segment};
use crate::sinks::wandb::delivery::Delivery;
use crate::sinks::wandb::history::{self, History};
use crate::sinks::wandb::init_args::Resume;
use crate::sinks::wandb::python_json::{self, Object};
use crate::sinks::wandb::run_path::WandbRunPath;
use crate::sinks::wandb::segment::{HISTORY, LineCounts, SEGMENTS_KEY, Segment};

const FIND_RUN: &str = "query RunResumeStatus($project: String, $entity: String, $name: String!) {
  model(name: $project, entityName: $entity) { bucket(name: $name, missingOk: true) {
    id config summaryMetrics historyLineCount eventsLineCount logLineCount historyTail eventsTail
    wandbConfig(keys: [\"t\"]) } } }";

const UPSERT_RUN: &str = "mutation UpsertBucket($input: UpsertBucketInput!) {
  upsertBucket(input: $input) { bucket { id name displayName project { name entity { name } } } } }";

pub(super) struct RemoteRun {
    pub(super) entity: String,
    pub(super) project: String,
    pub(super) id: String,
    pub(super) name: String,
    /// The config as the server holds it, with each value inside `{"value": ...}`.
    pub(super) config: Object,
    pub(super) summary: Object,
    pub(super) segment: Segment,
    /// How many of our lines the server has.
    pub(super) delivered: LineCounts,
}

impl RemoteRun {
    /// Returns `None` if there is nothing to send: the run is `finished`, the server has its rows, and another job has
    /// appended to the W&B run since.
    pub(super) fn open(delivery: &Delivery, client: &Client, finished: bool) -> Result<Option<Self>> {
        let (args, start) = (&delivery.args, &delivery.run.last_attempt().start);
        let variables =
            json!({"project": delivery.project(), "entity": args.path.entity, "name": delivery.id()});
        let found = client.graphql("looking for the run", FIND_RUN, variables)?["bucket"].take();
        let exists = python_json::parse(&found["wandbConfig"]).get("t").is_some();
        let mut config = object(python_json::parse(&found["config"]));
        let recorded = config.get(SEGMENTS_KEY).and_then(|entry| Vec::deserialize(&entry["value"]).ok());
        let mut segments: Vec<Segment> = recorded.unwrap_or_default();
        let counts = ["historyLineCount", "eventsLineCount", "logLineCount"]
            .map(|key| found[key].as_u64().unwrap_or(0));
        let summary = object(python_json::parse(&found["summaryMetrics"]));

        let ours = segments.iter().rposition(|segment| segment.run == delivery.run.id());
        let delivered = ours.map_or([0; 3], |i| {
            let Segment { remote_start, local_start, .. } = segments[i];
            let remote_end = segments.get(i + 1).map_or(counts, |next| next.remote_start);
            let length = |stream: usize| remote_end[stream].saturating_sub(remote_start[stream]);
            std::array::from_fn(|stream| local_start[stream].saturating_add(length(stream)))
        });
        if ours.is_none() {
            let run = format!("{}/{}", delivery.project(), delivery.id());
            ensure!(
                exists || args.resume != Some(Resume::Must),
                "WANDB_RESUME=must, but there is no run {run}: use allow"
            );
            ensure!(
                !exists || args.resume != Some(Resume::Never),
                "WANDB_RESUME=never, but the run {run} exists: use allow, or another id"
            );
        }
        if ours.is_none_or(|i| i + 1 < segments.len()) {
            if ours.is_some() && finished && delivered[HISTORY] >= history::count_rows(delivery.run)? {
                return Ok(None);
            }
            let [row, system_row] = ["historyTail", "eventsTail"].map(|key| last_line(&found[key]));
            let step = row["_step"].as_i64().map_or(counts[HISTORY] as i64, |step| step.saturating_add(1));
            let runtimes = [row.get("_runtime"), system_row.get("_runtime"), summary.get("_runtime")];
            let runtime = runtimes.into_iter().filter_map(|seconds| seconds?.as_f64()).fold(0.0, f64::max);
            segments.push(Segment {
                run: delivery.run.id().into(),
                remote_start: counts,
                local_start: delivered,
                step,
                runtime,
            });
        }

        let own = [("_wandb".into(), history::client_config()), (SEGMENTS_KEY.into(), json!(segments))];
        config.extend(
            delivery.config().into_iter().chain(own).map(|(key, value)| (key, json!({"value": value}))),
        );
        let mut input = object(json!({
            "id": found["id"], "name": delivery.id(), "modelName": delivery.project(), "entityName": args.path.entity,
            "displayName": args.name, "notes": args.notes, "groupName": args.group, "jobType": args.job_type,
            "sweep": args.sweep, "tags": Some(&args.tags).filter(|tags| !tags.is_empty()),
            "host": start.sinks.machine.host, "jobProgram": start.sinks.machine.program,
            "config": python_json::object_to_string(&config),
        }));
        input.retain(|_, value| !value.is_null());
        let upserted = client.graphql("opening the run", UPSERT_RUN, json!({"input": input}))?;
        let field = |path| upserted.pointer(path).and_then(Value::as_str).map(String::from);
        Ok(Some(Self {
            entity: field("/bucket/project/entity/name").context("W&B did not open the run")?,
            project: field("/bucket/project/name").context("W&B did not open the run")?,
            id: delivery.id().into(),
            name: field("/bucket/displayName").unwrap_or_else(|| delivery.id().into()),
            config,
            summary,
            segment: segments.pop().expect("the last segment is ours"),
            delivered,
        }))
    }

    pub(super) fn path(&self) -> WandbRunPath {
        WandbRunPath {
            entity: Some(self.entity.clone()),
            project: Some(self.project.clone()),
            id: Some(self.id.clone()),
        }
    }

    pub(super) fn stream_path(&self) -> String {
        [&self.entity, &self.project, &self.id].map(|name| escape_path_segment(name)).join("/")
    }

    pub(super) fn page_path(&self) -> String {
        format!(
            "{}/{}/runs/{}",
            escape_path_segment(&self.entity),
            escape_path_segment(&self.project),
            escape_path_segment(&self.id)
        )
    }

    /// A [`History`] that numbers the run's rows as they are on the server.
    pub(super) fn history(&self, delivery: &Delivery) -> History {
        let first_step = self.segment.step - self.segment.local_start[HISTORY] as i64;
        History::new(&delivery.args, self.path(), self.summary.clone(), first_step, self.segment.runtime)
    }

    /// The variables of a mutation: `fields`, and the names of the run.
    pub(super) fn variables(&self, fields: Value) -> Value {
        let mut input =
            object(json!({"entityName": self.entity, "projectName": self.project, "runName": self.id}));
        input.extend(object(fields).into_iter().filter(|(_, value)| !value.is_null()));
        json!({"input": input})
    }
}

/// `tail` is a string that holds a JSON list of strings, each of which holds a row.
fn last_line(tail: &Value) -> Value {
    python_json::parse(tail)
        .as_array()
        .and_then(|lines| lines.last())
        .map(python_json::parse)
        .unwrap_or_default()
}

fn object(value: Value) -> Object {
    if let Value::Object(object) = value { object } else { Object::new() }
}
