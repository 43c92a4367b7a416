//! The flags that choose each command's loss, and its hyperparameters.

use anyhow::{Result, ensure};
use serde_json::json;

use super::notes::Rule;
use crate::flags::value_types::{FDivergenceType, LossType};
use crate::flags::{Key, key};
use crate::options::{Dpo, DpoLoss, FDivergence, Kto, KtoLoss, Loss, Objective, Options, Sft, SftLoss};
use crate::values::FlagValues;

/// These losses use each answer's reward by itself. Under another divergence than the reverse KL, only the difference
/// of the two rewards is known.
const REVERSE_KL_ONLY: &[DpoLoss] = &[
    DpoLoss::NcaPair,
    DpoLoss::BcoPair,
    DpoLoss::SppoHard,
    DpoLoss::Aot,
    DpoLoss::AotUnpaired,
    DpoLoss::ApoZero,
    DpoLoss::ApoDown,
];
const SMOOTHED: &[DpoLoss] =
    &[DpoLoss::Robust, DpoLoss::Udpo, DpoLoss::ExoPair, DpoLoss::Aot, DpoLoss::AotUnpaired];

pub(super) fn loss(values: &FlagValues) -> Result<Loss> {
    let objective = match values.get(key::loss_type) {
        LossType::Sft(loss) => Objective::Sft(sft(values, loss)?),
        LossType::Dpo(losses) => Objective::Dpo(dpo(values, losses)?),
        LossType::Kto(loss) => Objective::Kto(kto(values, loss)?),
    };
    Ok(Loss {
        objective,
        neftune_alpha: values.get(key::neftune_noise_alpha).unwrap_or(0.0),
        disable_dropout: key::disable_dropout.is_taken_by(values.method) && values.get(key::disable_dropout),
    })
}

fn sft(values: &FlagValues, loss: SftLoss) -> Result<Sft> {
    let label_smoothing = values.get(key::label_smoothing_factor);
    ensure!(
        loss != SftLoss::Dft || label_smoothing == 0.0,
        "--loss_type dft has no label smoothing, and TRL would ignore --label_smoothing_factor; leave one out"
    );
    Ok(Sft { loss, label_smoothing })
}

fn dpo(values: &FlagValues, losses: Vec<DpoLoss>) -> Result<Dpo> {
    let alpha = values.get(key::f_alpha_divergence_coef);
    let dpo = Dpo {
        losses: weighted(values, losses)?,
        beta: positive(values, key::beta)?,
        label_smoothing: values.get(key::label_smoothing),
        f_divergence: match values.get(key::f_divergence_type) {
            FDivergenceType::ReverseKl => FDivergence::ReverseKl,
            FDivergenceType::ForwardKl => FDivergence::ForwardKl,
            FDivergenceType::JsDivergence => FDivergence::JensenShannon,
            FDivergenceType::AlphaDivergence => FDivergence::Alpha(alpha),
        },
        ld_alpha: values.get(key::ld_alpha).unwrap_or(1.0),
        use_weighting: values.get(key::use_weighting),
        discopop_tau: positive(values, key::discopop_tau)?,
    };
    check_dpo(&dpo)?;
    Ok(dpo)
}

fn weighted(values: &FlagValues, losses: Vec<DpoLoss>) -> Result<Vec<(DpoLoss, f64)>> {
    let weights = values.get(key::loss_weights).unwrap_or_else(|| vec![1.0; losses.len()]);
    ensure!(
        weights.len() == losses.len(),
        "--loss_weights has {} number(s), but --loss_type names {}; give one weight for each loss",
        weights.len(),
        losses.len()
    );
    let mut weighted: Vec<_> = losses.into_iter().zip(weights).collect();
    weighted
        .extend(values.get(key::rpo_alpha).filter(|&alpha| alpha > 0.0).map(|alpha| (DpoLoss::Sft, alpha)));
    check_weights(
        &Vec::from_iter(weighted.iter().map(|&(_, weight)| weight)),
        "--loss_weights and --rpo_alpha",
    )?;
    Ok(weighted)
}

