//! Counts a full-size step on H100s without computing it, through `shardtune plan`, and prints the time that follows.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::tools::{Binary, output, read_json, repository};

/// The tokens that are computed in each row. A row's last token is only a target.
const ROW_TOKENS: usize = 1024;
/// A step is counted with this many tokens on each GPU.
const COUNTED_TOKENS: usize = 8192;
/// Its share of the peak is given for this many tokens over all GPUs.
const TIMED_STEP: usize = 65_536;
/// llmq's figures are for steps of this many tokens.
const LLMQ_STEP: usize = 524_288;
/// The tokens a second that llmq publishes for H100s in bf16, with the model and the number of GPUs. They are from
/// `benchmarks/H100x1.md` and `H100x8.md` of github.com/IST-DASLab/llmq.
const LLMQ: [(Model, usize, f64); 5] = [
    (QWEN_05B, 1, 149e3),
    (QWEN_15B, 1, 58.9e3),
    (QWEN_3B, 1, 30.9e3),
    (QWEN_15B, 8, 457e3),
    (QWEN_7B, 8, 112e3),
];
/// Models among the `model` crate's test configs, each with its number of GPUs.
const RELEASED: [(&str, usize); 4] =
    [("Qwen3.5-0.8B", 1), ("Qwen3.5-9B", 8), ("gemma-3-1b-it", 1), ("gemma-4-E2B-it", 8)];

#[derive(clap::Args)]
pub(crate) struct CostOptions {
    #[command(flatten)]
    binary: Binary,
    /// Print JSON. A model's counts are for 8,192 tokens a GPU, and its share_of_peak for 65,536 tokens a step
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy)]
struct Model {
    name: &'static str,
    model_type: &'static str,
    /// The vocabulary, hidden and intermediate sizes, and the numbers of layers, heads and KV heads.
    sizes: [usize; 6],
    tied: bool,
}

const QWEN_05B: Model = qwen("qwen2.5-0.5b", [151_936, 896, 4864, 24, 14, 2], true);
const QWEN_15B: Model = qwen("qwen2.5-1.5b", [151_936, 1536, 8960, 28, 12, 2], true);
const QWEN_3B: Model = qwen("qwen2.5-3b", [151_936, 2048, 11008, 36, 16, 2], true);
const QWEN_7B: Model = qwen("qwen2.5-7b", [152_064, 3584, 18944, 28, 28, 4], false);
const LLAMA_8B: Model =
    Model { name: "llama-3-8b", model_type: "llama", sizes: [128_256, 4096, 14336, 32, 32, 8], tied: false };

const fn qwen(name: &'static str, sizes: [usize; 6], tied: bool) -> Model {
    Model { name, model_type: "qwen2", sizes, tied }
}

pub(crate) fn run(options: &CostOptions) -> Result<()> {
    let binary = options.binary.given_or_built(&[])?;
    let estimate = |config: &Value, gpus, tokens| estimate(Command::new(&binary), config, gpus, tokens);
    let mut models = Map::new();
    let mut jobs =
        Vec::from([(QWEN_15B, 1), (LLAMA_8B, 8)].map(|(model, gpus)| (model.name, model.config(), gpus)));
    for (name, gpus) in RELEASED {
        jobs.push((name, released_config(name)?, gpus));
    }
    for (model, config, gpus) in jobs {
        let counted_step = COUNTED_TOKENS * gpus;
        let mut counted = estimate(&config, gpus, counted_step)?;
        let timed = estimate(&config, gpus, TIMED_STEP)?;
        if !options.json {
            print_step(model, gpus, counted_step, &counted);
            if counted_step != TIMED_STEP {
                print_step(model, gpus, TIMED_STEP, &timed);
            }
        }
        counted["share_of_peak_when_counted"] = counted["share_of_peak"].take();
        counted["share_of_peak"] = timed["share_of_peak"].clone();
        models.insert(model.to_owned(), counted);
    }
    if options.json {
        println!("{:#}", Value::Object(models));
        return Ok(());
    }
    println!("The same rates on llmq's work, in tokens a second at {LLMQ_STEP} tokens a step");
    for (model, gpus, published) in LLMQ {
        // llmq has the same GEMMs and attention, but its own kernels move other bytes.
        let ours = estimate(&model.config(), gpus, LLMQ_STEP)?;
        let bytes_ratio =
            model.llmq_bytes_per_token() * (LLMQ_STEP / gpus) as f64 / number(&ours["kernel_bytes"]);
        let seconds =
            number(&ours["step_seconds"]) + (bytes_ratio - 1.0) * number(&ours["seconds"]["kernels"]);
        let speed = LLMQ_STEP as f64 / seconds;
        let ratio = speed / published;
        println!(
            "  {:13} on {gpus}: {speed:7.0} calculated, {published:7.0} published, {ratio:.2}",
            model.name
        );
    }
    Ok(())
}

