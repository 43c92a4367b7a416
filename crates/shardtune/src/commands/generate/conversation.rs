//! A conversation on a terminal: each line is the user's next message.

use std::io::{self, BufRead, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use data::Prompt;
use infer::{Batches, DeviceWeights, Generator, Progress};
use signal_hook::consts::SIGINT;
use signal_hook::flag;

use super::answers::Printer;
use crate::console;

/// `first_prompt` makes the prompt that opens a conversation with a message.
pub(super) fn hold(
    generator: &Generator,
    printer: &Printer,
    first_prompt: impl Fn(&str) -> Prompt,
) -> Result<()> {
    // What is wrong with the flags shows before the weights are loaded, and before anything is typed.
    let probe = [first_prompt("Hello")];
    generator.plan(&probe)?;
    let is_chat = !generator.prompt_tokenizer()?.is_raw(&probe[0])?;
    let mut conversation = Conversation::new(generator, printer)?;
    console::note(if is_chat {
        "Type a message. Ctrl-C stops a reply, and Ctrl-D ends the conversation."
    } else {
        "Type a text. Each is continued alone, without a chat template. Ctrl-C stops that, and Ctrl-D ends."
    });
    // The last prompt, with its reply.
    let mut history: Option<(Prompt, String)> = None;
    while let Some(message) = read_message()? {
        let next =
            history.as_ref().filter(|_| is_chat).map(|(prompt, reply)| prompt.followed_by(reply, &message));
        match conversation.plan(next, first_prompt(&message)) {
            Ok((prompt, batches)) => history = Some((prompt, conversation.reply(&batches)?)),
            Err(error) => console::warning(&format!("this message is left out: {error:#}")),
        }
    }
    Ok(())
}

struct Conversation<'a> {
    generator: &'a Generator,
    printer: &'a Printer,
    weights: DeviceWeights,
    /// While this is set, Ctrl-C ends the program. Otherwise Ctrl-C sets it, which stops the reply.
    is_idle: Arc<AtomicBool>,
}

impl<'a> Conversation<'a> {
    fn new(generator: &'a Generator, printer: &'a Printer) -> Result<Self> {
        let is_idle = Arc::new(AtomicBool::new(true));
        // The handlers run in this order, so the first sees the flag as it was.
        flag::register_conditional_default(SIGINT, is_idle.clone())?;
        flag::register(SIGINT, is_idle.clone())?;
        Ok(Self { generator, printer, weights: generator.load(console::warning)?, is_idle })
    }

    /// Takes the `next` prompt of the conversation if that is possible, and otherwise its last message `alone`.
    fn plan(&self, next: Option<Prompt>, alone: Prompt) -> Result<(Prompt, Batches)> {
        let plan = |prompt: Prompt| {
            let batches = self.generator.plan(std::slice::from_ref(&prompt))?;
            anyhow::Ok((prompt, batches))
        };
        match next.map(plan) {
            Some(Ok(planned)) => Ok(planned),
            Some(Err(error)) => plan(alone).inspect(|_| {
                console::warning(&format!("the conversation starts anew with this message: {error:#}"));
            }),
            None => plan(alone),
        }
    }

    /// Prints the model's reply. Returns it, as far as it came before any Ctrl-C.
    fn reply(&mut self, batches: &Batches) -> Result<String> {
        let (mut text, mut was_stopped) = (String::new(), false);
        let show = |index, progress: Progress| {
            if let Progress::Text(piece) = progress {
                was_stopped = self.is_idle.load(Relaxed);
                ensure!(!was_stopped, "the reply was stopped");
                text += piece;
            }
            self.printer.show(index, progress)
        };
        self.is_idle.store(false, Relaxed);
        let outcome = self.generator.complete(batches, &mut self.weights, show);
        self.is_idle.store(true, Relaxed);
        if was_stopped {
            to_terminal("\n");
        } else {
            outcome?;
        }
        Ok(text)
    }
}

/// Returns the next line that is not blank, or `None` after Ctrl-D.
fn read_message() -> Result<Option<String>> {
    loop {
        to_terminal("> ");
        let mut line = Vec::new();
        if io::stdin().lock().read_until(b'\n', &mut line).context("cannot read the terminal")? == 0 {
            to_terminal("\n");
            return Ok(None);
        }
        match str::from_utf8(&line) {
            Ok(line) if line.trim().is_empty() => {}
            Ok(line) => return Ok(Some(line.trim_end_matches(['\r', '\n']).to_owned())),
            Err(_) => console::warning("this message is left out: it is not UTF-8 text"),
        }
    }
}

/// Writes to standard error, so that standard output holds only the replies.
fn to_terminal(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}
