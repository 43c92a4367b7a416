//! Events as lines of text, shared by the terminal, W&B's console and the HTML page.

use indicatif::{DecimalBytes, HumanCount};

use crate::format::{
    first_chars, format_count, format_duration, format_float, format_share_of_peak, format_speed, last_chars,
};
use crate::journal::{Event, JOURNAL_FILE, Level, Log, PlanSummary, Reference, Samples, Start};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LineKind {
    Output,
    /// The line is about reporting itself, and not about training.
    Status,
    Warning,
    Error,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Line {
    pub(crate) kind: LineKind,
    /// A word for the left margin. Continuation lines have none.
    pub(crate) label: String,
    pub(crate) text: String,
}

pub(crate) const LABEL_WIDTH: usize = 11;
const MAX_LINE_CHARS: usize = 10_000;
const MAX_SAMPLE_LINES: usize = 3;

impl Line {
    /// Splits `text` into lines. Control characters become spaces, so that a name cannot inject terminal escapes.
    pub(crate) fn from_text(kind: LineKind, label: &str, text: &str) -> Vec<Self> {
        let clean = |text: &str| {
            text.chars().take(MAX_LINE_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
        };
        let labels = std::iter::once(label).chain(std::iter::repeat(""));
        labels
            .zip(text.lines())
            .map(|(label, text)| Self { kind, label: clean(label), text: clean(text) })
            .collect()
    }

    pub(crate) fn warning(text: &str) -> Vec<Self> {
        Self::from_text(LineKind::Warning, "warning", text)
    }

    pub(crate) fn is_stderr(&self) -> bool {
        self.kind != LineKind::Output
    }
}

impl std::fmt::Display for Line {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:>LABEL_WIDTH$}  {}", self.label, self.text)
    }
}

/// The plan is displayed as the lines with which a run begins.
impl std::fmt::Display for PlanSummary {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let start = Event::Start(Box::new(Start { plan: self.clone(), ..Start::default() }));
        EventFormatter::default().format(&start).iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}

/// Turns events into lines. It must see the start event first, for the number of steps and the output folder.
#[derive(Default)]
pub(crate) struct EventFormatter {
    steps: u64,
    output_dir: Option<String>,
}

impl EventFormatter {
    pub(crate) fn format(&mut self, event: &Event) -> Vec<Line> {
        let (kind, label, text) = match event {
            Event::Start(start) => {
                self.steps = start.plan.steps;
                self.output_dir = start.config.get("output_dir").and_then(|dir| dir.as_str()).map(Into::into);
                return plan(start)
                    .iter()
                    .flat_map(|(label, text)| Line::from_text(LineKind::Output, label, text))
                    .collect();
            }
            Event::Reference(pass) if pass.is_done() => (LineKind::Output, "reference", finished_pass(pass)),
            Event::Log(log) if log.is_final() => (LineKind::Output, "trained", final_entry(log)),
            Event::Log(log) if log.get("loss").is_some() => (LineKind::Output, "step", self.entry(log)),
            Event::Log(log) => (LineKind::Output, "eval", self.entry(log)),
            Event::Samples(samples) => (LineKind::Output, "samples", self.samples(samples)),
            Event::Notice(notice) if notice.level == Level::Info => {
                (LineKind::Output, "note", notice.text.clone())
            }
            Event::Notice(notice) => (LineKind::Warning, "warning", notice.text.clone()),
            Event::Skipped(skipped) => {
                let (loss, norm) = (format_float(skipped.loss), format_float(skipped.grad_norm));
                let text = format!(
                    "skipped step {}, which is not finite: loss {loss}, gradient norm {norm}",
                    skipped.step
                );
                (LineKind::Warning, "warning", text)
            }
            Event::Saved(saved) => {
                let dir = std::path::Path::new(self.output_dir.as_deref().unwrap_or_default());
                let is_adapter = saved.files.iter().any(|file| file.ends_with("adapter_config.json"));
                let export = if is_adapter { "the adapter" } else { "the model" };
                let text = match (&saved.checkpoint, &self.output_dir) {
                    (Some(checkpoint), _) => dir.join(checkpoint).display().to_string(),
                    (None, Some(dir)) => format!("{export}, in {dir}"),
                    (None, None) => export.into(),
                };
                (LineKind::Output, "saved", text)
            }
            Event::End(end) if end.exit_code != 0 => {
                let reason = end.reason.as_deref().unwrap_or("no reason was recorded");
                (LineKind::Error, "ended", format!("with exit code {}: {reason}", end.exit_code))
            }
            Event::Reference(_) | Event::Step(_) | Event::Histograms(_) | Event::End(_) => return Vec::new(),
        };
        Line::from_text(kind, label, &text)
    }

    /// Formats `step/total`, padded to a constant width.
    pub(crate) fn position(&self, step: u64) -> String {
        format!("{step:>width$}/{}", self.steps, width = self.steps.to_string().len())
    }