impl Model {
    /// llmq's residual stream is bf16. In a block, the activation moves 16 bytes for each of its elements, the two
    /// norms 32, RoPE 8 and the biases' gradient 2. The loss passes over the logits three times.
    fn llmq_bytes_per_token(self) -> f64 {
        let [vocab_size, hidden_size, intermediate_size, layers, heads, kv_heads] = self.sizes;
        let kv_size = hidden_size / heads * kv_heads;
        let rope_and_biases = 8 * (hidden_size + kv_size) + 2 * (hidden_size + 2 * kv_size);
        (layers * (16 * intermediate_size + 32 * hidden_size + rope_and_biases) + 6 * vocab_size) as f64
    }

    fn config(self) -> Value {
        let [vocab_size, hidden_size, intermediate_size, layers, heads, kv_heads] = self.sizes;
        json!({
            "model_type": self.model_type, "vocab_size": vocab_size, "hidden_size": hidden_size,
            "intermediate_size": intermediate_size, "num_hidden_layers": layers, "num_attention_heads": heads,
            "num_key_value_heads": kv_heads, "tie_word_embeddings": self.tied,
        })
    }
}

fn released_config(name: &str) -> Result<Value> {
    let path = repository().join(format!("crates/model/src/tests/configs/{name}.json"));
    Ok(read_json(&path)?["config"].take())
}

/// Returns the plan's estimate for a step of `tokens` over all `gpus`, with the plan's choices.
fn estimate(mut plan: Command, config: &Value, gpus: usize, tokens: usize) -> Result<Value> {
    let folder = tempfile::tempdir()?;
    let tokenizer = json!({
        "version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"end": 0, "a": 1}, "unk_token": "end"},
    });
    let special = json!({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "end"});
    for (name, contents) in [("config", config), ("tokenizer", &tokenizer), ("tokenizer_config", &special)] {
        fs::write(folder.path().join(name).with_extension("json"), contents.to_string())?;
    }
    let rows = tokens / ROW_TOKENS;
    let row = format!("{}\n", json!({"input_ids": vec![1; ROW_TOKENS + 1]}));
    fs::write(folder.path().join("rows.jsonl"), row.repeat(rows))?;

    // The rows are all alike, so with sharing only one of them would be computed.
    let flags = format!(
        "plan --json --gpu h100 --bf16 --model_name_or_path . --dataset_name rows.jsonl --max_length {} \
             --num_processes {gpus} --per_device_train_batch_size {} --share_prefixes false",
        ROW_TOKENS + 1,
        rows / gpus
    );
    plan.args(flags.split(' ')).current_dir(&folder).env("SHARDTUNE_CACHE", folder.path().join("cache"));
    let mut planned: Value = serde_json::from_str(&output(&mut plan)?).context("the plan is not JSON")?;
    let mut estimate = planned["estimate"].take();
    estimate["memory"] = planned["memory"].take();
    Ok(estimate)
}

fn print_step(model: &str, gpus: usize, tokens: usize, step: &Value) {
    let gigabytes = |value: &Value| number(value) / 1e9;
    let (seconds, memory) = (number(&step["step_seconds"]), &step["memory"]);
    println!("{model} on {gpus} H100, {tokens} tokens a step; counts are for one GPU");
    println!(
        "  plan         {} micro-batch(es), {} blocks recomputed, {} MLP activations kept, {} units resident, {:.1} GB",
        step["micro_batches"],
        memory["recomputed_blocks"],
        memory["kept_mlp_activations"],
        memory["resident_units"],
        gigabytes(&memory["total"])
    );
    println!("  launches     {}, and {} host waits", step["launches"], step["host_waits"]);
    println!(
        "  our kernels  {:.1} GB, and {:.1} GB in the gradient norm and the optimizer",
        gigabytes(&step["kernel_bytes"]),
        gigabytes(&step["optimizer_bytes"])
    );
    println!(
        "  collectives  {}, which send {:.1} GB",
        step["collectives"],
        gigabytes(&step["collective_bytes"])
    );
    for (shape, count) in step["gemms"].as_object().into_iter().flatten() {
        println!("  GEMM         {:4} of {shape}", number(count));
    }
    let parts = step["seconds"].as_object().into_iter().flatten();
    let parts: Vec<_> = parts.map(|(part, seconds)| format!("{part} {:.1}", 1e3 * number(seconds))).collect();
    println!("  ms           {}", parts.join(", "));
    println!(
        "  step         {:.0} ms, {:.0} tokens/s, {:.1}% of peak\n",
        1e3 * seconds,
        tokens as f64 / seconds,
        100.0 * number(&step["share_of_peak"])
    );
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(f64::NAN)
}
