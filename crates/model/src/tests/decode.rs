//! Incremental decoding of several texts, against each text alone and against a forward pass over all of it.

use std::rc::Rc;

use anyhow::Result;
use kernels::{ALIGNMENT, Backend, Dry, Dtype, fold_in};

use super::provider::Provider;
use super::{cpu, every_family, random_weights, spec, tiny, upload};
use crate::generation::decode::DecodeSession;
use crate::{
    Answer, Decoder, Ending, Generation, Keep, Request, Resident, Runtime, Sampler, Sequence, UnitWeights,
    WeightProvider,
};

const PREFILL_TOKENS: usize = 5;
const MAX_LEN: usize = 13;

fn load(decoder: &Decoder, is_sharded: bool) -> (Runtime, Provider) {
    let device = cpu();
    let weights = random_weights(decoder).iter().map(|values| Some(upload(&*device, values))).collect();
    let provider = Provider::new(decoder, weights, Vec::new(), is_sharded);
    (decoder.runtime(device, Dtype::F32, MAX_LEN).unwrap(), provider)
}

fn tokens(key: usize, len: usize) -> Vec<u32> {
    (0..len as u64).map(|position| (fold_in(key as u64, position) % 100) as u32).collect()
}

/// Each text comes with the length of its prompt. Returns its logits after that, and after each later token.
fn decode(
    decoder: &Decoder,
    (runtime, provider): &mut (Runtime, Provider),
    texts: &[(Vec<u32>, usize)],
) -> Vec<Vec<Vec<f32>>> {
    let capacities = Vec::from_iter(texts.iter().map(|(tokens, _)| tokens.len()));
    let mut session = DecodeSession::new(decoder, runtime, &capacities, PREFILL_TOKENS).unwrap();
    for (text, (tokens, prompt)) in texts.iter().enumerate() {
        session.extend(text, &tokens[..*prompt]);
    }
    let mut results = vec![Vec::new(); texts.len()];
    while texts.iter().zip(&results).any(|((tokens, prompt), found)| prompt + found.len() <= tokens.len()) {
        for prediction in session.pass(provider).unwrap().predictions() {
            let ((tokens, prompt), found) = (&texts[prediction.text], &mut results[prediction.text]);
            if let Some(&next) = tokens.get(prompt + found.len()) {
                session.extend(prediction.text, &[next]);
            }
            found.push(prediction.logits.to_vec());
        }
    }
    results
}

/// The prompts take one to three passes, the texts end at different times, and LongRoPE switches after four tokens.
#[test]
fn texts_in_a_batch_get_the_logits_that_they_get_alone_and_from_a_whole_forward_pass() {
    let lengths = [(9, 2), (3, 1), (MAX_LEN, 11), (7, 4), (8, 7)];
    let texts = Vec::from_iter((0..).zip(lengths).map(|(key, (len, prompt))| (tokens(key, len), prompt)));
    for spec in every_family() {
        let decoder = Decoder::new(spec);
        let (mut whole, mut sharded) = (load(&decoder, false), load(&decoder, true));
        let batched = decode(&decoder, &mut whole, &texts);
        let on_sharded = decode(&decoder, &mut sharded, &texts);
        for (index, text @ (tokens, prompt)) in texts.iter().enumerate() {
            let alone = decode(&decoder, &mut whole, std::slice::from_ref(text));
            assert!(alone[0] == batched[index], "text {index} of {:?}", decoder.spec);

            let (runtime, provider) = &mut whole;
            let prefix = |end: usize| Sequence::new(&tokens[..end], vec![(end as u32 - 1, 0)]);
            let batch =
                decoder.batch(runtime, &Vec::from_iter((*prompt..=tokens.len()).map(prefix))).unwrap();
            let activations = decoder.forward(provider, runtime, &batch, Keep::Nothing).unwrap();
            let want = decoder.logits(provider, &activations).unwrap();
            for got in [batched[index].concat(), on_sharded[index].concat()] {
                let is_close = got.iter().zip(&want).all(|(a, b)| (a - b).abs() < 1e-5);
                assert!(got.len() == want.len() && is_close, "text {index} of {:?}", decoder.spec);
            }
        }
    }
}

