//! The inputs that each fuzz target starts from.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::tools::repository;

/// The output folder of a released version's run, whose files are seeds.
const OUTPUT_DIR: &str = "crates/shardtune/tests/fixtures/format-1/out";

/// Each is a `quantization_config`, and the header of a safetensors file with 68 bytes of data.
const QUANTIZED: [(&str, &str); 4] = [
    (
        r#"{"quant_method": "bitsandbytes"}"#,
        r#"{"w.weight.quant_state.bitsandbytes__nf4": {"dtype": "U8", "shape": [32], "data_offsets": [0, 32]},
            "w.weight": {"dtype": "U8", "shape": [32, 1], "data_offsets": [32, 64]},
            "w.weight.absmax": {"dtype": "F32", "shape": [1], "data_offsets": [64, 68]}}"#,
    ),
    (
        r#"{"quant_method": "bitsandbytes"}"#,
        r#"{"w.weight": {"dtype": "I8", "shape": [2, 30], "data_offsets": [0, 60]},
            "w.SCB": {"dtype": "F32", "shape": [2], "data_offsets": [60, 68]}}"#,
    ),
    (
        r#"{"quant_method": "fp8", "weight_block_size": [3, 4]}"#,
        r#"{"w": {"dtype": "F8_E4M3", "shape": [2, 5, 6], "data_offsets": [0, 60]},
            "w_scale_inv": {"dtype": "U8", "shape": [2, 2, 2], "data_offsets": [60, 68]}}"#,
    ),
    (
        r#"{"quant_method": "mxfp4"}"#,
        r#"{"w_blocks": {"dtype": "U8", "shape": [2, 1, 2, 16], "data_offsets": [0, 64]},
            "w_scales": {"dtype": "U8", "shape": [2, 1, 2], "data_offsets": [64, 68]}}"#,
    ),
];

