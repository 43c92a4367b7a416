//! The results of one job, as a Markdown table.

use super::limit::Limit;
use super::trainer::{Timing, Trainer};

pub(super) struct Row {
    pub trainer: Trainer,
    pub timings: Vec<Timing>,
    pub peak_megabytes: Option<f64>,
}

impl Row {
    pub(super) fn new(trainer: Trainer) -> Self {
        Self { trainer, timings: Vec::new(), peak_megabytes: None }
    }

    fn sorted(&self, figure: fn(&Timing) -> f64) -> Vec<f64> {
        let mut figures: Vec<_> = self.timings.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        figures
    }

    fn speeds(&self) -> Vec<f64> {
        self.sorted(|timing| timing.tokens_per_second)
    }

    fn cells(&self, first_speed: f64, limit: Option<Limit>) -> Vec<String> {
        let speeds = self.speeds();
        let speed = median(&speeds);
        let percent = |share: f64| format!("{:.1}%", 100.0 * share);
        let numbers = self.timings.last().and_then(|timing| timing.loss_and_grad_norm);
        let cells = [
            Some(self.trainer.to_string()),
            Some(format!("{speed:.1}")),
            (speeds.len() > 1).then(|| percent((speeds[speeds.len() - 1] - speeds[0]) / speed)),
            Some(format!("{:.2}", first_speed / speed)),
            limit.map(|limit| percent(speed / limit.tokens_per_second)),
            self.peak_megabytes.map(|megabytes| format!("{megabytes:.0}")),
            Some(format!("{:.2}", median(&self.sorted(|timing| timing.start_up)))),
            numbers.map(|(loss, _)| format!("{loss:.4}")),
            numbers.map(|(_, grad_norm)| format!("{grad_norm:.4}")),
        ];
        cells.map(Option::unwrap_or_default).into()
    }
}

/// Speeds and start-up times are medians; the spread is the speeds' range over their median.
pub(super) fn render(rows: &[Row], limit: Option<Limit>) -> String {
    let heads =
        ["", "tokens/s", "spread", "first row / this", "of limit", "MiB", "start-up s", "loss", "grad norm"];
    let first_speed = median(&rows[0].speeds());
    let mut lines = vec![heads.map(str::to_owned).into(), vec!["---".to_owned(); heads.len()]];
    lines.extend(rows.iter().map(|row| row.cells(first_speed, limit)));
    let width = |column: usize| lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
    let mut text = String::new();
    for line in &lines {
        text.extend(line.iter().enumerate().map(|(column, cell)| format!("| {cell:0$} ", width(column))));
        text += "|\n";
    }
    if let Some(Limit { peak_flops, tokens_per_second }) = limit {
        text +=
            &format!("\nThe limit is {tokens_per_second:.0} tokens/s, at {:.0} GFLOP/s.\n", peak_flops / 1e9);
    }
    text
}

pub(super) fn median(sorted: &[f64]) -> f64 {
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}
