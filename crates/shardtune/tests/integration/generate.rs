//! `shardtune generate` on the parity cases' models, and on what training leaves.

use std::fs::{self, File};
use std::path::Path;

use serde_json::{Value, json};

use crate::common::{Sandbox, TestCommand, fixture, parity_cases};

pub(crate) const TEMPLATE: &str = "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}{{ eos_token }}{% endfor %}\
                        {% if add_generation_prompt %}a:{% endif %}";
const CHATS: [(&str, &str); 3] = [("river", "green stone"), ("seven", "42 café"), ("loss", "数据 🙂")];

fn generate(sandbox: &Sandbox, model: &Path, prompt: &str, flags: &str) -> TestCommand {
    sandbox.shardtune("generate").flag("prompt", prompt).words(flags).argument(model)
}

fn completion(sandbox: &Sandbox, model: &Path, prompt: &str, flags: &str) -> Value {
    serde_json::from_str(&generate(sandbox, model, prompt, flags).words("--json").succeeds().stdout).unwrap()
}

#[test]
fn greedy_tokens_are_those_of_transformers() {
    let sandbox = Sandbox::new();
    for family in &parity_cases() {
        let want: Value =
            serde_json::from_slice(&fs::read(fixture(family).join("greedy.json")).unwrap()).unwrap();
        let (model, prompt) = (fixture(family).join("model"), want["prompt"].as_str().unwrap());
        let got =
            completion(&sandbox, &model, prompt, &format!("--max_new_tokens {}", want["max_new_tokens"]));
        assert_eq!(
            [&got["prompt_tokens"], &got["tokens"]],
            [&want["prompt_tokens"], &want["tokens"]],
            "{family}"
        );
    }
}

#[test]
fn an_overfitted_model_checkpoint_or_adapter_repeats_its_answers_and_stops() {
    let sandbox = Sandbox::new();
    let chat = |(question, answer)| {
        let turns =
            [json!({"role": "user", "content": question}), json!({"role": "assistant", "content": answer})];
        format!("{}\n", json!({"messages": turns}))
    };
    sandbox.write("chats.jsonl", CHATS.map(chat).concat());
    sandbox.write("template.jinja", TEMPLATE);
    let flags = "--dataset_name chats.jsonl --chat_template_path template.jinja --assistant_only_loss \
                 --max_steps 80 --learning_rate 0.01";
    sandbox.sft("qwen3", flags).succeeds();
    let lora =
        "--output_dir adapter --use_peft --lora_target_modules all-linear --lora_modules_to_save lm_head";
    sandbox.sft("llama", flags).words(lora).succeeds();
    for (model, flags) in [("out", ""), ("out/checkpoint-80", "--bf16"), ("adapter", "")] {
        for (question, answer) in CHATS {
            let printed = generate(&sandbox, Path::new(model), question, flags).succeeds();
            assert_eq!(printed.stdout, format!(" {answer}\n"), "{model}");
            assert!(
                printed.stderr.lines().count() == 1 && printed.stderr.contains("tokens a second"),
                "{model}"
            );
        }
    }
    let printed = generate(&sandbox, Path::new("out"), "loss", "--prompt river").succeeds();
    assert_eq!(printed.stdout, "==> prompt 1 <==\n 数据 🙂\n\n==> prompt 2 <==\n green stone\n");
    let prompt_length = |flags| {
        completion(&sandbox, Path::new("out"), "river", flags)["prompt_tokens"].as_array().unwrap().len()
    };
    assert!(
        prompt_length("--raw") < prompt_length("") && prompt_length("") < prompt_length("--system stone")
    );
}

