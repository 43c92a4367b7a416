//! The results of one job, as a Markdown table.

use super::limit::SpeedLimit;
use super::trainer::{Timing, Trainer};

pub(super) struct ResultRow {
    pub trainer: Trainer,
    pub timings: Vec<Timing>,
    pub peak_megabytes: Vec<f64>,
    pub planned_megabytes: Option<f64>,
}

impl ResultRow {
    pub(super) fn new(trainer: Trainer) -> Self {
        Self { trainer, timings: Vec::new(), peak_megabytes: Vec::new(), planned_megabytes: None }
    }

    fn sorted(&self, figure: fn(&Timing) -> f64) -> Vec<f64> {
        let mut figures: Vec<_> = self.timings.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        figures
    }

    fn speeds(&self) -> Vec<f64> {
        self.sorted(|timing| timing.tokens_per_second)
    }

    fn peaks(&self) -> Vec<f64> {
        let mut peaks = self.peak_megabytes.clone();
        peaks.sort_by(f64::total_cmp);
        peaks
    }

    fn peak(&self) -> Option<f64> {
        (!self.peak_megabytes.is_empty()).then(|| median(&self.peaks()))
    }

    fn cells(&self, first: &Self, limit: Option<SpeedLimit>) -> Vec<String> {
        let speeds = self.speeds();
        let speed = median(&speeds);
        let start_ups = self.sorted(|timing| timing.start_up);
        let peak = self.peak();
        let memory = self.planned_megabytes.zip(peak);
        let numbers = self.timings.last().and_then(|timing| timing.loss_and_grad_norm);
        let cells = [
            Some(self.trainer.to_string()),
            Some(format!("{speed:.1}")),
            spread(&speeds).map(percent),
            Some(format!("{:.2}", median(&first.speeds()) / speed)),
            limit.map(|limit| percent(speed / limit.tokens_per_second)),
            peak.map(|megabytes| format!("{megabytes:.0}")),
            spread(&self.peaks()).map(percent),
            first.peak().zip(peak).map(|(first, peak)| percent(first / peak)),
            memory.map(|(planned, peak)| format!("{:+.1}%", 100.0 * (planned / peak - 1.0))),
            Some(format!("{:.2}", median(&start_ups))),
            spread(&start_ups).map(percent),
            numbers.map(|(loss, _)| format!("{loss:.4}")),
            numbers.map(|(_, grad_norm)| format!("{grad_norm:.4}")),
        ];
        cells.map(Option::unwrap_or_default).into()
    }
}

/// Speeds, peaks and start-up times are the medians of the rounds.
pub(super) fn render(rows: &[ResultRow], limit: Option<SpeedLimit>) -> String {
    let headers = [
        "",
        "tokens/s",
        "spread",
        "first row / this",
        "of limit",
        "MiB",
        "spread",
        "first row's share",
        "plan error",
        "start-up s",
        "spread",
        "loss",
        "grad norm",
    ];
    let mut lines = vec![headers.map(str::to_owned).into(), vec!["---".to_owned(); headers.len()]];
    lines.extend(rows.iter().map(|row| row.cells(&rows[0], limit)));
    let width = |column: usize| lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
    let mut text = String::new();
    for line in &lines {
        text.extend(line.iter().enumerate().map(|(column, cell)| format!("| {cell:0$} ", width(column))));
        text += "|\n";
    }
    if let Some(SpeedLimit { peak_flops, tokens_per_second }) = limit {
        text +=
            &format!("\nThe limit is {tokens_per_second:.0} tokens/s, at {:.0} GFLOP/s.\n", peak_flops / 1e9);
    }
    text
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// Returns the range of the figures over their median, if there are several.
fn spread(sorted: &[f64]) -> Option<f64> {
    let [first, .., last] = sorted else { return None };
    Some((last - first) / median(sorted))
}

pub(super) fn median(sorted: &[f64]) -> f64 {
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}
