//! An example to its tokens and labels, as TRL's trainer makes them.

use std::ops::Range;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokenizers::Tokenizer;

use crate::chat::Template;
use crate::convention::Convention;
use crate::encode::Encoder;
use crate::example::{Chat, Example, Ready};
use crate::memo::{Memo, Table};
use crate::remarks::{Remark, Remarks};
use crate::sequence::{Sequence, UNTRAINED};

/// Hugging Face's label for a token that is not trained.
pub(crate) const IGNORE_INDEX: i64 = -100;
const USUAL_ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];

pub(crate) struct Labeller<'a> {
    convention: &'a Convention,
    tokenizer: &'a Tokenizer,
    encoder: Encoder<'a>,
    bos: Option<u32>,
    /// For chats without tools and with them. Compiled on first use, since text rows need neither.
    templates: [OnceLock<Result<Template, String>>; 2],
}

impl<'a> Labeller<'a> {
    pub(crate) fn new(convention: &'a Convention, tokenizer: &'a Tokenizer) -> Result<Self> {
        let encoder = Encoder::new(tokenizer, convention.assistant_only_loss)?;
        let bos = convention.token("bos_token").and_then(|token| tokenizer.token_to_id(token));
        Ok(Self { convention, tokenizer, encoder, bos, templates: Default::default() })
    }

    pub(crate) fn label(&self, example: Example, memo: &mut Memo) -> Result<(Sequence, Remarks)> {
        let mut remarks = Remarks::default();
        let row = match example {
            Example::Chat { chat, prompt_messages } => {
                self.chat(&chat, prompt_messages, memo, &mut remarks)?
            }
            Example::Ready(ready) => self.ready(ready, &mut remarks)?,
            _ if self.convention.assistant_only_loss => {
                bail!(
                    "--assistant_only_loss needs messages, and this row is plain text; see --completion_only_loss"
                )
            }
            Example::Text(text) => Sequence::new(self.encoder.encode(&self.ended(text)?, true, memo)?.ids),
            Example::Completion { prompt, completion } => {
                let text = prompt.clone() + &self.ended(completion)?;
                let mut row = Sequence::new(self.encoder.encode(&text, true, memo)?.ids);
                self.mask_prompt(&mut row, &mut remarks, || {
                    Ok(self.encoder.encode(&prompt, true, memo)?.ids)
                })?;
                row
            }
        };
        ensure!(!row.tokens.is_empty(), "the row has no tokens; remove it");
        self.ensure_in_vocabulary(
            row.tokens.iter().chain(row.labels.iter().filter(|&&label| label != UNTRAINED)),
        )?;
        // Where BOS is also EOS, an empty text is two of them and nothing more.
        if matches!(row.tokens[..], [first, second, _, ..] if first == second && Some(first) == self.bos) {
            remarks.push(Remark::DoubledBos);
        }
        Ok((row, remarks))
    }

