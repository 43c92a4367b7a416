//! Finds the assistant's text in a template that has no `{% generation %}` blocks.
//!
//! It is what the loop over the messages writes for an assistant message, less the cue that asks the model for one.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde_json::Map;

use super::Rendered;
use super::compiled::{Compiled, explain};
use super::markers::{Marked, Marks};
use super::probe::{INSTRUCTION, RESULT, TURNS};
use super::source::Source;
use super::turn::{self, Cue};
use crate::chat::message::{Chat, Message, is_reply, is_result};

/// Qwen3's templates drop the reasoning of earlier turns under these conditions. Every turn that is trained
/// must look as the model would write it, so with assistant-only loss they always hold, as in TRL.
const REASONING_CONDITIONS: [&str; 2] =
    ["if loop.index0 > ns.last_query_index ", "if loop.last or (not loop.last and reasoning_content) "];
/// The same for Qwen3.5 and DeepSeek-R1, whose cue opens a reasoning block that their turns then lack.
const REASONING_EDITS: [(&str, &str); 2] = [
    ("loop.index0 > ns.last_query_index", "true"),
    ("{% if '</think>' in content %}{% set content = content.split('</think>')[-1] %}{% endif %}", ""),
];

const UNENDED: &str = "the template writes nothing that ends the assistant's turn";

fn with_messages(chat: &Chat, messages: Vec<Message>) -> Chat {
    Chat { messages, tools: chat.tools.clone(), arguments: chat.arguments.clone() }
}

/// What is known of a template's turns.
pub(super) struct Inference {
    marks: Marks,
    cue: Cue,
    /// Set if a turn has no ending of its own, as in GLM: the model stops by writing the next speaker's token.
    users_token: Option<String>,
    writes_results_in_turn: bool,
}

impl Inference {
    /// Compiles `text` with marks, and tries the result on conversations whose answer is known.
    pub(super) fn new(template: &mut Compiled, text: &str) -> Result<Self> {
        let mut text = text.to_owned();
        if REASONING_CONDITIONS.iter().all(|condition| text.contains(condition)) {
            text =
                REASONING_CONDITIONS.iter().fold(text, |text, condition| text.replace(condition, "if true "));
        }
        let inference = Self::with_either_marks(template, &text)?;
        let Rendered { text: probed, assistant } =
            inference.render(template, &template.needs.chat(TURNS.len()))?;
        if assistant.iter().flatten().all(|reply| inference.cue.ends(&probed[..reply.start])) {
            return Ok(inference);
        }
        let text = REASONING_EDITS.iter().fold(text, |text, (old, new)| text.replace(old, new));
        Self::with_either_marks(template, &text)
    }

    fn with_either_marks(template: &mut Compiled, text: &str) -> Result<Self> {
        let source = Source::new(text).map_err(explain)?;
        Self::with(template, &source, Marks::Turns)
            .or_else(|_| Self::with(template, &source, Marks::CapturedTurns))
    }

    fn with(template: &mut Compiled, source: &Source, marks: Marks) -> Result<Self> {
        template.load(source, marks)?;
        let cue = usual_cue(template, &Map::new())?;
        let writes_results_in_turn = turn::RESULT_TAGS.iter().all(|tag| source.text.contains(tag));
        let mut inference = Self { marks, cue, users_token: None, writes_results_in_turn };

        let mut chat = template.needs.chat(TURNS.len());
        let Rendered { text, assistant } = inference.render(template, &chat)?;
        let first = assistant.into_iter().flatten().next().unwrap_or_default();
        if text[first.clone()].trim_end().ends_with(TURNS[1]) {
            inference.users_token = turn::leading_token(&text[first.end..]).map(str::to_owned);
        }
        inference.check(template, &chat)?;
        chat.messages.insert(0, template.needs.message("system", INSTRUCTION));
        // A template may have no place for a system message.
        if inference.render(template, &chat).is_ok() {
            inference.check(template, &chat)?;
        }
        Ok(inference)
    }

