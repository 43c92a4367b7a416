//! A chat template, with the form that it needs and the check that it loses nothing.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hasher};
use std::sync::{PoisonError, RwLock};

use anyhow::{Result, bail};

use super::form::Form;
use super::form_probe;
use super::lost_content::{self, Changes, LostPart};
use super::message::{Chat, new_message};
use super::template::{Rendered, Template};
use crate::diagnostics::{Diagnostic, Diagnostics};

/// At most this many shapes are remembered. Any others are checked each time that they occur.
const MAX_SHAPES: usize = 1 << 16;
const MAX_QUOTED_BYTES: usize = 200;

pub(crate) struct Renderer {
    pub template: Template,
    /// The same template, without the search for the assistant's spans.
    plain: Template,
    form: Form,
    /// Whether the template was made for a model that reasons.
    knows_reasoning: bool,
    allow_lost_content: bool,
    /// Hashes of the chat shapes that the template is known to render without loss.
    verified_shapes: RwLock<HashSet<u64>>,
}

impl Renderer {
    /// `source` is the text from which `template` was compiled.
    pub(crate) fn new(template: Template, source: &str, allow_lost_content: bool) -> Self {
        let plain = template.without_spans();
        let form = form_probe::find_form(&plain, source);
        Self {
            template,
            knows_reasoning: form.reasoning.is_some() || source.contains("</think>"),
            plain,
            form,
            allow_lost_content,
            verified_shapes: RwLock::default(),
        }
    }

    /// Converts `chat` to the template's form.
    pub(crate) fn adapt(&self, chat: &mut Chat) -> Result<()> {
        self.form.apply(chat)
    }

    /// Renders a chat that has been adapted. Fails if a part of it is lost, unless the user accepts that.
    pub(crate) fn render(&self, chat: &Chat, diagnostics: &mut Diagnostics) -> Result<Rendered> {
        let rendered = self.template.render(chat);
        // A template that drops a call may write no turn to train. The lost call is then the more useful error.
        let text = match &rendered {
            Ok(rendered) => &rendered.text,
            Err(_) => &self.plain.render(chat)?.text,
        };
        match self.check(chat, text) {
            Ok(Changes { trims, hides_reasoning }) => {
                diagnostics.extend(trims.then_some(Diagnostic::Trimmed));
                diagnostics.extend(hides_reasoning.then_some(Diagnostic::ReasoningHidden));
            }
            Err(_) if self.allow_lost_content => diagnostics.push(Diagnostic::ContentLost),
            Err(lost) => bail!(
                "the chat template leaves out {}{}. Give --chat_template_path a template that writes it, or take it \
                 out of the data. To train without it, as TRL would, give --allow_lost_content",
                lost.describe(chat),
                self.reason(&lost, text),
            ),
        }
        rendered
    }

    /// Adapts a chat, and renders it with the generation prompt.
    pub(crate) fn render_prompt(&self, mut chat: Chat, may_lose_content: bool) -> Result<String> {
        let messages = chat.messages.len();
        // What a template may leave out depends on which reply is the last, so the check needs the one to come.
        chat.messages.push(new_message("assistant", "A reply"));
        self.adapt(&mut chat)?;
        let prompt = self.template.render_prompt(&chat, messages)?;
        if !may_lose_content {
            let whole = self.plain.render(&chat)?.text;
            if let Err(lost) = self.check(&chat, &whole) {
                bail!("the chat template leaves out {}; take it out of the prompt", lost.describe(&chat));
            }
        }
        Ok(prompt)
    }

    /// Returns the index of the message to which each of the assistant's `spans` belongs, if that can be
    /// determined. A template may mark several spans for one message, and they need not be adjacent.
    pub(crate) fn messages_of(&self, chat: &Chat, spans: usize) -> Option<Vec<usize>> {
        let Rendered { text, assistant } =
            self.template.render(&lost_content::with_unique_texts(chat)).ok()?;
        let unique_spans = assistant.filter(|unique_spans| unique_spans.len() == spans)?;
        let replies = chat.replies();
        let mut messages: Vec<usize> = Vec::new();
        for (place, span) in unique_spans.iter().enumerate() {
            let mut found = lost_content::messages_in(&text[span.clone()]);
            let follows_on = place > 0 && unique_spans[place - 1].end == span.start;
            messages.push(match found.next() {
                Some(message) => (found.all(|other| other == message) && message < chat.messages.len())
                    .then_some(message)?,
                // The span is an empty reply, or else the end of a turn.
                None if spans == replies.len() => replies[place],
                None => *messages.last().filter(|_| follows_on)?,
            });
        }
        Some(messages)
    }

    fn check(&self, chat: &Chat, rendering: &str) -> Result<Changes, LostPart> {
        let mut hasher = DefaultHasher::new();
        lost_content::hash_shape(chat, &mut hasher);
        let shape = hasher.finish();
        if !self.verified_shapes.read().unwrap_or_else(PoisonError::into_inner).contains(&shape) {
            let unique = lost_content::with_unique_texts(chat);
            // A template that parses a message's content may reject the unique texts. That is no sign of lost
            // content.
            if let Ok(rendered) = self.plain.render(&unique) {
                lost_content::check(&unique, &rendered.text, self.knows_reasoning)?;
            }
            let mut shapes = self.verified_shapes.write().unwrap_or_else(PoisonError::into_inner);
            if shapes.len() < MAX_SHAPES {
                shapes.insert(shape);
            }
        }
        lost_content::check(chat, rendering, self.knows_reasoning)
    }

    fn reason(&self, lost: &LostPart, rendering: &str) -> String {
        match lost {
            LostPart::Reasoning(_) if self.form.reasoning.is_none() => ": it writes no reasoning".into(),
            LostPart::Call(_) if !self.form.writes_calls => ": it writes no tool calls".into(),
            _ if rendering.len() <= MAX_QUOTED_BYTES => format!(": it writes only {rendering:?}"),
            _ => String::new(),
        }
    }
}
