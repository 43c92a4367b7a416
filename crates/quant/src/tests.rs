//! `interop/checks/quantization.py` compares whole models with bitsandbytes itself.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn decoded(format: Format, stored: &[u8], len: usize) -> Vec<f32> {
    let mut values = vec![0.0; len];
    format.decode(stored, 0, &mut values);
    values
}

#[test]
fn codebooks_have_a_value_for_each_code_and_the_dynamic_maps_end_where_they_should() {
    for (index, codebook) in Codebook::ALL.into_iter().enumerate() {
        assert_eq!((codebook as usize, codebook.values().len()), (index, 1 << codebook.bits()));
    }
    let ends = |codebook: Codebook| [0, 127, 254, 255].map(|code| codebook.values()[code]);
    assert_eq!(ends(Codebook::Dynamic), [-0.992_968_74, 0.0, 0.992_968_74, 1.0]);
    assert_eq!(Codebook::UnsignedDynamic.values()[0], 0.0);
    assert_eq!([0, 127, 130].map(power_of_two), [2.0_f64.powi(-127) as f32, 1.0, 8.0]);
}

#[test]
fn a_value_on_a_midpoint_takes_the_lower_code_and_fp4_has_two_zeros() {
    let mut values = vec![1.0, 0.0, -1e-4, 1e-4, 5.0 / 6.0 + 1e-7, (2.0 / 3.0 + 1.0) / 2.0, -1.0];
    values.resize(BLOCK_4BIT, 0.0);
    let codes = quantize_4bit(Codebook::Fp4, &values, &block_absmax(&values).unwrap());
    assert_eq!(codes[..7], [3, 0, 0, 8, 3, 2, 11]);
}

#[test]
fn zeros_stay_zeros_and_values_that_are_not_finite_are_refused() {
    let zeros = [0.0; 70];
    assert_eq!(quantize_4bit(Codebook::Nf4, &zeros, &block_absmax(&zeros).unwrap()), [7; 70]);
    assert_eq!(quantize_int8(&zeros, 35).unwrap(), (vec![0; 70], vec![0.0; 2]));
    assert_eq!(NestedScales::new(vec![0.5; 3]).of_block(2).value(), 0.5);
    for bad in [f32::NAN, f32::NEG_INFINITY] {
        assert!(block_absmax(&[1.0, bad]).is_err() && quantize_int8(&[bad, 1.0], 2).is_err());
    }
}

#[test]
fn a_format_yields_to_shorter_super_blocks_where_matrices_are_short() {
    let nested = Scheme::ALL[1].format(8);
    let plain = Scheme::ALL[0].format(8);
    assert_eq!([8192, 640, 96].map(|len| nested.starting_every(len)), [Some(nested), Some(plain), None]);
    let block_len =
        |cols| Some(Scheme::Int8.format(cols)).filter(|format| format.is_in_words()).map(Format::block_len);
    assert_eq!([4096, 576, 12, 6].map(block_len), [Some(128), Some(64), Some(4), None]);
    assert!(Scheme::ALL.iter().all(|scheme| scheme.to_string().parse::<Scheme>().unwrap() == *scheme));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_range_decodes_to_its_codes_times_their_scales(
        codes in prop::collection::vec(any::<u8>(), 1..9000),
        start in any::<prop::sample::Index>(),
    ) {
        let formats = Scheme::ALL.map(|scheme| scheme.format(48));
        for format in formats.into_iter().chain([Format::MXFP4]) {
            let codes: Vec<u8> = codes.iter().map(|code| code >> (8 - format.codebook.bits())).collect();
            let scale_at = |element: usize| {
                let (block, super_block) = (element / format.block_len(), element / format.super_block_len());
                match format.scaling {
                    Scaling::Float { .. } => Scale::Float(block as f32 + 0.5),
                    Scaling::Exponent => Scale::Exponent(120 + block as u8 % 9),
                    Scaling::Nested => Scale::Nested { code: block as u8, absmax: super_block as f32, offset: 0.3 },
                }
            };
            let mut stored = vec![9; format.bytes(codes.len())];
            format.pack(&codes, scale_at, &mut stored);
            let first = start.index(codes.len());
            let mut found = vec![0.0; codes.len() - first];
            format.decode(&stored, first, &mut found);
            let value = |element: usize| format.codebook.values()[usize::from(codes[element])] * scale_at(element).value();
            prop_assert_eq!(found, Vec::from_iter((first..codes.len()).map(value)));
        }
    }

    #[test]
    fn rounded_moments_come_back_from_their_values(
        draws in prop::collection::vec((-1.0..1.0f32, -9..0), 1..=moments::BLOCK),
        exponent in -40..10,
    ) {
        for format in [moments::FIRST, moments::SECOND] {
            let signed = draws.iter().map(|&(value, decade)| value * 10.0_f32.powi(decade) * 10.0_f32.powi(exponent));
            let values: Vec<f32> = signed.map(|value| if format == moments::FIRST { value } else { value.abs() }).collect();
            let (mut rounded, mut again) = (vec![0; format.bytes(1)], vec![0; format.bytes(1)]);
            moments::round(format, &values, &mut rounded);
            let saved = decoded(format, &rounded, values.len());
            let largest = bitsandbytes::absmax(&values);
            let bound = (0.008 * largest).max(moments::LEAST_SCALE);
            prop_assert!(values.iter().zip(&saved).all(|(value, saved)| (value - saved).abs() <= bound));
            moments::encode(format, &saved, &mut again);
            prop_assert_eq!(decoded(format, &again, values.len()), saved);
        }
    }
}
