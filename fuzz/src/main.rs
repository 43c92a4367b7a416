//! Feeds a reader with libFuzzer's bytes. Any error is a right answer; a panic, a hang or a large allocation is not.
//!
//! `SHARDTUNE_FUZZ` names the target. An input is a file's name, a line feed and its content, so that real
//! files can be seeds. It takes the place of that file in a small job that is otherwise valid.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs};

use comm::{Identity, Secret, Verifier};
use serde_json::{Map, json};

static TARGET: LazyLock<String> =
    LazyLock::new(|| env::var("SHARDTUNE_FUZZ").expect("run this with `cargo xtask fuzz`"));

const JOB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../crates/shardtune/tests/fixtures/format-1");
const FLAGS: &str = "--model_name_or_path model --dataset_name train.jsonl --output_dir out --device cpu \
    --per_device_train_batch_size 2 --bf16 false --max_steps 3 --logging_steps 1 --save_strategy no \
    --max_memory 1GB --num_cpu_threads_per_process 1 --dataset_num_proc 1";
const TEMPLATE: &str =
    "{% for m in messages %}{{ m.role }} {{ m.content }} {{ m.tool_calls | tojson }}</s>{% endfor %}";
const CHAT: &str = r#"{"tools": [{"name": "tide"}], "messages": [{"role": "user", "content": "é 1"}, {"role": "assistant", "thinking": "hm", "tool_calls": [{"name": "tide", "arguments": {"at": 1.5}}]}, {"role": "tool", "content": [1]}, {"role": "assistant", "content": "in"}]}"#;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(end) = input.iter().position(|&byte| byte == b'\n') else { return };
    let (Ok(name), content) = (str::from_utf8(&input[..end]), &input[end + 1..]) else { return };
    if *TARGET == "rendezvous" {
        return rendezvous(content);
    }
    let folder = tempfile::tempdir().unwrap();
    env::set_current_dir(&folder).unwrap();
    match TARGET.as_str() {
        "checkpoint" => checkpoint(name, content),
        "deepspeed" => deepspeed(content),
        "files" => data_files(name, content),
        "flags" => flags(name, content),
        "folder" => output_folder(name, content),
        "journal" => journal(content),
        "model" => model(name, content),
        "prompts" => prompts(name, content),
        "quantized" => quantized(name, content),
        "rows" => rows(name, content),
        "template" => template(name, content),
        other => panic!("there is no target {other}"),
    }
});

/// The checksums are recomputed, since whoever crafts a checkpoint can do the same.
fn checkpoint(name: &str, content: &[u8]) {
    write_job_inputs();
    let mut checksums = Map::new();
    copy_model("saved");
    for file in fs::read_dir("saved").unwrap().map(|file| file.unwrap().file_name().into_string().unwrap()) {
        let path = Path::new("saved").join(&file);
        if file == name {
            fs::write(&path, content).unwrap();
        }
        let bytes = fs::read(path).unwrap();
        checksums.insert(file, json!({"bytes": bytes.len(), "crc32": crc32fast::hash(&bytes)}));
    }
    if name != "checksums.json" {
        checksums.remove("checksums.json");
        fs::write("saved/checksums.json", json!(checksums).to_string()).unwrap();
    }
    train("--resume_from_checkpoint saved");
}

fn deepspeed(content: &[u8]) {
    fs::write("zero.json", content).unwrap();
    let flags = if content.len().is_multiple_of(2) { "" } else { FLAGS };
    let line = format!("--model_name_or_path m --dataset_name d --deepspeed zero.json {flags}");
    if let Ok(options) = shardtune::options_of(&line.split_whitespace().collect::<Vec<_>>()) {
        _ = options.check_batch_size(2);
        options.schedule.lr(2, 3);
    }
}

/// Here the first line is a command line, which may name the content as `file`.
fn flags(line: &str, content: &[u8]) {
    // No path may lead out of the folder.
    if !line.contains('/') && !content.contains(&b'/') {
        fs::write("file", content).unwrap();
        _ = shardtune::options_of(&line.split(' ').collect::<Vec<_>>());
    }
}

