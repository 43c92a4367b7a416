//! The flags that only TRL's `dpo.py` and `kto.py` have, and what those scripts make of a flag that `sft.py` has too.

use super::{DPO, DPO_AND_KTO, KTO};
use crate::Method::{self, Dpo, Kto};
use crate::flags::Flag;
use crate::flags::OnResume::*;
use crate::flags::declaration::{accepted, declare_flags, honoured, refused};
use crate::flags::kind::Kind::{self, *};
use crate::flags::kind::POSITIVE;
use crate::flags::value_types::FDivergenceType;

const DPO_LOSSES: Kind = Choices(&[
    "sigmoid",
    "hinge",
    "ipo",
    "exo_pair",
    "nca_pair",
    "robust",
    "bco_pair",
    "sppo_hard",
    "aot",
    "aot_unpaired",
    "apo_zero",
    "apo_down",
    "discopop",
    "sft",
    "sigmoid_norm",
    "udpo",
]);
const DPO_LOSS_TYPE: Flag =
    honoured(DPO_LOSSES, "sigmoid", Hyperparameter, "The losses, which are summed with --loss_weights.")
        .synonyms(&[("aot_pair", "aot_unpaired")])
        .remedy("In place of kto_pair, run `shardtune kto`, which takes pairs too.");
const KTO_LOSS_TYPE: Flag = honoured(
    Choice(&["kto", "apo_zero_unpaired"]),
    "kto",
    Hyperparameter,
    "KTO's loss, or APO-zero's for unpaired answers, which has no KL term.",
);
pub(super) const LOSS_TYPES: &[(Method, Flag)] = &[(Dpo, DPO_LOSS_TYPE), (Kto, KTO_LOSS_TYPE)];

const UNUSED_SMOOTHING: Flag =
    accepted(Fraction, "0", "As in TRL, it smooths no preference loss. DPO's own flag is --label_smoothing.");
pub(super) const SMOOTHING_FACTORS: &[(Method, Flag)] = &[(Dpo, UNUSED_SMOOTHING), (Kto, UNUSED_SMOOTHING)];

/// Today's `kto.py` lacks the flag. In earlier releases it was about the prompt alone.
pub(super) const KTO_TRUNCATION_MODE: Flag = accepted(
    Choice(&["keep_start", "keep_end"]),
    "",
    "--max_prompt_length keeps a prompt's end, so keep_start is refused beside it. --max_length keeps a row's start.",
);

const PRECOMPUTED: &str =
    "The reference's log-probabilities are always computed before training, in the steps' own micro-batches.";
const ONLY_SYNCED: &str = "It matters only under --sync_ref_model, which is refused.";

declare_flags! {
    "Preferences" {
        beta: f64 = honoured(Number, "0.1", Hyperparameter,
            "How strongly the model is held to the reference. Under the ipo loss it is tau.").only(DPO_AND_KTO);
        loss_weights: Option<Vec<f64>> = honoured(Numbers, "", Hyperparameter,
            "The weight of each --loss_type; 1 if unset.").only(DPO);
        label_smoothing: f64 = honoured(Fraction, "0", Hyperparameter,
            "The probability that a preference is flipped, for robust, udpo, exo_pair, aot and aot_unpaired.").only(DPO);
        f_divergence_type: FDivergenceType = honoured(
            Choice(&["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"]), "reverse_kl", Hyperparameter,
            "The divergence from the reference that is penalised (f-DPO).").only(DPO);
        f_alpha_divergence_coef: f64 = honoured(Number, "0.5", Hyperparameter,
            "The alpha of alpha_divergence: 0 is forward_kl, and 1 is reverse_kl.").only(DPO);
        ld_alpha: Option<f64> = honoured(Number, "", Hyperparameter,
            "The weight, from 0 to 1, of the tokens by which one answer is longer than the other (LD-DPO); 1 if unset.")
            .only(DPO);
        use_weighting: bool = honoured(Bool, "false", Hyperparameter,
            "Weight each pair by how likely the model is to produce it (WPO).").only(DPO);
        discopop_tau: f64 = honoured(Number, "0.05", Hyperparameter, "The temperature of the discopop loss.").only(DPO);
        desirable_weight: f64 = honoured(Number, "1", Hyperparameter, "The weight of a desirable answer's loss.")
            .only(KTO);
        undesirable_weight: f64 = honoured(Number, "1", Hyperparameter, "The weight of an undesirable answer's loss.")
            .only(KTO);
        disable_dropout: bool = honoured(Bool, "true", Hyperparameter,
            "Turn off the dropout of the model and of its adapter.").only(DPO_AND_KTO);
        precompute_ref_log_probs = accepted(Bool, "false", PRECOMPUTED).only(DPO_AND_KTO);
        precompute_ref_batch_size = accepted(POSITIVE, "", PRECOMPUTED).only(DPO_AND_KTO);
        sync_ref_model = refused(Bool, "false",
            "There is no second model to update. To move the reference, start another run from this one's result.")
            .only(DPO_AND_KTO);
        ref_model_mixup_alpha = accepted(Number, "0.6", ONLY_SYNCED).only(DPO_AND_KTO);
        ref_model_sync_steps = accepted(POSITIVE, "512", ONLY_SYNCED).only(DPO_AND_KTO);
    }
}
