//! Chooses the frozen weights that are held quantised: those that the files have so, and those that a scheme asks for.

use std::collections::HashMap;

use anyhow::{Context, Result};
use config::options::{FourBitType, Quantization};
use hub::{ModelFiles, Weights};
use kernels::Storage;
use model::{Decoder, Parameter};
use quant::{Codebook, Format, Scheme};
use serde_json::Value;

use crate::weights::read_spec;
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

/// What a model's files have quantised already.
#[derive(Default)]
pub struct StoredQuantization {
    /// The scheme of a ready-made bitsandbytes checkpoint.
    scheme: Option<Scheme>,
    /// The format of each such parameter, by its name.
    formats: HashMap<String, Format>,
}

impl StoredQuantization {
    /// A plan needs no weights, and without them it goes by the config. Loading then says what is wrong with them.
    pub fn of(files: &ModelFiles) -> Result<Self> {
        let config = files.quantization_config();
        if !config.is_object() {
            return Ok(Self::default());
        }
        let formats = if let Ok(StoredModel { weights, base, names, .. }) = StoredModel::open(files) {
            let stored = |(p, name): (&Parameter, &String)| {
                Some((p.name.clone(), weights.format(name, p.fan_in_fan_out)?))
            };
            base.parameters.iter().zip(&names).filter_map(stored).collect()
        } else {
            let base = Decoder::frozen(read_spec(files)?);
            let declared = |p: &Parameter| Some((p.name.clone(), declared_format(files, &base, p)?));
            base.parameters.iter().filter(|p| p.is_quantizable()).filter_map(declared).collect()
        };
        Ok(Self { scheme: bitsandbytes_scheme(config), formats })
    }

    /// Sets the storage of the decoder's frozen linear layers and experts. One that the files have quantised stays so,
    /// unless `asked` takes fewer bits.
    pub fn choose(&self, decoder: &mut Decoder, asked: Option<Scheme>) {
        for parameter in decoder.parameters.iter_mut().filter(|parameter| parameter.is_quantizable()) {
            let stored = self.formats.get(&parameter.name).copied();
            // A ready-made model leaves some linear layers dense on purpose, but experts only because transformers must.
            let of_checkpoint = self.scheme.filter(|_| parameter.experts().is_none()).map(Scheme::bits);
            let bits = stored.map(|format| format.codebook.bits()).or(of_checkpoint);
            parameter.quantized_by = asked.filter(|asked| bits.is_none_or(|bits| asked.bits() < bits));
            let (_, [_, inputs]) = parameter.matrices();
            let format = parameter.quantized_by.map(|scheme| scheme.format(inputs)).or(stored);
            parameter.storage = format.map_or(Storage::Dense, |format| storage(parameter, format));
        }
    }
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

fn declared_format(files: &ModelFiles, decoder: &Decoder, parameter: &Parameter) -> Option<Format> {
    let config = files.quantization_config();
    // Only transformers 4 had experts that were linear layers, which bitsandbytes could replace.
    let is_from_v4 =
        files.config()["transformers_version"].as_str().is_some_and(|version| version.starts_with("4."));
    let (_, [_, inputs]) = parameter.matrices();
    let format = match config["quant_method"].as_str()? {
        "mxfp4" => parameter.experts().map(|_| Format::MXFP4)?,
        "fp8" => Format::for_runs(Codebook::E4m3, &[inputs]),
        _ if parameter.experts().is_some() && !is_from_v4 => return None,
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
pub(crate) fn describe(decoder: &Decoder, asked: Option<Scheme>) -> Option<String> {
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
    let mut lines: Vec<String> = kinds.iter().map(line).collect();
    if asked.is_some()
        && decoder.parameters.iter().any(|p| p.storage.format().is_some() && p.quantized_by.is_none())
    {
        lines.push(format!("{} has no effect on those that are stored quantised", flags(asked)));
    }
    (!lines.is_empty()).then(|| lines.join("\n"))
}