    /// Gives the first few samples a line each, with the end of the prompt and the start of its completion.
    fn samples(&self, Samples { step, samples, .. }: &Samples) -> String {
        let one_line = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
        let mut lines = Vec::new();
        for sample in samples.iter().take(MAX_SAMPLE_LINES) {
            let prompt = last_chars(&one_line(&sample.prompt), 36);
            let completion = first_chars(&one_line(&sample.text), 64);
            lines.push(format!("{}  {prompt} → {completion}", self.position(*step)));
        }
        if samples.len() > MAX_SAMPLE_LINES {
            lines.push(format!("and {} more, in {JOURNAL_FILE}", samples.len() - MAX_SAMPLE_LINES));
        }
        lines.join("\n")
    }

    fn entry(&self, log: &Log) -> String {
        let mut parts = vec![self.position(log.step)];
        let mut show = |key: &str, name: &str, format: fn(f64) -> String| {
            let value = log.get(key).or_else(|| log.get(&format!("eval_{key}")));
            parts.extend(value.map(|x| format!("{name} {}", format(x))));
        };
        show("epoch", "epoch", |x| format!("{x:.2}"));
        show("loss", "loss", format_float);
        let percent = |x| format!("{:4.1}%", 100.0 * x);
        // Preference tuning is judged by its rewards, and the line has no room for both accuracies.
        if log.metrics.iter().any(|(key, _)| key.contains("rewards/")) {
            show("rewards/accuracies", "reward acc", percent);
            show("rewards/margins", "margin", format_float);
            show("kl", "kl", format_float);
        } else {
            show("mean_token_accuracy", "acc", percent);
        }
        show("grad_norm", "grad", |x| format!("{:6}", format_float(x)));
        show("learning_rate", "lr", |x| if x == 0.0 { format!("{x:<7}") } else { format!("{x:.2e}") });
        parts.extend(log.tokens_per_second.map(|speed| format_speed(speed, log.tokens_computed_per_second)));
        parts.extend(log.share_of_peak.map(format_share_of_peak));
        let left = self.steps.saturating_sub(log.step);
        if left > 0 {
            parts.extend(
                log.step_seconds.map(|seconds| format!("{} left", format_duration(seconds * left as f64))),
            );
        } else {
            parts.extend(log.peak_memory.iter().max().map(|&bytes| format!("peak {}", DecimalBytes(bytes))));
        }
        parts.join("  ")
    }
}

/// The plan as labelled lines.
pub(crate) fn plan(start: &Start) -> Vec<(String, String)> {
    let plan = &start.plan;
    let mut model = format!("{}, {}", plan.model, format_count(plan.parameters, "parameter"));
    if ![0, plan.parameters].contains(&plan.trainable_parameters) {
        model += &format!(" ({} trained)", HumanCount(plan.trainable_parameters));
    }
    let ranks = format!("{} on {}, {}, {}", plan.ranks, plan.device, plan.strategy, plan.precision);
    let (rows, unit) = match plan.packed_from {
        Some(rows) => {
            (format!("{} in {}", format_count(rows, "row"), format_count(plan.rows, "pack")), "pack")
        }
        None => (format_count(plan.rows, "row"), "row"),
    };
    let data = format!(
        "{rows}, {}; {} truncated, {} dropped",
        format_count(plan.tokens, "token"),
        format_count(plan.rows_truncated, "row"),
        HumanCount(plan.rows_dropped)
    );
    let mut steps =
        format!("{}, with {} in each", HumanCount(plan.steps), format_count(plan.rows_per_step, unit));
    if let Some(step) = start.resumed_from {
        steps += &format!("; resumed after step {step}");
    }
    let lines = [("model", model), ("ranks", ranks), ("data", data), ("steps", steps)];
    lines
        .into_iter()
        .map(|(label, text)| (label.to_owned(), text))
        .chain(plan.details.iter().cloned())
        .collect()
}

fn finished_pass(&Reference { rows, rows_cached, seconds, .. }: &Reference) -> String {
    let scored = format!(
        "scored {} in {}",
        format_count(rows.saturating_sub(rows_cached), "row"),
        format_duration(seconds)
    );
    match rows_cached {
        0 => scored,
        _ if rows_cached >= rows => format!("{} from the cache", format_count(rows, "row")),
        _ => format!("{scored}, and had {} in the cache", HumanCount(rows_cached)),
    }
}

fn final_entry(log: &Log) -> String {
    let time = format_duration(log.get("train_runtime").unwrap_or_default());
    let loss = log.get("train_loss").map(|x| format!(", mean loss {}", format_float(x))).unwrap_or_default();
    format!("to step {} in {time}{loss}", log.step)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_share_of_peak_reaches_the_log_line_and_the_charts_only_if_it_is_known() {
        for (share_of_peak, line) in
            [(Some(0.573), "3/3  58,900 tok/s  57% of peak"), (None, "3/3  58,900 tok/s")]
        {
            let log = Log { step: 3, tokens_per_second: Some(58_900.0), share_of_peak, ..Log::default() };
            assert_eq!(EventFormatter { steps: 3, ..EventFormatter::default() }.entry(&log), line);
            let charted = log.logger_metrics().find(|(key, _)| key == "perf/share_of_peak");
            assert_eq!(charted.map(|(_, share)| share), share_of_peak);
        }
    }
}
