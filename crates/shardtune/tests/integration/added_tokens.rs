//! Untrained and added tokens, adapters on the embedding and the head, and the tokenizer's other files.
//! `interop/checks/lora.py` compares the same with PEFT.

use std::collections::BTreeMap;

use hub::{Dtype, ModelFiles, Need, Tokenizer, WeightLayout, Weights};
use serde_json::{Value, json};

use crate::common::output::assert_close;
use crate::common::{Sandbox, TestCommand, fixture};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
/// The tiny Llamas' tokenizers have this many tokens. The embedding and head of `base` are shrunk to match.
const VOCAB_SIZE: usize = 325;
const HIDDEN_SIZE: usize = 60;
const TEMPLATE: &str = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}\
                        {% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}";
const CHAT_TOKENS: [&str; 3] = ["<|im_start|>", "<|im_end|>", "<|spare|>"];
const LORA: &str = "--use_peft --lora_target_modules all-linear";

/// Each tensor's shape and values, by its name.
type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

impl Sandbox {
    /// Returns a sandbox with a tiny model in `base`, one chat, and a model with a template and its tokens in `instruct`.
    fn with_chat(family: &str) -> Self {
        let sandbox = Self::new();
        ["base", "instruct"].iter().for_each(|name| sandbox.copy_in(&fixture(family).join("model"), name));
        sandbox.resize(VOCAB_SIZE, 0.0);
        sandbox.write("t.jinja", TEMPLATE);
        sandbox.write("instruct/chat_template.jinja", TEMPLATE);
        sandbox.list_chat_tokens("instruct");
        let chat = json!({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ahoy"}]});
        sandbox.write("rows.jsonl", chat.to_string());
        sandbox
    }

    /// Like [`Self::with_chat`], but `base` has the template's tokens too, with embedding rows filled with `value`.
    /// Its final norm is scaled up, so that the logits can become confident.
    fn with_untrained_rows(family: &str, value: f32) -> Self {
        let sandbox = Self::with_chat(family);
        sandbox.list_chat_tokens("base");
        sandbox.resize(VOCAB_SIZE + 3, value);
        let mut tensors = sandbox.tensors("base/model");
        tensors.get_mut("model.norm.weight").unwrap().1.iter_mut().for_each(|weight| *weight *= 4.0);
        sandbox.write_tensors("base", "model", &tensors);
        sandbox
    }

    fn list_chat_tokens(&self, model: &str) {
        let file = format!("{model}/tokenizer_config.json");
        self.edit_json(&file, |config| config["extra_special_tokens"] = json!(CHAT_TOKENS));
    }

    fn resize(&self, rows: usize, value: f32) {
        let mut tensors = self.tensors("base/model");
        for (_, (shape, values)) in
            tensors.iter_mut().filter(|(name, _)| [EMBEDDING, HEAD].contains(&name.as_str()))
        {
            shape[0] = rows;
            values.resize(shape[0] * HIDDEN_SIZE, value);
        }
        self.write_tensors("base", "model", &tensors);
        self.edit_json("base/config.json", |config| config["vocab_size"] = json!(rows));
    }

    /// Returns a job of one step on the chat, into `out`, with an evaluation before and after.
    fn chat(&self, flags: &str) -> TestCommand {
        self.shardtune(
            "sft --model_name_or_path base --dataset_name rows.jsonl --output_dir out --bf16 false --max_steps 1 \
             --learning_rate 5e-3 --dataset_test_split train --eval_strategy steps --eval_steps 1000 --eval_on_start",
        )
        .words(flags)
    }

    fn eval_losses(&self, out: &str) -> Vec<f64> {
        self.logged(out, "eval_loss")
    }

    fn trainable_tokens(&self, out: &str) -> Value {
        self.json(&format!("{out}/adapter_config.json"))["trainable_token_indices"].take()
    }

    fn tokenizer(&self, model: &str) -> Tokenizer {
        Tokenizer::load(&ModelFiles::find(self.path(model).to_str().unwrap(), None, Need::Metadata).unwrap())
            .unwrap()
    }

    fn tensors(&self, stem: &str) -> Tensors {
        let weights = Weights::open_files(stem, &[self.path(&format!("{stem}.safetensors"))]).unwrap();
        let read = |name: &str| {
            let shape = weights.shape(name).unwrap().to_vec();
            let mut values = vec![0.0; shape.iter().product()];
            weights.read(name, 0, &mut values).unwrap();
            (name.to_owned(), (shape, values))
        };
        weights.names().map(read).collect()
    }

    fn write_tensors(&self, folder: &str, stem: &str, tensors: &Tensors) {
        let shapes = tensors.iter().map(|(name, (shape, _))| (name.clone(), shape.clone(), Dtype::F32));
        let (layout, dir) = (WeightLayout::new(stem, shapes, &[], &[]), self.path(folder));
        _ = std::fs::remove_file(dir.join(format!("{stem}.safetensors")));
        layout.create(&dir).unwrap();
        let writer = layout.writer(&dir).unwrap();
        tensors.values().enumerate().for_each(|(place, (_, values))| writer.write(place, 0, values).unwrap());
        layout.finish(&dir).unwrap();
    }

    /// Writes `adapter` as PEFT would: one of rank 1 on each `q_proj`, with these further `fields` and `tensors`.
    /// Each of the latter has one value throughout.
    fn write_peft_adapter(&self, mut fields: Value, tensors: &[(&str, [usize; 2], f32)]) {
        fields.as_object_mut().unwrap().extend([
            ("r".to_owned(), json!(1)),
            ("lora_alpha".to_owned(), json!(2)),
            ("base_model_name_or_path".to_owned(), json!("base")),
        ]);
        self.write("adapter/adapter_config.json", fields.to_string());
        let tensor = |name: &str, shape: [usize; 2], value| {
            (format!("base_model.model.{name}"), (shape.to_vec(), vec![value; shape[0] * shape[1]]))
        };
        let mut all: Tensors =
            tensors.iter().map(|&(name, shape, value)| tensor(name, shape, value)).collect();
        for (name, (shape, _)) in
            self.tensors("base/model").iter().filter(|(name, _)| name.ends_with("q_proj.weight"))
        {
            let matrix = |letter: &str| name.replace("weight", &format!("lora_{letter}.weight"));
            all.extend([tensor(&matrix("A"), [1, shape[1]], 0.1), tensor(&matrix("B"), [shape[0], 1], 0.0)]);
        }
        self.write_tensors("adapter", "adapter_model", &all);
    }

    /// Asserts that the adapter `out`, merged or trained further with `flags`, begins at the loss where it ended.
    #[track_caller]
    fn assert_adapter_merges_and_trains_further(&self, flags: &str) {
        self.shardtune("merge out --output_dir merged").succeeds();
        self.chat("--model_name_or_path merged --output_dir of-merged").succeeds();
        self.chat(flags)
            .words("--adapter_name_or_path out --output_dir further --num_processes 2")
            .succeeds();
        let losses = self.eval_losses("out");
        assert!(losses[1] < losses[0], "{losses:?}");
        assert_close(&[self.eval_losses("of-merged")[0], self.eval_losses("further")[0]], &[losses[1]; 2]);
        let [adapted, merged] = ["out", "merged"].map(|model| {
            self.shardtune("generate --prompt Hi --max_new_tokens 5").argument(model).succeeds().stdout
        });
        assert_eq!(adapted, merged);
    }
}

#[test]
fn an_adapter_learns_an_end_token_whose_rows_were_blank() {
    let sandbox = Sandbox::with_untrained_rows("llama", 0.0);
    let reply = |out: &str, flags: &str| {
        let job = format!(
            "{LORA} --chat_template_path t.jinja --assistant_only_loss --max_steps 200 --output_dir {out}"
        );
        let run = sandbox.chat(&job).words(flags).succeeds();
        let sample = |seed| {
            let command =
                format!("generate {out} --prompt Hi --max_new_tokens 20 --temperature 1 --seed {seed}");
            sandbox.shardtune(&command).succeeds().stdout.trim().to_owned()
        };
        (run.stdout + &run.stderr, [1, 2, 3].map(sample))
    };
    let (printed, replies) = reply("out", "");
    assert!(printed.contains("trained for <|im_start|> (325), <|im_end|> (326)"), "{printed}");
    assert_eq!(replies, ["Ahoy"; 3]);
    assert_eq!(sandbox.trainable_tokens("out"), json!({"embed_tokens": [325, 326], "lm_head": [325, 326]}));
    assert_ne!(reply("frozen", "--lora_trainable_token_indices none").1, ["Ahoy"; 3]);
}

#[test]
fn rows_that_are_alike_train_the_same_on_any_ranks_and_ordinary_rows_do_not() {
    let (sandbox, job) =
        (Sandbox::with_untrained_rows("llama3", 0.1), format!("{LORA} --chat_template_path t.jinja"));
    sandbox.chat(&job).succeeds();
    sandbox.chat(&job).words("--num_processes 3 --output_dir three").succeeds();
    assert_eq!(sandbox.trainable_tokens("three"), json!({"embed_tokens": [325, 326]}));
    assert_close(&sandbox.eval_losses("three"), &sandbox.eval_losses("out"));
    sandbox.assert_adapter_merges_and_trains_further(&job);
    let plan =
        sandbox.shardtune("plan --model_name_or_path base --dataset_name rows.jsonl").words(&job).succeeds();
    assert!(plan.stdout.contains("trained for <|im_start|>"), "{}", plan.stdout);

    sandbox.sft("llama3", &format!("{LORA} --max_steps 1 --output_dir ordinary")).succeeds();
    assert_eq!(sandbox.trainable_tokens("ordinary"), Value::Null);
}

#[test]
fn a_run_resumes_with_the_token_rows_that_it_began_with() {
    let sandbox = Sandbox::with_untrained_rows("llama", 0.0);
    let job = |flags: &str| {
        sandbox.chat(LORA).words("--chat_template_path t.jinja --resume_from_checkpoint true").words(flags)
    };
    // This is also how a checkpoint from before there were token rows looks.
    job("--lora_trainable_token_indices none").succeeds();
    job("--max_steps 2 --lora_trainable_token_indices 326").run().failed(1, "--lora_trainable_token_indices");
    job("--max_steps 2 --additional_special_tokens <unused>").run().failed(1, "or the added tokens");
    job("--max_steps 2").succeeds();
    assert_eq!(sandbox.trainable_tokens("out"), Value::Null);
}

#[test]
fn another_models_template_grows_the_vocabulary_as_in_trl_from_the_mean_row() {
    let sandbox = Sandbox::with_chat("llama");
    for (out, ranks) in [("out", 1), ("three", 3)] {
        let flags = format!(
            "--chat_template_path instruct --learning_rate 0 --output_dir {out} --num_processes {ranks}"
        );
        sandbox.chat(&flags).succeeds();
    }
    let (tokenizer, base, grown) =
        (sandbox.tokenizer("out"), sandbox.tensors("base/model"), sandbox.tensors("out/model"));
    let ids = ["<|im_start|>", "<|spare|>", "<extra_id_0>", "<extra_id_55>"]
        .map(|text| tokenizer.inner().token_to_id(text));
    assert_eq!(ids, [325, 327, 328, 383].map(Some));
    assert_eq!(sandbox.json("out/config.json")["vocab_size"], 384);
    assert_eq!(sandbox.json("out/generation_config.json")["eos_token_id"], json!([2, 326]));
    for table in [EMBEDDING, HEAD] {
        let (old, new) = grown[table].1.split_at(VOCAB_SIZE * HIDDEN_SIZE);
        let mean = |col: usize| old.iter().skip(col).step_by(HIDDEN_SIZE).sum::<f32>() / VOCAB_SIZE as f32;
        assert!(old == base[table].1 && new.len() == 59 * HIDDEN_SIZE);
        assert!(new.iter().enumerate().all(|(at, value)| (value - mean(at % HIDDEN_SIZE)).abs() < 1e-6));
    }
    assert!(grown == sandbox.tensors("three/model"));

    // The base is known by its own rows alone.
    sandbox.chat("--chat_template_path t.jinja --output_dir plain").succeeds();
    let [plain, three] = ["plain", "three"].map(|out| sandbox.json(&format!("{out}/shardtune_export.json")));
    assert_eq!(plain["base"], three["base"]);
}

#[test]
fn spare_rows_are_used_first_and_a_template_that_needs_no_token_adds_none() {
    let sandbox = Sandbox::with_chat("llama3");
    sandbox.resize(VOCAB_SIZE + 5, 0.0);
    sandbox.chat("--chat_template_path instruct").succeeds();
    sandbox.write(
        "instruct/chat_template.jinja",
        "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}",
    );
    sandbox.chat("--chat_template_path instruct --output_dir same").succeeds();
    for (out, tokens) in [("out", VOCAB_SIZE + 3), ("same", VOCAB_SIZE)] {
        assert_eq!(sandbox.tokenizer(out).id_count(), tokens);
        assert_eq!(sandbox.json(&format!("{out}/config.json"))["vocab_size"], VOCAB_SIZE + 5);
    }
}

#[test]
fn a_grown_model_resumes_to_the_same_bits() {
    let added =
        "--chat_template_path t.jinja --additional_special_tokens <|im_start|> <|im_end|> --num_processes 2";
    for (flags, file) in [
        ("", "model"),
        ("--use_peft", "adapter_model"),
        ("--use_peft --lora_target_modules lm_head", "adapter_model"),
    ] {
        let sandbox = Sandbox::with_chat("llama");
        let job = || sandbox.chat(added).words(flags).words("--max_steps 3 --save_steps 1 --bf16");
        job().succeeds();
        job().words("--resume_from_checkpoint out/checkpoint-1 --output_dir resumed").succeeds();
        assert!(
            sandbox.tensors(&format!("out/{file}")) == sandbox.tensors(&format!("resumed/{file}")),
            "{flags}"
        );
    }
}

#[test]
fn adapters_with_added_tokens_or_on_the_embeddings_merge_and_train_further() {
    let added = "--chat_template_path t.jinja --additional_special_tokens <|im_start|> <|im_end|>";
    for (family, flags, is_tied) in [
        ("llama", "", false),
        ("llama", "--lora_target_modules lm_head v_proj", false),
        ("llama3", "", true),
        ("llama3", "--lora_modules_to_save embed_tokens", true),
        ("llama3", "--lora_target_modules lm_head embed_tokens", false),
    ] {
        let sandbox = Sandbox::with_chat(family);
        sandbox.chat(added).words("--use_peft --num_processes 3").words(flags).succeeds();
        // The adapter's own tokenizer brings the tokens.
        sandbox.assert_adapter_merges_and_trains_further("--chat_template_path t.jinja");
        let config = sandbox.json("merged/config.json");
        assert_eq!(
            [&config["vocab_size"], &config["tie_word_embeddings"]],
            [&json!(VOCAB_SIZE + 2), &json!(is_tied)]
        );
    }
}

#[test]
fn pefts_adapter_on_the_head_merges() {
    let sandbox = Sandbox::with_chat("llama");
    sandbox.write_peft_adapter(
        json!({"target_modules": ["q_proj", "lm_head"]}),
        &[
            ("lm_head.base_layer.weight", [VOCAB_SIZE, HIDDEN_SIZE], 1.0),
            ("lm_head.lora_A.weight", [1, HIDDEN_SIZE], 0.5),
            ("lm_head.lora_B.weight", [VOCAB_SIZE, 1], 0.25),
        ],
    );
    sandbox.shardtune("merge adapter --output_dir merged").succeeds();
    let mut expected = sandbox.tensors("base/model");
    expected.get_mut(HEAD).unwrap().1.fill(1.0 + 2.0 * 0.25 * 0.5);
    assert!(sandbox.tensors("merged/model") == expected);
}

#[test]
fn pefts_adapter_with_a_resized_vocabulary_merges() {
    for (family, rows) in [("llama", VOCAB_SIZE + 1), ("llama3", VOCAB_SIZE + 1), ("llama", VOCAB_SIZE - 100)]
    {
        let sandbox = Sandbox::with_chat(family);
        let mut tensors = vec![(EMBEDDING, [rows, HIDDEN_SIZE], 1.0), (HEAD, [rows, HIDDEN_SIZE], 2.0)];
        tensors.push(("lm_head.modules_to_save.weight", [rows, HIDDEN_SIZE], 2.0));
        tensors.push(("lm_head.original_module.weight", [rows, HIDDEN_SIZE], 3.0));
        sandbox.write_peft_adapter(
            json!({"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
            &tensors,
        );
        sandbox.shardtune("merge adapter --output_dir merged").succeeds();
        let (merged, config) = (sandbox.tensors("merged/model"), sandbox.json("merged/config.json"));
        assert!(
            merged[EMBEDDING].1 == vec![1.0; rows * HIDDEN_SIZE]
                && merged[HEAD].1 == vec![2.0; rows * HIDDEN_SIZE]
        );
        assert_eq!([&config["vocab_size"], &config["tie_word_embeddings"]], [&json!(rows), &json!(false)]);

        sandbox.chat("--chat_template_path t.jinja").succeeds();
        let [whole, resized] =
            ["out", "merged"].map(|out| sandbox.json(&format!("{out}/shardtune_export.json")));
        assert_eq!(whole["base"], resized["base"]);
    }
}

#[test]
fn an_adapter_trains_further_with_its_own_tokens_end_and_template() {
    let sandbox = Sandbox::with_chat("llama");
    let flags =
        "--use_peft --additional_special_tokens <end> Hi --eos_token <end> --lora_trainable_token_indices 5";
    sandbox.chat("--chat_template_path t.jinja").words(flags).succeeds();
    sandbox.assert_adapter_merges_and_trains_further("--lora_trainable_token_indices 5");
    for file in ["generation_config.json", "tokenizer_config.json", "tokenizer.json"] {
        assert_eq!(sandbox.json(&format!("further/{file}")), sandbox.json(&format!("out/{file}")), "{file}");
    }
}

#[test]
fn tokens_that_could_not_be_learnt_are_refused() {
    let sandbox = Sandbox::with_chat("llama3");
    let job = |flags: &str| sandbox.chat("--use_peft --chat_template_path instruct").words(flags);
    job("--chat_template_path t.jinja --output_dir plain").succeeds();
    for (flags, status, message) in [
        ("--lora_trainable_token_indices none", 1, "could not be learnt"),
        ("--lora_trainable_token_indices 384", 1, "384 is outside"),
        ("--lora_trainable_token_indices auto 3", 2, "auto is no id"),
        ("--lora_trainable_token_indices 3 --lora_modules_to_save lm_head", 1, "nothing to train"),
        ("--lora_target_modules lm_head", 1, "name both modules"),
        ("--adapter_name_or_path plain", 1, "no rows for the new tokens <|im_start|> (325)"),
    ] {
        job(flags).run().failed(status, message);
    }
}

#[test]
fn the_tokenizers_other_files_go_into_every_saved_folder_and_agree_with_it() {
    let (sandbox, model) = (Sandbox::with_chat("llama"), b"\n\x0e\xff not text".as_slice());
    ["tokenizer.model", "o200k.tiktoken", "tekken.json"]
        .iter()
        .for_each(|name| sandbox.write(&format!("base/{name}"), model));
    sandbox.write("base/special_tokens_map.json", r#"{"eos_token": "</s>"}"#);
    let job = "--chat_template_path t.jinja --additional_special_tokens <|im_end|> --eos_token <|im_end|> --use_peft";
    sandbox.chat(job).succeeds();
    // The second run finds all of the first one's files to be a run's.
    sandbox.chat(job).succeeds();
    std::fs::remove_file(sandbox.path("out/previous-1/tokenizer.model")).unwrap();
    sandbox.shardtune("merge out/previous-1 --output_dir merged").succeeds();
    for folder in ["out", "out/checkpoint-1", "merged"] {
        let file = |name: &str| format!("{folder}/{name}");
        assert!(
            sandbox.bytes(&file("tokenizer.model")) == model
                && sandbox.bytes(&file("o200k.tiktoken")) == model
        );
        assert_eq!(sandbox.json(&file("added_tokens.json")), json!({"<|im_end|>": VOCAB_SIZE}));
        assert_eq!(sandbox.json(&file("special_tokens_map.json"))["eos_token"], "<|im_end|>");
        assert!(!sandbox.path(&file("tekken.json")).exists());
    }

    sandbox.sft("llama", "--max_steps 1 --overwrite_output_dir").succeeds();
    assert!(!sandbox.names("out").iter().any(|name| hub::is_tokenizer_companion(name)));
    sandbox.write("out/tokenizer.model", "the user's");
    sandbox.tune("").run().failed(1, "would replace tokenizer.model");
    sandbox.tune("--output_dir unchanged").succeeds();
    assert!(
        ["tokenizer.model", "tekken.json"]
            .iter()
            .all(|name| sandbox.bytes(&format!("unchanged/{name}")) == model)
    );
}
