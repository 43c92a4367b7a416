//! Adapters over quantised bases. `interop/checks/quantization.py` compares their bits and numbers with bitsandbytes'.

use crate::common::output::assert_close;
use crate::common::{Sandbox, fixture};

/// Every step takes all 24 rows.
const JOB: &str = "--use_peft --lora_r 3 --lora_dropout 0 --lora_target_modules all-linear --learning_rate 1e-2 \
                   --max_steps 2 --logging_steps 1 --per_device_train_batch_size 24 --save_strategy no";
const ON_THREE: &str = "--num_processes 3 --per_device_train_batch_size 8";

fn numbers(sandbox: &Sandbox, out: &str) -> Vec<f64> {
    [sandbox.logged(out, "loss"), sandbox.logged(out, "grad_norm")].concat()
}

/// Writes the base as the scheme of `flags` leaves it to the folder `decoded`.
fn write_decoded(sandbox: &Sandbox, family: &str, flags: &str) {
    sandbox
        .sft(family, &format!("{JOB} {flags} --learning_rate 0 --max_steps 1 --output_dir idle"))
        .succeeds();
    sandbox.shardtune("merge idle --dequantize --output_dir decoded").succeeds();
}

#[test]
fn a_quantised_base_trains_as_its_decoded_weights_do_on_any_ranks() {
    for (family, flags) in [
        ("llama", "--load_in_4bit"),
        ("qwen2", "--load_in_4bit --use_bnb_nested_quant --use_dora"),
        ("gpt2", "--load_in_4bit --bnb_4bit_quant_type fp4 --use_bnb_nested_quant --use_dora"),
        ("opt350", "--load_in_8bit"),
        ("gpt_oss", "--load_in_8bit"),
        ("qwen3_moe", "--load_in_4bit --use_bnb_nested_quant"),
    ] {
        let sandbox = Sandbox::new();
        write_decoded(&sandbox, family, flags);
        let dora = if flags.contains("dora") { "--use_dora" } else { "" };
        let train = |out: &str, flags: &str| {
            sandbox.sft(family, &format!("{JOB} --bf16 false {flags} --output_dir {out}")).succeeds();
            numbers(&sandbox, out)
        };
        let expected = train("dense", &format!("{dora} --model_name_or_path decoded"));
        let on_one = train("one", flags);
        assert_eq!(on_one[0], expected[0], "{family}");
        assert_close(&on_one, &expected);
        assert_close(&train("three", &format!("{flags} {ON_THREE} --gradient_checkpointing")), &expected);
        assert_ne!(train("plain", dora)[0], expected[0], "{family} was not quantised");
    }
}

#[test]
fn generate_and_merge_know_how_the_base_was_held() {
    let sandbox = Sandbox::new();
    sandbox.sft("llama", &format!("{JOB} --load_in_4bit --bnb_4bit_quant_type fp4 --use_dora")).succeeds();
    let printed = sandbox.shardtune("merge out --output_dir original").succeeds();
    assert!(printed.stderr.contains("trained over fp4 weights, and is merged into the original ones"));
    sandbox.shardtune("merge out --dequantize --output_dir decoded").succeeds();
    let text = |model: &str| {
        sandbox
            .shardtune("generate --prompt the --max_new_tokens 60 --temperature 1")
            .words(model)
            .succeeds()
            .stdout
    };
    assert_eq!(text("out"), text("decoded"));
    assert_eq!(text("out --base_quantization none"), text("original"));
    assert_ne!(text("out"), text("original"));

    sandbox.sft("llama", &format!("{JOB} --output_dir plain")).succeeds();
    sandbox.shardtune("merge plain --dequantize --output_dir refused").run().failed(1, "--base_quantization");
    sandbox.shardtune("merge plain --dequantize --base_quantization int8 --output_dir named").succeeds();
}

#[test]
fn a_run_resumes_to_the_same_bits_and_only_over_the_same_quantisation() {
    let sandbox = Sandbox::new();
    let job =
        |flags: &str| sandbox.sft("llama", &format!("{JOB} {ON_THREE} --use_dora --max_steps 4 {flags}"));
    let (nested, resume) =
        ("--load_in_4bit --use_bnb_nested_quant", "--resume_from_checkpoint out/checkpoint-2");
    job(&format!("{nested} --save_strategy steps --save_steps 2")).succeeds();
    for other in ["", "--load_in_4bit", "--load_in_8bit"] {
        job(&format!("{other} {resume} --output_dir again"))
            .run()
            .failed(1, &format!("give {nested}, as the run did"));
    }
    job(&format!("{nested} {resume} --output_dir again")).succeeds();
    assert!(
        sandbox.bytes("again/adapter_model.safetensors") == sandbox.bytes("out/adapter_model.safetensors")
    );

    let printed =
        sandbox.sft("llama", "--adapter_name_or_path out --max_steps 1 --output_dir further").succeeds();
    assert!(
        (printed.stdout + &printed.stderr)
            .contains(&format!("was trained with {nested}, and goes on with neither"))
    );
}

#[test]
fn a_weight_that_is_not_finite_is_refused_by_name() {
    let sandbox = Sandbox::new();
    sandbox.copy_in(&fixture("llama").join("model"), "model");
    let mut file = sandbox.bytes("model/model.safetensors");
    let header_len = u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
    let header: serde_json::Value = serde_json::from_slice(&file[8..8 + header_len]).unwrap();
    let name = "model.layers.1.mlp.up_proj.weight";
    let at = 8 + header_len + header[name]["data_offsets"][0].as_u64().unwrap() as usize;
    file[at..at + 2].copy_from_slice(&[0xc0, 0x7f]);
    sandbox.write("model/model.safetensors", file);
    let job = sandbox.sft("llama", &format!("{JOB} --model_name_or_path model --load_in_4bit"));
    job.run().failed(1, &format!("cannot quantise `{name}`"));
}
