//! Quantised and joined tensors. `interop/checks/experts.py` compares whole models with transformers'.

use anyhow::Result;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use quant::Codebook;
use safetensors::Dtype::{self as ElementType, F8_E4M3, F32, U8};
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use super::{assert_refused, folder, open_weights, whole};
use crate::{Dtype, Weights};

type Stored<'a> = (&'a str, ElementType, &'a [usize], &'a [u8]);

fn open(quantization: Value, tensors: &[Stored]) -> Result<Weights> {
    let views = tensors
        .iter()
        .map(|&(name, kind, shape, bytes)| (name, TensorView::new(kind, shape.to_vec(), bytes).unwrap()));
    let config = json!({"model_type": "opt", "quantization_config": quantization}).to_string();
    let weights = safetensors::serialize(views, None).unwrap();
    open_weights(folder(&[("config.json", config.into_bytes()), ("model.safetensors", weights)]).path())
}

fn fp8() -> Value {
    json!({"quant_method": "fp8", "weight_block_size": [2, 3]})
}

fn mxfp4() -> Value {
    json!({"quant_method": "mxfp4"})
}

/// A rank's slice may begin and end anywhere.
#[track_caller]
fn assert_every_range(weights: &Weights, name: &str, expected: &[f32]) {
    assert_eq!(whole(weights, name), expected);
    for (first, end) in (0..=expected.len()).flat_map(|end| (0..=end).map(move |first| (first, end))) {
        let mut out = vec![f32::NAN; end - first];
        weights.read(name, first, &mut out).unwrap();
        assert_eq!(out, expected[first..end], "{first}..{end}");
    }
}

#[test]
fn fp8_codes_have_their_values() {
    let codes = [0x00, 0x01, 0x07, 0x08, 0x38, 0x3c, 0xc0, 0x7e, 0x7f];
    let scale = ("w_scale_inv", F32, &[][..], &1f32.to_le_bytes()[..]);
    let values = whole(&open(fp8(), &[("w", F8_E4M3, &[1, 9], &codes), scale]).unwrap(), "w");
    assert_eq!(values[..8], [0.0, 1.0 / 512.0, 7.0 / 512.0, 1.0 / 64.0, 1.0, 1.5, -2.0, 448.0]);
    assert!(values[8].is_nan());
}

#[test]
fn each_fp8_block_has_its_scale_even_where_the_edge_cuts_it() {
    let scales = [1f32, 2., 3., 4., 5., 6., 7., 8.];
    let tensors = [
        ("w", F8_E4M3, &[2, 3, 4][..], &[0x38; 24][..]),
        ("w_scale_inv", F32, &[2, 2, 2], bytemuck::cast_slice(&scales)),
    ];
    let weights = open(fp8(), &tensors).unwrap();
    assert_eq!((weights.names().collect::<Vec<_>>(), weights.stored_dtype(["w"])), (vec!["w"], Dtype::Bf16));
    let first = [1., 1., 1., 2., 1., 1., 1., 2., 3., 3., 3., 4.];
    assert_every_range(&weights, "w", &[first, first.map(|scale| scale + 4.0)].concat());
}

#[test]
fn mxfp4_is_decoded_low_nibble_first_and_transposed() {
    let magnitudes = [0., 0.5, 1., 1.5, 2., 3., 4., 6.];
    let code = |stored: usize| (stored * 7 + stored / 32) % 16;
    let blocks: Vec<u8> = (0..64).map(|byte| (code(2 * byte) | code(2 * byte + 1) << 4) as u8).collect();
    let tensors = [
        ("w_blocks", U8, &[2, 2, 1, 16][..], &blocks[..]),
        ("w_scales", U8, &[2, 2, 1], &[127, 128, 125, 130]),
    ];
    let weights = open(mxfp4(), &tensors).unwrap();
    assert_eq!(weights.shape("w"), Some(&[2, 32, 2][..]));
    let value = |at: usize| {
        let (block, row) = (at / 64 * 2 + at % 2, at / 2 % 32);
        let code = code(32 * block + row);
        magnitudes[code % 8] * [1.0, -1.0][code / 8] * [1.0, 2.0, 0.25, 8.0][block]
    };
    assert_every_range(&weights, "w", &(0..128).map(value).collect::<Vec<f32>>());
}

