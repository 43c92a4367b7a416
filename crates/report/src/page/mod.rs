//! `shardtune report`: one self-contained HTML file, from one journal or several.
//!
//! This module reduces each journal to a bounded amount of JSON. `page.js` draws it, and inserts every name and value
//! into the document as text.

mod curve;
mod losses;
mod output;
mod samples;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indicatif::DecimalBytes;
use serde_json::{Value, json};

use self::curve::Curve;
use self::losses::Losses;
pub(crate) use self::output::{PAGE_FILE, is_page};
use self::samples::ShownSamples;
use crate::format::{format_count, format_duration, format_speed};
use crate::journal::{self, End, Event, Log, Record, Run, Start, Step, format_time};
use crate::text::{self, EventFormatter, LineKind};

const MAX_NOTES: usize = 200;
const LOGGED_CURVES: &[&str] = &[
    "eval_loss",
    "learning_rate",
    "grad_norm",
    "mean_token_accuracy",
    "rewards/accuracies",
    "eval_rewards/accuracies",
    "rewards/margins",
    "eval_rewards/margins",
    "rewards/chosen",
    "rewards/rejected",
    "logps/chosen",
    "logps/rejected",
    "logits/chosen",
    "logits/rejected",
    "kl",
    "aux_loss",
    "expert_max_load",
    "expert_idle_share",
];