/// Fuzzes the records by which a job moves and deletes files. Whatever they say, the starting model must stay.
fn output_folder(name: &str, content: &[u8]) {
    let records = [
        "shardtune_export.json",
        ".export.whole/shardtune_export.json",
        "previous-1/.moving.json",
        "previous-1/.overwritten.json",
    ];
    if !records.contains(&name) {
        return;
    }
    write_job_inputs();
    copy_model("out");
    let path = Path::new("out").join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
    let files = || fs::read_dir("model").unwrap().count();
    let before = files();
    train(["", "--overwrite_output_dir", "--resume_from_checkpoint true"][content.len() % 3]);
    assert_eq!(files(), before);
}

fn journal(content: &[u8]) {
    fs::write("events.jsonl", content).unwrap();
    _ = report::write_page(&[".".into()], Some("page.html".as_ref()));
}

/// The tokenizer's own file is left alone: its reader is the `tokenizers` crate.
fn model(name: &str, content: &[u8]) {
    let files = ["config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"];
    let weights = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"];
    if files.contains(&name) || weights.contains(&name) {
        write_job_inputs();
        if weights.contains(&name) {
            fs::rename("model/model.safetensors", "model/shard.safetensors").unwrap();
        }
        fs::write(Path::new("model").join(name), content).unwrap();
        train("");
    }
}

/// The content is read as prompts and as tools. A name with no extension leaves the format to be detected.
fn prompts(name: &str, content: &[u8]) {
    if !["rows", "rows.jsonl", "rows.json", "rows.csv", "rows.txt"].contains(&name) {
        return;
    }
    copy_model("model");
    fs::write("model/chat_template.jinja", TEMPLATE).unwrap();
    fs::write(name, content).unwrap();
    let tokenizer =
        hub::Tokenizer::load(&hub::ModelFiles::find("model", None, hub::Need::Metadata).unwrap()).unwrap();
    let tools = data::read_tools(name.as_ref()).unwrap_or_default();
    let mut prompts = data::read_prompts(name.as_ref()).unwrap_or_default();
    prompts.push(data::Prompt::text("in").with_defaults(None, &tools));
    prompts.iter().for_each(|prompt| drop(prompt.shown()));
    let limits = data::ModelLimits { vocab_size: usize::MAX, max_positions: None };
    _ = data::PromptTokenizer::new(&tokenizer, limits, false).unwrap().tokenize(&prompts);
}