#[test]
fn a_model_is_prompted_as_it_was_trained() {
    let sandbox = Sandbox::new();
    sandbox.write("template.jinja", TEMPLATE);
    let prompt = |model: &str, flags: &str| {
        completion(&sandbox, Path::new(model), "river", &format!("--max_new_tokens 1 {flags}"))["prompt_tokens"].clone()
    };
    let tune = |row: Value, output: &str, flags: &str| {
        sandbox.write("rows.jsonl", row.to_string());
        sandbox
            .sft("llama", &format!("--dataset_name rows.jsonl --max_steps 1 --output_dir {output} {flags}"))
            .succeeds();
    };
    let pair = json!({"prompt": "river", "completion": " stone"});
    tune(pair.clone(), "raw", "--chat_template_path template.jinja");
    tune(pair, "adapter", "--chat_template_path template.jinja --use_peft");
    sandbox.shardtune("merge").words("adapter --output_dir merged").succeeds();
    let (raw, chat) = (prompt("raw", "--raw"), prompt("raw", "--chat"));
    assert_ne!(raw, chat);
    for model in ["raw", "raw/checkpoint-1", "adapter", "merged"] {
        assert_eq!(prompt(model, ""), raw, "{model}");
    }

    tune(json!({"instruction": "river", "output": "stone"}), "chats", "--model_name_or_path raw");
    assert_eq!(prompt("chats", ""), chat);
    let eos = sandbox.json("raw/tokenizer_config.json")["eos_token"].as_str().unwrap().to_owned();
    let rendered = json!({"prompt": format!("u: river{eos}a:"), "completion": " stone"});
    tune(rendered, "rendered", "--chat_template_path template.jinja");
    assert_eq!(prompt("rendered", ""), chat);

    tune(json!({"instruction": "river", "input": "7", "output": "stone"}), "alpaca", "--max_length None");
    let planned = sandbox
        .shardtune("plan --json")
        .on_case("llama")
        .words("--dataset_name rows.jsonl")
        .succeeds()
        .stdout;
    let row = &serde_json::from_str::<Value>(&planned).unwrap()["train"]["rows"][0];
    let untrained = row["labels"].as_array().unwrap().iter().take_while(|&label| label == -100).count();
    let trained = json!(row["input_ids"].as_array().unwrap()[..untrained]);
    for model in [sandbox.path("alpaca"), fixture("llama").join("model")] {
        let printed =
            sandbox.shardtune("generate --prompt_file rows.jsonl --max_new_tokens 0 --json").argument(model);
        assert_eq!(
            serde_json::from_str::<Value>(&printed.succeeds().stdout).unwrap()["prompt_tokens"],
            trained
        );
    }
}

#[test]
fn samples_depend_on_the_seed_alone() {
    let (sandbox, model) = (Sandbox::new(), fixture("llama").join("model"));
    let sample = |flags| completion(&sandbox, &model, "the river", &format!("--max_new_tokens 12 {flags}"));
    assert_eq!(sample("--top_p 0.9 --seed 1"), sample("--top-p 0.9 --seed 1 --temperature 1"));
    assert_ne!(sample("--top_p 0.9 --seed 1"), sample("--top_p 0.9 --seed 2"));
    assert_eq!(sample("--top_k 1"), sample(""));
}

#[test]
fn a_prompt_gets_the_same_answer_alone_and_in_any_batch() {
    let sandbox = Sandbox::new();
    let prompts = ["river", "7", "greenstone42", "loss"];
    for (family, flags) in [("qwen3_5", "--max_new_tokens 6"), ("gemma2", "--max_new_tokens 6 --top_p 0.9")] {
        let model = fixture(family).join("model");
        let alone = prompts.map(|prompt| completion(&sandbox, &model, prompt, flags));
        // These are more than one batch takes.
        let more: String = (1..66).map(|index| format!(" --prompt {}", prompts[index % 4])).collect();
        let printed =
            generate(&sandbox, &model, prompts[0], &format!("{flags} --json{more}")).succeeds().stdout;
        let batched: Vec<Value> = printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(batched, Vec::from_iter(alone.into_iter().cycle().take(66)), "{family}");
    }
}