/// Writes the last run of each of `output_dirs`, finished or not, to one page, and returns its path.
///
/// The path is `output`, or else `report.html` in the first folder.
pub fn write_page(output_dirs: &[PathBuf], output: Option<&Path>) -> Result<PathBuf> {
    let path = output::choose_path(output_dirs, output)?;
    let runs = output_dirs.iter().map(|dir| run_data(dir)).collect::<Result<Vec<_>>>()?;
    // With `<` escaped, no text can close the script element that holds the data.
    let data = json!(runs).to_string().replace('<', "\\u003c");
    let page = format!(
        include_str!("page.html"),
        style = include_str!("page.css"),
        script = include_str!("page.js"),
        data = data
    );
    output::write(&path, &page).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

fn run_data(output_dir: &Path) -> Result<Value> {
    let running = journal::is_being_written(output_dir);
    let run = Run::newest(output_dir)?;
    let resumes =
        run.attempts[1..].iter().map(|attempt| (attempt.header.seq, attempt.start.resumed_from.unwrap_or(0)));
    let mut summary = RunSummary { resumes: resumes.collect(), ..RunSummary::default() };
    let mut records = run.records();
    while let Some(record) = records.next()? {
        summary.add(record);
    }
    let start = &run.last_attempt().start;
    let state = match &summary.end {
        Some(End { exit_code: 0, .. }) => "finished".into(),
        Some(End { exit_code, .. }) => format!("ended with code {exit_code}"),
        None if running => "running".into(),
        None => "crashed".to_owned(),
    };
    let (loss, loss_caption) = summary.losses.training().unzip();
    let (eval_loss, eval_caption) = summary.losses.evaluation().unzip();
    let figures = [
        ("step", Some(format!("{}/{}", summary.step, start.plan.steps)), None),
        ("loss", loss, loss_caption),
        ("eval loss", eval_loss, eval_caption),
        ("speed", (summary.seconds > 0.0).then(|| summary.speed()), None),
        ("peak memory", summary.peak_memory.map(|bytes| DecimalBytes(bytes).to_string()), None),
        ("time", Some(format_duration(summary.runtime)), None),
    ];
    Ok(json!({
        "name": run.name().map_or_else(|| output_dir.display().to_string(), String::from),
        "folder": output_dir.display().to_string(),
        "began": format_time(run.attempts[0].header.time, "%Y-%m-%d %H:%M UTC"),
        "state": state,
        "figures": figures,
        "plan": text::plan(start),
        "config": start.config,
        "notes": summary.notes,
        "notesLeftOut": summary.notes_left_out,
        "curves": summary.curves,
        "samples": summary.samples.to_json(),
    }))
}

/// What the page keeps of a run.
#[derive(Default)]
struct RunSummary {
    /// Each resume, as the `seq` of its start event and the step of its checkpoint.
    resumes: Vec<(u64, u64)>,
    curves: BTreeMap<&'static str, Curve>,
    /// Each is a step, a label, a text, and whether it is a warning.
    notes: Vec<(u64, String, String, bool)>,
    notes_left_out: u64,
    formatter: EventFormatter,
    step: u64,
    losses: Losses,
    samples: ShownSamples,
    tokens: f64,
    tokens_computed: f64,
    seconds: f64,
    peak_memory: Option<u64>,
    runtime: f64,
    end: Option<End>,
}

impl RunSummary {
    fn speed(&self) -> String {
        let computed = (self.tokens_computed < self.tokens).then(|| self.tokens_computed / self.seconds);
        format_speed(self.tokens / self.seconds, computed)
    }

    fn add(&mut self, Record { header, event }: Record) {
        self.runtime = header.runtime;
        let is_kept = !self.is_rolled_back(header.seq, &event);
        if is_kept {
            self.losses.add(&event);
        }
        match &event {
            Event::Start(start) => {
                // The formatter learns the output folder from this event, whose lines are the plan and not notes.
                self.formatter.format(&event);
                self.add_start(start);
            }
            Event::Step(step) => self.add_step(step, is_kept),
            Event::Log(log) => self.add_log(log, is_kept),
            Event::Samples(samples) if is_kept => self.samples.push(samples),
            Event::Samples(_) | Event::Histograms(_) => {}
            Event::Skipped(skipped) => {
                self.step = skipped.step;
                self.add_notes(&event);
            }
            Event::End(end) => {
                self.end = Some(end.clone());
                self.add_notes(&event);
            }
            Event::Reference(_) | Event::Notice(_) | Event::Saved(_) => self.add_notes(&event),
        }
    }

    fn add_start(&mut self, Start { resumed_from, plan, .. }: &Start) {
        self.step = resumed_from.unwrap_or(0);
        self.end = None;
        if resumed_from.is_some() {
            let text = format!("from the checkpoint, on {}", format_count(plan.ranks as u64, "rank"));
            self.notes.push((self.step, "resumed".into(), text, false));
        } else if plan.rows_truncated > 0 || plan.rows_dropped > 0 {
            let truncated = format_count(plan.rows_truncated, "row");
            let text = format!("{truncated} truncated, {} dropped", plan.rows_dropped);
            self.notes.push((0, "data".into(), text, false));
        }
    }

    fn add_notes(&mut self, event: &Event) {
        for line in self.formatter.format(event) {
            // Routine notes such as saves get half of the room, so that later warnings still fit.
            let limit = match line.kind {
                LineKind::Error => usize::MAX,
                LineKind::Warning => MAX_NOTES,
                _ => MAX_NOTES / 2,
            };
            if self.notes.len() < limit {
                self.notes.push((self.step, line.label, line.text, line.kind != LineKind::Output));
            } else {
                self.notes_left_out += 1;
            }
        }
    }

    /// A resume runs the steps after its checkpoint again, and only that second time counts.
    fn is_rolled_back(&self, seq: u64, event: &Event) -> bool {
        let step = match event {
            Event::Start(_) => return false,
            Event::Step(step) => step.step,
            Event::Log(log) => log.step,
            Event::Samples(samples) => samples.step,
            _ => self.step,
        };
        self.resumes.iter().any(|&(start, checkpoint)| seq < start && step > checkpoint)
    }

    fn add_step(&mut self, step: &Step, is_kept: bool) {
        self.step = step.step;
        self.tokens += step.tokens as f64;
        self.tokens_computed += step.tokens_computed.unwrap_or(step.tokens) as f64;
        self.seconds += step.seconds;
        if is_kept {
            self.plot("loss", step.step, Some(step.loss));
            self.plot("speed", step.step, Some(step.tokens as f64 / step.seconds));
        }
    }

    fn add_log(&mut self, log: &Log, is_kept: bool) {
        let memory = log.peak_memory.iter().copied().max();
        self.peak_memory = self.peak_memory.max(memory);
        if is_kept {
            for &key in LOGGED_CURVES {
                self.plot(key, log.step, log.get(key));
            }
            self.plot("memory", log.step, memory.map(|bytes| bytes as f64 / 1e9));
        }
    }

    fn plot(&mut self, curve: &'static str, step: u64, value: Option<f64>) {
        if let Some(value) = value.filter(|value| value.is_finite()) {
            self.curves.entry(curve).or_default().push(step, value);
        }
    }
}
