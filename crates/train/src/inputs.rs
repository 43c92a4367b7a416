//! The model's files and the tokenised data. One rank of each machine finds them, and tells the others.

use anyhow::{Context, Result};
use data::{Limits, Prepared, Split};
use hub::{ModelFiles, Need, Tokenizer};
use model::{Decoder, Description};
use serde::{Deserialize, Serialize};

use crate::output::Owned;
use crate::{Options, adapter};

#[derive(Serialize, Deserialize)]
pub(crate) struct Inputs {
    pub(crate) files: ModelFiles,
    /// The adapter to go on training.
    pub(crate) adapter: Option<ModelFiles>,
    pub(crate) train: Prepared,
    pub(crate) eval: Option<Prepared>,
}

impl Inputs {
    /// All but the model's weights.
    pub(crate) fn find(options: &Options) -> Result<(Self, Tokenizer)> {
        let files = find_model(options, Need::Metadata)?;
        let (model, tokenizer) = (describe(&files)?, Tokenizer::load(&files)?);
        let adapter = options.lora.as_ref().and_then(|lora| lora.adapter.as_deref());
        let adapter = adapter.map(ModelFiles::find_adapter).transpose()?;
        // Tokenising may take long, so a mistake in the adapter's settings is found first.
        decoder(options, &files, adapter.as_ref())?;
        let limits = Limits { vocab_size: model.vocabulary(), max_positions: model.max_positions() };
        let prepare = |split| data::prepare(&options.data, split, &tokenizer, limits, Owned::entries);
        let train = prepare(Split::Train)?;
        let eval = options.evaluation.is_wanted().then(|| prepare(Split::Eval)).transpose()?;
        Ok((Self { files, adapter, train, eval }, tokenizer))
    }

    pub(crate) fn fetch_weights(&mut self, options: &Options) -> Result<()> {
        self.files = find_model(options, Need::Weights)?;
        Ok(())
    }

    pub(crate) fn splits(&self) -> impl Iterator<Item = &Prepared> {
        std::iter::once(&self.train).chain(&self.eval)
    }
}

fn find_model(options: &Options, need: Need) -> Result<ModelFiles> {
    ModelFiles::find(&options.model.name_or_path, options.model.revision.as_deref(), need)
}

pub(crate) fn decoder(
    options: &Options,
    files: &ModelFiles,
    adapter: Option<&ModelFiles>,
) -> Result<Decoder> {
    match &options.lora {
        Some(lora) => adapter::decoder(describe(files)?, lora, adapter),
        None => Ok(Decoder::new(describe(files)?)),
    }
}

pub(crate) fn describe(files: &ModelFiles) -> Result<Description> {
    Description::from_config(files.config())
        .with_context(|| format!("in the config.json of {}", files.name()))
}
