//! Flags that public commands carry, though today's accelerate and TRL no longer take them or never did.

use serde_json::{Map, Value};

use super::trainer::{NO_LOADER, NO_PADDING, NO_PREDICTIONS, OWN_KERNELS};
use super::{DPO, DPO_AND_KTO, KTO};
use crate::flags::OnResume::{Data, Hyperparameter};
use crate::flags::declaration::{accepted, declare_flags, honoured, refused};
use crate::flags::kind::INTEGER;
use crate::flags::kind::Kind::*;

const LOSS_SCALING: &str = "It tunes fp16, whose place bf16 takes.";
const ONLY_BCO: &str = "It mattered only under --loss_type bco, which is refused.";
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

    "Preference flags of earlier releases" {
        max_prompt_length: Option<usize> = honoured(Limit, "", Data,
            "Of a longer prompt, only the last so many tokens are kept. --max_length applies afterwards.")
            .only(DPO_AND_KTO);
        max_completion_length: Option<usize> = honoured(Limit, "", Data,
            "Of a longer answer, only the first so many tokens are kept.").aliases(&["max_target_length"])
            .only(DPO_AND_KTO);
        rpo_alpha: Option<f64> = honoured(Number, "", Hyperparameter,
            "Adds the sft loss on the chosen answers, with this weight (RPO).").only(DPO);
        sanity_check: bool = honoured(Bool, "false", Data, "Take only the first 50 rows of each split.")
            .only(DPO_AND_KTO);
        generate_during_eval: bool = accepted(Bool, "false",
            "Samples are generated only from --sample_prompts.").only(DPO_AND_KTO);
        reference_free = refused(Bool, "",
            "Today's TRL has no such loss either; leave it out to train against the starting model.").only(DPO);
        force_use_ref_model = accepted(Bool, "false", "The reference is always the model that the run starts from.")
            .only(DPO);
        ref_model_init_kwargs = accepted(Object, "",
            "The reference is the model that the run starts from, so a key that would make it another is refused.")
            .may_hold_secret().only(DPO_AND_KTO);
        model_adapter_name = accepted(Text, "", "A run has one adapter, which needs no name.").only(DPO_AND_KTO);
        ref_adapter_name = refused(Text, "",
            "Give the adapter as --adapter_name_or_path: it trains further, and its first weights are the reference.")
            .only(DPO_AND_KTO);
        tools = refused(Text, "", "Put the tools in a field of each row, named tools.").only(DPO);
        is_encoder_decoder = refused(Bool, "", "Only causal language models can be trained.").only(DPO_AND_KTO);
        label_pad_token_id = accepted(INTEGER, "", NO_PADDING).only(DPO_AND_KTO);
        padding_value = accepted(INTEGER, "", NO_PADDING).only(DPO_AND_KTO);
        use_logits_to_keep = accepted(Bool, "false", "Logits are only ever computed for the answers' tokens.")
            .aliases(&["use_num_logits_to_keep"]).only(DPO);
        use_liger_loss = accepted(Bool, "false", OWN_KERNELS).only(DPO_AND_KTO);
        base_model_attribute_name = accepted(Text, "", OWN_KERNELS).only(DPO_AND_KTO);
        prompt_sample_size = accepted(INTEGER, "", ONLY_BCO).only(KTO);
        min_density_ratio = accepted(Number, "", ONLY_BCO).only(KTO);
        max_density_ratio = accepted(Number, "", ONLY_BCO).only(KTO);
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
