//! The results of one job, as a Markdown table with notes.

use super::comparison::Comparison;
use super::rounds::{median, spread};
use super::run::RunSummary;
use super::timeline::Work;
use super::trainer::Trainer;
use super::{BenchJob, Schedule, name};

pub(super) struct Row<'a> {
    pub trainer: Trainer,
    pub peak_megabytes: Vec<f64>,
    pub planned_megabytes: Option<f64>,
    work: Work,
    summary: RunSummary,
    /// The machine's peak FLOP/s in the turns of this row's comparisons.
    peak_flops: Vec<f64>,
    /// The first row has one only if it ran alone.
    comparison: Option<&'a Comparison>,
}

impl<'a> Row<'a> {
    /// Pools the trainer's work in `comparisons`, in each of which it has the index `side`.
    fn new(trainer: Trainer, comparisons: &'a [Comparison], side: usize) -> Self {
        let first = &comparisons[0];
        Self {
            trainer,
            peak_megabytes: Vec::new(),
            planned_megabytes: None,
            work: Work::total(comparisons.iter().map(|comparison| comparison.rounds.work(side))),
            summary: first.summaries[side],
            peak_flops: comparisons.iter().flat_map(|comparison| comparison.peaks.iter().copied()).collect(),
            comparison: (side + 1 == first.summaries.len()).then_some(first),
        }
    }

    fn lead(&self) -> Option<f64> {
        self.comparison.filter(|it| it.summaries.len() > 1).map(|comparison| comparison.rounds.ratio())
    }

    fn peak_memory(&self) -> Option<f64> {
        (!self.peak_megabytes.is_empty()).then(|| median(&self.peak_megabytes))
    }

    fn limit(&self, job: &BenchJob) -> Option<f64> {
        job.flops_per_token
            .filter(|_| !self.peak_flops.is_empty())
            .map(|flops| median(&self.peak_flops) / flops)
    }

    /// Returns each column's header and this row's cell in it.
    fn cells(&self, first: &Self, job: &BenchJob) -> Vec<(&'static str, Option<String>)> {
        let speed = format!("{:.1}", self.work.tokens_per_second());
        let computed = format!("{:.1}", self.work.computed_per_second());
        let rounds = self.comparison.map(|comparison| &comparison.rounds);
        let peak = self.peak_memory();
        let plan_error = self.planned_megabytes.zip(peak).map(|(planned, peak)| planned / peak - 1.0);
        let numbers = self.summary.loss_and_grad_norm;
        vec![
            ("", Some(self.trainer.to_string())),
            ("tokens/s", Some(speed.clone())),
            ("computed/s", (computed != speed).then_some(computed)),
            ("lead", self.lead().map(|lead| format!("{lead:.3}"))),
            ("spread", rounds.and_then(|rounds| rounds.spread()).map(percent)),
            ("rounds", rounds.map(|rounds| rounds.count().to_string())),
            ("of limit", self.limit(job).map(|limit| percent(self.work.computed_per_second() / limit))),
            ("MiB", peak.map(|megabytes| format!("{megabytes:.0}"))),
            ("MiB's spread", spread(&self.peak_megabytes).map(percent)),
            ("first row's share", first.peak_memory().zip(peak).map(|(first, peak)| percent(first / peak))),
            ("plan error", plan_error.map(|error| format!("{:+.1}%", 100.0 * error))),
            ("start-up s", Some(format!("{:.2}", self.summary.start_up))),
            ("loss", numbers.map(|(loss, _)| format!("{loss:.4}"))),
            ("grad norm", numbers.map(|(_, grad_norm)| format!("{grad_norm:.4}"))),
        ]
    }
}

pub(super) struct Table<'a> {
    pub rows: Vec<Row<'a>>,
}

impl<'a> Table<'a> {
    /// `comparisons` are those of the first trainer with each other one, or that of the only one.
    pub(super) fn new(trainers: &[Trainer], comparisons: &'a [Comparison]) -> Self {
        let mut rows = vec![Row::new(trainers[0], comparisons, 0)];
        rows.extend(
            trainers[1..].iter().zip(comparisons.chunks(1)).map(|(&other, own)| Row::new(other, own, 1)),
        );
        Self { rows }
    }

