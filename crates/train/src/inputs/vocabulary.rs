//! The vocabulary that a run trains with: the tokens that it adds, and under LoRA the tokens whose rows train.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use config::Options;
use config::options::Lora;
use data::Prepared;
use hub::{ModelFiles, Tokenizer};
use model::{Decoder, ModelSpec};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::untrained_tokens;
use crate::weights::initial::InitialWeights;
use crate::weights::stored_adapter::{StoredAdapter, TRAINABLE_TOKENS, listed_tokens};
use crate::weights::{adapter, read_spec};

/// The most tokens that a message names.
const MAX_NAMED: usize = 6;

#[derive(Serialize, Deserialize)]
pub(crate) struct Vocabulary {
    /// The rows of the embedding and of the head.
    pub(crate) size: usize,
    /// The rows in the model, or the adapter, that the run starts from.
    starting_size: usize,
    /// The ids that the run gives to new tokens.
    added: Range<u32>,
    /// The `trainable_token_indices` of a new adapter.
    trainable_tokens: Value,
    /// Whether the model's weights have yet to show which tokens are untrained.
    pub(crate) awaits_weights: bool,
    /// The tokens that have trainable rows, in words.
    trainable_names: Option<String>,
}

impl Vocabulary {
    /// Adds to the model's `tokenizer` the tokens of the `adapter` to resume from, and those that the flags bring.
    /// `resumed` is the adapter config of the checkpoint to resume from.
    pub(crate) fn new(
        options: &Options,
        (files, adapter): (&ModelFiles, Option<&ModelFiles>),
        tokenizer: &mut Tokenizer,
        resumed: Option<&Value>,
    ) -> Result<(Self, Option<data::TemplateOverride>)> {
        let model = read_spec(files)?;
        let mut starting_size = model.vocab_size();
        if let Some(adapter) = adapter {
            starting_size = StoredAdapter::vocab_size(adapter, &model)?;
            if adapter.has_tokenizer() {
                let adopted = tokenizer.adopt(&Tokenizer::load(adapter)?);
                adopted
                    .with_context(|| format!("the adapter {} does not suit this model", adapter.name()))?;
            }
        }
        let first_free = tokenizer.id_count();
        let template_override = data::add_tokens(&options.data, tokenizer, starting_size)?;
        let added = first_free as u32..tokenizer.id_count() as u32;
        ensure!(
            adapter.is_none() || added.is_empty(),
            "--adapter_name_or_path has no rows for the new tokens {}; merge that adapter, and train a new one on \
             the result",
            names(&Vec::from_iter(added), tokenizer)
        );
        let size = if added.is_empty() { starting_size } else { starting_size.max(added.end as usize) };
        let (trainable_tokens, trainable_names) = (Value::Null, None);
        let mut vocabulary =
            Self { size, starting_size, added, trainable_tokens, awaits_weights: false, trainable_names };
        if let Some(lora) = options.lora.as_ref().filter(|_| adapter.is_none()) {
            vocabulary.choose_before_weights(&model, lora, resumed)?;
        }
        vocabulary.name_trainable(options, (files, adapter), tokenizer)?;
        Ok((vocabulary, template_override))
    }

    /// Returns the tokens that the run adds, and any other that gets a new row.
    fn new_tokens(&self) -> impl Iterator<Item = u32> {
        self.added.clone().chain(self.starting_size as u32..self.size as u32)
    }

    fn choose_before_weights(
        &mut self,
        model: &ModelSpec,
        lora: &Lora,
        resumed: Option<&Value>,
    ) -> Result<()> {
        let plain = adapter::new_decoder(model.clone().with_vocab_size(self.size), lora, &Value::Null)?;
        let (tables, asked) = (frozen_tables(&plain), lora.trainable_tokens.as_deref());
        if let Some(ids) = asked {
            ensure!(
                !ids.is_empty() || self.added.is_empty() || tables.is_empty(),
                "with --lora_trainable_token_indices none, the added tokens could not be learnt; leave the flag out, \
                 or name the embedding and the head in --lora_modules_to_save"
            );
            ensure!(
                ids.is_empty() || !tables.is_empty(),
                "--lora_trainable_token_indices has nothing to train: the embedding and the head train whole or have \
                 adapters; leave the flag out"
            );
        }
        let ids = asked.unwrap_or_default().iter().copied().chain(self.new_tokens()).collect();
        self.trainable_tokens = by_module(&plain, &tables, &ids);
        self.awaits_weights = asked.is_none() && resumed.is_none() && !tables.is_empty();
        // A resumed run keeps what it began with, even if that was with no token rows.
        if let Some(config) = resumed.filter(|config| asked.is_none() && self.suits(config)) {
            self.trainable_tokens = config[TRAINABLE_TOKENS].clone();
        }
        Ok(())
    }

    /// Whether an adapter's config can be of a run with this vocabulary. If not, the resume is refused later.
    fn suits(&self, config: &Value) -> bool {
        let ids = listed_tokens(config);
        self.new_tokens().all(|id| ids.contains(&id.into())) && ids.iter().all(|&id| id < self.size as u64)
    }

