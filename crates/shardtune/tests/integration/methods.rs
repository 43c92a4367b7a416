//! 8-bit AdamW, frozen parameters, NEFTune and the other losses, across ranks and resumes. `interop/checks/methods.py`
//! compares their numbers with TRL's.

use hub::{ModelFiles, Need, Weights};

use crate::common::output::assert_close;
use crate::common::{Sandbox, fixture};

/// Every step takes all 24 rows.
const JOB: &str = "--bf16 false --learning_rate 1e-3 --max_steps 4 --logging_steps 1 --save_steps 2 \
                   --per_device_train_batch_size 24";
const ON_THREE: &str = "--num_processes 3 --per_device_train_batch_size 8";
const RESUME: &str = "--resume_from_checkpoint out/checkpoint-2";

fn tensor(weights: &Weights, name: &str) -> Vec<f32> {
    let mut values = vec![0.0; weights.shape(name).unwrap().iter().product()];
    weights.read(name, 0, &mut values).unwrap();
    values
}

#[test]
fn eight_bit_moments_resume_to_the_same_bits_and_on_other_ranks() {
    let sandbox = Sandbox::new();
    let job = |flags: &str| sandbox.sft("llama", &format!("{JOB} --optim adamw_8bit {flags}")).succeeds();
    job(ON_THREE);
    job(&format!("{ON_THREE} {RESUME} --output_dir again"));
    sandbox.assert_same_result("out", "again");
    job(&format!("{RESUME} --output_dir one"));
    assert_close(&sandbox.logged("one", "loss"), &sandbox.logged("out", "loss")[2..]);

    // Each block of a large linear layer has its own 256 values at most, wherever the ranks' shards have cut it.
    let moments =
        Weights::open_files("moments", &[sandbox.path("out/checkpoint-2/exp_avg_sq.safetensors")]).unwrap();
    let is_8bit = |name: &str| {
        tensor(&moments, name).chunks(256).all(|block| {
            let scale = block.iter().copied().fold(0.0, f32::max);
            let levels = quant::Codebook::UnsignedDynamic.values();
            block.iter().all(|&value| levels.iter().any(|level| level * scale == value))
        })
    };
    let names =
        ["lm_head", "model.layers.0.mlp.up_proj", "model.layers.0.self_attn.q_proj", "model.embed_tokens"];
    assert_eq!(names.map(|name| is_8bit(&format!("{name}.weight"))), [true, true, false, false]);
}

#[test]
fn frozen_parameters_have_no_moments_and_are_exported_as_they_came() {
    let sandbox = Sandbox::new();
    let job = |flags: &str| sandbox.sft("qwen2", &format!("{JOB} {ON_THREE} --bf16 true {flags}"));
    let pattern = r"--frozen_parameters embed_tokens layers\.0\. _proj\.weight";
    job(pattern).succeeds();
    let open = |folder: std::path::PathBuf| {
        Weights::open(&ModelFiles::find(folder.to_str().unwrap(), None, Need::Weights).unwrap()).unwrap()
    };
    let (before, after) = (open(fixture("qwen2").join("model")), open(sandbox.path("out")));
    let moments =
        Weights::open_files("moments", &[sandbox.path("out/checkpoint-2/exp_avg.safetensors")]).unwrap();
    for name in before.names() {
        let is_frozen = ["embed_tokens", "layers.0.", "_proj.weight"].iter().any(|part| name.contains(part));
        assert_eq!(tensor(&before, name) == tensor(&after, name), is_frozen, "{name}");
        assert_eq!(moments.shape(name).is_none(), is_frozen, "{name}");
    }

    job(&format!("{pattern} {RESUME} --output_dir again")).succeeds();
    sandbox.assert_same_result("out", "again");
    for changed in [format!("{pattern} k_proj"), String::new()] {
        job(&format!("{changed} {RESUME} --output_dir refused")).run().failed(1, "--frozen_parameters");
    }
    job(&format!("{pattern} --additional_special_tokens <new> --output_dir refused"))
        .run()
        .failed(1, "added tokens");
}

#[test]
fn a_checkpoint_alone_knows_its_frozen_parameters_and_their_values() {
    let sandbox = Sandbox::new();
    sandbox.copy_in(&fixture("llama").join("model"), "model");
    let job = |flags: &str| sandbox.sft("llama", &format!("{JOB} --model_name_or_path model {flags}"));
    job("--max_steps 2 --save_only_model --output_dir whole").succeeds();
    let export_again = "--max_steps 2 --resume_from_checkpoint whole/checkpoint-2 --output_dir refused";
    job(&format!("{export_again} --frozen_parameters mlp")).run().failed(1, "other parameters were frozen");

    job("--frozen_parameters mlp").succeeds();
    job(&format!("--frozen_parameters mlp {RESUME} --model_name_or_path out/checkpoint-2 --output_dir own"))
        .succeeds();
    sandbox.assert_same_result("out", "own");
    sandbox.write("model/model.safetensors", sandbox.bytes("whole/model.safetensors"));
    job(&format!("--frozen_parameters mlp {RESUME} --output_dir rewritten")).succeeds();
    sandbox.assert_same_result("out", "rewritten");
}

#[test]
fn noise_and_losses_do_not_depend_on_the_ranks_and_evaluation_has_no_noise() {
    let sandbox = Sandbox::new();
    let train = |out: &str, flags: &str| {
        let evaluation = "--dataset_test_split train --eval_on_start --max_steps 2 --save_strategy no";
        sandbox.sft("llama", &format!("{JOB} {evaluation} {flags} --output_dir {out}")).succeeds();
        [sandbox.logged(out, "eval_loss"), sandbox.logged(out, "loss"), sandbox.logged(out, "grad_norm")]
            .concat()
    };
    let plain = train("plain", "");
    for (name, value) in
        [("neftune_noise_alpha", "15"), ("label_smoothing_factor", "0.2"), ("loss_type", "dft")]
    {
        let found = train(name, &format!("--{name} {value}"));
        let flags = format!("--{name} {value} {ON_THREE} --micro_batch_tokens 60");
        assert_close(&train(&format!("{name}-3"), &flags), &found);
        let is_noise = name.starts_with("neftune");
        assert!(found[1] != plain[1] && (found[0] == plain[0]) == is_noise, "{name}: {found:?}");
        assert_eq!(sandbox.logged(name, "eval_perplexity").len(), usize::from(is_noise));
    }
}