    fn check(&self, template: &Compiled, probe: &Chat) -> Result<()> {
        let Rendered { text, assistant } = self.render(template, probe)?;
        for (span, reply) in assistant.into_iter().flatten().zip([TURNS[1], TURNS[3]]) {
            let mut contents = TURNS.iter().chain(&[INSTRUCTION]);
            let holds_only_reply =
                contents.all(|&content| text[span.clone()].contains(content) == (content == reply));
            ensure!(holds_only_reply, "the template does not write each message in its own turn of its loop");
            ensure!(!text[span].trim_end().ends_with(reply), "{UNENDED}");
        }
        Ok(())
    }

    pub(super) fn render(&self, template: &Compiled, chat: &Chat) -> Result<Rendered> {
        let Marked { mut text, spans: mut turns, mut tool_turns, .. } = self.turns(template, chat)?;
        let replies: Vec<usize> =
            (0..chat.messages.len()).filter(|&index| is_reply(&chat.messages[index])).collect();
        ensure!(
            turns.len() == replies.len(),
            "the template writes {} turns for {} assistant messages",
            turns.len(),
            replies.len()
        );
        // Phi's templates close the conversation with EOS after the loop.
        if let Some(last) = turns.last_mut().filter(|last| Some(&text[last.end..]) == template.eos.as_deref())
        {
            last.end = text.len();
        }
        self.drop_cues(template, chat, &text, turns.iter_mut().zip(&replies))?;
        let mut spans = Vec::with_capacity(turns.len());
        for (mut span, index) in turns.into_iter().zip(replies) {
            if self.users_token.is_some() {
                span.end = self.end_by_next_speaker(template, chat, index, &mut text, span.end)?;
            }
            let is_answered = chat.messages.get(index + 1).is_some_and(is_result)
                || chat.messages[index].contains_key("tool_responses");
            match (self.writes_results_in_turn && is_answered).then(|| turn::results(&text, &span)).flatten()
            {
                Some(results) => {
                    tool_turns += 1;
                    spans.push(span.start..results.start);
                    spans.extend(Some(results.end..span.end).filter(|rest| !rest.is_empty()));
                }
                None => spans.push(span),
            }
        }
        // A tool's results may share a turn, but without any they may be part of the assistant's.
        let runs =
            chat.messages.chunk_by(|a, b| is_result(a) == is_result(b)).filter(|run| is_result(&run[0]));
        ensure!(
            tool_turns >= runs.count() || self.keeps_results_apart(template, chat),
            "the template gives a tool's result no turn of its own"
        );
        Ok(Rendered { text, assistant: Some(spans) })
    }

    /// Whether known texts, put in place of the chat's results, stay out of the assistant's turns. DeepSeek-V4's
    /// template makes users' messages of them.
    fn keeps_results_apart(&self, template: &Compiled, chat: &Chat) -> bool {
        let mut messages = chat.messages.clone();
        for result in messages.iter_mut().filter(|message| is_result(message)) {
            result.extend(template.needs.message("tool", RESULT).remove_entry("content"));
        }
        let marked = self.turns(template, &with_messages(chat, messages));
        marked.is_ok_and(|Marked { text, spans, .. }| {
            spans.into_iter().all(|turn| !text[turn].contains(RESULT))
        })
    }

    /// The rendering, with each stretch that a loop wrote for an assistant message.
    fn turns(&self, template: &Compiled, chat: &Chat) -> Result<Marked> {
        let mut marked = template.marked(chat, chat.messages.len(), false)?;
        if self.marks == Marks::CapturedTurns {
            let text = template.plain(chat, chat.messages.len(), false)?;
            ensure!(marked.text == text, "the template reworks what its loop over the messages writes");
        }
        marked.spans.retain(|turn| !marked.text[turn.clone()].trim().is_empty());
        Ok(marked)
    }

