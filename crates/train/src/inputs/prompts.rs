//! The prompts of `--sample_prompts`, tokenized as `generate` would for one of the run's checkpoints.

use anyhow::{Context, Result, ensure};
use config::options::Samples;
use data::{ModelLimits, Prompt, PromptTokenizer};
use hub::{ExportSettings, ModelFiles, Tokenizer};
use model::{Request, Sampler};
use serde::{Deserialize, Serialize};

/// Every answer goes into the journal at every evaluation, and is there for a person to read.
const MAX_PROMPTS: usize = 256;

#[derive(Serialize, Deserialize)]
pub(crate) struct Prompts {
    /// Each prompt as a person reads it. There is at least one.
    pub(crate) shown: Vec<String>,
    pub(crate) tokens: Vec<Vec<u32>>,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) max_new_tokens: usize,
}

pub(super) fn read(Samples { prompts: path, .. }: &Samples) -> Result<Vec<Prompt>> {
    let prompts = data::read_prompts(path).context("--sample_prompts")?;
    ensure!(
        prompts.len() <= MAX_PROMPTS,
        "--sample_prompts takes up to {MAX_PROMPTS} prompts, and {} has {}; keep a few, and give the rest to `shardtune \
         generate` afterwards",
        path.display(),
        prompts.len()
    );
    Ok(prompts)
}

impl Prompts {
    /// The run saves the model in `files` with these `settings`.
    pub(super) fn new(
        samples: &Samples,
        prompts: &[Prompt],
        (files, settings): (&ModelFiles, &ExportSettings),
        tokenizer: &Tokenizer,
        limits: ModelLimits,
    ) -> Result<Self> {
        let exported = settings.exported_tokenizer(tokenizer.clone())?;
        let takes_raw_prompts = settings.raw_prompts.unwrap_or(files.takes_raw_prompts());
        let tokens = PromptTokenizer::new(&exported, limits, takes_raw_prompts)?.tokenize(prompts)?;
        Ok(Self {
            shown: prompts.iter().map(Prompt::shown).collect(),
            tokens,
            end_tokens: [exported.end_tokens([]), settings.end_tokens(files, tokenizer)?].concat(),
            max_new_tokens: samples.max_new_tokens,
        })
    }

    pub(crate) fn requests(&self) -> Vec<Request> {
        let request = |prompt: &Vec<u32>| Request {
            prompt: prompt.clone(),
            max_new_tokens: self.max_new_tokens,
            sampler: Sampler::GREEDY,
        };
        self.tokens.iter().map(request).collect()
    }
}
