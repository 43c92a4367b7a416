//! What both passes found out about a split, and the errors and warnings that follow from it.

use anyhow::{Result, ensure};
use hub::Tokenizer;
use serde::{Deserialize, Serialize};

use crate::diagnostics::{Diagnostic, DiagnosticCounts};
use crate::display::count;
use crate::options::{ModelLimits, Split};
use crate::pack::{PackOptions, PackSummary, Statistics};
use crate::tokenize::TokenizeConfig;

/// The metadata of a second-pass file.
#[derive(Serialize, Deserialize)]
pub(super) struct Summary {
    pub fingerprint: String,
    pub packed: PackSummary,
    pub diagnostics: DiagnosticCounts,
    pub end_of_turn_id: Option<u32>,
    /// Alpaca's template, if any row was rendered with it.
    pub alpaca_template: Option<String>,
    /// Each row's place in its file, if the options ask for that.
    pub places: Vec<String>,
}

impl Summary {
    pub(super) fn warnings(
        &self,
        options: &PackOptions,
        config: &TokenizeConfig,
        tokenizer: &Tokenizer,
    ) -> Vec<String> {
        let mut warnings: Vec<String> = self.diagnostics.warnings().collect();
        let Statistics { rows_read, rows_truncated, rows_dropped, rows_without_targets, .. } =
            self.packed.statistics;
        let raise = if rows_truncated > 0 { " Raise --max_length." } else { "" };
        if rows_dropped > 0 {
            warnings.push(format!(
                "No target is left in {} of {rows_read}: dropped.{raise}",
                count(rows_dropped, "row")
            ));
        }
        if rows_without_targets > 0 {
            let rows = count(rows_without_targets, "row");
            warnings.push(format!(
                "No target is left in {rows} of {rows_read}: kept, but training nothing.{raise}"
            ));
        }
        if options.split == Split::Eval {
            return warnings;
        }
        if !self.packed.trains_end {
            let end = self.end_of_turn_id.and_then(|id| tokenizer.inner().id_to_token(id));
            let end = end.as_deref().or(config.token("eos_token")).map(|token| format!(" {token}"));
            let limits_answers =
                options.preference.is_some_and(|limits| limits.max_completion_length.is_some());
            let advice = match rows_truncated {
                0 => " Check the template, the masks and --eos_token.",
                _ if limits_answers => " Raise --max_completion_length or --max_length.",
                _ => raise,
            };
            let end = end.unwrap_or_default();
            warnings.push(format!(
                "The end token{end} is never a target, so the model will not learn to stop.{advice}"
            ));
        }
        if config.completion_only_loss == Some(true) && !self.diagnostics.has(Diagnostic::PromptMasked) {
            warnings
                .push("--completion_only_loss masks nothing: no row has a prompt and a completion.".into());
        }
        if config.replaces_template && !self.diagnostics.has(Diagnostic::Chat) {
            warnings.push(
                "The chat template that was given only goes into the export: no row has messages.".into(),
            );
        }
        warnings
    }
}

/// Refuses a split that cannot be trained on.
pub(super) fn check(statistics: &Statistics, limits: ModelLimits) -> Result<()> {
    let Statistics { rows_read, rows_truncated, longest_document, .. } = *statistics;
    ensure!(rows_read > 0, "there are no rows");
    let remedy = match rows_truncated {
        0 => "Each row is masked throughout, or is one token long".into(),
        _ => format!(
            "--max_length truncates {}; raise it, up to {}",
            count(rows_truncated, "row"),
            statistics.longest_read
        ),
    };
    ensure!(statistics.targets > 0, "there are no targets: no token would be trained. {remedy}");
    let positions = limits.max_positions.unwrap_or(usize::MAX);
    let is_kl_document = longest_document > statistics.longest_row;
    let what = if is_kl_document { "a prompt with another row's answer, for the KL term," } else { "a row" };
    ensure!(
        longest_document <= positions,
        "{what} has {longest_document} tokens, but the model has learned only {positions} positions; \
         give --max_length {positions}"
    );
    Ok(())
}
