//! Gives an example the token ids and labels that TRL's trainer gives it.

use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokenizers::Tokenizer;

use super::config::TokenizeConfig;
use super::encoder::Encoder;
use super::piece_cache::{PieceCache, PieceTable};
use super::turn_mask::TurnMask;
use crate::chat::message::{Chat, new_message, role};
use crate::chat::{Renderer, Template};
use crate::diagnostics::{Diagnostic, Diagnostics};
use crate::rows::{Example, Pretokenized, TrainOn, alpaca};
use crate::store::sequence::{Sequence, UNTRAINED};

/// Hugging Face's label for a token that is not trained.
pub(crate) const IGNORE_INDEX: i64 = -100;
const USUAL_ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];

pub(crate) struct Labeler<'a> {
    pub(super) config: &'a TokenizeConfig,
    tokenizer: &'a Tokenizer,
    pub(super) encoder: Encoder<'a>,
    /// The encoder for rows whose turns are masked one by one. It is built on first use, like the renderers.
    encoder_with_offsets: OnceLock<Result<Encoder<'a>, String>>,
    bos: Option<u32>,
    /// The renderers, indexed by `[uses the tool_use template][finds the assistant's spans]`.
    renderers: [[OnceLock<Result<Renderer, String>>; 2]; 2],
    /// What the template writes after a user's text, up to the first space.
    after_question: OnceLock<Option<String>>,
}

impl<'a> Labeler<'a> {
    pub(crate) fn new(config: &'a TokenizeConfig, tokenizer: &'a Tokenizer) -> Result<Self> {
        Ok(Self {
            config,
            tokenizer,
            encoder: Encoder::new(tokenizer, config.assistant_only_loss)?,
            encoder_with_offsets: OnceLock::new(),
            bos: config.token("bos_token").and_then(|token| tokenizer.token_to_id(token)),
            renderers: Default::default(),
            after_question: OnceLock::new(),
        })
    }

