//! What a run would do, found without loading a weight.

use std::fmt::Write;

use anyhow::{Result, ensure};
use config::Options;
use config::options::Device;
use cuda::{Card, GpuInfo};
use hub::{Dtype, ModelFiles, Need};
use serde::Serialize;

use crate::checkpoint::Checkpoints;
use crate::distributed::capacity::{Capacity, size};
use crate::distributed::gpus::Gpus;
use crate::export::Exporter;
use crate::inputs::Inputs;
use crate::plan::Plan;
use crate::plan::fit::{Estimate, Fit};
use crate::plan::sharing;
use crate::setup::disk_space::DiskSpace;
use crate::weights::stored_model::{SavedModel, StoredModel};

#[derive(Serialize)]
pub struct Preview {
    plan: report::PlanSummary,
    memory: Memory,
    sharing: sharing::Summary,
    /// Only a card whose speed is known has one.
    estimate: Option<Times>,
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
    fit: Fit,
}

#[derive(Serialize)]
struct Times {
    /// The time of all steps, without loading, evaluating and saving.
    total_seconds: f64,
    #[serde(flatten)]
    step: Estimate,
}

/// What each rank has, on hardware that need not be here. With neither field it is this machine.
#[derive(Clone, Copy)]
pub struct Elsewhere {
    pub card: Option<&'static Card>,
    /// This takes the place of the card's own memory.
    pub rank_memory: Option<usize>,
}

/// Plans for `local_ranks` on each of `machines`. It shows `rows` rows of each split.
pub fn preview(
    options: &Options,
    (local_ranks, machines): (Option<usize>, usize),
    Elsewhere { card, rank_memory }: Elsewhere,
    rows: usize,
) -> Result<Preview> {
    ensure!(card.is_none() || options.device != Device::Cpu, "--gpu plans for GPUs; leave out --device cpu");
    let rank_memory = rank_memory.or(card.map(Card::bytes));
    let gpu_infos = if rank_memory.is_none() { Gpus::of(options)?.gpu_infos().to_vec() } else { Vec::new() };
    let ranks = local_ranks.unwrap_or(gpu_infos.len().max(1));
    let smallest = gpu_infos.iter().take(ranks).min_by_key(|gpu_info| gpu_info.total_bytes);
    let rank_memory = rank_memory.or(smallest.map(|gpu_info| gpu_info.total_bytes));
    let card = card.or(smallest.and_then(GpuInfo::card));
    let (inputs, tokenizer) = Inputs::find(options, ranks * machines)?;
    let capacity = match (rank_memory, options.device) {
        (Some(bytes), Device::Cpu) => Capacity::cpu_with(options, ranks, bytes.saturating_mul(ranks)),
        (Some(bytes), _) => Capacity::gpu(options, ranks, bytes, card),
        (None, _) => Capacity::cpu(options, ranks)?,
    };
    let plan = Plan::new(options, &inputs, (ranks * machines, ranks), capacity)?;
    let device = match card {
        Some(card) => format!("GPU ({})", card.name),
        None if capacity.hardware.is_gpu() => "GPU".to_owned(),
        None => "CPU".to_owned(),
    };
    let mut summary = plan.summary(options, &inputs, device);
    let stored = stored_model(&inputs.files);
    let (disk_bytes, checkpoints) = disk(options, &inputs, &plan, stored.as_ref());
    let mut disk =
        format!("{} for the export, {checkpoints} checkpoint(s) and the logs", size(disk_bytes as usize));
    if stored.is_none() && plan.decoder.spec.is_wrapped() && options.lora.is_none() {
        disk += ", without their copies of the towers";
    }
    summary.details.push(("disk".to_owned(), disk));
    let show = |split| data::Preview::new(split, &tokenizer, rows);
    Ok(Preview {
        plan: summary,
        disk_bytes,
        sharing: plan.sharing.summary(),
        memory: Memory { total: plan.fit.usage.total(), capacity: capacity.bytes, fit: plan.fit },
        estimate: plan
            .estimate
            .clone()
            .map(|step| Times { total_seconds: plan.steps.total as f64 * step.step_seconds, step }),
        train: show(&inputs.train)?,
        eval: inputs.eval.as_ref().map(show).transpose()?,
        warnings: inputs
            .splits()
            .flat_map(|split| split.warnings.clone())
            .chain(plan.short_run_notes(options))
            .collect(),
    })
}

/// Reads the headers of weights that lie in a folder. A plan downloads none, and also works without any.
fn stored_model(files: &ModelFiles) -> Option<StoredModel> {
    let folder = files.hub_name().is_none().then(|| files.name())?;
    StoredModel::open(&ModelFiles::find(folder, None, Need::Weights).ok()?).ok()
}

/// Returns the most bytes that the output folder will hold, and the number of checkpoints among them.
fn disk(options: &Options, inputs: &Inputs, plan: &Plan, stored: Option<&StoredModel>) -> (u64, u64) {
    let (dtype, model) = match stored {
        Some(stored) => (stored.dtype(), stored.saved(&plan.decoder, |_| false)),
        None => (declared_dtype(&inputs.files), SavedModel::without_copies(&plan.decoder)),
    };
    let exporter = Exporter::new(options, inputs, plan, dtype, model, None);
    let (count, bytes) = DiskSpace::new(&Checkpoints { options, plan, exporter: &exporter }, 0, 0).peak;
    (bytes, count)
}

fn declared_dtype(files: &ModelFiles) -> Dtype {
    let mut configs = [files.text_config(), files.config()].into_iter();
    let declared = configs.find_map(|config| config["dtype"].as_str().or(config["torch_dtype"].as_str()));
    [Dtype::F16, Dtype::Bf16].into_iter().find(|dtype| Some(dtype.name()) == declared).unwrap_or(Dtype::F32)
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
