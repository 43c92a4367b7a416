//! A model that is used as it is stored: to be evaluated, to generate, or to be merged.

use anyhow::Result;
use hub::{ModelFiles, Tokenizer};
use model::Decoder;
use serde::{Deserialize, Serialize};

use super::identity::BaseIdentity;
use super::initial::InitialWeights;
use super::{adapter, read_spec};

/// The files of a model, or of an adapter and its base.
#[derive(Serialize, Deserialize)]
pub struct Pretrained {
    pub base: ModelFiles,
    pub adapter: Option<ModelFiles>,
}

impl Pretrained {
    /// Returns the files that the user has named: the adapter's, if there is one.
    pub fn named(&self) -> &ModelFiles {
        self.adapter.as_ref().unwrap_or(&self.base)
    }

    /// No weight of the decoder is quantised yet.
    pub fn decoder(&self) -> Result<Decoder> {
        let spec = read_spec(&self.base)?;
        match &self.adapter {
            Some(adapter) => adapter::stored_decoder(spec, adapter),
            None => Ok(Decoder::frozen(spec)),
        }
    }

    /// An adapter's folder has the tokenizer and the template that it was trained with.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::load(self.adapter.as_ref().filter(|adapter| adapter.has_tokenizer()).unwrap_or(&self.base))
    }

    pub fn weights<'a>(&self, decoder: &'a Decoder) -> Result<InitialWeights<'a>> {
        // Nothing is drawn at random, so any seed will do.
        InitialWeights::open(&self.base, self.adapter.as_ref(), decoder, 0)
    }

    /// Fails if the base, whose identity is `found`, is not what the adapter has `recorded`. `remedy` is a further way out.
    pub fn check_base(
        &self,
        recorded: Option<&BaseIdentity>,
        found: &BaseIdentity,
        remedy: &str,
    ) -> Result<()> {
        match &self.adapter {
            Some(adapter) => adapter::check_base((adapter, recorded), (&self.base, found), remedy),
            None => Ok(()),
        }
    }
}
