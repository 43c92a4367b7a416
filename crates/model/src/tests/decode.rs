//! Incremental decoding against a forward pass over the whole text.

use kernels::Dtype;
use serde_json::json;

use super::{cpu, opt_350m, random_weights, spec, tiny, upload, with, with_shared_kv};
use crate::{DecodeSession, Decoder, Resident};

#[test]
fn the_kv_cache_gives_the_logits_of_the_whole_text() {
    let small_opt = json!({
        "vocab_size": 100, "hidden_size": 32, "ffn_dim": 48, "word_embed_proj_dim": 16,
        "num_hidden_layers": 2, "num_attention_heads": 4,
    });
    let tokens = [5, 9, 77, 3, 41, 9, 12, 60, 2];
    for spec in [
        spec(&tiny("qwen3")),
        with_shared_kv(spec(&tiny("qwen3"))),
        spec(&with(tiny("mistral"), json!({"sliding_window": 4}))),
        spec(&with(opt_350m(), small_opt)),
        spec(&json!({"model_type": "gpt2", "vocab_size": 100, "n_embd": 30, "n_head": 3, "n_layer": 2})),
    ] {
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
