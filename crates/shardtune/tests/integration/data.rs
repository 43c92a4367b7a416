//! Data from the file to the weights, the evaluation and the export.

use std::fs;

use serde_json::{Value, json};

use crate::common::{Sandbox, fixture};

const TEXTS: [&str; 3] = ["green stone, 42", "the café; don't", "a \"layer\" of 数据"];

fn lines(rows: impl IntoIterator<Item = Value>) -> String {
    rows.into_iter().map(|row| format!("{row}\n")).collect()
}

/// Returns the log entry of an evaluation of the untrained model.
fn evaluation(sandbox: &Sandbox, family: &str, out: &str, flags: &str) -> Value {
    let once = "--max_steps 1 --bf16 false --eval_on_start --eval_strategy epoch --save_strategy no";
    sandbox.sft(family, once).flag("output_dir", out).words(flags).succeeds();
    sandbox.json(&format!("{out}/trainer_state.json"))["log_history"][0].take()
}

#[test]
fn every_kind_of_file_trains_to_the_same_weights() {
    let sandbox = Sandbox::new();
    let rows = TEXTS.map(|text| json!({"text": text}));
    let quoted = TEXTS.map(|text| format!("\"{}\"", text.replace('"', "\"\"")));
    let spreadsheet =
        format!("\u{feff}My rows\r\n\r\nId;Text\r\n1;{}\r\nx;{}\r\n;{}", quoted[0], quoted[1], quoted[2]);
    sandbox.write("clean.jsonl", lines(rows.clone()));
    sandbox.write("array.json", format!("{:#}", json!(rows)));
    sandbox.write("SAVED.CSV", spreadsheet.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>());
    sandbox.write("rows.tsv", format!("text\tid\n{}\t1\n", TEXTS.join("\t1\n")));
    sandbox.write("folder/train.txt", TEXTS.join("\r\n\r\n"));
    for name in ["texts.parquet", "texts.jsonl.gz", "texts.csv.zst"] {
        sandbox.write(name, fs::read(fixture("data").join(name)).unwrap());
    }
    let weights = |name: &str| {
        let flags = format!("--dataset_name {name} --output_dir {name}.out --per_device_train_batch_size 2");
        sandbox.sft("llama", &flags).words("--max_steps 2 --save_strategy no").succeeds();
        fs::read(sandbox.path(&format!("{name}.out/model.safetensors"))).unwrap()
    };
    let clean = weights("clean.jsonl");
    for name in "array.json SAVED.CSV rows.tsv folder texts.parquet texts.jsonl.gz texts.csv.zst".split(' ') {
        assert!(weights(name) == clean, "{name}");
    }
    sandbox.write("other.txt", TEXTS[1..].join("\n"));
    assert!(weights("other.txt") != clean);
}

/// Only the second document has targets, so the loss is its own.
#[test]
fn a_packed_document_does_not_see_its_neighbour_unless_wrapped() {
    let sandbox = Sandbox::new();
    let trained = json!({"input_ids": [40, 41, 42, 43, 44]});
    sandbox.write("data/train.jsonl", lines([trained.clone()]));
    for family in ["llama", "opt"] {
        let loss = |strategy: &str, neighbour: u32| {
            let untrained = json!({"input_ids": vec![neighbour; 9], "labels": vec![-100; 9]});
            sandbox.write("data/test.jsonl", lines([untrained, trained.clone()]));
            let flags = format!("--dataset_name data --packing --packing_strategy {strategy}");
            let out = format!("{family}-{strategy}-{neighbour}");
            evaluation(&sandbox, family, &out, &flags)["eval_loss"].as_f64().unwrap()
        };
        let packed = loss("bfd", 50);
        assert_eq!(packed, loss("bfd", 60));
        assert_ne!(loss("wrapped", 50), loss("wrapped", 60));
        let alone =
            evaluation(&sandbox, family, family, "--dataset_name data")["eval_loss"].as_f64().unwrap();
        assert!((packed - alone).abs() < 1e-6 * alone, "{packed} and {alone}");
    }
}

#[test]
fn evaluation_counts_each_target_once_on_any_number_of_ranks() {
    let sandbox = Sandbox::new();
    let row = |length: u32| json!({"input_ids": Vec::from_iter((0..length).map(|at| 30 + at * length % 97))});
    for (source, lengths) in [("short", &[2, 3, 5, 8][..]), ("long", &[13, 21, 40])] {
        sandbox.write(&format!("{source}/train.jsonl"), lines([row(4)]));
        sandbox.write(&format!("{source}/test.jsonl"), lines(lengths.iter().copied().map(row)));
    }
    sandbox.write("mixture.yaml", "datasets:\n  - path: ./short\n  - path: ./long\n");
    let losses = [1, 2, 8].map(|ranks| {
        let flags =
            format!("--config mixture.yaml --num_processes {ranks} --per_device_eval_batch_size {ranks}");
        let entry = evaluation(&sandbox, "qwen3", &format!("out{ranks}"), &flags);
        ["eval_loss", "eval_short_loss", "eval_long_loss", "eval_perplexity"]
            .map(|key| entry[key].as_f64().expect(key))
    });
    for [loss, short, long, perplexity] in losses {
        assert!((loss - losses[0][0]).abs() < 1e-6 * loss, "{losses:?}");
        assert!((loss - (14.0 * short + 71.0 * long) / 85.0).abs() < 1e-6 * loss, "{losses:?}");
        assert!((perplexity.ln() - loss).abs() < 1e-6);
    }
}

