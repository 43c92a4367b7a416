//! Multimodal checkpoints. Most tests wrap the tiny Qwen2, which computes on text what Qwen2.5-VL does.

mod adapters;
mod buffers;
mod stored_types;
mod whole_models;

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::common::{Sandbox, TestCommand, fixture};

/// What the names of the language model's tensors and of the tower's begin with.
const RELEASED: [&str; 2] = ["model.", "visual."];
const IN_MEMORY: [&str; 2] = ["model.language_model.", "model.visual."];
const PROCESSOR: &str = "{\"patch_size\": 14}\n";

#[derive(Clone, PartialEq)]
struct Tensor {
    dtype: String,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Tensor {
    fn new(dtype: &str, shape: &[usize], bytes: impl Into<Vec<u8>>) -> Self {
        Self { dtype: dtype.to_owned(), shape: shape.to_vec(), bytes: bytes.into() }
    }

    fn filled(shape: &[usize], value: f32) -> Self {
        Self::new("F32", shape, value.to_le_bytes().repeat(shape.iter().product()))
    }
}

type Tensors = BTreeMap<String, Tensor>;

/// The first tensor has more elements than the language model, and is copied in several pieces.
fn tower(prefix: &str) -> Tensors {
    let noise: Vec<u8> = (0..2_400_000).map(|at| (at % 251) as u8).collect();
    Tensors::from([
        (format!("{prefix}blocks.0.mlp.up_proj.weight"), Tensor::new("F32", &[600, 1000], noise)),
        (format!("{prefix}merger.norm.weight"), Tensor::filled(&[3], 0.5)),
        (format!("{prefix}input_max"), Tensor::new("BF16", &[], [0x80, 0x7f])),
        (format!("{prefix}position_ids"), Tensor::new("I64", &[1], 7i64.to_le_bytes())),
        (format!("{prefix}mask"), Tensor::new("BOOL", &[3], [1, 0, 1])),
        ("mtp.fc.weight".to_owned(), Tensor::new("F16", &[1], [1, 2])),
    ])
}

/// Returns the flag that adds more tokens than the fixtures have spare rows.
fn new_tokens() -> String {
    (0..40).fold("--additional_special_tokens".to_owned(), |flag, number| format!("{flag} <new{number}>"))
}

/// Replaces the first `from` in each name.
fn renamed(tensors: Tensors, from: &str, to: &str) -> Tensors {
    tensors.into_iter().map(|(name, tensor)| (name.replacen(from, to, 1), tensor)).collect()
}

impl Sandbox {
    /// Returns a sandbox with the tiny Qwen2 in `plain`, and wrapped in `base`.
    fn with_wrapper([language_model, tower_prefix]: [&str; 2]) -> Self {
        let sandbox = Self::new();
        ["plain", "base"].iter().for_each(|name| sandbox.copy_in(&fixture("qwen2").join("model"), name));
        let mut tensors = renamed(sandbox.read_safetensors("plain/model"), "model.", language_model);
        tensors.extend(tower(tower_prefix));
        sandbox.write_safetensors("base/model", &tensors);
        sandbox.edit_json("base/config.json", |config| {
            config["model_type"] = json!("qwen2_5_vl_text");
            *config =
                json!({"model_type": "qwen2_5_vl", "text_config": config, "vision_config": {"depth": 1}});
        });
        sandbox.write("base/preprocessor_config.json", PROCESSOR);
        sandbox
    }

    /// Returns a job that trains `model` for four steps into `out`, and saves after every second one.
    fn tune_on_text(&self, model: &str, out: &str, flags: &str) -> TestCommand {
        self.sft("qwen2", "--max_steps 4 --save_steps 2 --learning_rate 3e-3 --bf16 false")
            .words(&format!("--model_name_or_path {model} --output_dir {out} {flags}"))
    }

    fn greedy_tokens(&self, model: &str) -> Value {
        let output = self.shardtune(&format!("generate {model} --prompt river --max_new_tokens 8 --json"));
        serde_json::from_str::<Value>(&output.succeeds().stdout).unwrap()["tokens"].take()
    }

    fn read_safetensors(&self, stem: &str) -> Tensors {
        let file = self.bytes(&format!("{stem}.safetensors"));
        let (header, data) = file[8..].split_at(u64::from_le_bytes(file[..8].try_into().unwrap()) as usize);
        let mut header: Map<String, Value> = serde_json::from_slice(header).unwrap();
        header.remove("__metadata__");
        let tensor = |(name, entry): (String, Value)| {
            let [shape, offsets]: [Vec<usize>; 2] =
                ["shape", "data_offsets"].map(|key| serde_json::from_value(entry[key].clone()).unwrap());
            (name, Tensor::new(entry["dtype"].as_str().unwrap(), &shape, &data[offsets[0]..offsets[1]]))
        };
        header.into_iter().map(tensor).collect()
    }

    fn write_safetensors(&self, stem: &str, tensors: &Tensors) {
        let (mut header, mut data) = (json!({}), Vec::new());
        for (name, Tensor { dtype, shape, bytes }) in tensors {
            let offsets = [data.len(), data.len() + bytes.len()];
            header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
            data.extend(bytes);
        }
        let header = header.to_string().into_bytes();
        self.write(
            &format!("{stem}.safetensors"),
            [(header.len() as u64).to_le_bytes().into(), header, data].concat(),
        );
    }

    /// Asserts that `folder` holds the model that is in `plain`, beside the starting model's tower and processor.
    #[track_caller]
    fn assert_wraps(&self, folder: &str, plain: &str, [language_model, tower_prefix]: [&str; 2]) {
        let mut want = renamed(self.read_safetensors(&format!("{plain}/model")), "model.", language_model);
        want.extend(tower(tower_prefix));
        let got = self.read_safetensors(&format!("{folder}/model"));
        assert_eq!(Vec::from_iter(got.keys()), Vec::from_iter(want.keys()));
        want.iter().for_each(|(name, tensor)| assert!(got[name] == *tensor, "{name} differs in {folder}"));
        assert_eq!(self.bytes(&format!("{folder}/preprocessor_config.json")), PROCESSOR.as_bytes());
    }
}