    /// Makes trainable the rows of the tokens in `train` that the model cannot tell apart. `files` have its weights.
    pub(crate) fn add_untrained(
        &mut self,
        options: &Options,
        files: &ModelFiles,
        tokenizer: &Tokenizer,
        train: &Prepared,
    ) -> Result<()> {
        let (decoder, is_tied) = (self.decoder(options, files, None)?, read_spec(files)?.is_tied());
        let mut tables = frozen_tables(&decoder);
        if is_tied && !decoder.spec.is_tied() {
            // PEFT cannot train rows of an embedding whose tied head has an adapter.
            tables.retain(|&table| decoder.parameters[table].name == model::HEAD_WEIGHT);
        }
        let weights = InitialWeights::open(files, None, &decoder, options.seed)?;
        let candidates = untrained_tokens::candidates(&train.open()?, tokenizer, self.size);
        let mut ids: BTreeSet<u32> = self.new_tokens().collect();
        for &table in &tables {
            ids.extend(untrained_tokens::find((&decoder, &weights), table, &candidates, tokenizer)?);
        }
        (self.trainable_tokens, self.awaits_weights) = (by_module(&decoder, &tables, &ids), false);
        self.name_trainable(options, (files, None), tokenizer)
    }

    fn name_trainable(
        &mut self,
        options: &Options,
        (files, adapter): (&ModelFiles, Option<&ModelFiles>),
        tokenizer: &Tokenizer,
    ) -> Result<()> {
        let ids = adapter::trainable_tokens(&self.decoder(options, files, adapter)?);
        self.trainable_names = (!ids.is_empty()).then(|| names(&ids, tokenizer));
        Ok(())
    }

    /// Returns the model in `files` as the run trains it, with this vocabulary.
    pub(crate) fn decoder(
        &self,
        options: &Options,
        files: &ModelFiles,
        adapter: Option<&ModelFiles>,
    ) -> Result<Decoder> {
        let base = read_spec(files)?;
        let model = base.clone().with_vocab_size(self.size);
        let Some(lora) = &options.lora else { return self.without_adapter(options, model) };
        let mut decoder = match adapter {
            Some(adapter) => adapter::continued_decoder(base.clone(), lora, adapter)?,
            None => adapter::new_decoder(model, lora, &self.trainable_tokens)?,
        };
        let stored = adapter.map(|files| StoredAdapter::open(files, &decoder, base.is_tied())).transpose()?;
        let differs_from_base = |table: usize| {
            // Trainable rows stand for all the new rows of their table.
            let has_frozen_new_rows =
                self.size != base.vocab_size() && decoder.trainable_tokens_of(table).is_none();
            has_frozen_new_rows || stored.as_ref().is_some_and(|stored| stored.holds(table))
        };
        let frozen = decoder.vocabulary_tables().filter(|&table| !decoder.parameters[table].trainable);
        decoder.saved_tables = frozen.filter(|&table| differs_from_base(table)).collect();
        Ok(decoder)
    }

    fn without_adapter(&self, options: &Options, model: ModelSpec) -> Result<Decoder> {
        let decoder = Decoder::partly_frozen(model, &options.freezing.frozen, &options.freezing.unfrozen)?;
        let frozen = decoder
            .vocabulary_tables()
            .map(|table| &decoder.parameters[table])
            .find(|table| !table.trainable);
        if let Some(table) = frozen.filter(|_| !self.added.is_empty()) {
            bail!(
                "`{}` is frozen, so the added tokens could not be learnt; let it train, or add none",
                table.name
            );
        }
        Ok(decoder)
    }

    /// Returns labelled lines for the plan.
    pub(crate) fn details(&self) -> Vec<(String, String)> {
        let mut details = Vec::new();
        if !self.added.is_empty() {
            let rows = match self.size - self.starting_size {
                0 => "in spare rows".to_owned(),
                _ => format!("growing it from {} to {}", self.starting_size, self.size),
            };
            details.push(("vocabulary".to_owned(), format!("{} new token(s), {rows}", self.added.len())));
        }
        let mut trained =
            Vec::from_iter(self.trainable_names.as_ref().map(|names| format!("trained for {names}")));
        if self.awaits_weights {
            trained.push("will train for any token that the weights show to be untrained".to_owned());
        }
        if !trained.is_empty() {
            details.push(("token rows".to_owned(), trained.join("\n")));
        }
        details
    }
}

/// Returns those of the embedding and the head that neither train whole nor have an adapter.
fn frozen_tables(decoder: &Decoder) -> Vec<usize> {
    let is_frozen =
        |&table: &usize| !decoder.parameters[table].trainable && decoder.adapter_of(table).is_none();
    decoder.vocabulary_tables().filter(is_frozen).collect()
}

/// Returns the `trainable_token_indices` that trains the rows `ids` of each of the `tables`.
fn by_module(decoder: &Decoder, tables: &[usize], ids: &BTreeSet<u32>) -> Value {
    if tables.is_empty() || ids.is_empty() {
        return Value::Null;
    }
    let name = |table: usize| decoder.parameters[table].module().rsplit('.').next().unwrap_or_default();
    tables.iter().map(|&table| (name(table), Value::from_iter(ids.iter().copied()))).collect()
}

fn names(ids: &[u32], tokenizer: &Tokenizer) -> String {
    let name = |&id: &u32| match tokenizer.inner().id_to_token(id) {
        Some(text) => format!("{} ({id})", text.escape_debug()),
        None => id.to_string(),
    };
    let named = Vec::from_iter(ids.iter().take(MAX_NAMED).map(name)).join(", ");
    if ids.len() > MAX_NAMED { format!("{named} and {} more", ids.len() - MAX_NAMED) } else { named }
}