    pub(super) fn render(&self, job: &BenchJob, schedule: &Schedule) -> String {
        let cells: Vec<_> = self.rows.iter().map(|row| row.cells(&self.rows[0], job)).collect();
        let mut lines = vec![String::new(); cells.len() + 2];
        for column in (0..cells[0].len()).filter(|&column| cells.iter().any(|row| row[column].1.is_some())) {
            let mut texts = vec![cells[0][column].0, "---"];
            texts.extend(cells.iter().map(|row| row[column].1.as_deref().unwrap_or_default()));
            let width = texts.iter().map(|text| text.len()).max().unwrap_or(0);
            for (line, text) in lines.iter_mut().zip(texts) {
                *line += &format!("| {text:width$} ");
            }
        }
        let notes = [self.limit_note(job), self.lead_notes(), self.warnings(schedule)].concat();
        let notes: String = notes.iter().map(|note| format!("{note}\n")).collect();
        format!("\n### {}\n\n{}|\n\n{notes}", job.title, lines.join("|\n"))
    }

    fn limit_note(&self, job: &BenchJob) -> Vec<String> {
        let first = &self.rows[0];
        let Some(limit) = first.limit(job) else { return Vec::new() };
        let typical = median(&first.peak_flops) / 1e9;
        let best = first.peak_flops.iter().copied().fold(0.0, f64::max) / 1e9;
        vec![format!(
            "The limit is {limit:.0} tokens/s, at the median peak of {typical:.0} GFLOP/s. The best was {best:.0}."
        )]
    }

    /// A peer's compiled form follows its eager one.
    fn lead_notes(&self) -> Vec<String> {
        let note = |pair: &[Row]| {
            let Trainer::Peer { peer, compiled: true, .. } = pair[1].trainer else { return None };
            let (eager, compiled) = (pair[0].lead()?, pair[1].lead()?);
            let (form, lead) = if eager < compiled { ("eager", eager) } else { ("compiled", compiled) };
            Some(format!("The lead over {} is {lead:.2}, with {form} as its better form.", name(peer)))
        };
        self.rows.windows(2).filter_map(note).collect()
    }

    fn warnings(&self, schedule: &Schedule) -> Vec<String> {
        let mut warnings = Vec::new();
        for row in &self.rows {
            let Some(comparison) = row.comparison else { continue };
            if comparison.ran_apart {
                warnings.push(format!("{}: whole runs alternated in place of turns.", row.trainer));
            }
            if !comparison.is_steady(schedule) {
                let target = schedule.spread;
                warnings.push(format!(
                    "{}: the time ran out before the spread was under {target}%.",
                    row.trainer
                ));
            }
        }
        warnings
    }
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

#[cfg(test)]
mod tests {
    use super::super::Peer;
    use super::super::trainer::Build;
    use super::*;

    fn comparison(speeds: [f64; 2]) -> Comparison {
        let summary = RunSummary { start_up: 1.0, first_step_tokens: 8.0, loss_and_grad_norm: None };
        let mut comparison = Comparison { summaries: vec![summary; 2], ..Comparison::default() };
        comparison
            .rounds
            .push(speeds.map(|tokens| Work { tokens, tokens_computed: tokens, seconds: 1.0 }).into());
        comparison
    }

    #[test]
    fn the_better_form_is_the_one_with_the_smaller_lead_in_its_own_turns() {
        let peer = |compiled| Trainer::Peer { peer: Peer::Fsdp2, compiled, ranks: 2 };
        let trainers = [Trainer::Shardtune { build: Build::Current, ranks: 2 }, peer(false), peer(true)];
        // The machine was slower while the compiled form ran.
        let comparisons = [comparison([300.0, 100.0]), comparison([180.0, 90.0])];
        let table = Table::new(&trainers, &comparisons);
        assert_eq!(table.lead_notes(), ["The lead over fsdp2 is 2.00, with compiled as its better form."]);
        assert_eq!((table.rows[0].work.tokens_per_second(), table.rows[0].lead()), (240.0, None));

        let schedule = Schedule { spread: 10.0, rounds: 3, minutes: 1.0, turn: 1.0, apart: false };
        assert_eq!(
            table.warnings(&schedule)[0],
            "fsdp2, 2 ranks: the time ran out before the spread was under 10%."
        );
    }
}
