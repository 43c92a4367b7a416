//! Completes prompts on one device, to see what a fine-tune has learnt.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use config::options::Device;
use cuda::{Gpu, GpuInfo, GpuSettings};
use data::Prompt;
use hub::Tokenizer;
use kernels::{Backend, Cpu, Dtype, Isa};
use model::{Answer, Ending, Generation, Request, Sampler};
use serde::Serialize;
use train::{Gpus, kernel_cache};

use crate::source::Source;
use crate::{BaseQuantization, batches};

/// A pass takes at most this many tokens of the prompts. More would need more memory, and be no faster.
const PREFILL_TOKENS: usize = 1024;

#[derive(Clone, Debug)]
pub struct Generate {
    /// A model or an adapter: a folder, or a repository on the Hub.
    pub model: String,
    /// This replaces the model that an adapter names.
    pub base: Option<String>,
    /// Whether that may differ from the model that the adapter was trained on.
    pub allow_different_base: bool,
    pub quantization: BaseQuantization,
    pub prompts: Vec<Prompt>,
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

/// What there is to show of one prompt's answer.
pub enum Progress<'a> {
    Start,
    Text(&'a str),
    End(&'a Completion),
}

/// The new tokens of all answers, and the time that they took with their prompts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Throughput {
    pub tokens: usize,
    pub elapsed: Duration,
}

impl Generate {
    /// `show` gets one answer after another, with its prompt's index, as soon as each part is known.
    pub fn run(&self, mut show: impl FnMut(usize, Progress) -> Result<()>) -> Result<Throughput> {
        let Sampler { temperature, top_p, .. } = self.sampler;
        ensure!((0.0..f64::INFINITY).contains(&temperature), "--temperature must be 0 or more");
        ensure!(top_p > 0.0 && top_p <= 1.0, "--top_p must be above 0 and at most 1");
        let source = Source::open(self)?;
        let (decoder, tokenizer) = (&source.decoder, source.tokenizer()?);
        let requests = self.requests(&source, &tokenizer)?;
        let lengths = Vec::from_iter(requests.iter().map(|request| request.max_length(decoder)));

        let compute = if self.bf16 { Dtype::Bf16 } else { Dtype::F32 };
        let gpu_info = Gpus::take(self.device, None, &comm::Identity::single_rank())?;
        let total = gpu_info.as_ref().map_or_else(train::total_bytes, |gpu_info| Ok(gpu_info.total_bytes))?;
        let text_bytes =
            Vec::from_iter(lengths.iter().map(|&length| decoder.bytes_to_generate(compute, length)));
        let batches = batches::split(decoder.resident_bytes(compute), &text_bytes, total)?;
        let device = open_device(gpu_info)?;
        let mut weights = source.load(&*device, compute, self.allow_different_base)?;
        let runtime = decoder.runtime(device, compute, lengths.iter().copied().fold(1, usize::max))?;
        let end_tokens = source.end_tokens(&tokenizer);

        let mut throughput = Throughput::default();
        for batch in batches {
            let mut generation =
                Generation::new(decoder, &runtime, &requests[batch.clone()], &end_tokens, PREFILL_TOKENS)?;
            for (text, index) in batch.enumerate() {
                let answer_beyond = |seen: usize| {
                    let is_behind = |answer: &Answer| answer.tokens.len() <= seen && answer.ending.is_none();
                    let started = Instant::now();
                    while is_behind(&generation.answers()[text]) {
                        generation.step(&mut weights)?;
                    }
                    throughput.elapsed += started.elapsed();
                    Ok(generation.answers()[text].clone())
                };
                let show = |progress: Progress| show(index, progress);
                throughput.tokens += follow(&tokenizer, &requests[index].prompt, answer_beyond, show)?;
            }
        }
        Ok(throughput)
    }

    fn requests(&self, source: &Source, tokenizer: &Tokenizer) -> Result<Vec<Request>> {
        let model = &source.decoder.spec;
        let request = |prompt: &Prompt| {
            let prompt = prompt.tokens(tokenizer, model.vocab_size(), source.takes_raw_prompts())?;
            let (length, positions) = (prompt.len(), model.max_positions().unwrap_or(usize::MAX));
            ensure!(
                length < positions,
                "the prompt has {length} tokens and the model {positions} positions; shorten it"
            );
            Ok(Request { prompt, max_new_tokens: self.max_new_tokens, sampler: self.sampler })
        };
        match &self.prompts[..] {
            [prompt] => Ok(vec![request(prompt)?]),
            prompts => {
                let numbered = |(prompt, number)| request(prompt).with_context(|| format!("prompt {number}"));
                prompts.iter().zip(1_usize..).map(numbered).collect()
            }
        }
    }
}

/// Shows one answer as it grows, and returns its number of tokens. `answer_beyond` returns the answer once it has more
/// than the given number, or has ended.
fn follow(
    tokenizer: &Tokenizer,
    prompt: &[u32],
    mut answer_beyond: impl FnMut(usize) -> Result<Answer>,
    mut show: impl FnMut(Progress) -> Result<()>,
) -> Result<usize> {
    let mut stream = tokenizer.inner().decode_stream(true);
    let mut decode = |token| stream.step(token).map_err(|error| anyhow!("cannot decode a token: {error}"));
    // Whether a first word has a space before it depends on what it follows.
    prompt.iter().try_for_each(|&token| decode(token).map(drop))?;
    show(Progress::Start)?;
    let (mut seen, mut text) = (0, String::new());
    loop {
        let Answer { tokens, ending } = answer_beyond(seen)?;
        let before_end_token = tokens.len() - usize::from(ending == Some(Ending::EndToken));
        for &token in &tokens[seen..before_end_token] {
            let piece = decode(token)?.unwrap_or_default();
            show(Progress::Text(&piece))?;
            text += &piece;
        }
        seen = tokens.len();
        if let Some(ending) = ending {
            show(Progress::End(&Completion { prompt_tokens: prompt.to_vec(), tokens, text, ending }))?;
            return Ok(seen);
        }
    }
}

/// Returns the GPU, or all cores.
fn open_device(gpu_info: Option<GpuInfo>) -> Result<Rc<dyn Backend>> {
    let Some(gpu_info) = gpu_info else {
        let cores = std::thread::available_parallelism().context("cannot count the cores")?;
        return Ok(Rc::new(Cpu::new(Isa::choose()?, cores.get())?));
    };
    // The shapes of attention change as the texts grow and end, and cuDNN would compile a plan for each.
    let settings = GpuSettings {
        tf32: false,
        offload: false,
        profile: false,
        disable_cudnn: true,
        kernel_cache: kernel_cache(),
    };
    Ok(Rc::new(Gpu::open(&gpu_info, settings)?))
}
