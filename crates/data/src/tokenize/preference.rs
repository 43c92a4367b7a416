//! Gives a preference row the token ids that TRL's DPO and KTO trainers give it.
//!
//! Each answer becomes a document: the prompt with no labels, and then the answer, labelled throughout.

use anyhow::{Context, Result, ensure};

use super::labels::Labeler;
use super::piece_cache::PieceCache;
use crate::chat::message::{Chat, Message};
use crate::diagnostics::{Diagnostic, Diagnostics};
use crate::options::RowKind;
use crate::rows::{Exchange, Preference, answer_name};
use crate::store::sequence::Sequence;

/// The ids of a prompt alone, and of the prompt with each answer.
struct Encoded {
    prompt: Vec<u32>,
    with_answers: Vec<Vec<u32>>,
}

impl Labeler<'_> {
    pub(super) fn preference(
        &self,
        Preference { exchange, is_desirable }: Preference,
        piece_cache: &mut PieceCache,
        diagnostics: &mut Diagnostics,
    ) -> Result<Sequence> {
        let Encoded { prompt, with_answers } = match exchange {
            Exchange::Text { prompt, answers } => {
                self.encode_texts(&prompt, answers, piece_cache, diagnostics)?
            }
            Exchange::Chat { mut prompt, answers, is_instruction } => {
                match is_instruction {
                    true => self.adapt_instruction(&mut prompt, diagnostics)?,
                    false => self.ensure_template()?,
                }
                self.encode_chats(&prompt, answers, piece_cache, diagnostics)?
            }
        };
        // An answer starts where its ids leave the prompt's. Both answers of DPO start at the earlier such place.
        let shared = |ids: &Vec<u32>| prompt.iter().zip(ids).take_while(|(a, b)| a == b).count();
        let shared_by_all = with_answers.iter().map(shared).min().unwrap_or_default();
        let is_paired = self.config.row_kind == RowKind::Paired;
        diagnostics.extend((shared_by_all < prompt.len()).then_some(Diagnostic::PromptDiverges));
        diagnostics.extend((!is_paired && with_answers.len() == 2).then_some(Diagnostic::PairSplit));

        let mut row = Sequence { is_undesirable: !is_desirable, ..Sequence::default() };
        for (index, ids) in with_answers.iter().enumerate() {
            let (prompt, answer) = ids.split_at(if is_paired { shared_by_all } else { shared(ids) });
            let name = answer_name(index, with_answers.len());
            ensure!(!answer.is_empty(), "{name} has no tokens; remove the row");
            row.push_document(prompt, answer);
        }
        // Each answer reports its own diagnostics, and they count rows.
        diagnostics.sort_unstable();
        diagnostics.dedup();
        Ok(row)
    }

    fn encode_texts(
        &self,
        prompt: &str,
        answers: Vec<String>,
        piece_cache: &mut PieceCache,
        diagnostics: &mut Diagnostics,
    ) -> Result<Encoded> {
        diagnostics.extend(self.is_raw(prompt).then_some(Diagnostic::RawPrompt));
        diagnostics.extend(prompt.trim().is_empty().then_some(Diagnostic::NoPrompt));
        let mut with_answers = Vec::new();
        for answer in answers {
            let text = prompt.to_owned() + &self.with_eos(answer)?;
            with_answers.push(self.encoder.encode(&text, true, piece_cache)?.ids);
        }
        Ok(Encoded { prompt: self.encoder.encode(prompt, true, piece_cache)?.ids, with_answers })
    }

    fn encode_chats(
        &self,
        prompt: &Chat,
        answers: Vec<Vec<Message>>,
        piece_cache: &mut PieceCache,
        diagnostics: &mut Diagnostics,
    ) -> Result<Encoded> {
        let renderer = self.renderer(!prompt.tools.is_empty(), false)?;
        let (count, mut with_answers) = (answers.len(), Vec::new());
        for (index, answer) in answers.into_iter().enumerate() {
            let mut chat = prompt.clone();
            chat.messages.extend(answer);
            Self::diagnose_roles(&chat, diagnostics);
            let rendered = renderer.adapt(&mut chat).and_then(|()| renderer.render(&chat, diagnostics));
            let rendered =
                rendered.with_context(|| format!("the prompt with {}", answer_name(index, count)))?;
            with_answers.push(self.encoder.encode(&rendered.text, false, piece_cache)?.ids);
        }
        let mut prompt = prompt.clone();
        renderer.adapt(&mut prompt)?;
        let text = renderer.template.render_prompt(&prompt, prompt.messages.len())?;
        Ok(Encoded { prompt: self.encoder.encode(&text, false, piece_cache)?.ids, with_answers })
    }
}