#[test]
fn generation_stops_at_the_last_learned_position() {
    let (sandbox, model) = (Sandbox::new(), fixture("gpt2").join("model"));
    let got = completion(&sandbox, &model, &"7".repeat(126), "");
    assert_eq!((got["tokens"].as_array().unwrap().len(), &got["ending"]), (2, &json!("last_position")));
    generate(&sandbox, &model, &"7".repeat(128), "").run().failed(1, "the model only 128 positions");
}

#[test]
fn a_request_that_cannot_be_met_is_refused_by_name() {
    let (sandbox, model) = (Sandbox::new(), fixture("qwen2").join("model"));
    for (prompt, flags, message) in [
        ("", "", "the prompt has no tokens"),
        ("", "--prompt a", "prompt 1: the prompt has no tokens"),
        ("a", "--system b", "a system message needs a chat template"),
        ("a", "--chat", "--chat needs a chat template"),
        ("a", "--model_name_or_path other", "takes no --model_name_or_path"),
        ("a", "--max_new_tokens 18446744073709551615", "fewer --max_new_tokens"),
        ("a", "--device cuda", "needs an NVIDIA GPU"),
    ] {
        generate(&sandbox, &model, prompt, flags).run().failed(1, message);
    }
    for (flags, message) in
        [("--temperature NaN", "0 or more"), ("--top_p 0", "above 0"), ("--prompt_file -", "cannot be used")]
    {
        generate(&sandbox, &model, "a", flags).run().failed(2, message);
    }
    sandbox.shardtune("generate").argument(&model).run().failed(1, "standard input has no prompts");
}

#[test]
fn a_stopped_run_is_its_newest_checkpoint() {
    let sandbox = Sandbox::with_bases();
    sandbox.tune("--use_peft --max_steps 10 --save_steps 9 --learning_rate 0.1").succeeds();
    for name in ["checkpoint-9", "checkpoint-10"] {
        sandbox.copy_in(&sandbox.path("out").join(name), &format!("stopped/{name}"));
    }
    sandbox.write("stopped/checkpoint-11/notes.txt", "not ours");
    let note = "using its newest checkpoint, stopped/checkpoint-10\n";
    let answer = |model: &str| generate(&sandbox, Path::new(model), "river", "--max_new_tokens 8").succeeds();
    let (stopped, finished) = (answer("stopped"), answer("out"));
    assert!(stopped.stderr.contains(note) && !finished.stderr.contains("checkpoint"), "{stopped:?}");
    assert_eq!(stopped.stdout, finished.stdout);
    assert!(sandbox.shardtune("merge stopped --output_dir merged").succeeds().stderr.contains(note));
}

#[test]
fn a_tool_call_is_shown_with_its_special_tokens() {
    let sandbox = Sandbox::new();
    let template = "{% for tool in tools or [] %}{{ tool.name }}{% endfor %}".to_owned() + TEMPLATE;
    sandbox.write("template.jinja", template);
    let row = |tool: &str| {
        let turns = json!([{"role": "user", "content": "river"}, {"role": "assistant", "content": format!("<call>{tool}")}]);
        format!("{}\n", json!({"messages": turns, "tools": [{"name": tool}]}))
    };
    sandbox.write("chats.jsonl", row("stone") + &row("7"));
    let flags = "--dataset_name chats.jsonl --chat_template_path template.jinja --additional_special_tokens <call> \
                 --max_steps 80 --learning_rate 0.01";
    sandbox.sft("qwen3", flags).succeeds();
    let printed = sandbox.shardtune("generate out --prompt_file chats.jsonl").succeeds().stdout;
    assert_eq!(printed, "==> prompt 1 <==\n <call>stone\n\n==> prompt 2 <==\n <call>7\n");

    sandbox.write("tools.json", r#"[{"name": "7"}]"#);
    sandbox.write("prompts", "river\r\n");
    let piped = sandbox
        .shardtune("generate out --tools tools.json")
        .stdin(File::open(sandbox.path("prompts")).unwrap());
    assert_eq!(piped.succeeds().stdout, " <call>7\n");
}
