//! The documents of a packed row do not see each other, in any family.

use kernels::{Dtype, TARGET_STATS};

use super::{cpu, every_family, random_weights, upload};
use crate::{Decoder, Keep, Resident, Sequence};

/// Each of the long ones spans more than two chunks of the delta rule, and none starts where a chunk would.
const LENGTHS: [usize; 4] = [131, 2, 107, 1];

#[test]
fn changing_one_document_leaves_the_losses_of_the_others() {
    for spec in every_family() {
        let (decoder, device) = (Decoder::new(spec), cpu());
        let weights = random_weights(&decoder).iter().map(|values| Some(upload(&*device, values))).collect();
        let mut weights = Resident { weights, gradients: Vec::new() };
        let runtime = decoder.runtime(device.clone(), Dtype::F32, 131).unwrap();
        let mut losses = |changed: Option<usize>| {
            let document = |(index, len): (usize, usize)| {
                let shift = index + usize::from(changed == Some(index));
                Vec::from_iter((0..len).map(|position| ((position * position + 7 * shift) % 100) as u32))
            };
            let documents: Vec<_> = LENGTHS.into_iter().enumerate().map(document).collect();
            let targets = |len: usize| (0..len as u32).map(|position| (position, 5)).collect();
            let sequences = documents.iter().map(|tokens| Sequence::new(tokens, targets(tokens.len())));
            let batch = decoder.batch(&runtime, &sequences.collect::<Vec<_>>()).unwrap();
            let activations = decoder.forward(&mut weights, &runtime, &batch, Keep::Nothing).unwrap();
            let stats = device.read(&decoder.score(&mut weights, &activations).unwrap()).unwrap();
            let mut losses = stats.into_iter().step_by(TARGET_STATS);
            LENGTHS.map(|len| losses.by_ref().take(len).collect::<Vec<_>>())
        };
        let before = losses(None);
        for changed in 0..LENGTHS.len() {
            for (index, after) in losses(Some(changed)).iter().enumerate() {
                let is_same = *after == before[index];
                assert_eq!(
                    is_same,
                    index != changed,
                    "document {index}, with {changed} changed, in {:?}",
                    decoder.spec
                );
            }
        }
    }
}
