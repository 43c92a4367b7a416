//! Builds a split that is not in the cache.

use anyhow::{Context, Result};
use hub::Tokenizer;

use super::input::{CachedTokenizer, InputRange, wanted_rows};
use super::summary::Summary;
use crate::diagnostics::{Diagnostic, DiagnosticCounts};
use crate::pack::{PackOptions, Statistics, TokenizedPart, TokenizedRows};
use crate::read::{place_of_row, places_of_rows};
use crate::store::{Cache, DatasetWriter};
use crate::tokenize::{Labeler, TokenizeConfig, Workers};

pub(super) struct SplitBuilder<'a> {
    pub config: &'a TokenizeConfig,
    pub tokenizer: &'a Tokenizer,
    pub cache: &'a Cache,
    pub threads: Option<usize>,
}

impl<'a> SplitBuilder<'a> {
    pub(super) fn labeler(&self) -> Result<Labeler<'a>> {
        Labeler::new(self.config, self.tokenizer.inner())
    }

    pub(super) fn cached_tokenizer<'b>(&'b self, labeler: &'b Labeler<'b>) -> Result<CachedTokenizer<'b>> {
        Ok(CachedTokenizer {
            workers: Workers::new(labeler, self.threads)?,
            config: self.config,
            cache: self.cache,
        })
    }

    /// Writes the split's rows. The first pass comes from the cache where it can.
    pub(super) fn run(
        &self,
        inputs: &[InputRange],
        pack_options: PackOptions,
        writer: &mut DatasetWriter,
    ) -> Result<Summary> {
        let labeler = self.labeler()?;
        let cached_tokenizer = self.cached_tokenizer(&labeler)?;
        let wanted_rows = wanted_rows(inputs)?;
        for (input, wanted) in inputs.iter().zip(&wanted_rows) {
            cached_tokenizer.reserve(input, wanted)?;
        }
        // A cache that is over its limit may have filled the disk.
        self.cache.evict();

        let (mut parts, mut diagnostics) = (Vec::new(), DiagnosticCounts::default());
        for (input, wanted) in inputs.iter().zip(&wanted_rows) {
            let rows = cached_tokenizer.rows(input, wanted)?;
            diagnostics.merge(rows.metadata()?);
            parts.push(TokenizedPart { source: input.index, rows });
        }

        let end_of_turn_id = diagnostics.has(Diagnostic::Chat).then(|| labeler.end_of_turn()).flatten();
        let eos = self.config.token("eos_token").and_then(|token| self.tokenizer.inner().token_to_id(token));
        let end_tokens: Vec<u32> = end_of_turn_id.into_iter().chain(eos).collect();
        let mut places = Vec::new();
        if pack_options.records_places {
            for ((input, wanted), part) in inputs.iter().zip(&wanted_rows).zip(&parts) {
                let taken = wanted.start..wanted.start + part.rows.len();
                places.extend(places_of_rows(&input.files, &input.source.schema, taken)?);
            }
        }
        let rows = TokenizedRows::new(parts);
        let selected = pack_options.select_rows(rows.len())?;
        let packed = pack_options.truncate_and_pack(&rows, selected, &end_tokens, writer);
        let packed = packed.with_context(|| self.cache.unwritable())?;
        let Statistics { pairs_identical, pairs_truncated_to_identical, .. } = packed.statistics;
        for (diagnostic, pairs, first) in [
            (Diagnostic::IdenticalAnswers, pairs_identical, packed.first_identical),
            (
                Diagnostic::TruncatedToIdentical,
                pairs_truncated_to_identical,
                packed.first_truncated_to_identical,
            ),
        ] {
            let Some((part, row)) = first.map(|first| rows.locate(first)) else { continue };
            let InputRange { files, source, .. } = &inputs[part];
            let place = place_of_row(files, &source.schema, wanted_rows[part].start + row)?;
            diagnostics.add(diagnostic, pairs, || place);
        }
        let alpaca_template = diagnostics.has(Diagnostic::AlpacaPrompt).then(|| labeler.alpaca_template());
        Ok(Summary {
            fingerprint: writer.fingerprint(),
            places: packed.origins.iter().filter_map(|&row| places.get(row as usize).cloned()).collect(),
            packed,
            diagnostics,
            end_of_turn_id,
            alpaca_template,
        })
    }
}
