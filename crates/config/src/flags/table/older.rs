//! Flags that public commands carry, though today's accelerate and TRL no longer take them or never did.

use serde_json::{Map, Value};

use super::trainer::{NO_LOADER, NO_PREDICTIONS, OWN_KERNELS};
use crate::flags::declaration::{accepted, declare_flags, refused};
use crate::flags::kind::INTEGER;
use crate::flags::kind::Kind::*;

const LOSS_SCALING: &str = "It tunes fp16, whose place bf16 takes.";
const OTHER_DEVICES: &str = "--device chooses what trains.";
const OTHER_DATA: &str = "As in TRL's script, only --dataset_name or a datasets: list names the data.";
const PLACEMENT: &str = "Each rank reads its own slice of the weights onto its own device.";

declare_flags! {
    "Flags of earlier releases" {
        adafactor = refused(Bool, "false", "The optimizer is AdamW; --optim adamw_8bit needs less memory.");
        split_batches = refused(Bool, "false",
            "Divide --per_device_train_batch_size by the number of ranks instead, which gives the same steps.");
        dispatch_batches = accepted(Bool, "", NO_LOADER);
        sharded_ddp = accepted(Words, "", "Several ranks are sharded unless another flag says not to.");
        fp16_opt_level = accepted(Text, "O1", LOSS_SCALING);
        half_precision_backend = accepted(Text, "auto", LOSS_SCALING).aliases(&["fp16_backend"]);
        use_mps_device = accepted(Bool, "false", OTHER_DEVICES);
        use_xpu = accepted(Switch, "false", OTHER_DEVICES);
        ipex = accepted(Switch, "false", OWN_KERNELS).aliases(&["use_ipex"]);
        jit_mode_eval = accepted(Bool, "false", OWN_KERNELS);
        torchdynamo = accepted(Text, "", OWN_KERNELS);
        use_legacy_prediction_loop = accepted(Bool, "false", NO_PREDICTIONS);
        include_inputs_for_metrics = accepted(Bool, "false", NO_PREDICTIONS);
        past_index = accepted(INTEGER, "-1", "No family here carries a memory from one step to the next.");
        ray_scope = accepted(Text, "last", "It matters only in a search with Ray.");
    }

    "Flags of scripts that extend TRL's, and keys of --model_init_kwargs" {
        use_flash_attention_2 = accepted(Bool, "false", "Attention is always exact and tiled.")
            .aliases(&["use_flash_attn"]);
        tokenizer_name_or_path: Option<String> = accepted(Text, "",
            "The tokenizer is always the model's own, so this must be the same as --model_name_or_path.").per_machine();
        dataset_mixture: Option<Map<String, Value>> = accepted(Object, "", OTHER_DATA).aliases(&["dataset_mixer"]);
        dataset_splits = accepted(List, "", OTHER_DATA);
        use_kernels = accepted(Bool, "false", OWN_KERNELS);
        experts_implementation = accepted(Text, "", OWN_KERNELS);
        device_map = accepted(Text, "", PLACEMENT);
        low_cpu_mem_usage = accepted(Bool, "", PLACEMENT);
        cache_dir: Option<String> = accepted(Text, "", "Downloads go where the variable HF_HOME says.").per_machine();
        overwrite_cache = accepted(Bool, "false", "Rows are tokenized again whenever anything that shapes them changes.");
    }
}
