//! Finds the assistant's text in a template that has no `{% generation %}` blocks.
//!
//! That text is what the loop over the messages writes for an assistant message, without the generation prompt.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde_json::Map;

use super::Rendered;
use super::compiled::{Compiled, explain};
use super::markers::{Marked, Markers};
use super::probe::{RESULT, SYSTEM_TEXT, TURNS};
use super::source::TemplateSource;
use super::turn_parts::{self, GenerationPrompt};
use crate::chat::message::{Chat, Message, is_assistant, is_tool_result};

/// Qwen3's templates keep a turn's reasoning only under these conditions. A trained turn must look as the model
/// would write it, so assistant-only loss makes them always true, as TRL does.
const REASONING_CONDITIONS: [&str; 2] =
    ["if loop.index0 > ns.last_query_index ", "if loop.last or (not loop.last and reasoning_content) "];
/// These edits do the same for Qwen3.5 and DeepSeek-R1. Their generation prompt opens a reasoning block that
/// earlier turns would otherwise lack.
const REASONING_EDITS: [(&str, &str); 2] = [
    ("loop.index0 > ns.last_query_index", "true"),
    ("{% if '</think>' in content %}{% set content = content.split('</think>')[-1] %}{% endif %}", ""),
];

const NO_END_OF_TURN: &str = "the template writes nothing that ends the assistant's turn";

fn with_messages(chat: &Chat, messages: Vec<Message>) -> Chat {
    Chat { messages, tools: chat.tools.clone(), arguments: chat.arguments.clone() }
}

/// What is known of a template's turns.
pub(super) struct SpanInference {
    markers: Markers,
    generation_prompt: GenerationPrompt,
    /// The token that starts a user's turn, if turns have no end token. In GLM the model stops by writing the
    /// next role's token.
    users_token: Option<String>,
    writes_results_in_turn: bool,
}

impl SpanInference {
    /// Compiles `text` with markers, and checks the result on chats whose spans are known.
    pub(super) fn new(template: &mut Compiled, text: &str) -> Result<Self> {
        let mut text = text.to_owned();
        if REASONING_CONDITIONS.iter().all(|condition| text.contains(condition)) {
            text =
                REASONING_CONDITIONS.iter().fold(text, |text, condition| text.replace(condition, "if true "));
        }
        let inference = Self::with_either_markers(template, &text)?;
        let Rendered { text: probed, assistant } =
            inference.render(template, &template.probe.chat(TURNS.len()))?;
        if assistant.iter().flatten().all(|reply| inference.generation_prompt.ends(&probed[..reply.start])) {
            return Ok(inference);
        }
        let text = REASONING_EDITS.iter().fold(text, |text, (old, new)| text.replace(old, new));
        Self::with_either_markers(template, &text)
    }

    fn with_either_markers(template: &mut Compiled, text: &str) -> Result<Self> {
        let source = TemplateSource::new(text).map_err(explain)?;
        Self::with(template, &source, Markers::Turns)
            .or_else(|_| Self::with(template, &source, Markers::CapturedTurns))
    }

    fn with(template: &mut Compiled, source: &TemplateSource, markers: Markers) -> Result<Self> {
        template.load(source, markers)?;
        let generation_prompt = default_generation_prompt(template, &Map::new())?;
        let writes_results_in_turn = turn_parts::RESULT_TAGS.iter().all(|tag| source.text.contains(tag));
        let mut inference = Self { markers, generation_prompt, users_token: None, writes_results_in_turn };

        let mut chat = template.probe.chat(TURNS.len());
        let Rendered { text, assistant } = inference.render(template, &chat)?;
        let first = assistant.into_iter().flatten().next().unwrap_or_default();
        if text[first.clone()].trim_end().ends_with(TURNS[1]) {
            inference.users_token = turn_parts::leading_token(&text[first.end..]).map(str::to_owned);
        }
        inference.check(template, &chat)?;
        chat.messages.insert(0, template.probe.message("system", SYSTEM_TEXT));
        // A template may have no place for a system message.
        if inference.render(template, &chat).is_ok() {
            inference.check(template, &chat)?;
        }
        Ok(inference)
    }

