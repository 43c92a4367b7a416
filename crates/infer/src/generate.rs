//! Completes a prompt on one device, to see what a fine-tune has learnt.

use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use config::options::Device;
use cuda::{Gpu, GpuSettings};
use data::Prompt;
use hub::{ModelFiles, Need, Tokenizer};
use kernels::{Backend, Cpu, Dtype, Isa};
use model::{DecodeSession, Decoder, Parameter, Resident};
use serde::Serialize;
use train::weights::identity::{BaseIdentity, WeightsHash};
use train::weights::initial::InitialWeights;
use train::weights::quantization::StoredQuantization;
use train::weights::{adapter, read_spec};
use train::{Gpus, kernel_cache};

use crate::{BaseQuantization, Sampler};

/// The number of a weight's elements that are read at once.
const CHUNK: usize = 1 << 22;

#[derive(Clone, Debug)]
pub struct Generate {
    /// A model or an adapter: a folder, or a repository on the Hub.
    pub model: String,
    /// This replaces the model that an adapter names.
    pub base: Option<String>,
    /// Whether that may differ from the model that the adapter was trained on.
    pub allow_different_base: bool,
    pub quantization: BaseQuantization,
    pub prompt: Prompt,
    pub max_new_tokens: usize,
    pub sampler: Sampler,
    pub device: Device,
    pub bf16: bool,
}

#[derive(Debug, Serialize)]
pub struct Completion {
    pub prompt_tokens: Vec<u32>,
    /// The new tokens, with the end token if one came.
    pub tokens: Vec<u32>,
    /// The new text, without special tokens.
    pub text: String,
    pub ending: Ending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    EndToken,
    MaxNewTokens,
    /// The model's table of positions has no more.
    LastPosition,
}

impl Generate {
    /// `show` gets the text piece by piece, as it is made.
    pub fn run(&self, show: impl FnMut(&str) -> Result<()>) -> Result<Completion> {
        self.sampler.check()?;
        let mut source = Source::find(self)?;
        let scheme = self.quantization.scheme(source.adapter.as_ref())?;
        StoredQuantization::of(&source.base)?.choose(&mut source.decoder, scheme);
        let tokenizer = source.tokenizer()?;
        let model = &source.decoder.spec;
        let was_trained_raw = source.adapter.as_ref().unwrap_or(&source.base).takes_raw_prompts();
        let prompt = self.prompt.tokens(&tokenizer, model.vocab_size(), was_trained_raw)?;
        let (length, positions) = (prompt.len(), model.max_positions().unwrap_or(usize::MAX));
        ensure!(
            length < positions,
            "the prompt has {length} tokens and the model {positions} positions; shorten it"
        );
        let longest = length.saturating_add(self.max_new_tokens).min(positions);

        let compute = if self.bf16 { Dtype::Bf16 } else { Dtype::F32 };
        let device = open_device(self.device, source.decoder.bytes_to_generate(compute, longest))?;
        let mut weights = source.load(&*device, compute, self.allow_different_base)?;
        let runtime = source.decoder.runtime(device, compute, longest)?;
        let mut session = DecodeSession::new(&source.decoder, &runtime, longest)?;
        let next_logits = |tokens: &[u32]| session.feed(&mut weights, tokens);
        self.complete(next_logits, (&tokenizer, &source.end_tokens(&tokenizer)), (prompt, longest), show)
    }

