//! What a run would do, found without loading a weight.

use std::fmt::Write;

use anyhow::Result;
use hub::Need;
use serde::Serialize;

use crate::inputs::Inputs;
use crate::plan::Plan;
use crate::{Options, devices};

#[derive(Serialize)]
pub struct Preview {
    plan: report::Plan,
    train: data::Preview,
    eval: Option<data::Preview>,
    warnings: Vec<String>,
}

/// Plans for `ranks` on this machine, and shows `rows` rows of each split.
pub fn preview(options: &Options, ranks: usize, rows: usize) -> Result<Preview> {
    let (inputs, tokenizer) = Inputs::find(options, Need::Metadata)?;
    let plan = Plan::new(options, &inputs, ranks, devices::cpu_capacity(options, ranks)?)?;
    let show = |split| data::Preview::new(split, &tokenizer, rows);
    Ok(Preview {
        plan: plan.summary(options, &inputs, "CPU".to_owned()),
        train: show(&inputs.train)?,
        eval: inputs.eval.as_ref().map(show).transpose()?,
        warnings: inputs.splits().flat_map(|split| split.warnings.clone()).collect(),
    })
}

impl Preview {
    pub fn render(&self, colour: bool) -> String {
        let mut text = format!("{}\nTraining data\n{}", self.plan, self.train.render(colour));
        if let Some(eval) = &self.eval {
            _ = write!(text, "\nEvaluation data\n{}", eval.render(colour));
        }
        self.warnings.iter().for_each(|warning| _ = writeln!(text, "warning: {warning}"));
        text
    }
}