    fn check(&self, template: &Compiled, probe: &Chat) -> Result<()> {
        let Rendered { text, assistant } = self.render(template, probe)?;
        for (span, reply) in assistant.into_iter().flatten().zip([TURNS[1], TURNS[3]]) {
            let mut contents = TURNS.iter().chain(&[SYSTEM_TEXT]);
            let holds_only_reply =
                contents.all(|&content| text[span.clone()].contains(content) == (content == reply));
            ensure!(holds_only_reply, "the template does not write each message in its own turn of its loop");
            ensure!(!text[span].trim_end().ends_with(reply), "{NO_END_OF_TURN}");
        }
        Ok(())
    }

    pub(super) fn render(&self, template: &Compiled, chat: &Chat) -> Result<Rendered> {
        let Marked { mut text, spans: mut turns, mut tool_turns, .. } = self.turns(template, chat)?;
        let replies = chat.replies();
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
        self.skip_generation_prompts(template, chat, &text, turns.iter_mut().zip(&replies))?;
        let mut spans = Vec::with_capacity(turns.len());
        for (mut span, index) in turns.into_iter().zip(replies) {
            if self.users_token.is_some() {
                span.end = self.end_by_next_speaker(template, chat, index, &mut text, span.end)?;
            }
            let is_answered = chat.messages.get(index + 1).is_some_and(is_tool_result)
                || chat.messages[index].contains_key("tool_responses");
            match (self.writes_results_in_turn && is_answered)
                .then(|| turn_parts::results(&text, &span))
                .flatten()
            {
                Some(results) => {
                    tool_turns += 1;
                    spans.push(span.start..results.start);
                    spans.extend(Some(results.end..span.end).filter(|rest| !rest.is_empty()));
                }
                None => spans.push(span),
            }
        }
        // Consecutive tool results may share a turn. If they have no turn at all, they may be inside the
        // assistant's.
        let runs = chat
            .messages
            .chunk_by(|a, b| is_tool_result(a) == is_tool_result(b))
            .filter(|run| is_tool_result(&run[0]));
        ensure!(
            tool_turns >= runs.count() || self.keeps_results_apart(template, chat),
            "the template gives a tool's result no turn of its own"
        );
        Ok(Rendered { text, assistant: Some(spans) })
    }

    /// Whether probe texts, put in place of the chat's tool results, stay out of the assistant's turns.
    /// DeepSeek-V4's template turns results into user messages.
    fn keeps_results_apart(&self, template: &Compiled, chat: &Chat) -> bool {
        let mut messages = chat.messages.clone();
        for result in messages.iter_mut().filter(|message| is_tool_result(message)) {
            result.extend(template.probe.message("tool", RESULT).remove_entry("content"));
        }
        let marked = self.turns(template, &with_messages(chat, messages));
        marked.is_ok_and(|Marked { text, spans, .. }| {
            spans.into_iter().all(|turn| !text[turn].contains(RESULT))
        })
    }

    /// Renders the chat, with a span for what the loop wrote for each assistant message.
    fn turns(&self, template: &Compiled, chat: &Chat) -> Result<Marked> {
        let mut marked = template.marked(chat, chat.messages.len(), false)?;
        if self.markers == Markers::CapturedTurns {
            let text = template.plain(chat, chat.messages.len(), false)?;
            ensure!(marked.text == text, "the template reworks what its loop over the messages writes");
        }
        marked.spans.retain(|turn| !marked.text[turn.clone()].trim().is_empty());
        Ok(marked)
    }

