//! Gradients that are written in bf16, as they are for a reduce-scatter on GPUs.

use kernels::{Dtype, Gradient};

use super::{cpu, random_weights, spec, tied, tiny};
use crate::{Decoder, Keep, Recomputation, Resident, Sequence};

#[test]
fn the_heads_gradient_is_not_rounded_once_for_each_of_many_chunks() {
    const TOKENS: u32 = 400;
    let (device, mut decoder) = (cpu(), Decoder::new(spec(&tied(tiny("llama")))));
    decoder.head.chunk_logits = 2 * decoder.spec.vocab_size();
    let tokens: Vec<u32> = (0..TOKENS).map(|position| position % 7).collect();
    let targets = (0..TOKENS).map(|position| (position, position % 5)).collect();
    let runtime = decoder.runtime(device.clone(), Dtype::Bf16, tokens.len()).unwrap();
    let batch = decoder.batch(&runtime, &[Sequence::new(&tokens, targets)]).unwrap();
    let [rounded, exact] = [Dtype::Bf16, Dtype::F32].map(|dtype| {
        let mut provider = Resident { weights: Vec::new(), gradients: Vec::new() };
        for values in random_weights(&decoder) {
            let [weight, tensor] =
                [Dtype::Bf16, dtype].map(|dtype| device.allocate(1, values.len(), dtype).unwrap());
            device.write(&values, &weight).unwrap();
            provider.weights.push(Some(weight));
            provider.gradients.push(Some(Gradient { tensor, accumulate: false }));
        }
        let keep = Keep::ForBackward(Recomputation::default());
        let activations = decoder.forward(&mut provider, &runtime, &batch, keep).unwrap();
        decoder.backward(&mut provider, activations, &[1.0; TOKENS as usize]).unwrap();
        device.read(&provider.gradients[0].as_ref().unwrap().tensor).unwrap()
    });
    let error: f32 = rounded.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum();
    let relative = (error / exact.iter().map(|x| x * x).sum::<f32>()).sqrt();
    // The head rounds the table's gradient once, and the tied embedding once more.
    assert!(relative < 2.0_f32.powi(-8), "{relative}");
}