#[test]
fn scales_that_do_not_suit_their_weights_are_refused() {
    let (values, scales) =
        (("w", F8_E4M3, &[2, 2][..], &[0; 4][..]), ("w_scales", U8, &[1, 1, 1][..], &[0][..]));
    let blocks = ("w_blocks", U8, &[1, 1, 1, 16][..], &[0; 16][..]);
    for (config, tensors, words) in [
        (fp8(), &[values, ("w_scale_inv", U8, &[3, 1], &[0; 3])][..], "does not suit [2, 2]"),
        (fp8(), &[values, ("w_scale_inv", U8, &[0, 1], &[])], "does not suit [2, 2]"),
        (fp8(), &[("w", U8, &[1, 1], &[0]), ("w_scale_inv", U8, &[], &[0])], "not as F8_E4M3"),
        (
            fp8(),
            &[("w", F8_E4M3, &[0, 1, 1 << 44], &[]), ("w_scale_inv", U8, &[0, 1, 1 << 44], &[])],
            "has the shape",
        ),
        (mxfp4(), &[("w_blocks", U8, &[1, 0, 1, 16], &[]), ("w_scales", U8, &[1, 0, 1], &[])], "not MXFP4"),
        (mxfp4(), &[scales], "no `w_blocks`"),
        (mxfp4(), &[scales, ("w_blocks", U8, &[1, 1, 2, 8], &[0; 16])], "not MXFP4"),
        (mxfp4(), &[scales, blocks, values], "both quantised and not"),
    ] {
        assert_refused(open(config, tensors), words);
    }
    assert_refused(open(fp8(), &[values]).unwrap().read("w", 0, &mut [0.0]), "stored as F8_E4M3");
}

#[test]
fn parts_are_joined_in_the_order_given() {
    let values = [1f32, 2., 3., 4., 5., 6.];
    let part = |name, at: usize| (name, F32, &[1, 2][..], bytemuck::cast_slice(&values[at..at + 2]));
    let join = |name, parts: [&str; 3], part_shape: [usize; 2]| {
        let mut weights = open(Value::Null, &[part("9", 0), part("10", 2), part("11", 4)])?;
        weights.join((name, &[3, 1, 2]), parts.into_iter().map(str::to_owned), &part_shape).map(|()| weights)
    };
    let weights = join("all", ["9", "10", "11"], [1, 2]).unwrap();
    assert_eq!(weights.names().collect::<Vec<_>>(), ["all"]);
    assert_every_range(&weights, "all", &values);
    assert_refused(join("all", ["9", "10", "12"], [1, 2]), "`12`");
    assert_refused(join("all", ["9", "10", "11"], [2, 1]), "`9` has the shape [1, 2], not [2, 1]");
    assert_refused(join("9", ["9", "10", "11"], [1, 2]), "both whole and in parts");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

    #[test]
    fn fp8_scales_of_any_shape_are_refused_or_cover_every_weight(
        shape in prop::collection::vec(0..5usize, 0..4),
        of_scales in prop::collection::vec(0..3usize, 0..4),
    ) {
        let [ones, twos] = [(&shape, 0x38), (&of_scales, 128)].map(|(shape, byte)| vec![byte; shape.iter().product()]);
        if let Ok(weights) = open(fp8(), &[("w", F8_E4M3, &shape, &ones), ("w_scale_inv", U8, &of_scales, &twos)]) {
            prop_assert_eq!(whole(&weights, "w"), vec![2.0; ones.len()]);
        }
    }
}

/// Returns what `read_quantized` gives for the super-blocks from `first` on, decoded.
fn held(weights: &Weights, name: &str, fan_in_fan_out: bool, first: usize) -> Vec<f32> {
    let (format, len) = (weights.format(name, fan_in_fan_out).unwrap(), whole(weights, name).len());
    let (mut stored, mut values) = (vec![0; format.bytes(len - first)], vec![0.0; len - first]);
    weights.read_quantized(name, format, first..len, &mut stored).unwrap();
    format.decode(&stored, 0, &mut values);
    values
}

fn transposed(values: &[f32], rows: usize) -> Vec<f32> {
    let cols = values.len() / rows;
    (0..values.len()).map(|index| values[index % rows * cols + index / rows]).collect()
}

