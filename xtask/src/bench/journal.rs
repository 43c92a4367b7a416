//! What a trainer has reported so far. The peers write their progress in the form of shardtune's journal.

use anyhow::{Context, Result};
use serde_json::Value;

use super::timeline::Step;
use crate::tools::json_lines;

pub(super) struct Journal {
    steps: Vec<Value>,
    others: Vec<Value>,
}

impl Journal {
    pub(super) fn parse(text: &str) -> Self {
        let is_step = |event: &Value| event["event"] == "step" || event["event"] == "micro_batch";
        let (steps, others) = json_lines(text).partition(is_step);
        Self { steps, others }
    }

    pub(super) fn steps_done(&self) -> usize {
        self.steps.len()
    }

    /// Returns the steps after the warm-up, which lasts as long as a peer still compiles.
    pub(super) fn timed_steps(&self, warmup: usize) -> Result<Vec<Step>> {
        let last_compiled = self.steps.iter().rposition(|step| step["compiled"] == true);
        let last_untimed = (warmup - 1).max(last_compiled.unwrap_or(0));
        let step = |pair: &[Value]| {
            let tokens = number(&pair[1]["tokens"])?;
            Ok(Step {
                span: number(&pair[0]["time"])?..number(&pair[1]["time"])?,
                tokens,
                tokens_computed: pair[1]["tokens_computed"].as_f64().unwrap_or(tokens),
            })
        };
        self.steps.windows(2).skip(last_untimed).map(step).collect()
    }

    pub(super) fn first_step_began(&self) -> Result<f64> {
        let first = self.first_step()?;
        Ok(number(&first["time"])? - number(&first["seconds"])?)
    }

    /// Returns the tokens of the whole first step, even if only a micro-batch of it is done.
    pub(super) fn first_step_tokens(&self) -> Result<f64> {
        let first = self.first_step()?;
        number(first.get("step_tokens").unwrap_or(&first["tokens"]))
    }

    fn first_step(&self) -> Result<&Value> {
        self.steps.first().context("the journal holds no step")
    }

    /// Returns the duration of the reference pass, which must have run to its end if there is one.
    pub(super) fn reference_seconds(&self) -> Result<f64> {
        let Some(last) = self.others.iter().rfind(|event| event["event"] == "reference") else {
            return Ok(0.0);
        };
        let whole = (last["rows_done"] == last["rows"]).then_some(last);
        number(&whole.context("the journal holds no whole reference pass")?["seconds"])
    }

    pub(super) fn loss_and_grad_norm(&self, step: usize) -> Option<(f64, f64)> {
        let log = self.others.iter().find(|event| event["event"] == "log" && event["step"] == step)?;
        log["metrics"]["loss"].as_f64().zip(log["metrics"]["grad_norm"].as_f64())
    }
}

pub(super) fn number(value: &Value) -> Result<f64> {
    value.as_f64().with_context(|| format!("the run reported {value} in place of a finite number"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_warm_up_is_left_out_and_the_gaps_between_steps_count() {
        let journal = Journal::parse(
            r#"{"event": "start", "time": 101}
            {"event": "step", "time": 110, "seconds": 8, "tokens": 999}
            {"event": "step", "time": 112, "seconds": 1, "tokens": 100}
            {"event": "log", "step": 2, "metrics": {"loss": 2.5, "grad_norm": 0.5}}
            {"event": "step", "time": 115, "seconds": 1, "tokens": 200, "tokens_computed": 50}
            {"event": "step", "time": 11"#,
        );
        let expected = [
            Step { span: 110.0..112.0, tokens: 100.0, tokens_computed: 100.0 },
            Step { span: 112.0..115.0, tokens: 200.0, tokens_computed: 50.0 },
        ];
        assert_eq!(journal.timed_steps(1).unwrap(), expected);
        assert_eq!(journal.timed_steps(2).unwrap(), expected[1..]);
        assert_eq!(journal.first_step_began().unwrap(), 102.0);
        assert_eq!(journal.first_step_tokens().unwrap(), 999.0);
        assert_eq!(journal.loss_and_grad_norm(2), Some((2.5, 0.5)));
    }

    #[test]
    fn a_peer_is_timed_only_after_its_last_compilation() {
        let journal = Journal::parse(
            r#"{"event": "micro_batch", "time": 10, "tokens": 1, "step_tokens": 10, "compiled": true}
            {"event": "micro_batch", "time": 12, "tokens": 2, "step_tokens": 10, "compiled": false}
            {"event": "micro_batch", "time": 30, "tokens": 3, "step_tokens": 10, "compiled": true}
            {"event": "micro_batch", "time": 34, "tokens": 4, "step_tokens": 10, "compiled": false}"#,
        );
        let expected = Step { span: 30.0..34.0, tokens: 4.0, tokens_computed: 4.0 };
        assert_eq!(journal.timed_steps(1).unwrap(), [expected]);
        assert_eq!(journal.first_step_tokens().unwrap(), 10.0);
    }

    #[test]
    fn a_reference_pass_must_be_whole() {
        let text = r#"{"event": "reference", "rows_done": 2, "rows": 4, "seconds": 1}
            {"event": "reference", "rows_done": 4, "rows": 4, "seconds": 3}"#;
        assert_eq!(Journal::parse(text).reference_seconds().unwrap(), 3.0);
        assert!(Journal::parse(text.lines().next().unwrap()).reference_seconds().is_err());
    }
}
