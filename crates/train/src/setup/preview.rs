//! What a run would do, found without loading a weight.

use std::fmt::Write;

use anyhow::Result;
use config::Options;
use config::options::Device;
use hub::Dtype;
use serde::Serialize;

use crate::checkpoint::Checkpoints;
use crate::distributed::capacity::{Capacity, Hardware, size};
use crate::distributed::gpus::Gpus;
use crate::export::Exporter;
use crate::inputs::Inputs;
use crate::plan::Plan;
use crate::plan::memory::MemoryPlan;
use crate::setup::disk_space::DiskSpace;

#[derive(Serialize)]
pub struct Preview {
    plan: report::PlanSummary,
    memory: Memory,
    /// The most that the output folder will hold.
    disk_bytes: u64,
    train: data::Preview,
    eval: Option<data::Preview>,
    warnings: Vec<String>,
}

/// The figures are bytes on each rank.
#[derive(Serialize)]
struct Memory {
    total: usize,
    capacity: usize,
    #[serde(flatten)]
    fit: MemoryPlan,
}

/// Plans for `local_ranks` on each of `machines` like this one, or elsewhere with `rank_memory` bytes each.
/// It shows `rows` rows of each split.
pub fn preview(
    options: &Options,
    (local_ranks, machines): (Option<usize>, usize),
    rank_memory: Option<usize>,
    rows: usize,
) -> Result<Preview> {
    let gpu_infos = if rank_memory.is_none() { Gpus::of(options)?.gpu_infos().to_vec() } else { Vec::new() };
    let ranks = local_ranks.unwrap_or(gpu_infos.len().max(1));
    let rank_memory = rank_memory.or(gpu_infos.iter().take(ranks).map(|gpu_info| gpu_info.total_bytes).min());
    let (inputs, tokenizer) = Inputs::find(options, ranks * machines)?;
    let capacity = match (rank_memory, options.device) {
        (Some(bytes), Device::Cpu) => Capacity::cpu_with(options, ranks, bytes.saturating_mul(ranks)),
        (Some(bytes), _) => Capacity::gpu(options, bytes),
        (None, _) => Capacity::cpu(options, ranks)?,
    };
    let plan = Plan::new(options, &inputs, (ranks * machines, ranks), capacity)?;
    let device = if capacity.hardware == Hardware::Gpu { "GPU" } else { "CPU" };
    let mut summary = plan.summary(options, &inputs, device.to_owned());
    let (disk_bytes, checkpoints) = disk(options, &inputs, &plan)?;
    let disk =
        format!("{} for the export, {checkpoints} checkpoint(s) and the logs", size(disk_bytes as usize));
    summary.details.push(("disk".to_owned(), disk));
    let show = |split| data::Preview::new(split, &tokenizer, rows);
    Ok(Preview {
        plan: summary,
        disk_bytes,
        memory: Memory { total: plan.fit.usage.total(), capacity: capacity.bytes, fit: plan.fit },
        train: show(&inputs.train)?,
        eval: inputs.eval.as_ref().map(show).transpose()?,
        warnings: inputs
            .splits()
            .flat_map(|split| split.warnings.clone())
            .chain(plan.short_run_notes(options))
            .collect(),
    })
}

/// Returns the most bytes that the output folder will hold, and the number of checkpoints among them.
fn disk(options: &Options, inputs: &Inputs, plan: &Plan) -> Result<(u64, u64)> {
    let declared = ["dtype", "torch_dtype"].iter().find_map(|key| inputs.files.config()[key].as_str());
    let stored = [Dtype::F16, Dtype::Bf16].into_iter().find(|dtype| Some(dtype.name()) == declared);
    let exporter = Exporter::new(options, inputs, plan, stored.unwrap_or(Dtype::F32), None);
    let (count, bytes) = DiskSpace::new(&Checkpoints { options, plan, exporter: &exporter }, 0, 0).peak;
    Ok((bytes, count))
}

impl Preview {
    pub fn render(&self, style: data::PreviewStyle) -> String {
        let mut text = format!("{}\nTraining data\n{}", self.plan, self.train.render(style));
        if let Some(eval) = &self.eval {
            _ = write!(text, "\nEvaluation data\n{}", eval.render(style));
        }
        self.warnings.iter().for_each(|warning| _ = writeln!(text, "warning: {warning}"));
        text
    }
}
