//! The terminal view. It follows the journal on a thread of its own, so a blocked terminal stalls no step.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;
use console::Style;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::format::{format_duration, format_float, format_share_of_peak, format_speed};
use crate::journal::{Attempt, Event, JsonlTail, Reference, Step};
use crate::text::{EventFormatter, LABEL_WIDTH, Line, LineKind};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Without a progress bar, a step gets a line of its own after this long without output.
const STEP_LINE_INTERVAL: Duration = Duration::from_secs(30);
/// The speed and the time left are means over this many steps.
const RECENT_STEPS: usize = 20;

/// Shows the next run in `journal`, and `status_lines` as they arrive, until their channel closes.
pub(crate) fn follow(
    output_dir: &Path,
    mut journal: JsonlTail,
    status_lines: Receiver<Vec<Line>>,
    wants_bar: bool,
) -> Result<()> {
    let (mut view, mut records) = (View::new(wants_bar), None);
    loop {
        let received = status_lines.recv_timeout(POLL_INTERVAL);
        if records.is_none() {
            records = Attempt::next(&mut journal)?.map(|attempt| attempt.records(output_dir));
        }
        while let Some(records) = &mut records
            && let Some(record) = records.next()?
        {
            view.show(&record.event);
        }
        match received {
            Ok(lines) => view.print(&lines),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    view.bar.finish_and_clear();
    Ok(())
}

struct View {
    formatter: EventFormatter,
    wants_bar: bool,
    bar: ProgressBar,
    /// The step of the checkpoint that training resumes from, or 0.
    first_step: u64,
    last_step: u64,
    recent_steps: VecDeque<Step>,
    last_printed: Instant,
}

impl View {
    fn new(wants_bar: bool) -> Self {
        Self {
            formatter: EventFormatter::default(),
            wants_bar,
            bar: ProgressBar::hidden(),
            first_step: 0,
            last_step: 0,
            recent_steps: VecDeque::new(),
            last_printed: Instant::now(),
        }
    }

    fn show(&mut self, event: &Event) {
        let mut lines = self.formatter.format(event);
        // The command itself says why it failed.
        lines.retain(|line| line.kind != LineKind::Error);
        self.print(&lines);
        match event {
            Event::Start(start) => {
                self.first_step = start.resumed_from.unwrap_or(0);
                self.last_step = start.plan.steps;
                self.begin_training();
            }
            Event::Reference(pass) if pass.is_done() => self.begin_training(),
            Event::Reference(pass) => self.advance_reference(pass),
            Event::Step(step) => self.advance(step),
            Event::Log(log) if log.is_final() => self.bar.finish_and_clear(),
            Event::End(_) => self.bar.finish_and_clear(),
            _ => {}
        }
    }

    fn begin_training(&mut self) {
        self.begin_bar("training", self.last_step);
        self.set_progress(self.first_step, self.formatter.position(self.first_step), String::new());
    }

    fn begin_bar(&mut self, label: &str, total: u64) {
        let template = format!("{label:>LABEL_WIDTH$}  {{prefix}} {{bar:24.cyan/dim}} {{wide_msg}}");
        let style = ProgressStyle::with_template(&template).expect("the template is well formed");
        let target = if self.wants_bar {
            ProgressDrawTarget::stderr_with_hz(10)
        } else {
            ProgressDrawTarget::hidden()
        };
        self.bar.finish_and_clear();
        self.bar = ProgressBar::with_draw_target(Some(total), target).with_style(style.progress_chars("━╸─"));
    }

    fn set_progress(&self, done: u64, position: String, status: String) {
        self.bar.update(|state| state.set_pos(done));
        self.bar.set_prefix(position);
        self.bar.set_message(status);
    }

    /// Without a bar, the progress gets a line now and then.
    fn show_progress(&mut self, label: &str, done: u64, position: String, status: String) {
        if self.bar.is_hidden() && self.last_printed.elapsed() > STEP_LINE_INTERVAL {
            self.print(&Line::from_text(LineKind::Output, label, &format!("{position}  {status}")));
        }
        self.set_progress(done, position, status);
    }

    fn advance_reference(&mut self, pass: &Reference) {
        let left = pass.seconds_left().map(|seconds| format!("{} left", format_duration(seconds)));
        if left.is_none() {
            self.begin_bar("reference", pass.rows);
        }
        let position = format!("{}/{} rows", pass.rows_done, pass.rows);
        self.show_progress("reference", pass.rows_done, position, left.unwrap_or_default());
    }

    fn advance(&mut self, step: &Step) {
        if self.recent_steps.len() == RECENT_STEPS {
            self.recent_steps.pop_front();
        }
        self.recent_steps.push_back(step.clone());
        let seconds: f64 = self.recent_steps.iter().map(|step| step.seconds).sum();
        let tokens: u64 = self.recent_steps.iter().map(|step| step.tokens).sum();
        let computed: Option<u64> = self.recent_steps.iter().map(|step| step.tokens_computed).sum();
        let computed =
            computed.filter(|&computed| computed < tokens).map(|computed| computed as f64 / seconds);
        let steps_left = self.last_step.saturating_sub(step.step);
        let left = format_duration(seconds / self.recent_steps.len() as f64 * steps_left as f64);
        let busy: Option<f64> =
            self.recent_steps.iter().map(|step| Some(step.share_of_peak? * step.seconds)).sum();
        let share = busy.map_or(String::new(), |busy| format!("  {}", format_share_of_peak(busy / seconds)));
        let status = format!(
            "loss {}  {}{share}  {left} left",
            format_float(step.loss),
            format_speed(tokens as f64 / seconds, computed)
        );
        self.show_progress("training", step.step, self.formatter.position(step.step), status);
    }

    fn print(&mut self, lines: &[Line]) {
        if !lines.is_empty() {
            self.last_printed = Instant::now();
            self.bar.suspend(|| print(lines));
        }
    }
}

/// Prints the run's own lines to stdout and the rest to stderr. A closed pipe is ignored.
pub(crate) fn print(lines: &[Line]) {
    for Line { kind, label, text } in lines {
        let bold = Style::new().bold();
        let (style, out): (_, &mut dyn Write) = match kind {
            LineKind::Output => (bold.cyan(), &mut io::stdout()),
            LineKind::Status => (bold.magenta().for_stderr(), &mut io::stderr()),
            LineKind::Warning | LineKind::Error => (bold.yellow().for_stderr(), &mut io::stderr()),
        };
        let _ = out.write_all(format!("{:>LABEL_WIDTH$}  {text}\n", style.apply_to(label)).as_bytes());
    }
}
