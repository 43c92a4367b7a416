//! Tests that span modules: a journal is written as training would write it, then read by a sink.

mod file_sinks;
mod journal;
mod page;
mod samples;
mod server;
mod settings;
mod sync;
mod trackio;

use std::path::Path;

use anyhow::Result;

use crate::sinks::context::SinkContext;
use crate::sinks::sink::SinkOptions;
use crate::sinks::wandb::WandbSettings;
use crate::{End, Event, Journal, Log, PlanSummary, Sample, Samples, SinkConfig, Start, Step};

type Env<'a> = &'a [(&'a str, &'a str)];

fn settings(env: Env) -> Result<WandbSettings> {
    WandbSettings::new(env.iter().map(|&(key, value)| (key.into(), value.into())))
}

fn sinks(report_to: &str, env: Env) -> Result<SinkConfig> {
    let env = env.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    let options = SinkOptions { project: "tuning", hf_home: Path::new("unused"), env };
    SinkConfig::with_options(&[report_to.into()], &options)
}

fn start(sinks: SinkConfig) -> Start {
    Start {
        plan: PlanSummary { steps: 10, parameters: 7, ..PlanSummary::default() },
        sinks,
        ..Start::default()
    }
}

/// Records these steps, each with the loss 1 / step and a log entry.
fn train(journal: &mut Journal, steps: std::ops::RangeInclusive<u64>) {
    for step in steps {
        let loss = 1.0 / step as f64;
        journal.append(Event::Step(Step {
            step,
            epoch: 0.5,
            loss,
            tokens: 100,
            seconds: 0.5,
            tokens_computed: None,
            share_of_peak: None,
        }));
        journal.append(log(step, &[("loss", loss), ("epoch", 0.5)]));
    }
}

fn log(step: u64, metrics: &[(&str, f64)]) -> Event {
    Event::Log(Log {
        step,
        metrics: metrics.iter().map(|&(key, x)| (key.into(), x)).collect(),
        ..Log::default()
    })
}

/// Each sample is a prompt and its answer.
fn samples(step: u64, answers: &[(&str, &str)]) -> Event {
    let sample = |&(prompt, text): &(&str, &str)| Sample {
        prompt: prompt.into(),
        text: text.into(),
        tokens: vec![7, 2],
        ending: "end_token".into(),
    };
    Event::Samples(Samples { step, epoch: 0.5, samples: answers.iter().map(sample).collect() })
}

/// Records a whole attempt, which ends with `exit_code`.
fn record(dir: &Path, start: Start, exit_code: i32, body: impl FnOnce(&mut Journal)) {
    body(&mut Journal::begin(dir, start).unwrap());
    Journal::close(dir, End { exit_code, reason: None }).unwrap();
}

fn finished() -> SinkContext {
    let ctx = SinkContext::new(drop);
    ctx.set_ended();
    ctx
}