/// Notes the units that a provider is asked for.
struct Recording<'a>(&'a mut Provider, Vec<usize>);

impl WeightProvider for Recording<'_> {
    fn forward<T>(&mut self, unit: usize, compute: impl FnOnce(UnitWeights) -> Result<T>) -> Result<T> {
        self.1.push(unit);
        self.0.forward(unit, compute)
    }

    fn backward<T>(&mut self, _: usize, _: impl FnOnce(UnitWeights) -> Result<T>) -> Result<T> {
        anyhow::bail!("generation has no backward pass")
    }
}

#[test]
fn each_step_is_one_pass_and_each_text_ends_by_itself() {
    let decoder = Decoder::new(spec(&tiny("llama")));
    let (runtime, mut provider) = load(&decoder, true);
    let mut generate = |requests: &[Request], end_tokens: &[u32]| {
        let mut generation =
            Generation::new(&decoder, &runtime, requests, end_tokens, PREFILL_TOKENS).unwrap();
        // The last steps are those of a rank that waits for others.
        for _ in 0..MAX_LEN {
            let mut recording = Recording(&mut provider, Vec::new());
            generation.step(&mut recording).unwrap();
            assert_eq!(recording.1, Vec::from_iter(0..decoder.units()));
        }
        assert!(generation.is_finished());
        generation.answers().to_vec()
    };
    let request = |(key, (len, max_new_tokens))| Request {
        prompt: tokens(key, len),
        max_new_tokens,
        sampler: Sampler { temperature: 1.0, top_k: 0, top_p: 0.9, seed: key as u64 },
    };
    let requests = Vec::from_iter([(3, 6), (11, 2), (1, 0), (4, 7)].into_iter().enumerate().map(request));
    let mut alone = Vec::new();
    for request in &requests {
        let answer = generate(std::slice::from_ref(request), &[]).remove(0);
        assert_eq!(
            (answer.tokens.len(), answer.ending),
            (request.max_new_tokens, Some(Ending::MaxNewTokens))
        );
        alone.push(answer);
    }
    let end_token = alone[0].tokens[2];
    for answer in &mut alone {
        if let Some(end) = answer.tokens.iter().position(|&token| token == end_token) {
            *answer = Answer { tokens: answer.tokens[..=end].to_vec(), ending: Some(Ending::EndToken) };
        }
    }
    assert_eq!(generate(&requests, &[end_token]), alone);
    assert_eq!(generate(&[], &[]), []);
}

#[test]
fn the_bytes_to_generate_are_those_that_a_session_allocates() {
    // With this many texts, no tensor is padded for alignment.
    const TEXTS: usize = ALIGNMENT;
    for spec in every_family() {
        let (decoder, device) = (Decoder::new(spec), Rc::new(Dry::default()));
        let allocate = |len| Some(device.allocate(1, len, Dtype::Bf16).unwrap());
        let weights = decoder.parameters.iter().map(|parameter| allocate(parameter.elements())).collect();
        let mut provider = Resident { weights, gradients: Vec::new() };
        let runtime = decoder.dry_runtime(device.clone(), Dtype::Bf16, MAX_LEN).unwrap();
        let before = device.bytes_in_use();
        let mut session = DecodeSession::new(&decoder, &runtime, &[MAX_LEN; TEXTS], PREFILL_TOKENS).unwrap();
        session.extend(0, &[1]);
        let logits = session.pass(&mut provider).unwrap();
        let logit_bytes = size_of_val(logits.predictions().next().unwrap().logits);
        let of_text = (device.bytes_in_use() - before) / TEXTS + logit_bytes;
        assert_eq!(of_text, decoder.bytes_to_generate(Dtype::Bf16, MAX_LEN), "{:?}", decoder.spec);
    }
}
