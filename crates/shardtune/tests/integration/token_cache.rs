//! The cache of tokenized data: damage is repaired, and the size limit keeps what is in use or is not the cache's.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use crate::common::{Sandbox, TestCommand};

const LIMIT: &str = "SHARDTUNE_CACHE_LIMIT";
const FOLDER: &str = ".cache/shardtune/data";
const HASH: &str = "0123456789abcdef0123456789abcdef";

/// Writes the data set `id`, and plans a run on it. All ids of two digits take the same room in the cache.
fn plan(sandbox: &Sandbox, id: u32) -> TestCommand {
    sandbox.write(&format!("{id}.jsonl"), format!("{{\"input_ids\": {:?}}}\n", [id; 40]).repeat(20));
    sandbox.shardtune("plan").on_case("gpt2").flag("dataset_name", format!("{id}.jsonl"))
}

fn cached(sandbox: &Sandbox) -> Vec<String> {
    fs::create_dir_all(sandbox.path(FOLDER)).unwrap();
    sandbox.names(FOLDER).iter().map(|name| format!("{FOLDER}/{name}")).collect()
}

/// Runs `command`, and returns the files of rows and of tokens that it adds.
fn added_by(sandbox: &Sandbox, command: TestCommand) -> [String; 2] {
    let before = cached(sandbox);
    command.succeeds();
    let mut added = cached(sandbox);
    added.retain(|name| !before.contains(name));
    added.sort_by_key(|name| name.ends_with(".tokens"));
    added.try_into().unwrap()
}

fn exists(sandbox: &Sandbox, name: &str) -> bool {
    sandbox.path(name).exists()
}

fn backdate(sandbox: &Sandbox, name: &str, days: u64) {
    let time = SystemTime::now() - Duration::from_secs(days * 24 * 3600);
    File::open(sandbox.path(name)).unwrap().set_modified(time).unwrap();
}

fn size(sandbox: &Sandbox, names: &[String]) -> usize {
    names.iter().map(|name| sandbox.bytes(name).len()).sum()
}

#[test]
fn zeroed_bytes_in_a_file_of_either_pass_do_not_change_the_weights() {
    let sandbox = Sandbox::with_dropout();
    let job = |out: &str| sandbox.job("--max_steps 3 --save_strategy no").flag("output_dir", out);
    let [rows, tokens] = added_by(&sandbox, job("intact"));
    for (out, name) in [("rows", &rows), ("tokens", &tokens)] {
        let mut bytes = sandbox.bytes(name);
        bytes[..2048].fill(0);
        // The tokens are read only when the rows are missing.
        fs::remove_file(sandbox.path(&rows)).unwrap();
        sandbox.write(name, bytes);
        let stderr = job(out).succeeds().stderr;
        assert!(stderr.contains(&format!("{name} is damaged")) && stderr.contains("rebuilt"), "{stderr}");
        sandbox.assert_same_result(out, "intact");
    }
    assert!(!job("again").succeeds().stderr.contains("damaged"));
}

#[test]
fn an_intact_file_under_another_name_is_rebuilt() {
    let sandbox = Sandbox::new();
    let [[ours, _], [theirs, _]] = [40, 41].map(|id| added_by(&sandbox, plan(&sandbox, id)));
    let intact = sandbox.bytes(&ours);
    sandbox.write(&ours, sandbox.bytes(&theirs));
    let stdout = plan(&sandbox, 40).succeeds().stdout;
    assert!(stdout.contains("is damaged"), "{stdout}");
    assert!(sandbox.bytes(&ours) == intact);
}

#[test]
fn the_least_recently_used_files_are_evicted_and_no_more() {
    let sandbox = Sandbox::new();
    let [first, second] = [40, 41].map(|id| added_by(&sandbox, plan(&sandbox, id)));
    for (name, days) in [(&first[0], 9), (&second[0], 8), (&second[1], 7), (&first[1], 6)] {
        backdate(&sandbox, name, days);
    }
    plan(&sandbox, 40).succeeds();
    let limit = 2 * size(&sandbox, &first);
    plan(&sandbox, 42).env(LIMIT, format!("{limit}B")).succeeds();
    assert!(first.iter().all(|name| exists(&sandbox, name)));
    assert!(!second.iter().any(|name| exists(&sandbox, name)));
    assert_eq!(size(&sandbox, &cached(&sandbox)), limit);
}

#[test]
fn files_of_the_older_format_count_and_go_first() {
    let sandbox = Sandbox::new();
    let current = added_by(&sandbox, plan(&sandbox, 40));
    current.iter().for_each(|name| backdate(&sandbox, name, 9));
    let older = ["rows", "tokens"].map(|kind| format!("{FOLDER}/{HASH}.{kind}"));
    older.iter().for_each(|name| sandbox.write(name, b"\0\0\0\0\0\0\0\0stunero1"));
    plan(&sandbox, 41).env(LIMIT, format!("{}B", 2 * size(&sandbox, &current))).succeeds();
    assert!(current.iter().all(|name| exists(&sandbox, name)));
    assert!(!older.iter().any(|name| exists(&sandbox, name)));
}

