//! The flags of `dpo` and `kto`.

use config::options::DpoLoss::{AotUnpaired, BcoPair, Sft, Sigmoid};
use config::options::{Dpo, FDivergence, Kto, KtoLoss, Objective};
use data::{RowKind, Sampling, Truncation};

use super::{job, options, refusal, with_file};

fn dpo(flags: &str) -> Dpo {
    match job("dpo", flags).job.options.loss.objective {
        Objective::Dpo(dpo) => dpo,
        other => panic!("{other:?}"),
    }
}

#[test]
fn each_command_has_the_defaults_of_its_script() {
    for (command, row_kind, sampling) in [
        ("dpo", RowKind::Paired, Sampling::Random { seed: 42 }),
        ("kto", RowKind::Unpaired, Sampling::Sequential),
    ] {
        let args = job(command, "");
        let options = args.job.options;
        assert_eq!(
            options.data,
            data::DataOptions { row_kind, dataset_name: Some("d".into()), ..Default::default() }
        );
        assert_eq!((options.batch.sampling, options.schedule.lr(0, 10)), (sampling, 1e-6));
        assert!(options.loss.disable_dropout && args.notes.is_empty());
    }
    assert!(!options("").loss.disable_dropout);
    let plain = Dpo {
        losses: vec![(Sigmoid, 1.0)],
        beta: 0.1,
        label_smoothing: 0.0,
        f_divergence: FDivergence::ReverseKl,
        ld_alpha: 1.0,
        use_weighting: false,
        discopop_tau: 0.05,
    };
    assert_eq!(dpo(""), plain);
    assert_eq!(dpo("--ld_alpha None --rpo_alpha 0 --loss_weights None --reference_free false"), plain);
}

#[test]
fn a_run_records_only_the_flags_of_its_own_command() {
    let names = ["packing", "beta", "ld_alpha", "desirable_weight"];
    for (command, recorded) in [
        ("sft", [true, false, false, false]),
        ("dpo", [false, true, true, false]),
        ("kto", [false, true, false, true]),
    ] {
        let flags = job(command, "").job.options.effective_flags;
        assert_eq!(names.map(|name| flags.contains_key(name)), recorded, "{command}");
    }
}

#[test]
fn the_losses_and_their_hyperparameters_reach_the_options() {
    let mixed = [(Sigmoid, 0.8), (BcoPair, 0.2), (Sft, 1.0)];
    assert_eq!(dpo("--loss_type sigmoid bco_pair sft --loss_weights 0.8 0.2 1.0").losses, mixed);
    assert_eq!(
        dpo("--loss_type=['sigmoid',+'bco_pair'] --loss_weights=[0.8,+0.2] --rpo_alpha 1").losses,
        mixed
    );
    assert_eq!(dpo("--loss_type sft aot_pair").losses, [(Sft, 1.0), (AotUnpaired, 1.0)]);
    let Dpo { beta, label_smoothing, f_divergence, ld_alpha, use_weighting, discopop_tau, .. } = dpo(
        "--loss_type robust discopop --beta 0.5 --label_smoothing 0.1 --f_divergence_type alpha_divergence \
         --f_alpha_divergence_coef 0.3 --ld_alpha 0 --use_weighting --discopop_tau 2",
    );
    assert_eq!([beta, label_smoothing, ld_alpha, discopop_tau], [0.5, 0.1, 0.0, 2.0]);
    assert_eq!((f_divergence, use_weighting), (FDivergence::Alpha(0.3), true));
    let flags = "--loss_type apo_zero_unpaired --beta 0.2 --undesirable_weight 0 --no_disable_dropout";
    let loss = job("kto", flags).job.options.loss;
    let kto =
        Kto { loss: KtoLoss::ApoZeroUnpaired, beta: 0.2, desirable_weight: 1.0, undesirable_weight: 0.0 };
    assert_eq!((loss.objective, loss.disable_dropout), (Objective::Kto(kto), false));
}

#[test]
fn a_file_takes_one_loss_or_a_list_and_no_key_of_another_command() {
    let losses = |yaml| with_file(yaml, |path| dpo(&format!("--config {path}")).losses);
    assert_eq!(losses("loss_type: aot_pair\nloss_weights: null\ntools: null"), [(AotUnpaired, 1.0)]);
    assert_eq!(losses("loss_type: [sigmoid, sft]\nloss_weights: [1, 5e-1]"), [(Sigmoid, 1.0), (Sft, 0.5)]);
    let message = with_file("packing: true", |path| refusal("dpo", &format!("--config {path}")));
    assert!(message.ends_with("packing is for `shardtune sft`, and not for dpo"), "{message}");
}

#[test]
fn the_older_flags_shape_the_rows() {
    let flags = "--max_prompt_length 9 --max_target_length 5 --truncation_mode keep_end --sanity_check";
    // KTO's --truncation_mode was about the prompt, whose end --max_prompt_length keeps.
    for (command, mode) in [("dpo", Truncation::KeepEnd), ("kto", Truncation::KeepStart)] {
        let data = job(command, flags).job.options.data;
        assert_eq!(
            (data.max_prompt_length, data.max_completion_length, data.truncation_mode),
            (Some(9), Some(5), mode)
        );
        assert_eq!([data.dataset_train_split, data.dataset_test_split], ["train[:50]", "test[:50]"]);
    }
}