fn check_dpo(dpo: &Dpo) -> Result<()> {
    let Dpo { label_smoothing, ld_alpha, .. } = *dpo;
    ensure!(ld_alpha <= 1.0, "--ld_alpha {ld_alpha} must be from 0 to 1, where 1 is plain DPO");
    for &(loss, _) in &dpo.losses {
        let name = json!(loss);
        let name = name.as_str().unwrap_or_default();
        ensure!(
            dpo.f_divergence == FDivergence::ReverseKl || !REVERSE_KL_ONLY.contains(&loss),
            "--loss_type {name} is defined only under --f_divergence_type reverse_kl; leave that flag out, or choose \
             a loss such as sigmoid"
        );
        ensure!(
            !(dpo.use_weighting && matches!(loss, DpoLoss::Aot | DpoLoss::AotUnpaired)),
            "--loss_type {name} sorts the pairs of a step, so --use_weighting has no pair to weight; leave one out"
        );
        ensure!(
            label_smoothing < 0.5 || !matches!(loss, DpoLoss::Robust | DpoLoss::Udpo),
            "--label_smoothing {label_smoothing} must be below 0.5 for --loss_type {name}, where it is the probability \
             that a preference is flipped"
        );
        ensure!(
            label_smoothing > 0.0 || loss != DpoLoss::ExoPair,
            "--loss_type exo_pair needs --label_smoothing above 0, such as its paper's 1e-3"
        );
    }
    Ok(())
}

fn kto(values: &FlagValues, loss: KtoLoss) -> Result<Kto> {
    let (desirable_weight, undesirable_weight) =
        (values.get(key::desirable_weight), values.get(key::undesirable_weight));
    check_weights(&[desirable_weight, undesirable_weight], "--desirable_weight and --undesirable_weight")?;
    Ok(Kto { loss, beta: positive(values, key::beta)?, desirable_weight, undesirable_weight })
}

/// Gradients are computed in fp32, so the number must be above 0 and finite there.
fn positive(values: &FlagValues, key: &Key<f64>) -> Result<f64> {
    let number = values.get(key);
    ensure!((number as f32).is_normal(), "--{} must be above 0, and within the range of fp32", key.name);
    Ok(number)
}

fn check_weights(weights: &[f64], flags: &str) -> Result<()> {
    ensure!(
        weights.iter().all(|&weight| (weight as f32).is_finite()),
        "{flags} must be within the range of fp32"
    );
    ensure!(
        weights.iter().any(|&weight| weight != 0.0),
        "{flags} give every loss the weight 0, so nothing would be learned; raise one"
    );
    Ok(())
}

/// Returns the rules for the flags that the chosen losses leave with nothing to do.
pub(super) fn ineffective_flags(values: &FlagValues, options: &Options) -> Vec<Rule> {
    let has_lora_dropout = options.lora.is_some() && values.get(key::lora_dropout) > 0.0;
    let mut rules: Vec<Rule> = vec![(
        key::lora_dropout,
        has_lora_dropout && options.loss.disable_dropout,
        "without --disable_dropout false, as in TRL",
    )];
    if let Objective::Dpo(dpo) = &options.loss.objective {
        let has = |losses: &[DpoLoss]| dpo.losses.iter().any(|(loss, _)| losses.contains(loss));
        rules.extend::<[Rule; _]>([
            (
                key::label_smoothing,
                dpo.label_smoothing > 0.0 && !has(SMOOTHED),
                "on this --loss_type, as in TRL; robust, udpo, exo_pair, aot and aot_unpaired use it",
            ),
            (key::discopop_tau, !has(&[DpoLoss::Discopop]), "without --loss_type discopop"),
            (
                key::f_alpha_divergence_coef,
                !matches!(dpo.f_divergence, FDivergence::Alpha(_)),
                "without --f_divergence_type alpha_divergence",
            ),
        ]);
    }
    rules
}
