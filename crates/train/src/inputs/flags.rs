//! The job's flags as an export records them.

use config::Options;
use config::compat::peft;
use config::flags::OnResume::{BaseModel, FinalResult, Hyperparameter, LogOrSave, RedactedResult, RunLength};
use config::flags::key;
use config::recorded::RecordedFlags;
use serde_json::Value;
use twox_hash::XxHash3_64;

use crate::inputs::Inputs;

/// Returns the job's flags, with one value for all spellings that mean the same, and a hash in place of a path.
pub(crate) fn normalized_flags(options: &Options, inputs: &Inputs, total_steps: u64) -> RecordedFlags {
    let classes = [BaseModel, RunLength, Hyperparameter, FinalResult, RedactedResult, LogOrSave];
    let (mut flags, best) =
        (RecordedFlags::new(&options.effective_flags, &classes), options.saving.best.as_ref());
    let template = inputs.train.chat_template.as_ref();
    flags.set(
        key::chat_template_path,
        template.map(|text| format!("hash {:016x}", XxHash3_64::oneshot(text.as_bytes()))),
    );
    flags.set(key::adapter_name_or_path, inputs.adapter_hash.as_ref().map(|hash| format!("hash {hash}")));
    flags.set(key::metric_for_best_model, best.map(|best| best.metric.clone()));
    flags.set(key::greater_is_better, best.map(|best| best.greater_is_better));
    flags.set(key::eval_steps, options.evaluation.cadence.interval(total_steps));
    if options.lora.is_none() {
        for flag in peft::lora_flags() {
            flags.set(flag, Value::Null);
        }
    }
    flags
}