    pub(super) fn label(
        &self,
        example: Example,
        piece_cache: &mut PieceCache,
    ) -> Result<(Sequence, Diagnostics)> {
        let mut diagnostics = Diagnostics::default();
        let row = match example {
            Example::Chat(chat, trained) => {
                self.ensure_template()?;
                self.chat(chat, trained, piece_cache, &mut diagnostics)?
            }
            Example::Instruction(mut chat, trained) => {
                self.adapt_instruction(&mut chat, &mut diagnostics)?;
                self.chat(chat, trained, piece_cache, &mut diagnostics)?
            }
            Example::Pretokenized(pretokenized) => self.pretokenized(pretokenized, &mut diagnostics)?,
            Example::Preference(preference) => self.preference(preference, piece_cache, &mut diagnostics)?,
            _ if self.config.assistant_only_loss => {
                bail!(
                    "--assistant_only_loss needs messages, and this row is plain text; see --completion_only_loss"
                )
            }
            Example::Text(text) => {
                Sequence::new(self.encoder.encode(&self.with_eos(text)?, true, piece_cache)?.ids)
            }
            Example::Completion { prompt, completion } => {
                diagnostics.extend(self.is_raw(&prompt).then_some(Diagnostic::RawPrompt));
                let text = prompt.clone() + &self.with_eos(completion)?;
                let mut row = Sequence::new(self.encoder.encode(&text, true, piece_cache)?.ids);
                self.mask_prompt(&mut row, &mut diagnostics, || {
                    Ok(self.encoder.encode(&prompt, true, piece_cache)?.ids)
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
            diagnostics.push(Diagnostic::DoubledBos);
        }
        Ok((row, diagnostics))
    }

    pub(crate) fn ensure_in_vocabulary<'t>(&self, ids: impl IntoIterator<Item = &'t u32>) -> Result<()> {
        let vocab_size = self.config.vocab_size;
        let Some(&id) = ids.into_iter().find(|&&id| id as usize >= vocab_size) else { return Ok(()) };
        let token = self.tokenizer.id_to_token(id).map(|token| format!(" ({token:?})")).unwrap_or_default();
        bail!(
            "the token id {id}{token} is outside the model's vocabulary of {vocab_size}; the data or the \
             tokenizer was made for another model"
        )
    }

    /// The ids of a text that is to be continued.
    pub(crate) fn text_prompt_ids(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_uncached(text, true)
    }

    /// The ids of a chat, followed by the generation prompt.
    pub(crate) fn chat_prompt_ids(&self, chat: Chat, may_lose_content: bool) -> Result<Vec<u32>> {
        let renderer = self.renderer(!chat.tools.is_empty(), false)?;
        self.encode_uncached(&renderer.render_prompt(chat, may_lose_content)?, false)
    }

    /// Whether the model has a chat template, and `prompt` was not written with it.
    pub(crate) fn is_raw(&self, prompt: &str) -> bool {
        const QUESTION: &str = "A question";
        let after_question = self.after_question.get_or_init(|| {
            self.ensure_template().ok()?;
            let chat = Chat { messages: vec![new_message("user", QUESTION)], ..Chat::default() };
            let text = self.renderer(false, false).ok()?.render_prompt(chat, true);
            Some(text.ok()?.rsplit_once(QUESTION)?.1.split_whitespace().next()?.to_owned())
        });
        after_question.as_ref().is_some_and(|mark| !prompt.contains(mark))
    }

    fn encode_uncached(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let mut piece_cache =
            PieceCache { shared: &PieceTable::default(), local: &mut PieceTable::default() };
        Ok(self.encoder.encode(text, add_special_tokens, &mut piece_cache)?.ids)
    }

    /// The token with which the template ends the assistant's last turn.
    pub(crate) fn end_of_turn(&self) -> Option<u32> {
        let ending = self.renderer(false, false).ok()?.template.turn_ending()?;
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

    /// The template that a model without one is given for instructions.
    pub(crate) fn alpaca_template(&self) -> String {
        let first = self.encode_uncached("a", true).ok().and_then(|ids| ids.first().copied());
        alpaca::template(self.bos.is_some() && first == self.bos)
    }

    fn eos(&self) -> Result<&str> {
        self.config.token("eos_token").context("the tokenizer has no end token; give --eos_token")
    }

    pub(super) fn with_eos(&self, mut text: String) -> Result<String> {
        let eos = self.eos()?;
        if !text.ends_with(eos) {
            text.push_str(eos);
        }
        Ok(text)
    }

    /// Prepares a chat that was made from columns for the model's template, or else for Alpaca's prompt.
    pub(super) fn adapt_instruction(&self, chat: &mut Chat, diagnostics: &mut Diagnostics) -> Result<()> {
        if self.config.templates.is_empty() {
            self.eos()?;
            diagnostics.push(Diagnostic::AlpacaPrompt);
        }
        self.place_inputs(chat);
        Ok(())
    }

    /// Only Alpaca's prompt, which an export may have as its template, has a place for an instruction's input.
    pub(crate) fn place_inputs(&self, chat: &mut Chat) {
        let templates = &self.config.templates;
        if !templates.is_empty() && !templates.get("default").is_some_and(|own| alpaca::is_template(own)) {
            alpaca::join_inputs(chat);
        }
    }

    pub(super) fn diagnose_roles(chat: &Chat, diagnostics: &mut Diagnostics) {
        diagnostics.push(Diagnostic::Chat);
        if chat.messages.iter().any(|message| !USUAL_ROLES.contains(&role(message))) {
            diagnostics.push(Diagnostic::UnusualRole);
        }
    }

    pub(super) fn ensure_template(&self) -> Result<()> {
        ensure!(
            !self.config.templates.is_empty(),
            "the row is a chat, but the model has no chat template; give one with --chat_template_path, or tune \
             the model's instruct version"
        );
        Ok(())
    }

    pub(super) fn renderer(&self, has_tools: bool, find_assistant: bool) -> Result<&Renderer> {
        let templates = &self.config.templates;
        let for_tools = templates.get("tool_use").filter(|_| has_tools);
        once(&self.renderers[usize::from(for_tools.is_some())][usize::from(find_assistant)], || {
            let source = match for_tools.or(templates.get("default")) {
                Some(source) => source,
                None if templates.is_empty() => &self.alpaca_template(),
                None => bail!(
                    "none of the model's chat templates is named `default`; give one with --chat_template_path"
                ),
            };
            let TokenizeConfig { special_tokens, time, allow_lost_content, .. } = self.config;
            let template = Template::new(source, special_tokens, find_assistant, *time)?;
            Ok(Renderer::new(template, source, *allow_lost_content))
        })
    }

    fn chat(
        &self,
        mut chat: Chat,
        trained: TrainOn,
        piece_cache: &mut PieceCache,
        diagnostics: &mut Diagnostics,
    ) -> Result<Sequence> {
        Self::diagnose_roles(&chat, diagnostics);
        let masks_prompts = trained == TrainOn::Replies && self.config.completion_only_loss != Some(false);
        diagnostics.extend(masks_prompts.then_some(Diagnostic::PromptMasked));
        let turns = TurnMask::new(&chat, self.config.assistant_only_loss || masks_prompts, diagnostics)?;
        // An error that names --assistant_only_loss needs a reason if the user has not given that flag.
        let why = if self.config.assistant_only_loss || turns.is_none() {
            None
        } else if masks_prompts {
            Some("the replies in `history` are trained as under --assistant_only_loss")
        } else {
            Some("a message of weight 0 is masked as under --assistant_only_loss")
        };
        let explain = |error: anyhow::Error| match why {
            Some(why) if format!("{error:#}").contains("--assistant_only_loss") => error.context(why),
            _ => error,
        };
        let renderer = self.renderer(!chat.tools.is_empty(), turns.is_some()).map_err(explain)?;
        renderer.adapt(&mut chat)?;
        let rendered = renderer.render(&chat, diagnostics).map_err(explain)?;

        let encoder = match turns {
            Some(_) if !self.config.assistant_only_loss => {
                once(&self.encoder_with_offsets, || Encoder::new(self.tokenizer, true))?
            }
            _ => &self.encoder,
        };
        let encoded = encoder.encode(&rendered.text, false, piece_cache)?;
        let mut row = Sequence::new(encoded.ids);
        if let Some((turns, spans)) = turns.zip(rendered.assistant) {
            turns.apply(&mut row, &encoded.offsets, spans, renderer, &chat)?;
        }
        if let TrainOn::After(messages) = trained {
            let prompt = || renderer.template.render_prompt(&chat, messages);
            self.mask_prompt(&mut row, diagnostics, || {
                Ok(encoder.encode(&prompt()?, false, piece_cache)?.ids)
            })?;
        }
        Ok(row)
    }

    /// Under completion-only loss, masks the ids that the row shares with its prompt encoded alone.
    fn mask_prompt(
        &self,
        row: &mut Sequence,
        diagnostics: &mut Diagnostics,
        prompt_ids: impl FnOnce() -> Result<Vec<u32>>,
    ) -> Result<()> {
        if self.config.completion_only_loss != Some(false) {
            let prompt = prompt_ids()?;
            let shared = prompt.iter().zip(&row.tokens).take_while(|(a, b)| a == b).count();
            row.labels[..shared].fill(UNTRAINED);
            diagnostics.push(Diagnostic::PromptMasked);
            if shared < prompt.len() {
                diagnostics.push(Diagnostic::PromptDiverges);
            }
        }
        Ok(())
    }

    fn pretokenized(&self, pretokenized: Pretokenized, diagnostics: &mut Diagnostics) -> Result<Sequence> {
        let mut row = Sequence::new(pretokenized.input_ids);
        diagnostics.extend(pretokenized.is_padded.then_some(Diagnostic::Padded));
        let mut end = 0;
        for length in pretokenized.seq_lengths.into_iter().flatten().filter(|&length| length > 0) {
            row.breaks.extend((end > 0).then_some(end));
            end += length;
        }
        if let Some(labels) = pretokenized.labels {
            let convert = |label| match u32::try_from(label) {
                _ if label == IGNORE_INDEX => Ok(UNTRAINED),
                Ok(id) if id != UNTRAINED => Ok(id),
                _ => bail!("field `labels`: {label} is neither a token id nor {IGNORE_INDEX}"),
            };
            row.labels = labels.into_iter().map(convert).collect::<Result<_>>()?;
            return Ok(row);
        }
        match pretokenized.assistant_masks {
            Some(mask) => row.mask(mask),
            None => ensure!(
                !self.config.assistant_only_loss,
                "--assistant_only_loss needs `assistant_masks` or `labels` beside `input_ids`"
            ),
        }
        match (pretokenized.completion_mask, self.config.completion_only_loss) {
            (None, _) | (_, Some(false)) => {}
            (Some(_), None) if !pretokenized.has_prompt => diagnostics.push(Diagnostic::MaskUnused),
            (Some(mask), _) => {
                row.mask(mask);
                diagnostics.push(Diagnostic::PromptMasked);
            }
        }
        Ok(row)
    }
}

/// Makes a value on first use, and gives every later caller the same value or the same error.
fn once<T>(cell: &OnceLock<Result<T, String>>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    let made = cell.get_or_init(|| make().map_err(|error| format!("{error:#}")));
    made.as_ref().map_err(|error| anyhow!("{error}"))
}
