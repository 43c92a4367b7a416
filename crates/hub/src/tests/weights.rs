use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{assert_refused, folder, open_weights, whole};
use crate::Dtype;

const ZIP: &[u8] = include_bytes!("fixtures/zip.bin");
const LEGACY: &[u8] = include_bytes!("fixtures/legacy.bin");
const PROTOCOL_4: &[u8] = include_bytes!("fixtures/protocol4.bin");
const NESTED: &[u8] = include_bytes!("fixtures/nested.bin");

fn safetensors(name: &str) -> Vec<u8> {
    let values = [1.0f32, 2.0, 3.0];
    let view =
        safetensors::tensor::TensorView::new(safetensors::Dtype::F32, vec![3], bytemuck::cast_slice(&values));
    safetensors::serialize([(name, view.unwrap())], None).unwrap()
}

fn samples() -> [(&'static str, Vec<u8>); 3] {
    [
        ("pytorch_model.bin", ZIP.into()),
        ("pytorch_model.bin", LEGACY.into()),
        ("model.safetensors", safetensors("w")),
    ]
}

#[test]
fn every_range_of_every_form_of_torch_save_is_read() {
    let counting: Vec<f32> = (0..24u8).map(f32::from).collect();
    let transposed: Vec<f32> = (0..24).map(|at| counting[at % 4 * 6 + at / 4]).collect();
    let expected: [(&str, &[usize], &[f32]); 6] = [
        ("single", &[4, 6], &counting),
        ("half", &[2, 3, 4], &counting),
        ("brain", &[24], &counting),
        ("tail", &[4], &counting[20..]),
        ("transposed", &[6, 4], &transposed),
        ("scalar", &[], &[7.0]),
    ];
    for bytes in [ZIP, LEGACY, PROTOCOL_4] {
        let weights = open_weights(folder(&[("pytorch_model.bin", bytes)]).path()).unwrap();
        assert_eq!(weights.names().count(), 7);
        assert_eq!(weights.stored_dtype(weights.names()), Dtype::F32);
        for (name, shape, values) in expected {
            assert_eq!(weights.shape(name), Some(shape));
            for (first, end) in (0..=values.len()).flat_map(|end| (0..=end).map(move |first| (first, end))) {
                let mut out = vec![f32::NAN; end - first];
                weights.read(name, first, &mut out).unwrap();
                assert_eq!(out, values[first..end], "{name}");
            }
            assert_refused(weights.read(name, values.len(), &mut [0.0]), "elements");
        }
        assert_refused(weights.read("mask", 0, &mut [0.0]), "stored as BOOL");
        assert_refused(weights.read("absent", 0, &mut []), "no tensor");
    }
}

#[test]
fn shards_are_read_as_one() {
    let index = br#"{"weight_map": {"w": "a.safetensors", "v": "b.safetensors"}}"#.to_vec();
    let dir = folder(&[
        ("model.safetensors.index.json", index),
        ("a.safetensors", safetensors("w")),
        ("b.safetensors", safetensors("v")),
    ]);
    let weights = open_weights(dir.path()).unwrap();
    assert_eq!(weights.names().collect::<Vec<_>>(), ["v", "w"]);
    assert_eq!(whole(&weights, "v"), [1.0, 2.0, 3.0]);
    fs::write(dir.path().join("b.safetensors"), safetensors("w")).unwrap();
    assert_refused(open_weights(dir.path()), "twice");
}

#[test]
fn a_file_that_is_truncated_anywhere_is_refused() {
    for (name, bytes) in samples() {
        for len in (0..bytes.len()).rev().step_by(13) {
            assert_refused(open_weights(folder(&[(name, &bytes[..len])]).path()), "truncated");
        }
    }
}

#[test]
fn other_files_are_refused_by_kind() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1000\n";
    let page = "<!doctype html><title>Sign in to this network</title>";
    for (name, bytes, words) in [
        ("model.safetensors", pointer.as_bytes(), "git lfs pull"),
        ("pytorch_model.bin", pointer.as_bytes(), "git lfs pull"),
        ("model.safetensors", page.as_bytes(), "damaged"),
        ("pytorch_model.bin", page.as_bytes(), "not written by torch.save"),
        ("pytorch_model.bin", NESTED, "state_dict()"),
    ] {
        assert_refused(open_weights(folder(&[(name, bytes)]).path()), words);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_file_is_refused_or_claims_no_more_than_it_holds(
        sample in 0..3usize,
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let (name, mut bytes) = samples()[sample].clone();
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        if let Ok(weights) = open_weights(folder(&[(name, &bytes)]).path()) {
            for name in weights.names() {
                let len = weights.shape(name).unwrap().iter().product();
                prop_assert!(len <= bytes.len());
                if let Err(error) = weights.read(name, 0, &mut vec![0.0; len]) {
                    prop_assert!(error.root_cause().to_string().contains("stored as"), "{:#}", error);
                }
            }
        }
    }
}