    fn complete(
        &self,
        mut next_logits: impl FnMut(&[u32]) -> Result<Vec<f32>>,
        (tokenizer, end_tokens): (&Tokenizer, &[u32]),
        (prompt_tokens, longest): (Vec<u32>, usize),
        mut show: impl FnMut(&str) -> Result<()>,
    ) -> Result<Completion> {
        let mut stream = tokenizer.inner().decode_stream(true);
        let mut decode =
            |token| stream.step(token).map_err(|error| anyhow!("cannot decode a token: {error}"));
        // Whether a first word has a space before it depends on what it follows.
        prompt_tokens.iter().try_for_each(|&token| decode(token).map(drop))?;

        let hits_last_position = longest - prompt_tokens.len() < self.max_new_tokens;
        let mut ending = if hits_last_position { Ending::LastPosition } else { Ending::MaxNewTokens };
        let (mut tokens, mut text) = (Vec::new(), String::new());
        for position in prompt_tokens.len()..longest {
            let unseen = tokens.last().map_or(&prompt_tokens[..], std::slice::from_ref);
            let token = self.sampler.choose(&next_logits(unseen)?, position)?;
            tokens.push(token);
            if end_tokens.contains(&token) {
                ending = Ending::EndToken;
                break;
            }
            let piece = decode(token)?.unwrap_or_default();
            show(&piece)?;
            text += &piece;
        }
        Ok(Completion { prompt_tokens, tokens, text, ending })
    }
}

/// A model, or an adapter with its base.
struct Source {
    decoder: Decoder,
    base: ModelFiles,
    adapter: Option<ModelFiles>,
}

impl Source {
    fn find(Generate { model, base, allow_different_base, .. }: &Generate) -> Result<Self> {
        let files = ModelFiles::find_model_or_adapter(model)?;
        if !files.is_adapter() {
            ensure!(base.is_none(), "{model} is a whole model, so it takes no --model_name_or_path");
            ensure!(!allow_different_base, "{model} is a whole model, so it takes no --allow_different_base");
            return Ok(Self { decoder: Decoder::frozen(read_spec(&files)?), base: files, adapter: None });
        }
        let base = adapter::find_base(&files, base.as_deref(), Need::Weights)?;
        let decoder = adapter::stored_decoder(read_spec(&base)?, &files)?;
        Ok(Self { decoder, base, adapter: Some(files) })
    }

    /// An adapter's folder has the tokenizer and the template that it was trained with.
    fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::load(self.adapter.as_ref().filter(|adapter| adapter.has_tokenizer()).unwrap_or(&self.base))
    }

    fn end_tokens(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let mut tokens = Vec::from_iter(tokenizer.eos().map(|token| token.id));
        for files in self.adapter.iter().chain([&self.base]) {
            tokens.extend(files.generation_eos_ids());
        }
        tokens
    }

    fn load(&self, device: &dyn Backend, compute: Dtype, any_base: bool) -> Result<Resident> {
        let weights = InitialWeights::open(&self.base, self.adapter.as_ref(), &self.decoder, 0)?;
        weights.check_unused()?;
        let recorded = weights.recorded_base().filter(|_| !any_base);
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

/// Returns the first GPU, or all cores. It must have `needed` bytes.
fn open_device(device: Device, needed: usize) -> Result<Rc<dyn Backend>> {
    let gpu_info = Gpus::take(device, None, &comm::Identity::single_rank())?;
    let total = gpu_info.as_ref().map_or_else(train::total_bytes, |gpu_info| Ok(gpu_info.total_bytes))?;
    let [shown_needed, shown_total] = [needed, total].map(train::size);
    ensure!(
        needed <= total,
        "the weights and the cache need {shown_needed}, and the device has {shown_total}; give --bf16, \
         --base_quantization nf4, fewer --max_new_tokens or another --device"
    );
    let Some(gpu_info) = gpu_info else {
        let cores = std::thread::available_parallelism().context("cannot count the cores")?;
        return Ok(Rc::new(Cpu::new(Isa::choose()?, cores.get())?));
    };
    // Only the prompt goes through the attention kernel, once, which is not worth compiling a cuDNN plan for.
    let settings = GpuSettings {
        tf32: false,
        offload: false,
        profile: false,
        disable_cudnn: true,
        kernel_cache: kernel_cache(),
    };
    Ok(Rc::new(Gpu::open(&gpu_info, settings)?))
}
