//! Completes prompts on one device, to see what a fine-tune has learnt.
//!
//! A [`Generator`] refuses what it cannot do before any weight is read. It then loads them once, for any number of calls.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use config::options::Device;
use cuda::{Gpu, GpuInfo, GpuSettings};
use data::{ModelLimits, Prompt, PromptTokenizer};
use hub::{TextStream, Tokenizer};
use kernels::{Backend, Cpu, Dtype, Isa};
use model::{Ending, Generation, Request, Resident, Sampler};
use serde::Serialize;
use train::{Gpus, kernel_cache};

use crate::batches;
use crate::source::{ModelChoice, Source};

#[derive(Clone, Debug)]
pub struct GenerateOptions {
    pub model: ModelChoice,
    pub max_new_tokens: usize,
    pub sampler: Sampler,
    pub device: Device,
    pub bf16: bool,
}

/// A model that has been found, without its weights.
pub struct Generator {
    options: GenerateOptions,
    source: Source,
    tokenizer: Tokenizer,
    compute: Dtype,
    gpu_info: Option<GpuInfo>,
    device_bytes: usize,
}

/// The device, with the model's weights on it.
pub struct DeviceWeights {
    weights: Resident,
    device: Rc<dyn Backend>,
}

/// Tokenized prompts, in their order, in batches that fit the device.
pub struct Batches(Vec<Vec<Request>>);

#[derive(Debug, Serialize)]
pub struct Completion<'a> {
    pub prompt_tokens: &'a [u32],
    /// The new tokens, with the end token if one came.
    pub tokens: &'a [u32],
    /// The new text, without the end token.
    pub text: &'a str,
    pub ending: Ending,
}

/// What there is to show of one prompt's answer.
pub enum Progress<'a> {
    Start,
    /// This follows every pass through the model, even one that adds no text, so that the caller can stop soon.
    Text(&'a str),
    End(Completion<'a>),
}

/// The new tokens of all answers, and the time that they took with their prompts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Throughput {
    pub tokens: usize,
    pub elapsed: Duration,
}

impl Generator {
    pub fn open(options: GenerateOptions) -> Result<Self> {
        let source = Source::open(&options.model)?;
        let tokenizer = source.tokenizer()?;
        let compute = if options.bf16 { Dtype::Bf16 } else { Dtype::F32 };
        let gpu_info = Gpus::take(options.device, None, &comm::Identity::single_rank())?;
        let device_bytes =
            gpu_info.as_ref().map_or_else(train::total_bytes, |gpu_info| Ok(gpu_info.total_bytes))?;
        Ok(Self { options, source, tokenizer, compute, gpu_info, device_bytes })
    }

    pub fn prompt_tokenizer(&self) -> Result<PromptTokenizer<'_>> {
        let spec = &self.source.decoder.spec;
        let limits = ModelLimits { vocab_size: spec.vocab_size(), max_positions: spec.max_positions() };
        PromptTokenizer::new(&self.tokenizer, limits, self.source.takes_raw_prompts())
    }

    /// Returns the length that the model was made for. With RoPE it can go on beyond that, but seldom well.
    pub fn context_length(&self) -> Option<usize> {
        self.source.context_length()
    }

    /// Fails if a prompt cannot be tokenized, or does not fit the model or the device.
    pub fn plan(&self, prompts: &[Prompt]) -> Result<Batches> {
        let decoder = &self.source.decoder;
        let GenerateOptions { max_new_tokens, sampler, .. } = self.options;
        let tokens = self.prompt_tokenizer()?.tokenize(prompts)?;
        let requests =
            Vec::from_iter(tokens.into_iter().map(|prompt| Request { prompt, max_new_tokens, sampler }));
        let bytes = |request: &Request| decoder.bytes_to_generate(self.compute, request.max_length(decoder));
        let text_bytes = Vec::from_iter(requests.iter().map(bytes));
        let ranges = batches::split(decoder.resident_bytes(self.compute), &text_bytes, self.device_bytes)?;
        Ok(Batches(ranges.into_iter().map(|range| requests[range].to_vec()).collect()))
    }

    /// `warn` is told of stored tensors that the model has no use for.
    pub fn load(&self, warn: fn(&str)) -> Result<DeviceWeights> {
        let device = open_device(self.gpu_info.as_ref())?;
        Ok(DeviceWeights { weights: self.source.load(&*device, self.compute, warn)?, device })
    }

    /// `show` gets one answer after another, with its prompt's index, as soon as each part is known.
    pub fn complete(
        &self,
        Batches(batches): &Batches,
        DeviceWeights { weights, device }: &mut DeviceWeights,
        mut show: impl FnMut(usize, Progress) -> Result<()>,
    ) -> Result<Throughput> {
        let (decoder, end_tokens) = (&self.source.decoder, self.source.end_tokens(&self.tokenizer));
        let max_length =
            batches.iter().flatten().map(|request| request.max_length(decoder)).fold(1, usize::max);
        let runtime = decoder.runtime(device.clone(), self.compute, max_length)?;
        let (mut throughput, mut index) = (Throughput::default(), 0);
        for batch in batches {
            let mut generation =
                Generation::new(decoder, &runtime, batch, &end_tokens, Generation::PREFILL_TOKENS)?;
            for (text, request) in batch.iter().enumerate() {
                let show = |progress: Progress| show(index, progress);
                throughput.elapsed += self.follow(&mut generation, weights, (text, request), show)?;
                throughput.tokens += generation.answers()[text].tokens.len();
                index += 1;
            }
        }
        Ok(throughput)
    }

    /// Steps the batch until one of its texts has ended, and shows that as it grows. Returns the time of the steps.
    fn follow(
        &self,
        generation: &mut Generation,
        weights: &mut Resident,
        (text, Request { prompt, .. }): (usize, &Request),
        mut show: impl FnMut(Progress) -> Result<()>,
    ) -> Result<Duration> {
        let mut stream = TextStream::new(&self.tokenizer, prompt);
        let (mut whole, mut seen, mut elapsed) = (String::new(), 0, Duration::ZERO);
        show(Progress::Start)?;
        let ending = loop {
            let answer = &generation.answers()[text];
            let new_tokens = &answer.text_tokens()[seen..];
            let piece = new_tokens.iter().map(|&token| stream.push(token)).collect::<Result<String>>()?;
            show(Progress::Text(&piece))?;
            whole += &piece;
            seen += new_tokens.len();
            if let Some(ending) = answer.ending {
                break ending;
            }
            let started = Instant::now();
            generation.step(weights)?;
            elapsed += started.elapsed();
        };
        let rest = stream.finish()?;
        show(Progress::Text(&rest))?;
        whole += &rest;
        let tokens = &generation.answers()[text].tokens;
        show(Progress::End(Completion { prompt_tokens: prompt, tokens, text: &whole, ending }))?;
        Ok(elapsed)
    }
}

/// Returns the GPU, or all cores.
fn open_device(gpu_info: Option<&GpuInfo>) -> Result<Rc<dyn Backend>> {
    let Some(gpu_info) = gpu_info else {
        let cores = std::thread::available_parallelism().context("cannot count the cores")?;
        return Ok(Rc::new(Cpu::new(Isa::choose()?, cores.get())?));
    };
    // The shapes of attention change as the texts grow and end, and cuDNN would compile a plan for each.
    let settings =
        GpuSettings { disable_cudnn: true, kernel_cache: kernel_cache(), ..GpuSettings::default() };
    Ok(Rc::new(Gpu::open(gpu_info, settings)?))
}
