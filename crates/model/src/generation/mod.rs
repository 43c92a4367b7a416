//! Completes a batch of prompts: each step is one pass, after which texts get their next token, and those that end leave.

pub(crate) mod decode;
mod sampling;

use std::num::NonZeroUsize;

use anyhow::Result;
use decode::{DecodeSession, Prediction};
pub use sampling::{LogitsNotFinite, Sampler};
use serde::{Deserialize, Serialize};

use crate::context::Runtime;
use crate::decoder::Decoder;
use crate::provider::WeightProvider;

/// Choosing from fewer logits than this takes too little time to start a thread for.
const THREAD_LOGITS: usize = 1 << 17;

/// A prompt, and how to continue it.
#[derive(Clone, Debug)]
pub struct Request {
    /// There is at least one token.
    pub prompt: Vec<u32>,
    pub max_new_tokens: usize,
    pub sampler: Sampler,
}

impl Request {
    /// Returns the most tokens that the text can reach, with its prompt. The [`Runtime`] must allow for them.
    pub fn max_length(&self, decoder: &Decoder) -> usize {
        let positions = decoder.spec.max_positions().unwrap_or(usize::MAX);
        self.prompt.len().saturating_add(self.max_new_tokens).min(positions)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    EndToken,
    MaxNewTokens,
    /// The model's table of positions has no more.
    LastPosition,
}

impl Ending {
    /// Returns the name that it has in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::EndToken => "end_token",
            Self::MaxNewTokens => "max_new_tokens",
            Self::LastPosition => "last_position",
        }
    }
}

/// What has been generated for a request so far.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    /// The new tokens, with the end token if one came.
    pub tokens: Vec<u32>,
    /// This is `None` while the text goes on.
    pub ending: Option<Ending>,
}

impl Answer {
    /// Returns the tokens that make the text: all but the end token.
    pub fn text_tokens(&self) -> &[u32] {
        &self.tokens[..self.tokens.len() - usize::from(self.ending == Some(Ending::EndToken))]
    }
}

/// Ranks that share sharded weights each have one of these, and all call [`step`](Self::step) until every one
/// [is finished](Self::is_finished).
pub struct Generation<'a> {
    session: DecodeSession<'a>,
    requests: &'a [Request],
    max_lengths: Vec<usize>,
    end_tokens: &'a [u32],
    answers: Vec<Answer>,
    cores: usize,
}

impl<'a> Generation<'a> {
    /// A pass should take at most this many tokens of the prompts. More would need more memory, and be no faster.
    pub const PREFILL_TOKENS: usize = 1024;
    /// Beyond this, more texts add little speed, and only delay the first answer.
    pub const MAX_TEXTS: usize = 64;

    /// A step takes at most `prefill_tokens` of the prompts, which bounds its activations. There may be no requests.
    pub fn new(
        decoder: &'a Decoder,
        runtime: &'a Runtime,
        requests: &'a [Request],
        end_tokens: &'a [u32],
        prefill_tokens: usize,
    ) -> Result<Self> {
        let max_lengths = Vec::from_iter(requests.iter().map(|request| request.max_length(decoder)));
        let mut generation = Self {
            session: DecodeSession::new(decoder, runtime, &max_lengths, prefill_tokens)?,
            requests,
            max_lengths,
            end_tokens,
            answers: vec![Answer::default(); requests.len()],
            cores: std::thread::available_parallelism().map_or(1, NonZeroUsize::get),
        };
        for (text, request) in requests.iter().enumerate() {
            assert!(!request.prompt.is_empty(), "prompt {text} is empty");
            generation.extend_or_end(text, &request.prompt);
        }
        Ok(generation)
    }

    /// Returns an answer for each request.
    pub fn answers(&self) -> &[Answer] {
        &self.answers
    }

    pub fn is_finished(&self) -> bool {
        self.answers.iter().all(|answer| answer.ending.is_some())
    }

    /// Runs exactly one forward pass through all units, even if every text has ended.
    pub fn step(&mut self, provider: &mut impl WeightProvider) -> Result<()> {
        let logits = self.session.pass(provider)?;
        let predictions = Vec::from_iter(logits.predictions());
        for (prediction, token) in predictions.iter().zip(self.choose(&predictions)?) {
            self.answers[prediction.text].tokens.push(token);
            self.extend_or_end(prediction.text, &[token]);
        }
        Ok(())
    }

    /// Gives the model a text's latest tokens, unless the text ends with them.
    fn extend_or_end(&mut self, text: usize, latest: &[u32]) {
        let (request, Answer { tokens, ending }) = (&self.requests[text], &mut self.answers[text]);
        if tokens.last().is_some_and(|token| self.end_tokens.contains(token)) {
            *ending = Some(Ending::EndToken);
        } else if tokens.len() == request.max_new_tokens {
            *ending = Some(Ending::MaxNewTokens);
        } else if request.prompt.len() + tokens.len() >= self.max_lengths[text] {
            *ending = Some(Ending::LastPosition);
        } else {
            self.session.extend(text, latest);
        }
    }

    /// Returns a token for each prediction.
    fn choose(&self, predictions: &[Prediction]) -> Result<Vec<u32>> {
        let Self { requests, answers, .. } = self;
        let choose = |&Prediction { text, logits }: &Prediction| {
            let Request { prompt, sampler, .. } = &requests[text];
            sampler.choose(logits, prompt.len() + answers[text].tokens.len())
        };
        let choose_each = |part: &[Prediction]| part.iter().map(choose).collect::<Result<Vec<u32>>>();
        let logits: usize = predictions.iter().map(|prediction| prediction.logits.len()).sum();
        let threads = self.cores.min(logits / THREAD_LOGITS).min(predictions.len());
        if threads <= 1 {
            return choose_each(predictions);
        }
        std::thread::scope(|scope| {
            let parts = predictions.chunks(predictions.len().div_ceil(threads));
            let running = Vec::from_iter(parts.map(|part| scope.spawn(|| choose_each(part))));
            let mut tokens = Vec::new();
            for thread in running {
                tokens.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
            }
            Ok(tokens)
        })
    }
}
