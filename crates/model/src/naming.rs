//! The names under which files hold a model's tensors. They have changed between releases of transformers.

use crate::mixers::moe::{DOWN, GATE_UP};
use crate::spec::ModelSpec;

/// How names begin in a language model that stands alone, and in one inside a wrapper.
const ALONE: &str = "model.";
const WRAPPED: &str = "model.language_model.";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    /// As in the memory of transformers 5, and in a [`Parameter`](crate::Parameter).
    InMemory,
    /// As in the family's released files, and in the memory of transformers before 4.52.
    Released,
    /// As if a wrapper's language model stood alone, or one that stands alone were wrapped.
    Counterpart,
}

impl Naming {
    pub const ALL: [Self; 3] = [Self::InMemory, Self::Released, Self::Counterpart];

    /// Returns the name of the parameter or module that has `name` in memory.
    pub fn rename(self, spec: &ModelSpec, name: &str) -> String {
        // The dot lets a prefix match a module's whole name.
        let dotted = format!("{name}.");
        let (from, to) = if spec.is_wrapped() { (WRAPPED, ALONE) } else { (ALONE, WRAPPED) };
        let mut renamed = match (self, dotted.strip_prefix(from)) {
            (Self::Released, _) => spec.stored_name(&dotted),
            (Self::Counterpart, Some(rest)) => format!("{to}{rest}"),
            _ => dotted,
        };
        renamed.pop();
        renamed
    }

    /// Returns what the names of all parameters but the head's begin with.
    pub fn prefix(self, spec: &ModelSpec) -> String {
        self.rename(spec, spec.base_module) + "."
    }
}

impl ModelSpec {
    /// Returns the tensors that hold a stacked parameter in a file that has it expert by expert, and the shape of each.
    /// Their elements, end to end, are the parameter's. It returns `None` if there is no such form.
    pub fn expert_by_expert<'a>(
        &self,
        stacked_name: &'a str,
        shape: &[usize],
    ) -> Option<(impl Iterator<Item = String> + Clone + use<'a>, [usize; 2])> {
        let (&[experts, rows, cols], (module, name)) = (shape.first_chunk()?, stacked_name.rsplit_once('.')?);
        let parts: &[&str] = match name {
            _ if self.moes().next()?.1.experts.fan_in_fan_out => return None,
            GATE_UP => &["gate_proj", "up_proj"],
            DOWN => &[DOWN],
            _ => return None,
        };
        let of_expert =
            move |expert| parts.iter().map(move |part| format!("{module}.{expert}.{part}.weight"));
        Some(((0..experts).flat_map(of_expert), [rows / parts.len(), cols]))
    }
}
