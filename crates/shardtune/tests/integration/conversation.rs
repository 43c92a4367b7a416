//! `shardtune generate` on a pseudo-terminal.

use std::fs::File;
use std::io::Write;
use std::os::fd::FromRawFd;
use std::ptr::{null, null_mut};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::common::output::send_signal;
use crate::common::{RunningCommand, Sandbox, fixture};
use crate::generate::TEMPLATE;

const CTRL_D: &str = "\x04";

/// Returns a sandbox with a parity case's model in `model`, with a chat template.
fn with_chat_model(family: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.copy_in(&fixture(family).join("model"), "model");
    sandbox.write("model/chat_template.jinja", TEMPLATE);
    sandbox
}

/// Returns the two ends of a new pseudo-terminal: the one that is typed into, and the one that a program reads.
#[allow(unsafe_code)]
fn open_terminal() -> (File, File) {
    let (mut keyboard, mut terminal) = (0, 0);
    // SAFETY: the other arguments may be null, and on success both descriptors are new and have no other owner.
    unsafe {
        assert_eq!(libc::openpty(&mut keyboard, &mut terminal, null_mut(), null(), null()), 0);
        (File::from_raw_fd(keyboard), File::from_raw_fd(terminal))
    }
}

/// Returns the command, once it waits for the first message, and its keyboard.
fn start(sandbox: &Sandbox, flags: &str) -> (RunningCommand, File) {
    let (keyboard, terminal) = open_terminal();
    let mut command = sandbox.shardtune("generate model").words(flags).stdin(terminal).spawn();
    command.wait_for_output("stderr", "> ");
    (command, keyboard)
}

fn replies(stdout: &str) -> Vec<Value> {
    stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_conversation_keeps_its_history_and_loads_the_weights_once() {
    let (sandbox, flags) = (with_chat_model("llama"), "--json --max_new_tokens 4 --system calm");
    let (command, mut keyboard) = start(&sandbox, flags);
    sandbox.rename("model", "moved");
    write!(keyboard, "river\n\nstone\n{CTRL_D}").unwrap();
    let [first, second] = &replies(&command.finish().with_status(0).stdout)[..] else {
        panic!("not two replies")
    };

    let turns = [("user", "river"), ("assistant", first["text"].as_str().unwrap().trim()), ("user", "stone")];
    let turns = turns.map(|(role, content)| json!({"role": role, "content": content}));
    sandbox.write("chats.json", json!([{"messages": turns[..1]}, {"messages": turns}]).to_string());
    let from_file = sandbox.shardtune("generate moved --prompt_file chats.json").words(flags).succeeds();
    assert_eq!(replies(&from_file.stdout), [first.clone(), second.clone()]);
}

#[test]
fn a_conversation_that_outgrows_the_positions_starts_anew() {
    let sandbox = with_chat_model("gpt2");
    let (command, mut keyboard) = start(&sandbox, "--json --max_new_tokens 2");
    let [fits, too_long] = [70, 130].map(|length| "7".repeat(length));
    write!(keyboard, "{fits}\n{too_long}\n{fits}\n{CTRL_D}").unwrap();
    let output = command.finish().with_status(0);
    let replies = replies(&output.stdout);
    assert_eq!(replies, [replies[0].clone(), replies[0].clone()]);
    let warnings = Vec::from_iter(output.stderr.lines().filter_map(|line| line.split("warning: ").nth(1)));
    assert!(
        matches!(warnings[..], [left_out, anew] if left_out.starts_with("this message is left out")
            && anew.starts_with("the conversation starts anew") && anew.ends_with("only 128 positions")),
        "{warnings:?}"
    );
}

#[test]
fn ctrl_c_stops_a_reply_and_then_the_program() {
    let sandbox = with_chat_model("llama");
    // With no end token, a reply goes on until it is stopped.
    sandbox.write("model/chat_template.jinja", TEMPLATE.replace("{{ eos_token }}", " "));
    sandbox.write("model/generation_config.json", r#"{"eos_token_id": []}"#);
    sandbox.edit_json("model/tokenizer_config.json", |config| config["eos_token"] = "<never>".into());
    let (mut command, mut keyboard) = start(&sandbox, "--max_new_tokens 200000 --temperature 1");
    writeln!(keyboard, "river").unwrap();
    command.wait_for_output("stdout", "e");
    send_signal(command.pid(), Signal::INT);
    command.wait_for_output("stderr", "> \n> ");
    send_signal(command.pid(), Signal::INT);
    let output = command.finish();
    assert!(output.status.is_none() && !output.stderr.contains("error"), "{output:?}");
}
