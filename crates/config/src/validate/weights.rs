//! The flags that choose what trains, and how the rest of the weights are held.

use anyhow::{Result, bail, ensure};

use crate::compat::peft;
use crate::flags::{Flag, key};
use crate::options::{Freezing, Options, Quantization};
use crate::values::FlagValues;

pub(super) fn quantization(values: &FlagValues, only_evaluates: bool) -> Result<Option<Quantization>> {
    let four_bit = Quantization::FourBit {
        values: values.get(key::bnb_4bit_quant_type),
        nested: values.get(key::use_bnb_nested_quant),
    };
    let (quantization, flag) = match (values.get(key::load_in_4bit), values.get(key::load_in_8bit)) {
        (false, false) => return Ok(None),
        (true, true) => bail!("--load_in_4bit and --load_in_8bit contradict each other; leave one out"),
        (true, false) => (four_bit, key::load_in_4bit.name),
        (false, true) => (Quantization::Int8, key::load_in_8bit.name),
    };
    ensure!(
        only_evaluates || peft::lora(values)?.is_some(),
        "--{flag} needs an adapter, since quantised weights cannot train: add --use_peft, or leave it out to tune every weight"
    );
    Ok(Some(quantization))
}

pub(super) fn freezing(values: &FlagValues) -> Result<Freezing> {
    let freezing = Freezing {
        frozen: values.get(key::frozen_parameters).unwrap_or_default(),
        unfrozen: values.get(key::unfrozen_parameters).unwrap_or_default(),
    };
    ensure!(
        freezing == Freezing::default() || peft::lora(values)?.is_none(),
        "--frozen_parameters and --unfrozen_parameters are for training with no adapter; \
         with one, --lora_target_modules and --lora_modules_to_save choose what trains"
    );
    Ok(freezing)
}

pub(super) fn note(values: &FlagValues, options: &Options) -> Option<String> {
    let is_four_bit = matches!(options.model.quantization, Some(Quantization::FourBit { .. }));
    let flags: [&Flag; 2] = [key::bnb_4bit_quant_type, key::use_bnb_nested_quant];
    let unused =
        flags.into_iter().find(|flag| !is_four_bit && values.inspect(flag) != flag.default_value())?;
    Some(format!("--{} has no effect without --load_in_4bit", unused.name))
}
