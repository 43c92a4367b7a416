//! One rank of a job that only evaluates. Rank 0 shows the progress, and prints the result.

use std::fmt::Write;

use anyhow::Result;
use comm::Identity;
use config::Options;
use config::options::EvalJob;
use data::PreviewStyle;
use indicatif::{ProgressBar, ProgressStyle};
use report::format_count;
use serde_json::{Map, Value, json};
use train::eval_job::{self, EvalEvent, Scored, WorstRow};

use crate::console;

/// These say nothing of a model, so the table leaves them out.
const SPEEDS: [&str; 3] = ["eval_runtime", "eval_samples_per_second", "eval_steps_per_second"];

pub(crate) fn run_rank(options: &Options, job: &EvalJob, identity: &Identity) -> Result<()> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} rows")?;
    let bar = if options.logging.progress_bar {
        ProgressBar::no_length().with_style(style)
    } else {
        ProgressBar::hidden()
    };
    let tell = |event: EvalEvent| match event {
        EvalEvent::Note(text) => console::note(text),
        EvalEvent::Warning(text) => console::warning(text),
        EvalEvent::Progress { model, done, rows } => {
            bar.set_message(model.to_owned());
            bar.set_length(rows as u64);
            bar.set_position(done as u64);
        }
    };
    let scored = eval_job::run(options, job, identity, &tell)?;
    if identity.rank > 0 {
        return Ok(());
    }
    bar.finish_and_clear();
    if job.request.as_json {
        return console::print(String::from_iter(scored.iter().map(|scored| format!("{}\n", json(scored)))));
    }
    console::print(table(&scored) + &String::from_iter(scored.iter().map(worst_rows)))
}

/// A number that is not finite becomes null.
fn json(Scored { model, metrics, worst_rows, data }: &Scored) -> Value {
    let row = |WorstRow { place, loss, targets, text }: &WorstRow| json!({"place": place, "loss": loss, "targets": targets, "documents": text.documents});
    json!({
        "model": model,
        "rows": data.rows,
        "targets": data.targets,
        "metrics": Map::from_iter(metrics.iter().map(|(key, value)| (key.clone(), json!(value)))),
        "worst_rows": Vec::from_iter(worst_rows.iter().map(row)),
    })
}

/// Returns a column for each model, and a line for each metric that any of them has.
fn table(models: &[Scored]) -> String {
    let line = |label: &str, cell: &dyn Fn(&Scored) -> String| {
        Vec::from_iter([label.to_owned()].into_iter().chain(models.iter().map(cell)))
    };
    let mut lines = vec![
        line("", &|scored| scored.model.clone()),
        line("rows", &|scored| scored.data.rows.to_string()),
        line("targets", &|scored| scored.data.targets.to_string()),
    ];
    for (key, _) in models.iter().flat_map(|scored| &scored.metrics) {
        if SPEEDS.contains(&key.as_str()) || lines.iter().any(|line| line[0] == *key) {
            continue;
        }
        lines.push(line(key, &|scored| {
            let found = scored.metrics.iter().find(|(own, _)| own == key);
            found.map_or(String::new(), |(_, value)| format!("{value:.4}"))
        }));
    }
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let mut text = String::new();
    for line in &lines {
        _ = write!(text, "{:<1$}", line[0], width(0));
        for (column, cell) in line.iter().enumerate().skip(1) {
            _ = write!(text, "  {cell:>0$}", width(column));
        }
        text.push('\n');
    }
    text
}

fn worst_rows(Scored { model, worst_rows, data, .. }: &Scored) -> String {
    if worst_rows.is_empty() {
        return String::new();
    }
    let style = PreviewStyle { colour: console::has_colour(), whole_rows: false };
    let mut out = format!(
        "\nThe highest losses of {model}. Targets stand between ⟦ and ⟧, and --json has long texts whole.\n"
    );
    for WorstRow { place, loss, targets, text } in worst_rows {
        let (targets, text) = (format_count(*targets as u64, "target"), text.render(data.row_kind, style));
        _ = writeln!(out, "\nLoss {loss:.4} on {targets}, at {place}{text}");
    }
    out
}
