//! The declarations of all flags, in the order of the help and of `docs/flags.md`.

pub(super) mod launcher;
pub(super) mod older;
pub(super) mod trainer;
mod unsupported;

use super::declaration::Section;

pub(super) fn sections() -> impl Iterator<Item = &'static Section> {
    [trainer::SECTIONS, launcher::SECTIONS, older::SECTIONS, unsupported::SECTIONS].into_iter().flatten()
}
