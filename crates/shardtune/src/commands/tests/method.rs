//! The flags that choose what trains, on which loss, with which optimizer, and how the other weights are held.

use config::options::{FourBitType, Freezing, Objective, OptimizerName, Quantization, Sft, SftLoss};

use super::{error, options, sft};

#[test]
fn quantisation_follows_trls_flags() {
    let four_bit = |values, nested| Some(Quantization::FourBit { values, nested });
    for (flags, quantization) in [
        ("--use_peft", None),
        ("--use_peft --load_in_4bit", four_bit(FourBitType::Nf4, false)),
        (
            "--use_peft --load_in_4bit --bnb_4bit_quant_type fp4 --use_nested_quant",
            four_bit(FourBitType::Fp4, true),
        ),
        ("--adapter_name_or_path a --load_in_8bit", Some(Quantization::Int8)),
    ] {
        let args = sft(flags);
        assert_eq!((args.job.options.model.quantization, args.notes.len()), (quantization, 0), "{flags}");
    }
    assert_eq!(
        sft("--use_peft --load_in_8bit --use_bnb_nested_quant").notes,
        ["--use_bnb_nested_quant has no effect without --load_in_4bit"]
    );
}

#[test]
fn the_loss_and_the_frozen_parameters_reach_their_options() {
    let smoothed =
        options("--loss_type chunked_nll --label_smoothing_factor 0.1 --neftune_noise_alpha 5").loss;
    assert_eq!(smoothed.objective, Objective::Sft(Sft { loss: SftLoss::Nll, label_smoothing: 0.1 }));
    assert_eq!(smoothed.neftune_alpha, 5.0);
    assert_eq!(
        options("--loss_type dft").loss.objective,
        Objective::Sft(Sft { loss: SftLoss::Dft, ..Sft::default() })
    );
    assert_eq!(
        options("--frozen_parameters embed norm --unfrozen_parameters layers").freezing,
        Freezing { frozen: vec!["embed".into(), "norm".into()], unfrozen: vec!["layers".into()] }
    );
}

#[test]
fn dora_is_a_field_of_the_adapter() {
    let fields = options("--use_peft --use_dora").lora.unwrap().fields;
    assert!(fields.iter().any(|field| field.name == "use_dora" && field.value == true));
    assert!(sft("--use_dora").notes[0].starts_with("--use_dora has no effect without --use_peft"));
}

#[test]
fn adamw_has_many_names_and_says_where_it_differs() {
    for (name, optimizer, notes) in [
        ("adamw_apex_fused", OptimizerName::AdamW, 0),
        ("paged_adamw_32bit", OptimizerName::AdamW, 0),
        ("adamw_hf", OptimizerName::AdamW, 1),
        ("paged_adamw_8bit", OptimizerName::AdamW8bit, 0),
        ("adamw_torch_4bit", OptimizerName::AdamW8bit, 1),
    ] {
        let args = sft(&format!("--optim {name}"));
        assert_eq!((args.job.options.optimizer.name, args.notes.len()), (optimizer, notes), "{name}");
    }
}

#[test]
fn methods_that_exclude_each_other_are_refused() {
    for (flags, message) in [
        ("--load_in_4bit", "--load_in_4bit needs an adapter"),
        ("--load_in_8bit", "--load_in_8bit needs an adapter"),
        ("--use_peft --load_in_4bit --load_in_8bit", "contradict each other"),
        ("--use_peft --frozen_parameters embed", "with no adapter"),
        ("--use_peft --unfrozen_parameters embed", "with no adapter"),
        ("--loss_type dft --label_smoothing_factor 0.1", "has no label smoothing"),
        ("--label_smoothing_factor 1", "from 0 to below 1"),
    ] {
        assert!(error(flags).contains(message), "{}", error(flags));
    }
}
