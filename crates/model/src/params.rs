//! Each parameter is declared once; loading, sharding, the optimizer and the export all walk the list.

use crate::lora::{Adapter, AdapterShape, Selection, TokenRows};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// As transformers names it.
    pub name: String,
    /// A vector or a matrix.
    pub shape: Vec<usize>,
    /// The embedding is unit 0, the blocks follow, and the head is last.
    pub unit: usize,
    pub trainable: bool,
    pub(crate) role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Rows that are looked up.
    Table,
    /// The weight of a linear layer before the head.
    Projection,
    Head,
    /// A bias or a norm's weight.
    Vector,
    Adapter,
}

impl Parameter {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The name of the module that holds it.
    pub fn module(&self) -> &str {
        self.name.rsplit_once('.').map_or("", |(module, _)| module)
    }

    /// Matrices decay. Vectors are biases and norm weights, which do not.
    pub fn decays(&self) -> bool {
        self.role != Role::Vector
    }

    /// Whether the starting model holds it: all but an adapter's matrices.
    pub fn is_of_base(&self) -> bool {
        self.role != Role::Adapter
    }
}

/// A layer's reference to a parameter. A vector is a matrix of one row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ParamRef {
    pub(crate) index: usize,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) trainable: bool,
}

/// What the layers have declared so far.
#[derive(Default)]
pub(crate) struct Registry {
    /// With none, everything trains.
    pub(crate) lora: Option<Selection>,
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) adapters: Vec<Adapter>,
    pub(crate) token_rows: Vec<TokenRows>,
}

impl Registry {
    pub(crate) fn scope(&mut self, unit: usize, prefix: String) -> Scope<'_> {
        Scope { registry: self, unit, prefix }
    }
}

/// Declares one unit's parameters under a module's name.
pub(crate) struct Scope<'a> {
    pub(crate) registry: &'a mut Registry,
    unit: usize,
    /// Empty, or ending in a dot.
    pub(crate) prefix: String,
}

impl Scope<'_> {
    pub(crate) fn within(&mut self, module: &str) -> Scope<'_> {
        self.registry.scope(self.unit, format!("{}{module}.", self.prefix))
    }

    pub(crate) fn vector(&mut self, name: &str, len: usize) -> ParamRef {
        self.declare(name, Role::Vector, 1, len)
    }

    /// The module's `weight`.
    pub(crate) fn matrix(&mut self, role: Role, rows: usize, cols: usize) -> ParamRef {
        self.declare("weight", role, rows, cols)
    }

    /// A matrix of an adapter that is no module's `weight`.
    pub(crate) fn adapter_matrix(&mut self, name: &str, rows: usize, cols: usize) -> ParamRef {
        self.declare(name, Role::Adapter, rows, cols)
    }

    pub(crate) fn trainable_tokens_of(&self, table: ParamRef) -> Option<Vec<u32>> {
        self.registry
            .lora
            .as_ref()?
            .trainable_tokens
            .get(&self.registry.parameters[table.index].name)
            .cloned()
    }

    pub(crate) fn adapter_for(&self, weight: ParamRef) -> Option<AdapterShape> {
        self.registry.lora.as_ref()?.adapters.get(&self.registry.parameters[weight.index].name).copied()
    }

    fn declare(&mut self, name: &str, role: Role, rows: usize, cols: usize) -> ParamRef {
        let (name, Registry { lora, parameters, .. }) =
            (format!("{}{name}", self.prefix), &mut *self.registry);
        let trainable =
            role == Role::Adapter || lora.as_ref().is_none_or(|lora| lora.trained.contains(&name));
        let shape = if role == Role::Vector { vec![cols] } else { vec![rows, cols] };
        parameters.push(Parameter { name, shape, unit: self.unit, trainable, role });
        ParamRef { index: parameters.len() - 1, rows, cols, trainable }
    }
}
