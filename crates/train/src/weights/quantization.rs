//! Chooses the frozen weights that are held quantised: those that the files have so, and those that a scheme asks for.

use std::collections::HashMap;

use anyhow::{Context, Result};
use config::options::{FourBitType, Quantization};
use hub::{ModelFiles, Weights};
use kernels::Storage;
use model::{Decoder, Parameter};
use quant::{Codebook, Format, Scheme};
use serde_json::Value;

use crate::weights::stored_model::{StoredModel, full_names};

/// The key in an adapter's safetensors header. It names the scheme by which its base was quantised while loading.
pub(crate) const SCHEME_KEY: &str = "shardtune.base_quantization";

pub(crate) fn scheme(quantization: Quantization) -> Scheme {
    match quantization {
        Quantization::FourBit { values: FourBitType::Nf4, nested } => {
            Scheme::FourBit { codebook: Codebook::Nf4, nested }
        }
        Quantization::FourBit { values: FourBitType::Fp4, nested } => {
            Scheme::FourBit { codebook: Codebook::Fp4, nested }
        }
        Quantization::Int8 => Scheme::Int8,
    }
}

/// Returns the scheme that an adapter's weights record.
pub(crate) fn recorded_in(adapter: &Weights) -> Result<Option<Scheme>> {
    adapter
        .metadata(SCHEME_KEY)
        .map(str::parse)
        .transpose()
        .context("cannot tell how the adapter's base was held")
}

/// Returns the scheme that an adapter was trained over, if it records one.
pub fn recorded(adapter: &ModelFiles) -> Result<Option<Scheme>> {
    recorded_in(&Weights::open(adapter)?)
}

/// Names the flags that ask for a scheme.
pub(crate) fn flags(scheme: Option<Scheme>) -> String {
    match scheme {
        None => "neither --load_in_4bit nor --load_in_8bit".to_owned(),
        Some(Scheme::Int8) => "--load_in_8bit".to_owned(),
        Some(Scheme::FourBit { codebook, nested }) => {
            let values = if codebook == Codebook::Nf4 { "" } else { " --bnb_4bit_quant_type fp4" };
            format!("--load_in_4bit{values}{}", if nested { " --use_bnb_nested_quant" } else { "" })
        }
    }
}

/// Sets the storage of the decoder's frozen linear layers and experts. One that `files` have quantised stays so, unless
/// `asked` takes fewer bits.
pub fn choose(decoder: &mut Decoder, files: &ModelFiles, asked: Option<Scheme>) {
    let config = files.quantization_config();
    // A ready-made model leaves some layers dense on purpose, and transformers keeps them so.
    let asked =
        asked.filter(|asked| bitsandbytes_scheme(config).is_none_or(|stored| asked.bits() < stored.bits()));
    let stored = stored_formats(decoder, files);
    for parameter in decoder.parameters.iter_mut().filter(|parameter| parameter.is_quantizable()) {
        let format = stored.get(&parameter.name).copied();
        match asked.filter(|asked| format.is_none_or(|format| asked.bits() < format.codebook.bits())) {
            Some(scheme) => quantize_on_load(parameter, scheme),
            None => parameter.storage = format.map_or(Storage::Dense, |format| storage(parameter, format)),
        }
    }
}

pub(crate) fn quantize_on_load(parameter: &mut Parameter, scheme: Scheme) {
    let (_, [_, inputs]) = parameter.matrices();
    (parameter.storage, parameter.quantized_by) = (storage(parameter, scheme.format(inputs)), Some(scheme));
}

/// Experts are gathered in groups, so each must start a super-block. A shape that suits no format, as only a toy model
/// has, is held decoded.
fn storage(parameter: &Parameter, format: Format) -> Storage {
    let format = match parameter.experts() {
        Some(experts) => format.starting_every(parameter.elements() / experts),
        None => Some(format),
    };
    format.filter(|format| format.is_in_words()).map_or(Storage::Dense, Storage::Quantized)
}

/// Returns the formats of the files' quantised tensors, by parameter. A plan needs no weights, and without them it goes
/// by the config. Loading then says what is wrong with them.
fn stored_formats(decoder: &Decoder, files: &ModelFiles) -> HashMap<String, Format> {
    let config = files.quantization_config();
    let Some(Ok(StoredModel { weights, base, names, .. })) =
        config.is_object().then(|| StoredModel::open(files))
    else {
        let declared = |p: &Parameter| Some((p.name.clone(), declared_format(decoder, p, config)?));
        return decoder.parameters.iter().filter(|p| p.is_quantizable()).filter_map(declared).collect();
    };
    let stored =
        |(p, name): (&Parameter, &String)| Some((p.name.clone(), weights.format(name, p.fan_in_fan_out)?));
    base.parameters.iter().zip(&names).filter_map(stored).collect()
}

fn declared_format(decoder: &Decoder, parameter: &Parameter, config: &Value) -> Option<Format> {
    let (_, [_, inputs]) = parameter.matrices();
    let format = match config["quant_method"].as_str()? {
        "mxfp4" => parameter.experts().map(|_| Format::MXFP4)?,
        "fp8" => Format::for_runs(Codebook::E4m3, &[inputs]),
        _ => bitsandbytes_scheme(config)?.format(inputs),
    };
    let lists = ["llm_int8_skip_modules", "modules_to_not_convert"].map(|key| config[key].as_array());
    let mut skipped = lists.into_iter().flatten().flatten().filter_map(Value::as_str);
    let names = full_names(&decoder.spec, &parameter.name);
    let is_within =
        |module: &str| names.iter().any(|name| format!(".{name}").contains(&format!(".{module}.")));
    (!skipped.any(is_within)).then_some(format)
}

/// Reads transformers' `BitsAndBytesConfig`.
fn bitsandbytes_scheme(config: &Value) -> Option<Scheme> {
    let codebook = if config["bnb_4bit_quant_type"] == "nf4" { Codebook::Nf4 } else { Codebook::Fp4 };
    let four_bit = Scheme::FourBit { codebook, nested: config["bnb_4bit_use_double_quant"] == true };
    (config["quant_method"] == "bitsandbytes")
        .then(|| if config["load_in_8bit"] == true { Scheme::Int8 } else { four_bit })
}

/// Describes the quantised weights for the plan, a line for each kind.
pub(crate) fn describe(decoder: &Decoder) -> Option<String> {
    let mut kinds: Vec<(String, usize, usize)> = Vec::new();
    for parameter in &decoder.parameters {
        let Some(format) = parameter.storage.format() else { continue };
        let kind = match parameter.quantized_by {
            Some(scheme) => scheme.to_string(),
            None => format!("{}, as stored", format.codebook.name()),
        };
        let (elements, bytes) = (parameter.elements(), format.bytes(parameter.elements()));
        match kinds.iter_mut().find(|(known, ..)| *known == kind) {
            Some(sums) => *sums = (kind, sums.1 + elements, sums.2 + bytes),
            None => kinds.push((kind, elements, bytes)),
        }
    }
    let all: usize = decoder.parameters.iter().filter(|p| p.is_of_base()).map(Parameter::elements).sum();
    let line = |(kind, elements, bytes): &(String, usize, usize)| {
        let (share, bits) = (100.0 * *elements as f64 / all as f64, 8.0 * *bytes as f64 / *elements as f64);
        format!("{share:.0}% of the weights in {kind}, at {bits:.2} bits each")
    };
    (!kinds.is_empty()).then(|| Vec::from_iter(kinds.iter().map(line)).join("\n"))
}
