//! Finds and loads the model that generates.

use anyhow::{Result, ensure};
use hub::{ModelFiles, Need, Tokenizer};
use kernels::{Backend, Dtype};
use model::{Decoder, Parameter, Resident};
use train::weights::adapter;
use train::weights::identity::{BaseIdentity, WeightsHash};
use train::weights::pretrained::Pretrained;
use train::weights::quantization::StoredQuantization;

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

/// The model that generates, with its base quantised as chosen.
pub(crate) struct Source {
    pub(crate) decoder: Decoder,
    files: Pretrained,
    allow_different_base: bool,
}

impl Source {
    pub(crate) fn open(choice: &ModelChoice) -> Result<Self> {
        let ModelChoice { ref name, ref base, allow_different_base, quantization } = *choice;
        let named = ModelFiles::find_model_or_adapter(name)?;
        let files = if named.is_adapter() {
            Pretrained {
                base: adapter::find_base(&named, base.as_deref(), Need::Weights)?,
                adapter: Some(named),
            }
        } else {
            ensure!(base.is_none(), "{name} is a whole model, so it takes no --model_name_or_path");
            ensure!(!allow_different_base, "{name} is a whole model, so it takes no --allow_different_base");
            Pretrained { base: named, adapter: None }
        };
        let mut decoder = files.decoder()?;
        StoredQuantization::of(&files.base)?
            .choose(&mut decoder, quantization.scheme(files.adapter.as_ref())?);
        Ok(Self { decoder, files, allow_different_base })
    }

    pub(crate) fn context_length(&self) -> Option<usize> {
        self.files.base.text_config()["max_position_embeddings"].as_u64()?.try_into().ok()
    }

    pub(crate) fn takes_raw_prompts(&self) -> bool {
        self.files.named().takes_raw_prompts()
    }

    pub(crate) fn tokenizer(&self) -> Result<Tokenizer> {
        self.files.tokenizer()
    }

    pub(crate) fn end_tokens(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        tokenizer.end_tokens(self.files.adapter.iter().chain([&self.files.base]))
    }

    pub(crate) fn load(&self, device: &dyn Backend, compute: Dtype, warn: fn(&str)) -> Result<Resident> {
        let weights = self.files.weights(&self.decoder)?;
        if let Some(warning) = weights.check_unused()? {
            warn(&warning);
        }
        let recorded = weights.recorded_base().filter(|_| !self.allow_different_base);
        let check = |found| self.files.check_base(recorded.as_ref(), &found, adapter::DIFFERENT_BASE_HINT);
        let config = self.files.base.config();
        check(BaseIdentity::of_config(config))?;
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
        check(BaseIdentity::new(config, hash))?;
        Ok(Resident { weights: tensors, gradients: Vec::new() })
    }
}
