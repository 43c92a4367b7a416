//! Trains a tiny random Llama, and compares its losses with those of one CPU rank in fp32.

use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::checklist::Checklist;
use super::process::CheckProcess;
use crate::subprocess;

const VOCAB_SIZE: usize = 64;
/// The model has one head, so this must be a head size that cuDNN takes.
const HIDDEN_SIZE: usize = 64;
const FLAGS: &str = "--max_steps 4 --learning_rate 1e-3 --logging_steps 1 --per_device_train_batch_size 12 \
                     --save_strategy no --report_to none --model_name_or_path . --dataset_name rows.jsonl";

pub(super) fn check(device: &str, ranks: usize, checklist: &mut Checklist) -> Result<()> {
    let folder = tempfile::tempdir()?;
    write_inputs(folder.path())?;
    let expected = losses(folder.path(), "cpu", 1, false)?;
    ensure!(expected.last() < expected.first(), "the loss on the CPU does not fall: {expected:?}");
    // These are the tolerances of the parity cases.
    for (bf16, label, tolerance) in [(false, "fp32", 1e-5), (true, "bf16", 2e-3)] {
        let outcome = losses(folder.path(), device, ranks, bf16).and_then(|losses| {
            let close = losses.len() == expected.len()
                && losses.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= tolerance * b);
            ensure!(close, "the losses are {losses:?}, and on one CPU rank {expected:?}");
            Ok(format!("the loss falls from {:.4} to {:.4}", losses[0], losses[losses.len() - 1]))
        });
        checklist
            .record(&format!("training in {label} with --device {device} --num_processes {ranks}"), outcome);
    }
    Ok(())
}

/// Every step takes all rows, so the rank count does not change the numbers.
fn losses(folder: &Path, device: &str, ranks: usize, bf16: bool) -> Result<Vec<f64>> {
    let (output, log) = (tempfile::tempdir_in(folder)?, folder.join("log"));
    let mut sft = subprocess::shardtune("sft")?;
    sft.current_dir(folder).env("SHARDTUNE_CACHE", folder.join("cache")).args(FLAGS.split(' '));
    sft.args(["--device", device, "--num_processes", &ranks.to_string(), "--bf16", &bf16.to_string()]);
    sft.arg("--output_dir").arg(output.path()).stdout(Stdio::null()).stderr(File::create(&log)?);
    CheckProcess::wait_all(vec![CheckProcess::spawn(&mut sft)?]).with_context(|| {
        let stderr = fs::read_to_string(&log).unwrap_or_default();
        stderr[stderr.find("error: ").unwrap_or(0)..].trim().to_owned()
    })?;
    let state: Value = serde_json::from_slice(&fs::read(output.path().join("trainer_state.json"))?)?;
    Ok(state["log_history"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|entry| entry["loss"].as_f64())
        .collect())
}

fn write_inputs(folder: &Path) -> Result<()> {
    let word = |number: usize| format!("w{}", number % VOCAB_SIZE);
    let config = json!({
        "model_type": "llama", "vocab_size": VOCAB_SIZE, "hidden_size": HIDDEN_SIZE, "intermediate_size": HIDDEN_SIZE,
        "num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": true,
    });
    let vocabulary: Map<_, _> = (0..VOCAB_SIZE).map(|number| (word(number), number.into())).collect();
    let tokenizer = json!({
        "version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": word(0)},
    });
    let special = json!({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": word(0)});
    for (name, contents) in [("config", config), ("tokenizer", tokenizer), ("tokenizer_config", special)] {
        fs::write(folder.join(name).with_extension("json"), contents.to_string())?;
    }
    let row = |first: usize| json!({"text": (first..3 * first + 5).map(word).collect::<Vec<_>>().join(" ")});
    fs::write(
        folder.join("rows.jsonl"),
        (1..=12).map(|first| format!("{}\n", row(first))).collect::<String>(),
    )?;
    write_weights(folder)
}

fn write_weights(folder: &Path) -> Result<()> {
    let matrices = "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj mlp.gate_proj mlp.up_proj mlp.down_proj";
    let mut tensors = vec![
        ("embed_tokens".to_owned(), vec![VOCAB_SIZE, HIDDEN_SIZE]),
        ("norm".to_owned(), vec![HIDDEN_SIZE]),
    ];
    tensors
        .extend(matrices.split(' ').map(|name| (format!("layers.0.{name}"), vec![HIDDEN_SIZE, HIDDEN_SIZE])));
    tensors.extend(
        ["input", "post_attention"].map(|name| (format!("layers.0.{name}_layernorm"), vec![HIDDEN_SIZE])),
    );
    let named =
        tensors.iter().map(|(name, shape)| (format!("model.{name}.weight"), shape.clone(), hub::Dtype::F32));
    let layout = hub::WeightLayout::new("model", named, &[], &[]);
    layout.create(folder)?;
    let writer = layout.writer(folder)?;
    for (index, (_, shape)) in tensors.iter().enumerate() {
        let mean = if shape.len() == 1 { 1.0 } else { 0.0 };
        let uniform =
            |i: usize| (kernels::fold_in(index as u64, i as u64) >> 40) as f32 / (1 << 23) as f32 - 1.0;
        let values: Vec<f32> = (0..shape.iter().product()).map(|i| mean + 0.1 * uniform(i)).collect();
        writer.write(index, 0, &values)?;
    }
    layout.finish(folder).map(drop)
}