    /// Moves the start of each turn, given with the index of its message, past its cue.
    fn drop_cues<'a>(
        &self,
        template: &Compiled,
        chat: &Chat,
        text: &str,
        turns: impl Iterator<Item = (&'a mut Range<usize>, &'a usize)>,
    ) -> Result<()> {
        let usual =
            if chat.arguments.is_empty() { &self.cue } else { &usual_cue(template, &chat.arguments)? };
        // The cue may depend on what went before: DeepSeek's is another after a tool's result. It is asked for
        // once for each kind of message, so that time stays linear in the length of the chat.
        let mut cues_after = HashMap::new();
        for (turn, &index) in turns {
            let previous = chat.messages[..index].last();
            let follows_result = previous.is_some_and(is_result);
            let mut start = usual.reply_start(text, turn);
            if previous.is_some() && (start.is_none() || follows_result && usual.text.is_empty()) {
                let kind = (follows_result, previous.is_some_and(is_reply));
                let cues = cues_after.entry(kind).or_insert_with(|| cues(template, chat, index).ok());
                start = cues.iter().flatten().find_map(|cue| cue.reply_start(text, turn)).or(start);
            }
            turn.start = start.with_context(|| {
                format!(
                    "an assistant turn does not begin with the template's generation prompt, {:?}",
                    usual.text
                )
            })?;
        }
        Ok(())
    }

    /// Where the reply at `index` ends with the next speaker's token. After a last reply it is added, as in TRL.
    fn end_by_next_speaker(
        &self,
        template: &Compiled,
        chat: &Chat,
        index: usize,
        text: &mut String,
        end: usize,
    ) -> Result<usize> {
        match chat.messages.get(index + 1) {
            Some(next) if is_reply(next) => return Ok(end),
            None if text[end..].trim().is_empty() => {
                text.truncate(end);
                text.push_str(&self.closing_token(template, chat).context(UNENDED)?);
            }
            _ => {}
        }
        Ok(end + turn::leading_token(&text[end..]).context(UNENDED)?.len())
    }

    /// The token of whoever would speak after the chat's last message: a tool if that calls one, or else the user.
    fn closing_token(&self, template: &Compiled, chat: &Chat) -> Option<String> {
        let calls = chat.messages.last()?.get("tool_calls").and_then(|calls| calls.as_array());
        if calls.is_none_or(Vec::is_empty) {
            return self.users_token.clone();
        }
        let messages = [&chat.messages[..], &[template.needs.message("tool", RESULT)]].concat();
        let marked = self.turns(template, &with_messages(chat, messages)).ok()?;
        turn::leading_token(&marked.text[marked.spans.last()?.end..]).map(str::to_owned)
    }
}

/// The cue after a user's message, under these arguments.
fn usual_cue(template: &Compiled, arguments: &Map<String, serde_json::Value>) -> Result<Cue> {
    let [cue, _] = cues(template, &Chat { arguments: arguments.clone(), ..template.needs.chat(1) }, 1)?;
    Ok(cue)
}

/// What `add_generation_prompt` appends to the first `messages` of a chat, and the same with all that is written
/// between the loop and that.
fn cues(template: &Compiled, chat: &Chat, messages: usize) -> Result<[Cue; 2]> {
    let mut chat = with_messages(chat, chat.messages[..messages].to_vec());
    chat.arguments.shift_remove("add_generation_prompt");
    let without = template.plain(&chat, messages, false)?;
    let Marked { text: with, last_mark, .. } = template.marked(&chat, messages, true)?;
    let shared = with.chars().zip(without.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8());
    // The cue may be written inside the loop, or after it in place of an ending that begins like it.
    let start = if with.starts_with(&without) && with != without { without.len() } else { last_mark };
    let start = start.min(shared.sum());
    Ok([start, start.min(last_mark)].map(|start| Cue::new(&with, start)))
}