/// Here the first line is the model's `quantization_config`. Each tensor is read in two parts, as by two ranks.
fn quantized(config: &str, content: &[u8]) {
    fs::write("config.json", format!(r#"{{"model_type": "opt", "quantization_config": {config}}}"#)).unwrap();
    fs::write("model.safetensors", content).unwrap();
    let found = hub::ModelFiles::find(".", None, hub::Need::Weights);
    let Ok(weights) = found.and_then(|files| hub::Weights::open(&files)) else { return };
    for name in weights.names() {
        let mut values = vec![0.0; weights.shape(name).unwrap().iter().product()];
        let third = values.len() / 3;
        let (first, second) = values.split_at_mut(third);
        _ = weights.read(name, 0, first).and_then(|()| weights.read(name, third, second));
        if let Some(format) = weights.format(name, false).or(weights.format(name, true)) {
            _ = weights.read_quantized(
                name,
                format,
                0..values.len(),
                &mut vec![0; format.bytes(values.len())],
            );
        }
    }
}

/// The bytes are all that an unknown client sends. They cannot prove a secret that is drawn afterwards.
fn rendezvous(mut bytes: &[u8]) {
    let mut verifier = Verifier::new(&Secret::random(), None);
    while let Ok(Some((message, length))) = comm::wire::parse(bytes, 1 << 16) {
        assert!(comm::wire::parse(&bytes[..length - 1], 1 << 16).unwrap().is_none());
        _ = verifier.handle(&message);
        assert!(!verifier.is_authenticated());
        bytes = &bytes[length..];
    }
}

/// The rows are read for `sft`, and for `dpo` or `kto`. The length of the content chooses the flags.
fn rows(name: &str, content: &[u8]) {
    if !["rows.jsonl", "rows.json", "rows.csv", "rows.tsv", "rows.txt"].contains(&name) {
        return;
    }
    write_job_inputs();
    fs::write(name, content).unwrap();
    fs::write("model/chat_template.jinja", TEMPLATE).unwrap();
    let more = [
        "--max_length None",
        "--assistant_only_loss",
        "--max_length 8 --packing",
        "--max_length 8 --packing --packing_strategy bfd_split",
        "--max_length 8 --packing --packing_strategy wrapped",
        "--max_length 4 --truncation_mode keep_end",
        "--prompt_template {{prompt}} --completion_template {{completion}}",
    ];
    plan(&options(&format!("--dataset_name {name} {}", more[content.len() % more.len()])));
    let limits = ["--max_length None", "--max_length 8", "--max_prompt_length 2 --max_completion_length 3"];
    let limit = limits[content.len() % limits.len()];
    let preference = [
        ("dpo", ""),
        ("dpo", "--truncation_mode keep_end"),
        ("kto", ""),
        ("kto", "--dataset_streaming"),
        ("kto", "--test_split_size 0.5 --eval_strategy epoch"),
    ];
    let (command, more) = preference[content.len() % preference.len()];
    plan(&options_for(command, &format!("--dataset_name {name} {limit} {more}")));
}

/// Fuzzes a data set's card or `state.json` beside rows that it may name, or else one file in a binary format.
fn data_files(name: &str, content: &[u8]) {
    let describes_rows = ["README.md", "state.json"].contains(&name);
    let formats = ["arrow", "parquet", "zip", "tar", "txt.xz", "txt.bz2", "txt.lz4"];
    if !describes_rows && !name.strip_prefix("rows.").is_some_and(|format| formats.contains(&format)) {
        return;
    }
    write_job_inputs();
    fs::create_dir("data").unwrap();
    fs::write(Path::new("data").join(name), content).unwrap();
    if describes_rows {
        fs::write("data/train.csv", "id,text\n1,the tide\n2,\"boats\nwait\"\n").unwrap();
        fs::write("data/test.json", r#"{"rows": [{"text": "the tide"}]}"#).unwrap();
    }
    plan(&options(if name == "rows.tar" {
        "--dataset_name data --dataset_text_field txt"
    } else {
        "--dataset_name data"
    }));
}

/// Fuzzes a chat template or a row template, on a chat that has tools, thinking and a tool's reply.
fn template(name: &str, content: &[u8]) {
    let Ok(source) = str::from_utf8(content) else { return };
    write_job_inputs();
    fs::write("chat.jsonl", CHAT).unwrap();
    let mut options = options("--dataset_name chat.jsonl --allow_lost_content");
    options.data.assistant_only_loss = content.len().is_multiple_of(2);
    fs::write("model/chat_template.jinja", if name == "row" { TEMPLATE } else { source }).unwrap();
    if name == "row" {
        options.data.prompt_template = Some(source.to_owned());
        options.data.completion_template = Some(source.to_owned());
    }
    plan(&options);
}

fn plan(options: &config::Options) {
    _ = train::preview(options, (None, 1), train::Elsewhere { card: None, rank_memory: None }, 3)
        .map(|preview| preview.render(Default::default()));
}

fn write_job_inputs() {
    copy_model("model");
    copy(&Path::new(JOB).join("train.jsonl"), "train.jsonl".as_ref());
}

fn copy_model(to: &str) {
    fs::create_dir(to).unwrap();
    for file in fs::read_dir(Path::new(JOB).join("out/checkpoint-2")).unwrap().map(Result::unwrap) {
        copy(&file.path(), &Path::new(to).join(file.file_name()));
    }
}

/// libFuzzer's timer would interrupt `fs::copy`.
fn copy(from: &Path, to: &Path) {
    fs::write(to, fs::read(from).unwrap()).unwrap();
}

fn options(more: &str) -> config::Options {
    options_for("sft", more)
}

fn options_for(command: &str, more: &str) -> config::Options {
    let line = format!("{command} {FLAGS} {more}");
    let words: Vec<_> = line.split_whitespace().collect();
    let mut options = shardtune::options_of(&words).unwrap();
    options.data.cache_dir = Some("cache".into());
    options
}

fn train(more: &str) {
    _ = train::run(&options(more), &Identity::single_rank(), &|_| {});
}
