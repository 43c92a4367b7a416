//! The samples that the page shows: a bounded number of evaluations, prompts and characters.

use serde::Serialize;
use serde_json::{Value, json};

use crate::format::{first_chars, last_chars};
use crate::journal::Samples;

const MAX_EVALUATIONS: usize = 16;
const MAX_PROMPTS: usize = 20;
const MAX_CHARS: usize = 1000;

#[derive(Serialize)]
struct Evaluation {
    #[serde(skip)]
    index: usize,
    step: u64,
    /// Each is a prompt, its completion, and how that ended.
    samples: Vec<[String; 3]>,
}

/// Keeps the first evaluation, the last, and evenly spaced ones between them.
#[derive(Default)]
pub(super) struct ShownSamples {
    /// The evaluations whose index is a multiple of `2^halvings`, and then the last one.
    kept: Vec<Evaluation>,
    halvings: u32,
    /// The most prompts that an evaluation had.
    prompts: usize,
}

impl ShownSamples {
    pub(super) fn push(&mut self, samples: &Samples) {
        self.prompts = self.prompts.max(samples.samples.len());
        // A resume may evaluate its checkpoint's step again.
        let index = match self.kept.pop_if(|last| last.step == samples.step) {
            Some(repeated) => repeated.index,
            None => self.count(),
        };
        self.kept.retain(|evaluation| evaluation.index % (1 << self.halvings) == 0);
        if self.kept.len() == MAX_EVALUATIONS {
            self.halvings += 1;
            self.kept.retain(|evaluation| evaluation.index % (1 << self.halvings) == 0);
        }
        // The end of a prompt is its question, while its start may be a system prompt that all share.
        let shown = samples.samples.iter().take(MAX_PROMPTS).map(|sample| {
            [
                last_chars(&sample.prompt, MAX_CHARS),
                first_chars(&sample.text, MAX_CHARS),
                first_chars(&sample.ending, MAX_CHARS),
            ]
        });
        self.kept.push(Evaluation { index, step: samples.step, samples: shown.collect() });
    }

    /// How many evaluations there were.
    fn count(&self) -> usize {
        self.kept.last().map_or(0, |last| last.index + 1)
    }

    pub(super) fn to_json(&self) -> Value {
        let evaluations = self.count();
        let mut parts = Vec::new();
        if evaluations > self.kept.len() {
            parts.push(format!("{} of {evaluations} evaluations", self.kept.len()));
        }
        if self.prompts > MAX_PROMPTS {
            parts.push(format!("the first {MAX_PROMPTS} of {} prompts", self.prompts));
        }
        let caption = (!parts.is_empty()).then(|| format!("{}; events.jsonl has all", parts.join(", ")));
        json!({"evaluations": self.kept, "caption": caption})
    }
}
