//! Finds or makes the W&B run, and works out which of our lines it has already.
//!
//! A stream is a numbered list of lines, and writing a line again replaces it. So nothing is duplicated as
//! long as each of our lines always gets the same number. A W&B run may hold other jobs' lines too, so where
//! ours begin is written into the run's own config, in the request that creates or resumes it. The server
//! alone thus knows what is delivered, and any machine with the journal can carry on.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::client::{Client, segment};
use super::rows::{self, Object};
use super::target::Resume;
use super::{Job, WandbRunPath, dialect};

pub(super) const STRETCHES_KEY: &str = "_shardtune";

const FIND: &str = "query RunResumeStatus($project: String, $entity: String, $name: String!) {
  model(name: $project, entityName: $entity) { bucket(name: $name, missingOk: true) {
    id config summaryMetrics historyLineCount eventsLineCount logLineCount historyTail eventsTail
    wandbConfig(keys: [\"t\"]) } } }";

const UPSERT: &str = "mutation UpsertBucket($input: UpsertBucketInput!) {
  upsertBucket(input: $input) { bucket { id name displayName project { name entity { name } } } } }";

/// A number for each stream: history, system metrics, console.
pub(super) type Counts = [u64; 3];

/// Consecutive lines that come from one journal's run. It ends where the next begins.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Stretch {
    pub(super) run: String,
    /// Where it begins in the W&B run,
    pub(super) at: Counts,
    /// and with which of that journal's lines.
    pub(super) from: Counts,
    /// The `_step` of its first row, and the `_runtime` that the W&B run had before the journal's.
    pub(super) step: i64,
    pub(super) runtime: f64,
}

impl Stretch {
    pub(super) fn first(run: &str) -> Self {
        Self { run: run.into(), ..Self::default() }
    }
}

pub(super) struct Place {
    pub(super) entity: String,
    pub(super) project: String,
    pub(super) id: String,
    pub(super) name: String,
    /// As the server holds it: each value inside `{"value": ...}`.
    pub(super) config: Object,
    pub(super) summary: Object,
    pub(super) stretch: Stretch,
    /// How many of our lines the server has.
    pub(super) delivered: Counts,
}

impl Place {
    /// `None` if the run is `finished`, the server has its rows, and another job has gone on after them.
    pub(super) fn open(job: &Job, client: &Client, finished: bool) -> Result<Option<Self>> {
        let (target, start) = (&job.target, &job.run.last().start);
        let variables = json!({"project": job.project(), "entity": target.address.entity, "name": job.id()});
        let found = client.graphql("looking for the run", FIND, variables)?["bucket"].take();
        let exists = dialect::parse(&found["wandbConfig"]).get("t").is_some();
        let mut config = object(dialect::parse(&found["config"]));
        let recorded = config.get(STRETCHES_KEY).and_then(|entry| Vec::deserialize(&entry["value"]).ok());
        let mut stretches: Vec<Stretch> = recorded.unwrap_or_default();
        let counts = ["historyLineCount", "eventsLineCount", "logLineCount"]
            .map(|key| found[key].as_u64().unwrap_or(0));
        let summary = object(dialect::parse(&found["summaryMetrics"]));

        let ours = stretches.iter().rposition(|stretch| stretch.run == job.run.id());
        let delivered = ours.map_or([0; 3], |i| {
            let (Stretch { at, from, .. }, end) =
                (&stretches[i], stretches.get(i + 1).map_or(counts, |next| next.at));
            std::array::from_fn(|stream| from[stream].saturating_add(end[stream].saturating_sub(at[stream])))
        });
        if ours.is_none() {
            let run = format!("{}/{}", job.project(), job.id());
            ensure!(
                exists || target.resume != Some(Resume::Must),
                "WANDB_RESUME=must, but there is no run {run}: use allow"
            );
            ensure!(
                !exists || target.resume != Some(Resume::Never),
                "WANDB_RESUME=never, but the run {run} exists: use allow, or another id"
            );
        }
        if ours.is_none_or(|i| i + 1 < stretches.len()) {
            if ours.is_some() && finished && delivered[0] >= job.run.count_logs()? {
                return Ok(None);
            }
            let [row, sample] = ["historyTail", "eventsTail"].map(|key| last_line(&found[key]));
            let step = row["_step"].as_i64().map_or(counts[0] as i64, |step| step.saturating_add(1));
            let runtimes = [row.get("_runtime"), sample.get("_runtime"), summary.get("_runtime")];
            let runtime = runtimes.into_iter().filter_map(|seconds| seconds?.as_f64()).fold(0.0, f64::max);
            stretches.push(Stretch { run: job.run.id().into(), at: counts, from: delivered, step, runtime });
        }

        let own = [("_wandb".into(), rows::client_config()), (STRETCHES_KEY.into(), json!(stretches))];
        config.extend(job.config().into_iter().chain(own).map(|(key, value)| (key, json!({"value": value}))));
        let mut input = object(json!({
            "id": found["id"], "name": job.id(), "modelName": job.project(), "entityName": target.address.entity,
            "displayName": target.name, "notes": target.notes, "groupName": target.group, "jobType": target.job_type,
            "sweep": target.sweep, "tags": Some(&target.tags).filter(|tags| !tags.is_empty()),
            "host": start.sinks.machine.host, "jobProgram": start.sinks.machine.program,
            "config": dialect::object_to_string(&config),
        }));
        input.retain(|_, value| !value.is_null());
        let made = client.graphql("opening the run", UPSERT, json!({"input": input}))?;
        let field = |path| made.pointer(path).and_then(Value::as_str).map(String::from);
        Ok(Some(Self {
            entity: field("/bucket/project/entity/name").context("W&B did not open the run")?,
            project: field("/bucket/project/name").context("W&B did not open the run")?,
            id: job.id().into(),
            name: field("/bucket/displayName").unwrap_or_else(|| job.id().into()),
            config,
            summary,
            stretch: stretches.pop().expect("the last stretch is ours"),
            delivered,
        }))
    }

    pub(super) fn address(&self) -> WandbRunPath {
        WandbRunPath {
            entity: Some(self.entity.clone()),
            project: Some(self.project.clone()),
            id: Some(self.id.clone()),
        }
    }

    pub(super) fn stream_path(&self) -> String {
        [&self.entity, &self.project, &self.id].map(|name| segment(name)).join("/")
    }

    pub(super) fn page_path(&self) -> String {
        format!("{}/{}/runs/{}", segment(&self.entity), segment(&self.project), segment(&self.id))
    }

    /// The run's rows, numbered as they are on the server.
    pub(super) fn rows(&self, job: &Job) -> rows::Rows {
        let first_step = self.stretch.step - self.stretch.from[0] as i64;
        rows::Rows::new(&job.target, self.summary.clone(), first_step, self.stretch.runtime)
    }

    /// A mutation's variables: `fields`, and the names of the run.
    pub(super) fn input(&self, fields: Value) -> Value {
        let mut input =
            object(json!({"entityName": self.entity, "projectName": self.project, "runName": self.id}));
        input.extend(object(fields).into_iter().filter(|(_, value)| !value.is_null()));
        json!({"input": input})
    }
}

/// A tail is a string that holds a list of strings, each holding a row.
fn last_line(tail: &Value) -> Value {
    dialect::parse(tail).as_array().and_then(|lines| lines.last()).map(dialect::parse).unwrap_or_default()
}

fn object(value: Value) -> Object {
    if let Value::Object(object) = value { object } else { Object::new() }
}
