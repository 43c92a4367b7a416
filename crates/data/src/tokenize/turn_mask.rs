//! Which turns of a chat are trained, by `--assistant_only_loss` and by the messages' weights.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use crate::chat::Renderer;
use crate::chat::message::{Chat, is_assistant, weight};
use crate::diagnostics::{Diagnostic, Diagnostics};
use crate::store::sequence::Sequence;

pub(super) struct TurnMask {
    masks_replies: bool,
    /// Whether all but the assistant's turns is trained.
    trains_others: bool,
}

impl TurnMask {
    /// Returns `None` if the whole chat is trained.
    pub(super) fn new(
        chat: &Chat,
        assistant_only: bool,
        diagnostics: &mut Diagnostics,
    ) -> Result<Option<Self>> {
        let weights = |of_replies: bool| {
            chat.messages.iter().filter(move |message| is_assistant(message) == of_replies).map(weight)
        };
        let masks_replies = weights(true).any(|weight| weight == Some(false));
        let masks_others = weights(false).any(|weight| weight == Some(false));
        ensure!(
            assistant_only || !masks_others || weights(false).all(|weight| weight != Some(true)),
            "messages other than the assistant's are trained all together or not at all, but their weights differ; \
             make them the same, or give --assistant_only_loss"
        );
        let is_weighted = masks_others || masks_replies;
        diagnostics.extend(is_weighted.then_some(Diagnostic::Weighted));
        let trains_others = !assistant_only && !masks_others;
        Ok((assistant_only || is_weighted).then_some(Self { masks_replies, trains_others }))
    }

    /// `offsets` are the bytes of each token of `row`, and `spans` those of the assistant's turns.
    pub(super) fn apply(
        &self,
        row: &mut Sequence,
        offsets: &[(u32, u32)],
        spans: Vec<Range<usize>>,
        renderer: &Renderer,
        chat: &Chat,
    ) -> Result<()> {
        if !self.trains_others {
            row.mask(overlapping(offsets, &spans));
            ensure!(
                row.has_label(),
                "--assistant_only_loss finds no turn of the assistant's here; remove the row"
            );
        }
        if self.masks_replies {
            let messages = renderer.messages_of(chat, spans.len()).context(
                "a message has weight 0, but the chat template does not mark each of the assistant's messages apart; \
                 give --chat_template_path one that has a {% generation %} block for each",
            )?;
            let is_untrained = |&(_, index): &(_, usize)| weight(&chat.messages[index]) == Some(false);
            let untrained = spans.into_iter().zip(messages).filter(is_untrained);
            let untrained: Vec<_> = untrained.map(|(span, _)| span).collect();
            row.mask(overlapping(offsets, &untrained).map(|overlaps| !overlaps));
        }
        Ok(())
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