#[test]
fn the_best_model_has_the_highest_of_any_metric_but_a_loss() {
    for (flags, metric, rises) in [
        ("", "eval_loss", false),
        ("--metric_for_best_model rewards/accuracies", "eval_rewards/accuracies", true),
        ("--metric_for_best_model eval_rewards/margins", "eval_rewards/margins", true),
        (
            "--metric_for_best_model rewards/rejected --greater_is_better false",
            "eval_rewards/rejected",
            false,
        ),
    ] {
        let args = job("dpo", &format!("--eval_strategy epoch --load_best_model_at_end {flags}"));
        let best = args.job.options.saving.best.unwrap();
        assert_eq!((best.metric.as_str(), best.greater_is_better), (metric, rises));
    }
}

#[test]
fn what_trl_refuses_or_would_give_nan_is_refused() {
    for (command, flags, message) in [
        ("dpo", "--loss_type sigmoid nll", "the choices are sigmoid, hinge"),
        ("dpo", "--loss_type kto_pair", "run `shardtune kto`"),
        ("dpo", "--loss_type sigmoid sft --loss_weights 1", "one weight for each loss"),
        ("dpo", "--loss_weights nan", "a list of numbers"),
        ("dpo", "--loss_weights 1e39", "range of fp32"),
        ("dpo", "--loss_weights 0", "nothing would be learned"),
        ("dpo", "--beta 0", "--beta must be above 0"),
        ("dpo", "--discopop_tau 1e-60", "--discopop_tau must be above 0"),
        ("dpo", "--ld_alpha 1.5", "from 0 to 1"),
        ("dpo", "--ld_alpha -0.5", "0 or more"),
        ("dpo", "--loss_type sigmoid apo_zero --f_divergence_type js_divergence", "apo_zero is defined only"),
        ("dpo", "--loss_type aot --use_weighting", "aot sorts the pairs"),
        ("dpo", "--loss_type robust --label_smoothing 0.5", "below 0.5"),
        ("dpo", "--loss_type udpo --label_smoothing 0.6", "below 0.5"),
        ("dpo", "--loss_type exo_pair", "--label_smoothing above 0"),
        ("dpo", "--sync_ref_model", "no second model"),
        ("dpo", "--reference_free", "--reference_free true is refused"),
        ("dpo", "--ref_adapter_name reference", "--adapter_name_or_path"),
        ("dpo", r#"--ref_model_init_kwargs {"revision":"v1"}"#, r#""revision" is refused"#),
        ("dpo", "--sanity_check --dataset_train_split train[:9]", "slice each split"),
        ("kto", "--beta -1", "0 or more"),
        ("kto", "--loss_type sigmoid", "the choices are kto, apo_zero_unpaired"),
        ("kto", "--desirable_weight 0 --undesirable_weight 0", "nothing would be learned"),
        ("kto", "--truncation_mode keep_start --max_prompt_length 8", "always keeps its end"),
        ("kto", "--is_encoder_decoder", "causal language models"),
        ("sft", "--loss_type sigmoid", "the choices are nll"),
    ] {
        assert!(refusal(command, flags).contains(message), "{}", refusal(command, flags));
    }
}

#[test]
fn a_flag_that_does_nothing_gets_one_note() {
    for (command, flags, note) in [
        ("dpo", "--label_smoothing 0.1", "--label_smoothing has no effect on this --loss_type"),
        ("dpo", "--label_smoothing_factor 0.1", "DPO's own flag is --label_smoothing"),
        ("kto", "--label_smoothing_factor 0.1", "smooths no preference loss"),
        ("dpo", "--discopop_tau 0.1", "without --loss_type discopop"),
        ("dpo", "--f_alpha_divergence_coef 0.1", "without --f_divergence_type alpha_divergence"),
        ("kto", "--use_peft --lora_dropout 0.1", "without --disable_dropout false"),
        ("kto", "--generate_during_eval", "generates no samples"),
        ("kto", "--truncation_mode keep_end", "only --max_prompt_length shortens"),
        ("dpo", "--truncation_mode keep_start --max_prompt_length 8", "always keeps a prompt's end"),
        ("dpo", r#"--ref_model_init_kwargs {"dtype":"auto"}"#, "dtype in --ref_model_init_kwargs"),
        (
            "dpo",
            "--precompute_ref_log_probs --precompute_ref_batch_size 4 --padding_value 0 --use_liger_loss",
            "--precompute_ref_log_probs, --precompute_ref_batch_size",
        ),
    ] {
        let notes = job(command, flags).notes;
        assert!(matches!(&notes[..], [only] if only.contains(note)), "{flags}: {notes:?}");
    }
    for (command, flags) in [
        ("dpo", "--loss_type sigmoid aot --label_smoothing 0.1"),
        ("dpo", "--use_peft --lora_dropout 0.1 --disable_dropout false"),
        ("kto", "--use_peft --train_sampling_strategy random --per_device_train_batch_size 1"),
    ] {
        assert_eq!(job(command, flags).notes, [""; 0], "{flags}");
    }
}
