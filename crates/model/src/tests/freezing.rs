//! Freezing some parameters leaves the others' gradients as they are.

use kernels::fold_in;
use serde_json::json;

use super::gradients::Run;
use super::{assert_refused, cpu, every_family, random_weights, spec, tied, tiny, with};
use crate::Decoder;

fn trained(decoder: &Decoder) -> Vec<&str> {
    decoder.parameters.iter().filter(|p| p.trainable).map(|p| p.name.as_str()).collect()
}

#[test]
fn any_parameters_of_any_family_can_be_frozen() {
    let device = cpu();
    for spec in every_family() {
        let whole = Decoder::new(spec.clone());
        let (weights, names) = (random_weights(&whole), trained(&whole));
        let expected = Run::new(&whole, &device).gradients(&weights, f32::NAN, false);
        // Each choice has its complement. The last three train one parameter, so the backward pass ends early.
        let halves = [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(key, half)| {
            Vec::from_iter((0..names.len()).filter(|&index| fold_in(key, index as u64) % 2 == half))
        });
        for chosen in
            halves.into_iter().chain([0, names.len() * 2 / 3, names.len() - 1].map(|index| vec![index]))
        {
            let patterns: Vec<String> = chosen.iter().map(|&index| format!("^{}$", names[index])).collect();
            let decoder = Decoder::partly_frozen(spec.clone(), &[], &patterns).unwrap();
            let found = Run::new(&decoder, &device).gradients(&weights, f32::NAN, false);
            assert_eq!(found.len(), chosen.len());
            for ((_, found), index) in found.iter().zip(chosen) {
                // Projections that are frozen apart are multiplied apart, which changes the order of sums.
                let expected = &expected[index].1;
                let scale = expected.iter().fold(1.0, |most, value| value.abs().max(most));
                let is_close = found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5 * scale);
                assert!(is_close, "{} depends on what is frozen", names[index]);
            }
        }
    }
}

#[test]
fn patterns_combine_and_one_that_chooses_nothing_is_refused() {
    let choose = |frozen: &[&str], unfrozen: &[&str]| {
        let [frozen, unfrozen] =
            [frozen, unfrozen].map(|words| Vec::from_iter(words.iter().map(|word| word.to_string())));
        Decoder::partly_frozen(
            spec(&tied(with(tiny("llama"), json!({"num_hidden_layers": 12})))),
            &frozen,
            &unfrozen,
        )
    };
    let decoder = choose(&["_proj", "post"], &[r"layers\.1\.", "lm_head"]).unwrap();
    assert_eq!(trained(&decoder), ["model.embed_tokens.weight", "model.layers.1.input_layernorm.weight"]);
    assert_refused(choose(&["vision"], &[]), "--frozen_parameters vision matches no parameter");
    assert_refused(choose(&[], &["("]), "cannot be used as a regular expression");
    assert_refused(choose(&["weight"], &[]), "leaves nothing to train");
}
