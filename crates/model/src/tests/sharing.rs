//! Documents that share their first tokens give the losses and the gradients of separate ones, in any family.

use kernels::{Dtype, Gradient, TARGET_STATS, fold_in};

use super::{cpu, every_family, random, random_weights, upload};
use crate::mixers::MixerSpec;
use crate::{Decoder, Keep, ModelSpec, Recomputation, Resident, Sequence};

/// A document spans up to three chunks of the delta rule.
const MAX_LEN: usize = 110;
const TOLERANCE: f32 = 1e-5;

/// Returns documents, each with the number of tokens that it takes from the one before: none, one, all or any.
fn random_tree(seed: u64) -> Vec<(Vec<u32>, usize)> {
    let mut documents: Vec<(Vec<u32>, usize)> = Vec::new();
    for index in 0..9 {
        let draw = |site: u64, bound: usize| fold_in(fold_in(seed, index), site) as usize % bound;
        let previous = documents.last().map_or(&[][..], |(tokens, _)| tokens);
        let any = draw(0, previous.len() + 1);
        let shared = [0, 1, usize::MAX, any, any, any, any][draw(1, 7)].min(previous.len());
        let own = [0, 1, 2, draw(2, 20), draw(2, MAX_LEN)][draw(3, 5)];
        let len = (shared + own).clamp(1, MAX_LEN);
        let token = |position| {
            if position < shared { previous[position] } else { draw(9 + position as u64, 100) as u32 }
        };
        documents.push(((0..len).map(token).collect(), shared));
    }
    documents
}

/// Returns the targets' statistics, the routers' if any, and each parameter's gradient.
fn results(decoder: &Decoder, seed: u64, shares: bool) -> Vec<Vec<f32>> {
    let (device, documents) = (cpu(), random_tree(seed));
    let mut sequences = Vec::new();
    for (index, (tokens, shared)) in documents.iter().enumerate() {
        let has_target = |&position: &usize| position % 3 != index % 4;
        let next =
            |position: usize| (position as u32, tokens.get(position + 1).copied().unwrap_or(index as u32));
        let sequence = Sequence::new(tokens, (0..tokens.len()).filter(has_target).map(next).collect());
        sequences.push(Sequence {
            shared: if shares { *shared } else { 0 },
            document_len: MAX_LEN,
            ..sequence
        });
    }
    let target_weights = random(seed, sequences.iter().map(|sequence| sequence.targets.len()).sum());
    let mut weights = random_weights(decoder);
    if decoder.spec.has_delta_net() {
        // A fork moves the delta rule's chunks, and larger weights would magnify that change of rounding.
        weights.iter_mut().flatten().for_each(|weight| *weight *= 0.5);
    }
    let zeros = weights.iter().map(|values| upload(&*device, &vec![0.0; values.len()]));
    let gradients = zeros.map(|tensor| Some(Gradient { tensor, accumulate: true })).collect();
    let mut provider = Resident {
        weights: weights.iter().map(|values| Some(upload(&*device, values))).collect(),
        gradients,
    };
    let runtime = decoder.runtime(device.clone(), Dtype::F32, MAX_LEN).unwrap();
    let batch = decoder.batch(&runtime, &sequences).unwrap();
    let keep = Keep::ForBackward(Recomputation { recomputed_blocks: 2, kept_mlp_activations: 1 });
    let mut activations = decoder.forward(&mut provider, &runtime, &batch, keep).unwrap();
    let router_stats = activations.router_stats.clone();
    activations.d_router_probabilities =
        router_stats.as_ref().map(|stats| upload(&*device, &random(0, stats.cols() / 2)));
    let stats = decoder.backward(&mut provider, activations, &target_weights).unwrap();
    assert_eq!(stats.shape(), (target_weights.len(), TARGET_STATS));
    let gradients = provider.gradients.into_iter().flatten().map(|gradient| gradient.tensor);
    [stats].into_iter().chain(router_stats).chain(gradients).map(|x| device.read(&x).unwrap()).collect()
}

fn check(is_chosen: impl Fn(&ModelSpec) -> bool) {
    let largest =
        |values: &mut dyn Iterator<Item = f32>| values.map(f32::abs).max_by(f32::total_cmp).unwrap();
    for (spec, first_seed) in every_family().filter(is_chosen).zip((0..).step_by(4)) {
        let decoder = Decoder::new(spec);
        for seed in first_seed..first_seed + 4 {
            let [separate, shared] = [false, true].map(|shares| results(&decoder, seed, shares));
            // A reference model's log-probabilities serve any batching, unless a fork moves the delta rule's chunks.
            assert!(
                decoder.spec.has_delta_net() || shared[0] == separate[0],
                "seed {seed} of {:?}",
                decoder.spec
            );
            let scale = largest(&mut separate[1..].iter().flatten().copied());
            for (index, (separate, shared)) in separate.iter().zip(&shared).enumerate() {
                let error = largest(&mut separate.iter().zip(shared).map(|(a, b)| a - b));
                // Some gradients, such as that of the keys' bias, are zero but for rounding.
                let scale = largest(&mut separate.iter().copied()).max(1e-2 * scale);
                assert!(
                    error <= TOLERANCE * scale,
                    "{error} of {scale} in result {index}, seed {seed} of {:?}",
                    decoder.spec
                );
            }
        }
    }
}

fn has_state(spec: &ModelSpec) -> bool {
    spec.mixers().any(|(_, mixer)| matches!(mixer, MixerSpec::DeltaNet(_) | MixerSpec::ShortConv(_)))
}

#[test]
fn attention_sees_a_shared_prefix() {
    check(|spec| !has_state(spec) && spec.experts_and_top_k().is_none());
}

#[test]
fn convolutions_and_recurrences_carry_their_state_across_a_fork() {
    check(has_state);
}

#[test]
fn routers_count_a_shared_token_for_each_document() {
    check(|spec| !has_state(spec) && spec.experts_and_top_k().is_some());
}
