//! Chat templates: a conversation to text, exactly as transformers renders it, and the assistant's part of it.

mod clock;
mod marks;
mod python;

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value};
use serde_json::Map;

pub use self::clock::TemplateTime;
use self::marks::Marked;
use crate::example::{Chat, Message};
use crate::read::MAX_ROW_BYTES;

const PLAIN: &str = "chat template";
const MARKED: &str = "chat template, with the assistant marked";
const UNCERTAIN: &str = "--assistant_only_loss cannot tell for certain which tokens are the assistant's. Put \
    {% generation %} and {% endgeneration %} around them in a copy of the template, and pass it as --chat_template_path";

/// Qwen3's templates drop the reasoning of earlier turns under these conditions. Every turn that is trained
/// must look as the model would write it, so with assistant-only loss they always hold, as in TRL.
const REASONING_CONDITIONS: [&str; 2] =
    ["if loop.index0 > ns.last_query_index ", "if loop.last or (not loop.last and reasoning_content) "];

/// A compiled template.
pub(crate) struct Template {
    jinja: Environment<'static>,
    spans: Spans,
    eos: Option<String>,
}

/// How the assistant's text is found.
enum Spans {
    NotWanted,
    /// The template says, with `{% generation %}`.
    Declared,
    /// It is what the template writes for an assistant message, less the `cue` that asks the model for one.
    Inferred {
        cue: String,
    },
}

pub(crate) struct Rendered {
    pub text: String,
    /// The byte ranges that are the assistant's, if they were asked for.
    pub assistant: Option<Vec<Range<usize>>>,
}

impl Template {
    /// `special_tokens` are the variables `bos_token`, `eos_token` and so on.
    pub(crate) fn new(
        source: &str,
        special_tokens: &BTreeMap<String, String>,
        find_assistant: bool,
        time: Option<TemplateTime>,
    ) -> Result<Self> {
        let mut jinja = python::environment(time)?;
        marks::install(&mut jinja);
        for (name, token) in special_tokens {
            jinja.add_global(name.clone(), token.clone());
        }
        let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
        let infers = find_assistant && !marks::has_generation_blocks(&source);
        if infers && REASONING_CONDITIONS.iter().all(|condition| source.contains(condition)) {
            source = REASONING_CONDITIONS
                .iter()
                .fold(source, |source, condition| source.replace(condition, "if true "));
        }
        jinja.add_template_owned(PLAIN, marks::lower_generation_blocks(&source, false)).map_err(explain)?;

        let mut template =
            Self { jinja, spans: Spans::NotWanted, eos: special_tokens.get("eos_token").cloned() };
        if infers {
            template.start_inferring(&source).context(UNCERTAIN)?;
        } else if find_assistant {
            template
                .jinja
                .add_template_owned(MARKED, marks::lower_generation_blocks(&source, true))
                .map_err(explain)?;
            template.spans = Spans::Declared;
        }
        Ok(template)
    }

    /// The whole conversation.
    pub(crate) fn render(&self, chat: &Chat) -> Result<Rendered> {
        let variables = variables(chat, chat.messages.len(), false);
        let Marked { text, spans, .. } = match &self.spans {
            Spans::NotWanted => return Ok(Rendered { text: self.run(PLAIN, variables)?, assistant: None }),
            Spans::Declared => Marked::parse(&self.run(MARKED, variables)?)?,
            Spans::Inferred { cue } => {
                let text = self.run(PLAIN, variables.clone())?;
                let spans = self.infer(chat, variables, &text, cue).context(UNCERTAIN)?;
                return Ok(Rendered { text, assistant: Some(spans) });
            }
        };
        Ok(Rendered { text, assistant: Some(spans) })
    }

    /// The first `messages` of the conversation, and then the cue for the assistant.
    pub(crate) fn render_prompt(&self, chat: &Chat, messages: usize) -> Result<String> {
        self.run(PLAIN, variables(chat, messages, true))
    }

    /// What follows the text of a last assistant turn.
    pub(crate) fn turn_ending(&self) -> Option<String> {
        let text = self.run(PLAIN, variables(&probe(2), 2, false)).ok()?;
        text.rsplit_once(PROBE[1]).map(|(_, ending)| ending.to_owned())
    }

    fn run(&self, name: &str, variables: Value) -> Result<String> {
        let text = self.jinja.get_template(name)?.render(variables).map_err(explain)?;
        ensure!(
            text.len() <= 2 * MAX_ROW_BYTES,
            "the chat template writes more than twice the limit for a row"
        );
        Ok(text)
    }