#[test]
fn the_export_carries_the_template_and_stops_at_its_end_of_turn() {
    let sandbox = Sandbox::new();
    // The turn ends with a token that is not the tokenizer's EOS.
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<unk>\n{% endfor %}\
        {{ 'assistant:' if add_generation_prompt }}";
    sandbox.write("chat.jinja", template);
    let turns = json!([{"from": "human", "value": "green?"}, {"from": "gpt", "value": "stone"}]);
    sandbox.write("chats.jsonl", lines([json!({"conversations": turns})]));
    let flags = "--dataset_name chats.jsonl --chat_template_path chat.jinja --assistant_only_loss";
    let plan = sandbox.shardtune("plan").on_case("llama").words(flags).succeeds().stdout;
    assert!(plan.contains("assistant:⟦ stone<unk>\\n"), "{plan}");

    sandbox.sft("llama", flags).words("--max_steps 1 --save_strategy no").succeeds();
    assert_eq!(fs::read_to_string(sandbox.path("out/chat_template.jinja")).unwrap(), template);
    let added = sandbox.json("out/tokenizer.json")["added_tokens"].take();
    let end = &added.as_array().unwrap().iter().find(|token| token["content"] == "<unk>").unwrap()["id"];
    let stops = sandbox.json("out/generation_config.json")["eos_token_id"].take();
    assert!(stops.as_array().is_some_and(|stops| stops.len() == 2 && stops.contains(end)), "{stops}");
}

#[test]
fn plan_and_sft_give_the_same_warnings() {
    let sandbox = Sandbox::new();
    let rows = [
        json!({"text": "<s>green stone ".repeat(40)}),
        json!({"prompt": "a layer ".repeat(40), "completion": "!"}),
    ];
    sandbox.write("rows.jsonl", lines(rows));
    let flags = "--dataset_name rows.jsonl --max_length 16";
    let plan = sandbox.shardtune("plan --json").on_case("llama").words(flags).succeeds().stdout;
    let warnings = serde_json::from_str::<Value>(&plan).unwrap()["warnings"].take();
    let run = sandbox.sft("llama", flags).words("--max_steps 1 --save_strategy no").succeeds();
    let printed = run.stdout + &run.stderr;
    for (index, start) in
        ["BOS is doubled in 1 row", "No target is left in 1 row", "The end token </s> is never"]
            .iter()
            .enumerate()
    {
        let warning = warnings[index].as_str().unwrap();
        assert!(warning.starts_with(start) && printed.contains(warning), "{warning}\n{printed}");
    }
}

#[test]
fn the_plan_counts_rows_and_packs_separately() {
    let sandbox = Sandbox::new();
    sandbox.write("rows.jsonl", "{\"input_ids\": [5, 6, 7, 8]}\n".repeat(5));
    let flags = "--dataset_name rows.jsonl --packing --max_length 8 --per_device_train_batch_size 2";
    let printed = sandbox.shardtune("plan").on_case("opt").words(flags).succeeds().stdout;
    assert!(
        printed.contains("5 rows in 3 packs, 20 tokens") && printed.contains("with 2 packs in each"),
        "{printed}"
    );
}

#[test]
fn a_stream_trains_as_all_files_in_order_and_resumes_with_more_steps() {
    let sandbox = Sandbox::new();
    let shard = |shard: u32, first: u32| {
        let rows = (0..3).map(|row| json!({"input_ids": [first, 40 + shard, 50 + row]}));
        sandbox.write(&format!("data/train-{shard}.jsonl"), lines(rows));
    };
    (0..4).for_each(|number| shard(number, 30));
    let job = |flags: &str| {
        let common = "--dataset_name data --per_device_train_batch_size 2 --lr_scheduler_type constant";
        sandbox.sft("llama", common).words(flags)
    };
    job("--output_dir whole --max_steps 4 --train_sampling_strategy sequential").succeeds();

    sandbox.write("data/train-3.jsonl", "never read");
    job("--dataset_streaming --max_steps 2").succeeds();
    let resume =
        |steps: u32| job(&format!("--dataset_streaming --resume_from_checkpoint true --max_steps {steps}"));
    shard(0, 31);
    resume(4).run().failed(1, "the training data has changed");
    shard(0, 30);
    resume(4).succeeds();
    let weights = |out: &str| fs::read(sandbox.path(&format!("{out}/model.safetensors"))).unwrap();
    assert!(weights("out") == weights("whole"));
    assert!(
        sandbox.events("out").iter().any(|event| event.to_string().contains("Changed since the checkpoint"))
    );
    resume(3)
        .run()
        .failed(1, "than the run had, so it cannot tell whether they are the same; give --max_steps 4");
}

#[test]
fn the_plan_names_the_files_and_evaluation_may_have_its_own() {
    let sandbox = Sandbox::new();
    sandbox.write("data/rows.jsonl", lines([json!({"text": TEXTS[0]})]));
    sandbox.write("data/LICENSE.txt", "Free.");
    sandbox.write("data/requirements.txt", "trl");
    sandbox.write("held.txt", TEXTS.join("\n"));
    let flags = "--dataset_name data --eval_dataset_name held.txt --eval_strategy epoch";
    let printed = sandbox.shardtune("plan").on_case("llama").words(flags).succeeds().stdout;
    let printed = Vec::from_iter(printed.split_whitespace()).join(" ");
    let (training, evaluation) = printed.split_once("evaluation 3 rows").expect(&printed);
    let files = "source Read 1 file of data: rows.jsonl. Not read, as not data: 2 files (LICENSE.txt, requirements.txt).";
    assert!(training.contains(files), "{printed}");
    assert!(evaluation.contains("Read held.txt."), "{printed}");
    let trained = sandbox.sft("llama", "--dataset_name data").succeeds();
    assert!((trained.stdout + &trained.stderr).contains("2 files (LICENSE.txt, requirements.txt)"));
}