/// Returns a target's seeds. Each has a first line, for most targets a file's name, and then the content.
pub(super) fn seeds(target: &str) -> Result<Vec<Vec<u8>>> {
    let named = |name: &str, content: &[u8]| [name.as_bytes(), b"\n", content].concat();
    let file = |name: &str, path: &Path| {
        let content = fs::read(repository().join(path)).with_context(|| path.display().to_string())?;
        anyhow::Ok(named(name, &content))
    };
    let saved = |name: &&str| file(name, &Path::new(OUTPUT_DIR).join("checkpoint-2").join(name));
    let written =
        |seeds: &[(&str, &str)]| seeds.iter().map(|(name, text)| named(name, text.as_bytes())).collect();
    Ok(match target {
        "checkpoint" => {
            ["checksums.json", "shardtune_state.json", "trainer_state.json", "exp_avg.safetensors"]
                .iter()
                .map(saved)
                .collect::<Result<_>>()?
        }
        "deepspeed" => written(DEEPSPEED),
        "files" => written(DATASET_CARDS),
        "flags" => written(FLAGS),
        "folder" => {
            let files = r#"{"model.safetensors": {"bytes": 3312, "crc32": 1}, "config.json": null, "tokenizer.json": null,
                "tokenizer_config.json": null, "generation_config.json": null, "trainer_state.json": null,
                "../model/config.json": null}"#;
            let record = format!(
                r#"{{"format_version": 1, "base": null, "run": {{"steps": 3, "flags": {{}}}}, "files": {files}}}"#
            );
            written(&[
                ("shardtune_export.json", &record),
                (".export.whole/shardtune_export.json", &record),
                ("previous-1/.overwritten.json", files),
                ("previous-1/.moving.json", r#"["config.json", "../model/config.json"]"#),
            ])
        }
        "journal" => vec![file("", &Path::new(OUTPUT_DIR).join("events.jsonl"))?],
        "model" => {
            let own = ["config.json", "generation_config.json", "tokenizer_config.json", "model.safetensors"];
            let pickles = ["legacy", "nested", "protocol4", "zip"].map(|name| {
                file("pytorch_model.bin", format!("crates/hub/src/tests/fixtures/{name}.bin").as_ref())
            });
            let configs = ["opt", "gpt2", "mistral", "qwen3", "qwen3_moe", "gpt_oss"].map(|family| {
                file(
                    "config.json",
                    format!("crates/shardtune/tests/fixtures/{family}/model/config.json").as_ref(),
                )
            });
            let index =
                named("model.safetensors.index.json", br#"{"weight_map": {"a": "shard.safetensors"}}"#);
            own.iter().map(saved).chain(pickles).chain(configs).chain([Ok(index)]).collect::<Result<_>>()?
        }
        "quantized" => {
            // The first seed reads a quant_state from these 68 bytes, and the others take them as codes.
            let data = format!("{:68}", r#"{"shape":[7,9],"blocksize":64}"#);
            let file = |header: &str| {
                [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data.as_bytes()].concat()
            };
            QUANTIZED.iter().map(|(config, header)| named(config, &file(header))).collect()
        }
        "rendezvous" => {
            let frame =
                |json: &&str| [b"shardtun", &(json.len() as u32).to_le_bytes()[..], json.as_bytes()].concat();
            MESSAGES.iter().map(|json| named("", &frame(json))).collect()
        }
        "prompts" => {
            [written(ROWS), written(&[("rows", "[INST] the tide"), ("rows", r#"[{"name": "f"}]"#)])].concat()
        }
        "template" => written(TEMPLATES),
        _ => written(ROWS),
    })
}

const DATASET_CARDS: &[(&str, &str)] = &[
    (
        "README.md",
        "---\nconfigs:\n- config_name: a\n  default: true\n  data_files:\n  - split: train\n    path: ['*.csv']\n  sep: ','\n  \
         names: [id, text]\n  skiprows: 1\n  encoding: latin1\ndataset_info:\n  splits:\n  - {name: train, num_examples: 2}\n---\n",
    ),
    ("README.md", "---\nconfigs:\n- config_name: a\n  data_files: test.json\n  field: rows\n---\n"),
    ("state.json", r#"{"_data_files": [{"filename": "train.csv"}], "_split": null}"#),
];

const DEEPSPEED: &[(&str, &str)] = &[
    (
        "",
        r#"{"bf16": {"enabled": "auto"}, "train_batch_size": 4, "gradient_clipping": 0.5, "tensor_parallel": {"autotp_size": 2},
            "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}, "stage3_max_live_parameters": 1e9}}"#,
    ),
    (
        "",
        r#"{"optimizer": {"type": "Adam", "params": {"lr": 0.1, "betas": [0.9, "auto"], "weight_decay": 1, "adam_w_mode": true}},
            "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_min_lr": 0, "warmup_num_steps": 2, "total_num_steps": 3}}}"#,
    ),
];

const TEMPLATES: &[(&str, &str)] = &[
    (
        "chat",
        "{{ tools | tojson(indent=2) }}{% for m in messages %}{{ m.role | title ~ ':' }}{{ m.content | string | indent(2) }}\
         {% for c in m.tool_calls %}{{ '%s %5.1f' % (c.name, c.arguments.at) }}{% endfor %}</s>{% endfor %}\
         {{ 'Assistant:' if add_generation_prompt }}",
    ),
    (
        "chat",
        "{% macro f(x) %}{{ '{:>4}'.format(x[1:3]).strip().split(' ', 1) | safe + '<' }}{% endmacro %}\
         {% for m in messages %}{{ f(m.role) }}{% generation %}{{ m.content | wordwrap(3) }}{% endgeneration %}{% endfor %}",
    ),
    ("row", r#"{{ messages[0].content }}\n{{ row["tools"] | map(attribute='name') | join(', ') }}"#),
];

const FLAGS: &[(&str, &str)] = &[
    (
        "--config file --max_length=7 --no-bf16 --fsdp full_shard auto_wrap --max_memory 1GB --gpu_ids 0,1",
        "model_name_or_path: m\ndatasets:\n  - path: json\n    data_files: [a]\nlr_scheduler_type: polynomial\n\
         lr_scheduler_kwargs: {power: 2}\nwarmup_steps: 0.1\neval_strategy: steps\nenv:\n  A: b\n",
    ),
    (
        "--model_name_or_path m --dataset_name d --config_file file --use_peft --lora_r 4 --lora_target_modules q.*",
        "distributed_type: DEEPSPEED\nnum_processes: 4\nnum_machines: 2\ndeepspeed_config:\n  zero_stage: 3\n\
         fsdp_config:\n  fsdp_version: 2\nparallelism_config: {dp_shard_size: 2, dp_replicate_size: 2}\n",
    ),
    (
        "--model_name_or_path m --dataset_name d --config file --accelerate_config zero2 --nproc_per_node 2 --rdzv_endpoint a:1",
        "model_init_kwargs:\n  dtype: bf16\n  quantization_config: {load_in_4bit: true}\nuse_peft: true\n\
         dataset_kwargs: {skip_prepare_dataset: true}\naccelerator_config: {even_batches: false}\n",
    ),
    (
        "dpo --model_name_or_path m --dataset_name d --config file --rpo_alpha 1 --max_prompt_length 9 --ld_alpha 0.5",
        "loss_type: [robust, hinge]\nloss_weights: [1, 0.5]\nlabel_smoothing: 0.1\nf_divergence_type: alpha_divergence\n",
    ),
    (
        "kto --model_name_or_path m --dataset_name d --config file --beta 0.2",
        "desirable_weight: 1.3\nloss_type: kto\n",
    ),
];

const MESSAGES: &[&str] = &[
    r#"{"Hello":{"version":"1","world_size":4,"rank":3,"facts":[]}}"#,
    r#"{"Gathered":[1,{"a":[null,"b"]}]}"#,
    r#"{"Failed":"why"}"#,
    r#""Done""#,
];

const ROWS: &[(&str, &str)] = &[
    ("rows.jsonl", "{\"text\": \"the tide\"}\n{\"prompt\": \"boats\", \"completion\": \" wait\"}\n"),
    ("rows.jsonl", r#"{"input_ids": [2, 3, 4], "labels": [-100, 3, 4], "completion_mask": [0, 1, 1]}"#),
    (
        "rows.jsonl",
        r#"{"conversations": [{"from": "human", "value": "in"}, {"from": "gpt", "value": "out"}]}"#,
    ),
    (
        "rows.json",
        r#"[{"messages": [{"role": "user", "content": "in"}, {"role": "assistant", "content": "out",
            "tool_calls": [{"name": "f", "arguments": {"a": 1.0}}]}], "tools": [], "chat_template_kwargs": {}}]"#,
    ),
    (
        "rows.json",
        r#"[{"system": "s", "conversations": [{"from": "human", "value": [{"type": "text", "text": "in"}], "weight": 0},
            {"from": "function_call", "value": "{\"name\": \"f\"}"}, {"from": "observation", "value": {"a": 1}},
            {"from": "gpt", "value": "<think>hm</think>out"}]}]"#,
    ),
    (
        "rows.jsonl",
        r#"{"instruction": "in", "input": "a", "output": "out", "history": [["q", "r"]], "label": true}"#,
    ),
    ("rows.jsonl", r#"{"chosen": "the tide is in", "rejected": "the tide is out"}"#),
    (
        "rows.json",
        r#"[{"prompt": "in", "chosen": [{"role": "user", "content": "in"}, {"role": "assistant", "content": "a"}],
            "rejected": [{"role": "user", "content": "in"}, {"role": "assistant", "content": "b"}]},
            {"input": {"messages": [{"role": "user", "content": "in"}], "tools": []},
            "preferred_output": [{"role": "assistant", "content": "a"}], "non_preferred_output": "b"},
            {"system": "s", "question": "in", "chosen": "a", "rejected": {"from": "gpt", "value": "a"}}]"#,
    ),
    ("rows.csv", "prompt,completion,label\nthe tide, comes in,true\nboats, wait,0\n"),
    ("rows.csv", "A title\r\nid;Text\r\n1;\"the \"\"tide\"\"\nout\"\r\n"),
    ("rows.tsv", "prompt\tcompletion\nthe tide\t comes in\n"),
    ("rows.txt", "\u{feff}the tide\n\nboats wait"),
];
