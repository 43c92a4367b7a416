//! Tells whether a row's fields suit `dpo` or `kto`, and what to do if they do not.

use super::answers::OWN_REPLY;
use crate::options::RowKind;
use crate::rows::fields::Field;

/// Whether a row that `has` these columns may be of `kind`. Only its value tells if `output` is a pair.
pub(in crate::rows) fn may_fit(kind: RowKind, has: impl Fn(Field) -> bool) -> bool {
    let has_reply = OWN_REPLY.into_iter().any(&has);
    let is_pair = has(Field::Rejected) && (has(Field::Chosen) || has_reply);
    let is_labelled = kind == RowKind::Unpaired && has(Field::Label) && has_reply;
    is_pair || is_labelled || has(Field::Output)
}

/// The error for a row that is not of `kind`. `fields` is a sentence that lists those that it has.
pub(in crate::rows) fn message(kind: RowKind, has: impl Fn(Field) -> bool, fields: &str) -> String {
    let needed = match kind {
        RowKind::Unpaired => {
            "kto needs an answer with a `label` of true or false, or `chosen` and `rejected`"
        }
        _ => "dpo needs two answers, `chosen` and `rejected`",
    };
    let has_reply = OWN_REPLY.into_iter().any(&has);
    let is_supervised = has_reply || has(Field::Text) || has(Field::InputIds);
    let remedy = if has(Field::Chosen) || has(Field::Rejected) {
        "The row has only one of the two; add the other, or rename its field"
    } else if kind == RowKind::Paired && has_reply && has(Field::Label) {
        "The row has one answer and a label; train such rows with `shardtune kto`"
    } else if kind == RowKind::Unpaired && has(Field::Label) {
        "Put the prompt in `prompt` and the answer in `completion`"
    } else if is_supervised {
        "The row states no preference; train such rows with `shardtune sft`"
    } else {
        "Rename the fields that hold them, and name the prompt's field `prompt`"
    };
    format!("{needed}. {fields}. {remedy}")
}
