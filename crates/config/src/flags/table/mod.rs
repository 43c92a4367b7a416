//! The declarations of all flags, in the order of the help and of `docs/flags.md`.

pub(super) mod launcher;
pub(super) mod older;
pub(super) mod preferences;
pub(super) mod trainer;
mod unsupported;

use super::declaration::Section;
use crate::Method;

const SFT: &[Method] = &[Method::Sft];
const DPO: &[Method] = &[Method::Dpo];
const KTO: &[Method] = &[Method::Kto];
const DPO_AND_KTO: &[Method] = &[Method::Dpo, Method::Kto];

pub(super) fn sections() -> impl Iterator<Item = &'static Section> {
    [trainer::SECTIONS, preferences::SECTIONS, launcher::SECTIONS, older::SECTIONS, unsupported::SECTIONS]
        .into_iter()
        .flatten()
}