#[test]
fn only_what_the_cache_made_is_removed() {
    let sandbox = Sandbox::new();
    let own = ["download.partial", "train.rows", "wiki.tokens", "uv.lock", &format!("{HASH}.tokens")];
    let own = own.map(|name| format!("{FOLDER}/{name}"));
    let abandoned = format!("{FOLDER}/.tmpAb12Cd.partial");
    for name in own.iter().chain([&abandoned]) {
        sandbox.write(name, "some bytes that matter");
        backdate(&sandbox, name, 9);
    }
    plan(&sandbox, 40).env(LIMIT, "0").succeeds();
    own.iter().for_each(|name| assert!(exists(&sandbox, name), "{name}"));
    assert!(!exists(&sandbox, &abandoned));
}

#[test]
fn data_larger_than_the_limit_trains_and_is_not_tokenized_again() {
    let sandbox = Sandbox::with_dropout();
    let unused = added_by(&sandbox, plan(&sandbox, 40));
    let job = |flags: &str| {
        sandbox.job("--max_steps 1 --eval_strategy epoch --test_split_size 4").words(flags).env(LIMIT, "1kB")
    };
    job("").succeeds();
    assert!(!unused.iter().any(|name| exists(&sandbox, name)));

    let tokens = cached(&sandbox).into_iter().find(|name| name.ends_with(".tokens")).unwrap();
    fs::hard_link(sandbox.path(&tokens), sandbox.path("link")).unwrap();
    job("--output_dir again").succeeds();
    job("--output_dir shorter --max_length 20").succeeds();
    sandbox.write("link", "the same file");
    assert_eq!(sandbox.bytes(&tokens), b"the same file");
}

/// The job is held up within its second split: no other rank has opened the first split's rows, and the tokens of
/// one source wait for the second pass.
#[test]
fn what_a_starting_job_uses_stays_until_the_job_is_over() {
    let sandbox = Sandbox::with_dropout();
    for (name, id) in [("a/train", 50), ("a/test", 51), ("b/train", 52), ("b/test", 53)] {
        sandbox.write(&format!("{name}.jsonl"), format!("{{\"input_ids\": {:?}}}\n", [id; 9]).repeat(20));
    }
    sandbox.write("both.yaml", "datasets:\n  - path: ./a\n  - path: ./b\n");
    sandbox.write("b.yaml", "datasets:\n  - path: ./b\n");
    let command = |line: &str| sandbox.shardtune(line).words("--model_name_or_path model");
    command("plan --config b.yaml").succeeds();
    let [_, awaited] = added_by(&sandbox, command("plan --config b.yaml --eval_strategy epoch"));
    fs::remove_dir_all(sandbox.path(FOLDER)).unwrap();
    let unused = added_by(&sandbox, plan(&sandbox, 40));
    let lock = File::create(sandbox.path(&awaited).with_extension("lock")).unwrap();
    lock.lock().unwrap();

    let flags =
        "sft --config both.yaml --eval_strategy epoch --num_processes 2 --max_steps 1 --output_dir out";
    let mut job = command(flags).spawn();
    let mut appear = |kind: &str, count: usize, known: &[String]| {
        job.wait_for(kind, || {
            let mut names = cached(&sandbox);
            names.retain(|name| name.ends_with(kind) && !known.contains(name));
            (names.len() == count).then_some(names)
        })
    };
    let (rows, tokens) = (appear(".rows", 1, &unused), appear(".tokens", 3, &unused));
    plan(&sandbox, 41).env(LIMIT, "0").succeeds();
    assert!(!unused.iter().any(|name| exists(&sandbox, name)));
    assert!(exists(&sandbox, &rows[0]));
    // The job is done with the tokens of its first split.
    assert_eq!(tokens.iter().filter(|name| exists(&sandbox, name)).count(), 1);
    drop(lock);
    job.finish().with_status(0);

    plan(&sandbox, 42).env(LIMIT, "0").succeeds();
    assert_eq!(cached(&sandbox).len(), 2);
}

#[test]
fn a_bad_limit_is_refused_by_name() {
    let sandbox = Sandbox::new();
    for value in ["plenty", "50", "-1GB"] {
        let message = format!("{LIMIT} is {value:?}; give a size with its unit");
        plan(&sandbox, 40).env(LIMIT, value).run().failed(1, &message);
    }
}

#[test]
fn a_template_that_prints_the_date_resumes_on_another_day_with_another_cache() {
    let sandbox = Sandbox::with_bases();
    sandbox.write("base/chat_template.jinja", "{{ strftime_now('%A') }} {{ messages[-1].content }}");
    sandbox.write("chats.jsonl", r#"{"messages": [{"role": "assistant", "content": "the tide"}]}"#);
    // These zones are 26 hours apart.
    let job = |zone: &str, flags: &str| {
        let job = sandbox.tune("--dataset_name chats.jsonl --resume_from_checkpoint true").words(flags);
        job.env("TZ", zone).env("SHARDTUNE_CACHE", sandbox.path(zone)).succeeds()
    };
    job("WEST+12", "");
    job("WEST+12", "--output_dir unsaved --save_strategy no");
    job("EAST-14", "--max_steps 3");
    assert!(job("EAST-14", "--output_dir unsaved --save_strategy no").stdout.contains("is complete"));
    job("EAST-14", "--output_dir next-day");
    assert_ne!(sandbox.step_losses("out")[0], sandbox.step_losses("next-day")[0]);
}