#[test]
fn fp8_and_mxfp4_can_be_held_in_their_own_codes() {
    let bytes: Vec<u8> = (0..160).map(|index| index % 120).collect();
    let scales: Vec<u8> = (120..130).collect();
    let config = json!({"quant_method": "fp8", "weight_block_size": [3, 8]});
    let weights =
        open(config, &[("w", F8_E4M3, &[5, 12], &bytes[..60]), ("w_scale_inv", U8, &[2, 2], &scales[..4])]);
    let weights = weights.unwrap();
    assert_eq!(held(&weights, "w", false, 20), whole(&weights, "w")[20..]);
    assert_eq!(weights.format("w", true), None);

    let weights =
        open(mxfp4(), &[("w_blocks", U8, &[1, 5, 2, 16], &bytes), ("w_scales", U8, &[1, 5, 2], &scales)]);
    let weights = weights.unwrap();
    assert_eq!(held(&weights, "w", true, 128), transposed(&whole(&weights, "w"), 64)[128..]);
}

fn bitsandbytes() -> Value {
    json!({"quant_method": "bitsandbytes"})
}

/// Opens a matrix of 3 by 25 whose code at each index is that index's lowest four bits.
fn open_4bit(state: Value, scales: &[Stored]) -> Result<Weights> {
    let codes: Vec<u8> = (0..38).map(|pair| (pair % 8 * 2) << 4 | (pair % 8 * 2 + 1)).collect();
    let state = state.to_string().into_bytes();
    let own: [Stored; 2] = [
        ("w.weight", ElementType::BF16, &[19, 1], &codes),
        ("w.weight.quant_state.bitsandbytes__nf4", U8, &[state.len()], &state),
    ];
    open(bitsandbytes(), &[&own, scales].concat())
}

#[test]
fn bitsandbytes_weights_have_their_values_in_any_range_and_transposed() {
    let expected = |scales: [f32; 2]| {
        Vec::from_iter((0..75).map(|index| Codebook::Nf4.values()[index % 16] * scales[index / 64]))
    };
    let (state, absmax) = (json!({"shape": [3, 25], "blocksize": 64}), [0.5_f32, 3.0]);
    let mut weights =
        open_4bit(state, &[("w.weight.absmax", F32, &[2], bytemuck::cast_slice(&absmax))]).unwrap();
    assert_every_range(&weights, "w.weight", &expected(absmax));
    weights.expect_fan_in_fan_out("w.weight");
    assert_eq!((weights.shape("w.weight"), weights.names().count()), (Some(&[25, 3][..]), 1));
    assert_every_range(&weights, "w.weight", &transposed(&expected(absmax), 3));
    assert_eq!(held(&weights, "w.weight", true, 64), expected(absmax)[64..]);

    let state = json!({"shape": [3, 25], "blocksize": 64, "nested_blocksize": 256, "nested_offset": 3.0});
    for (map, scales) in [(Codebook::Dynamic.values(), [3.0, 5.0]), (&[-1.0; 256], [1.0, 1.0])] {
        let nested: [Stored; 3] = [
            ("w.weight.absmax", U8, &[2], &[127, 255]),
            ("w.weight.nested_absmax", F32, &[1], &2.0_f32.to_le_bytes()),
            ("w.weight.nested_quant_map", F32, &[256], bytemuck::cast_slice(map)),
        ];
        let weights = open_4bit(state.clone(), &nested).unwrap();
        assert_every_range(&weights, "w.weight", &expected(scales));
        assert_eq!(held(&weights, "w.weight", false, 0), expected(scales));
    }

    let absmax = [127.0_f32, 254.0];
    let int8: [Stored; 2] = [
        ("w.weight", ElementType::I8, &[2, 2], &[1, 255, 129, 3]),
        ("w.SCB", F32, &[2], bytemuck::cast_slice(&absmax)),
    ];
    assert_every_range(&open(bitsandbytes(), &int8).unwrap(), "w.weight", &[1.0, -1.0, -254.0, 6.0]);
}

#[test]
fn a_bitsandbytes_weight_that_contradicts_itself_is_refused() {
    let absmax: Stored = ("w.weight.absmax", F32, &[2], &[0; 8]);
    for (state, scales, words) in [
        (json!({"shape": [3, 25], "blocksize": 64}), &[][..], "no `w.weight.absmax`"),
        (json!({"shape": [3, 25], "blocksize": 32}), &[absmax], "its scales are 2 of F32, not 3"),
        (json!({"shape": [3, 25], "blocksize": 0}), &[absmax], "its blocksize is 0"),
        (json!({"shape": [1_u64 << 40, 1_u64 << 40], "blocksize": 64}), &[absmax], "do not suit the shape"),
        (json!({"shape": [3, 25], "blocksize": 64, "nested_blocksize": 256}), &[absmax], "with an offset"),
        (json!([]), &[absmax], "its quant_state is damaged"),
    ] {
        assert_refused(open_4bit(state, scales), words);
    }
}
