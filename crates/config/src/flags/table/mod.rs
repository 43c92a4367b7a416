//! The table itself. A line is a flag: its fate, name, type, default and help.

mod launcher;
mod trainer;
mod unsupported;

use super::{Fate, Flag, Kind, Section};

pub(super) const SECTIONS: [&[Section]; 3] = [trainer::SECTIONS, launcher::SECTIONS, unsupported::SECTIONS];

/// Any integer.
const INTEGER: Kind = Kind::Integer(i64::MIN);
const COUNT: Kind = Kind::Integer(0);
const POSITIVE: Kind = Kind::Integer(1);

const fn honoured(name: &'static str, kind: Kind, default: &'static str, help: &'static str) -> Flag {
    Flag {
        name,
        aliases: &[],
        short: None,
        kind,
        default,
        fate: Fate::Honoured,
        help,
        remedy: "",
        members: &[],
        needs_true: false,
    }
}

const fn partial(name: &'static str, kind: Kind, default: &'static str, help: &'static str) -> Flag {
    Flag { fate: Fate::Partial, ..honoured(name, kind, default, help) }
}

const fn accepted(name: &'static str, kind: Kind, default: &'static str, why: &'static str) -> Flag {
    Flag { fate: Fate::Accepted, ..honoured(name, kind, default, why) }
}

const fn refused(name: &'static str, kind: Kind, default: &'static str, why: &'static str) -> Flag {
    Flag { fate: Fate::Refused, ..honoured(name, kind, default, why) }
}

impl Flag {
    const fn also(self, aliases: &'static [&'static str]) -> Self {
        Self { aliases, ..self }
    }

    const fn among(self, members: &'static [&'static str]) -> Self {
        Self { members, ..self }
    }

    const fn short(self, letter: char) -> Self {
        Self { short: Some(letter), ..self }
    }

    const fn never_false(self, remedy: &'static str) -> Self {
        Self { needs_true: true, remedy, ..self }
    }

    const fn otherwise(self, remedy: &'static str) -> Self {
        Self { remedy, ..self }
    }
}