    /// Marks the template's turns, and tries the result on a conversation whose answer is known.
    fn start_inferring(&mut self, source: &str) -> Result<()> {
        self.jinja.add_template_owned(MARKED, marks::mark_turns(source)).map_err(explain)?;
        let cue = self.cue(&Map::new())?;
        let chat = probe(PROBE.len());
        let variables = variables(&chat, PROBE.len(), false);
        let text = self.run(PLAIN, variables.clone())?;
        for (span, reply) in self.infer(&chat, variables, &text, &cue)?.into_iter().zip([PROBE[1], PROBE[3]])
        {
            let holds_only_reply =
                PROBE.iter().all(|&turn| text[span.clone()].contains(turn) == (turn == reply));
            ensure!(holds_only_reply, "the template does not write each message in its own turn of its loop");
            let is_ended = !text[span].trim_end().ends_with(reply);
            ensure!(is_ended, "the template writes nothing that ends the assistant's turn");
        }
        self.spans = Spans::Inferred { cue };
        Ok(())
    }

    /// What `add_generation_prompt` appends under these arguments.
    fn cue(&self, arguments: &Map<String, serde_json::Value>) -> Result<String> {
        let mut chat = Chat { arguments: arguments.clone(), ..probe(1) };
        chat.arguments.shift_remove("add_generation_prompt");
        let without = self.run(PLAIN, variables(&chat, 1, false))?;
        let with = Marked::parse(&self.run(MARKED, variables(&chat, 1, true))?)?;
        let shared =
            with.text.chars().zip(without.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8());
        // The cue may be written inside the loop, or after it in place of an ending that begins like it.
        let start = if with.text.starts_with(&without) && with.text != without {
            without.len()
        } else {
            with.last_mark
        };
        Ok(with.text[start.min(shared.sum())..].to_owned())
    }

    fn infer(&self, chat: &Chat, variables: Value, text: &str, usual_cue: &str) -> Result<Vec<Range<usize>>> {
        let mut marked = Marked::parse(&self.run(MARKED, variables)?)?;
        ensure!(marked.text == text, "the template reworks what its loop over the messages writes");
        marked.spans.retain(|turn| !text[turn.clone()].trim().is_empty());
        let replies = chat.messages.iter().filter(|message| message["role"] == "assistant").count();
        ensure!(
            marked.spans.len() == replies,
            "the template writes {} turns for {replies} assistant messages",
            marked.spans.len()
        );
        // A tool's results may share a turn, but without any they were written as part of the assistant's.
        let is_tool = |message: &Message| message["role"] == "tool" || message["role"] == "ipython";
        let tool_runs =
            chat.messages.chunk_by(|a, b| is_tool(a) == is_tool(b)).filter(|run| is_tool(&run[0]));
        ensure!(
            marked.tool_turns >= tool_runs.count(),
            "the template gives a tool's result no turn of its own"
        );
        // Phi's templates close the conversation with EOS after the loop.
        if let Some(last) =
            marked.spans.last_mut().filter(|last| Some(&text[last.end..]) == self.eos.as_deref())
        {
            last.end = text.len();
        }
        let cue = if chat.arguments.is_empty() { usual_cue } else { &self.cue(&chat.arguments)? };
        for turn in &mut marked.spans {
            let reply = text[turn.clone()].strip_prefix(cue).with_context(|| {
                format!("an assistant turn does not begin with the template's generation prompt, {cue:?}")
            })?;
            // Empty reasoning shares one token, "\n\n", with a cue that opens the block; TRL leaves it untrained.
            let shares_token = cue.ends_with("<think>\n") && reply.starts_with("\n</think>");
            turn.start += cue.len() + usize::from(shares_token);
        }
        Ok(marked.spans)
    }
}

/// The turns of a conversation that tests a template, the user's first.
const PROBE: [&str; 4] = ["First question", "First reply", "Second question", "Second reply"];

fn probe(turns: usize) -> Chat {
    let message = |(content, role): (&&str, &str)| {
        Message::from_iter([("role".into(), role.into()), ("content".into(), (*content).into())])
    };
    let messages =
        PROBE[..turns].iter().zip(["user", "assistant"].into_iter().cycle()).map(message).collect();
    Chat { messages, ..Chat::default() }
}

fn variables(chat: &Chat, messages: usize, add_generation_prompt: bool) -> Value {
    let standard = [
        ("messages", Value::from(Serde(&chat.messages[..messages]))),
        // Llama's templates describe tools for an empty list too.
        ("tools", Value::from(Serde(Some(&chat.tools).filter(|tools| !tools.is_empty())))),
        ("documents", Value::from(())),
        ("add_generation_prompt", Value::from(add_generation_prompt)),
    ];
    let arguments = chat.arguments.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value))));
    Value::from_pairs(standard.into_iter().chain(arguments))
}

fn explain(error: minijinja::Error) -> anyhow::Error {
    let line = error.line().map(|line| format!(" at its line {line}")).unwrap_or_default();
    match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => {
            anyhow!("the chat template was stopped{line}: it runs too long for one row")
        }
        (ErrorKind::InvalidOperation, Some(detail)) => {
            anyhow!("the chat template fails{line}: {detail:.500}")
        }
        (kind, detail) => {
            anyhow!("the chat template fails{line}: {kind}: {:.500}", detail.unwrap_or("no detail"))
        }
    }
}
