//! Finds and loads the model that generates.

use anyhow::{Result, ensure};
use hub::{ModelFiles, Need, Tokenizer};
use kernels::{Backend, Dtype};
use model::{Decoder, Parameter, Resident};
use train::weights::identity::{BaseIdentity, WeightsHash};
use train::weights::initial::InitialWeights;
use train::weights::quantization::StoredQuantization;
use train::weights::{adapter, read_spec};

use crate::BaseQuantization;

/// The number of a weight's elements that are read at once.
const CHUNK: usize = 1 << 22;

/// The model to generate with, as the user has named it.
#[derive(Clone, Debug)]
pub struct ModelChoice {
    /// A model or an adapter: a folder, or a repository on the Hub.
    pub name: String,
    /// This replaces the model that an adapter names.
    pub base: Option<String>,
    /// Whether that may differ from the model that the adapter was trained on.
    pub allow_different_base: bool,
    pub quantization: BaseQuantization,
}

/// A model, or an adapter with its base.
pub(crate) struct Source {
    pub(crate) decoder: Decoder,
    base: ModelFiles,
    adapter: Option<ModelFiles>,
    allow_different_base: bool,
}

impl Source {
    pub(crate) fn open(choice: &ModelChoice) -> Result<Self> {
        let ModelChoice { ref name, ref base, allow_different_base, quantization } = *choice;
        let files = ModelFiles::find_model_or_adapter(name)?;
        let (mut decoder, base, adapter) = if files.is_adapter() {
            let base = adapter::find_base(&files, base.as_deref(), Need::Weights)?;
            (adapter::stored_decoder(read_spec(&base)?, &files)?, base, Some(files))
        } else {
            ensure!(base.is_none(), "{name} is a whole model, so it takes no --model_name_or_path");
            ensure!(!allow_different_base, "{name} is a whole model, so it takes no --allow_different_base");
            (Decoder::frozen(read_spec(&files)?), files, None)
        };
        StoredQuantization::of(&base)?.choose(&mut decoder, quantization.scheme(adapter.as_ref())?);
        Ok(Self { decoder, base, adapter, allow_different_base })
    }

    pub(crate) fn context_length(&self) -> Option<usize> {
        self.base.text_config()["max_position_embeddings"].as_u64()?.try_into().ok()
    }

    pub(crate) fn takes_raw_prompts(&self) -> bool {
        self.adapter.as_ref().unwrap_or(&self.base).takes_raw_prompts()
    }

    /// An adapter's folder has the tokenizer and the template that it was trained with.
    pub(crate) fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::load(self.adapter.as_ref().filter(|adapter| adapter.has_tokenizer()).unwrap_or(&self.base))
    }

    pub(crate) fn end_tokens(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        tokenizer.end_tokens(self.adapter.iter().chain([&self.base]))
    }

    pub(crate) fn load(&self, device: &dyn Backend, compute: Dtype, warn: fn(&str)) -> Result<Resident> {
        let weights = InitialWeights::open(&self.base, self.adapter.as_ref(), &self.decoder, 0)?;
        if let Some(warning) = weights.check_unused()? {
            warn(&warning);
        }
        let recorded = weights.recorded_base().filter(|_| !self.allow_different_base);
        let check = |found: BaseIdentity| match &self.adapter {
            Some(files) => adapter::check_base(
                (files, recorded.as_ref()),
                (&self.base, &found),
                adapter::DIFFERENT_BASE_HINT,
            ),
            None => Ok(()),
        };
        check(BaseIdentity::of_config(self.base.config()))?;
        let (mut values, mut hash) = (vec![0.0; CHUNK], WeightsHash::default());
        let load = |(index, parameter): (usize, &Parameter)| {
            let (storage, len) = (parameter.storage, parameter.elements());
            let tensor = device.allocate(1, storage.stored_len(len), storage.dtype(compute))?;
            for first in (0..len).step_by(CHUNK) {
                let elements = first..len.min(first + CHUNK);
                let part = storage.view(&tensor, elements.clone());
                if storage.format().is_some() {
                    let mut stored = vec![0; part.bytes()];
                    weights.read_quantized(index, elements, &mut stored, &mut hash)?;
                    device.upload(&stored, &part)?;
                } else {
                    weights.read(index, first, &mut values[..part.len()], &mut hash)?;
                    device.write(&values[..part.len()], &part)?;
                }
            }
            Ok(Some(tensor))
        };
        let tensors = self.decoder.parameters.iter().enumerate().map(load).collect::<Result<_>>()?;
        check(BaseIdentity::new(self.base.config(), hash))?;
        Ok(Resident { weights: tensors, gradients: Vec::new() })
    }
}
