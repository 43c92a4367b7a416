//! Incremental decoding against a forward pass over the whole text.

use kernels::Dtype;

use super::{cpu, every_family, random_weights, upload};
use crate::{DecodeSession, Decoder, Resident};

#[test]
fn the_kv_cache_and_the_mixers_states_give_the_logits_of_the_whole_text() {
    let tokens = [5, 9, 77, 3, 41, 9, 12, 60, 2];
    for spec in every_family() {
        let (decoder, device) = (Decoder::new(spec), cpu());
        let weights = random_weights(&decoder).iter().map(|values| Some(upload(&*device, values))).collect();
        let mut weights = Resident { weights, gradients: Vec::new() };
        let runtime = decoder.runtime(device, Dtype::F32, tokens.len()).unwrap();
        let new_session = || DecodeSession::new(&decoder, &runtime, tokens.len()).unwrap();
        let mut cached = new_session();
        cached.feed(&mut weights, &tokens[..2]).unwrap();
        for end in 3..=tokens.len() {
            let got = cached.feed(&mut weights, &tokens[end - 1..end]).unwrap();
            let want = new_session().feed(&mut weights, &tokens[..end]).unwrap();
            let is_close = got.iter().zip(&want).all(|(a, b)| (a - b).abs() < 1e-5);
            assert!(is_close, "at token {end} of {:?}", decoder.spec);
        }
    }
}
