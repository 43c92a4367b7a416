//! The training methods. Each is a command, takes the place of one of TRL's scripts, and has that script's flags.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Method {
    #[default]
    Sft,
    Dpo,
    Kto,
}

impl Method {
    pub const ALL: [Self; 3] = [Self::Sft, Self::Dpo, Self::Kto];

    /// The name of the command, and of TRL's script.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sft => "sft",
            Self::Dpo => "dpo",
            Self::Kto => "kto",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|method| method.name() == name)
    }

    /// The method's name in a sentence.
    pub fn full_name(self) -> &'static str {
        match self {
            Self::Sft => "supervised fine-tuning",
            Self::Dpo => "direct preference optimization (DPO)",
            Self::Kto => "Kahneman-Tversky optimization (KTO)",
        }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