    pub(crate) fn ensure_in_vocabulary<'t>(&self, ids: impl IntoIterator<Item = &'t u32>) -> Result<()> {
        let vocab_size = self.convention.vocab_size;
        let Some(&id) = ids.into_iter().find(|&&id| id as usize >= vocab_size) else { return Ok(()) };
        let token = self.tokenizer.id_to_token(id).map(|token| format!(" ({token:?})")).unwrap_or_default();
        bail!(
            "the token id {id}{token} is outside the model's vocabulary of {vocab_size}; the data or the \
             tokenizer was made for another model"
        )
    }

    /// The ids of a text that is to be continued.
    pub(crate) fn opening_of_text(&self, text: &str) -> Result<Vec<u32>> {
        self.ids_of_one(text, true)
    }

    /// The ids of a conversation, and of the cue for the assistant's next turn.
    pub(crate) fn opening_of_reply(&self, chat: &Chat) -> Result<Vec<u32>> {
        let text = self.template(!chat.tools.is_empty())?.render_prompt(chat, chat.messages.len())?;
        self.ids_of_one(&text, false)
    }

    fn ids_of_one(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let mut memo = Memo { common: &Table::default(), own: &mut Table::default() };
        Ok(self.encoder.encode(text, add_special_tokens, &mut memo)?.ids)
    }

    /// The token with which the template ends the assistant's last turn.
    pub(crate) fn end_of_turn(&self) -> Option<u32> {
        let ending = self.template(false).ok()?.turn_ending()?;
        let encoding = self.tokenizer.encode(ending, false).ok()?;
        let is_visible =
            |&id: &u32| self.tokenizer.decode(&[id], false).is_ok_and(|text| !text.trim().is_empty());
        encoding
            .get_ids()
            .iter()
            .copied()
            .rfind(is_visible)
            .filter(|id| self.tokenizer.get_added_tokens_decoder().contains_key(id))
    }

    fn ended(&self, mut text: String) -> Result<String> {
        let eos =
            self.convention.token("eos_token").context("the tokenizer has no end token; give --eos_token")?;
        if !text.ends_with(eos) {
            text.push_str(eos);
        }
        Ok(text)
    }

    fn template(&self, has_tools: bool) -> Result<&Template> {
        let Convention { templates, special_tokens, assistant_only_loss, time, .. } = self.convention;
        let for_tools = templates.get("tool_use").filter(|_| has_tools);
        let source = for_tools.or(templates.get("default")).context(
            "the row is a chat, but the model has no chat template; give one with --chat_template_path, or tune \
             the model's instruct version",
        )?;
        let compile = || {
            Template::new(source, special_tokens, *assistant_only_loss, *time)
                .map_err(|error| format!("{error:#}"))
        };
        self.templates[usize::from(for_tools.is_some())]
            .get_or_init(compile)
            .as_ref()
            .map_err(|error| anyhow!("{error}"))
    }

    fn chat(
        &self,
        chat: &Chat,
        prompt: Option<usize>,
        memo: &mut Memo,
        remarks: &mut Remarks,
    ) -> Result<Sequence> {
        remarks.push(Remark::Chat);
        if chat.messages.iter().any(|message| !USUAL_ROLES.iter().any(|&role| message["role"] == role)) {
            remarks.push(Remark::UnusualRole);
        }
        let template = self.template(!chat.tools.is_empty())?;
        let rendered = template.render(chat)?;
        let encoded = self.encoder.encode(&rendered.text, false, memo)?;
        let mut row = Sequence::new(encoded.ids);
        if let Some(spans) = rendered.assistant {
            row.mask(overlapping(&encoded.offsets, &spans));
            ensure!(
                row.has_label(),
                "--assistant_only_loss finds no turn of the assistant's here; remove the row"
            );
        }
        if let Some(messages) = prompt {
            let prompt_ids =
                || Ok(self.encoder.encode(&template.render_prompt(chat, messages)?, false, memo)?.ids);
            self.mask_prompt(&mut row, remarks, prompt_ids)?;
        }
        Ok(row)
    }

    /// Under completion-only loss, stops training the ids that the row shares with its prompt taken alone.
    fn mask_prompt(
        &self,
        row: &mut Sequence,
        remarks: &mut Remarks,
        prompt_ids: impl FnOnce() -> Result<Vec<u32>>,
    ) -> Result<()> {
        if self.convention.completion_only_loss != Some(false) {
            let prompt = prompt_ids()?;
            let shared = prompt.iter().zip(&row.tokens).take_while(|(a, b)| a == b).count();
            row.labels[..shared].fill(UNTRAINED);
            remarks.push(Remark::PromptMasked);
            if shared < prompt.len() {
                remarks.push(Remark::PromptDiverges);
            }
        }
        Ok(())
    }

    fn ready(&self, ready: Ready, remarks: &mut Remarks) -> Result<Sequence> {
        let mut row = Sequence::new(ready.input_ids);
        remarks.extend(ready.is_padded.then_some(Remark::Padded));
        let mut end = 0;
        for length in ready.seq_lengths.into_iter().flatten().filter(|&length| length > 0) {
            row.breaks.extend((end > 0).then_some(end));
            end += length;
        }
        if let Some(labels) = ready.labels {
            let convert = |label| match u32::try_from(label) {
                _ if label == IGNORE_INDEX => Ok(UNTRAINED),
                Ok(id) if id != UNTRAINED => Ok(id),
                _ => bail!("field `labels`: {label} is neither a token id nor {IGNORE_INDEX}"),
            };
            row.labels = labels.into_iter().map(convert).collect::<Result<_>>()?;
            return Ok(row);
        }
        match ready.assistant_masks {
            Some(mask) => row.mask(mask),
            None => ensure!(
                !self.convention.assistant_only_loss,
                "--assistant_only_loss needs `assistant_masks` or `labels` beside `input_ids`"
            ),
        }
        match (ready.completion_mask, self.convention.completion_only_loss) {
            (None, _) | (_, Some(false)) => {}
            (Some(_), None) if !ready.has_prompt => remarks.push(Remark::MaskUnused),
            (Some(mask), _) => {
                row.mask(mask);
                remarks.push(Remark::PromptMasked);
            }
        }
        Ok(row)
    }
}

/// For each token, whether any of its bytes lie in one of the ordered `spans`.
fn overlapping(offsets: &[(u32, u32)], mut spans: &[Range<usize>]) -> impl Iterator<Item = bool> {
    offsets.iter().map(move |&(start, end)| {
        while spans.first().is_some_and(|span| span.end <= start as usize) {
            spans = &spans[1..];
        }
        spans.first().is_some_and(|span| end as usize > span.start)
    })
}