    /// Moves the start of each turn past its generation prompt. Each turn comes with the index of its message.
    fn skip_generation_prompts<'a>(
        &self,
        template: &Compiled,
        chat: &Chat,
        text: &str,
        turns: impl Iterator<Item = (&'a mut Range<usize>, &'a usize)>,
    ) -> Result<()> {
        let usual = if chat.arguments.is_empty() {
            &self.generation_prompt
        } else {
            &default_generation_prompt(template, &chat.arguments)?
        };
        // The generation prompt may depend on the previous message: DeepSeek's differs after a tool's result.
        // It is rendered once for each kind of message, so that the time stays linear in the length of the
        // chat.
        let mut prompts_after = HashMap::new();
        for (turn, &index) in turns {
            let previous = chat.messages[..index].last();
            let follows_result = previous.is_some_and(is_tool_result);
            let mut start = usual.reply_start(text, turn);
            if previous.is_some() && (start.is_none() || follows_result && usual.text.is_empty()) {
                let kind = (follows_result, previous.is_some_and(is_assistant));
                let generation_prompts = prompts_after
                    .entry(kind)
                    .or_insert_with(|| generation_prompts(template, chat, index).ok());
                start = generation_prompts
                    .iter()
                    .flatten()
                    .find_map(|generation_prompt| generation_prompt.reply_start(text, turn))
                    .or(start);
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

    /// Returns the end of the reply at `index`, including the next role's token. After a final reply that token
    /// is appended, as in TRL.
    fn end_by_next_speaker(
        &self,
        template: &Compiled,
        chat: &Chat,
        index: usize,
        text: &mut String,
        end: usize,
    ) -> Result<usize> {
        match chat.messages.get(index + 1) {
            Some(next) if is_assistant(next) => return Ok(end),
            None if text[end..].trim().is_empty() => {
                text.truncate(end);
                text.push_str(&self.closing_token(template, chat).context(NO_END_OF_TURN)?);
            }
            _ => {}
        }
        Ok(end + turn_parts::leading_token(&text[end..]).context(NO_END_OF_TURN)?.len())
    }

    /// Returns the token of the role that would follow the last message: the tool's after a call, and otherwise
    /// the user's.
    fn closing_token(&self, template: &Compiled, chat: &Chat) -> Option<String> {
        let calls = chat.messages.last()?.get("tool_calls").and_then(|calls| calls.as_array());
        if calls.is_none_or(Vec::is_empty) {
            return self.users_token.clone();
        }
        let messages = [&chat.messages[..], &[template.probe.message("tool", RESULT)]].concat();
        let marked = self.turns(template, &with_messages(chat, messages)).ok()?;
        turn_parts::leading_token(&marked.text[marked.spans.last()?.end..]).map(str::to_owned)
    }
}

/// Returns the generation prompt that follows a user's message, under these template arguments.
fn default_generation_prompt(
    template: &Compiled,
    arguments: &Map<String, serde_json::Value>,
) -> Result<GenerationPrompt> {
    let [generation_prompt, _] =
        generation_prompts(template, &Chat { arguments: arguments.clone(), ..template.probe.chat(1) }, 1)?;
    Ok(generation_prompt)
}

/// Returns two candidates for the generation prompt after the first `messages` of a chat. The first is what
/// `add_generation_prompt` appends. The second also includes whatever is written between the loop and that.
fn generation_prompts(template: &Compiled, chat: &Chat, messages: usize) -> Result<[GenerationPrompt; 2]> {
    let mut chat = with_messages(chat, chat.messages[..messages].to_vec());
    chat.arguments.shift_remove("add_generation_prompt");
    let without = template.plain(&chat, messages, false)?;
    let Marked { text: with, last_marker, .. } = template.marked(&chat, messages, true)?;
    let shared = with.chars().zip(without.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8());
    // The generation prompt may be written inside the loop. It may also replace an ending that starts with the
    // same text.
    let start = if with.starts_with(&without) && with != without { without.len() } else { last_marker };
    let start = start.min(shared.sum());
    Ok([start, start.min(last_marker)].map(|start| GenerationPrompt::new(&with, start)))
}
