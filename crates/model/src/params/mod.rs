//! Each parameter is declared once; loading, sharding, the optimizer and the export all walk the list.

pub(crate) mod adapters;

use std::collections::BTreeSet;

use adapters::{Adapter, AdapterShape, LoraPlan, TrainableTokens};
use kernels::Storage;
use quant::Scheme;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// The name that transformers gives it.
    pub name: String,
    pub shape: Vec<usize>,
    /// The embedding is unit 0, the blocks follow, and the head is last.
    pub unit: usize,
    pub trainable: bool,
    /// The format in which it is held and all-gathered. Quantised, it is [out, in], whatever its shape.
    pub storage: Storage,
    /// The scheme by which it is quantised as it is loaded. One that the files have quantised has none.
    pub quantized_by: Option<Scheme>,
    /// Whether it is a linear layer's or the experts', and its shape ends in [in, out].
    pub fan_in_fan_out: bool,
    /// Whether it shares a GEMM with the weight or bias before it, and should start where that one ends.
    pub is_fused: bool,
    pub(crate) role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// A table of tokens or positions.
    Embedding,
    /// The weight of a linear layer before the head.
    Linear,
    /// The same, if it is a router's and transformers has no linear module for it.
    Router,
    /// A matrix for each expert, stacked.
    Experts,
    Head,
    /// A bias or a norm's weight.
    Vector,
    /// Any other weight, such as a convolution's.
    Other,
    /// A stored tensor that never trains.
    Buffer,
    Adapter,
    /// What is worked out from a frozen weight, and never saved.
    Derived,
}

impl Parameter {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The name of the module that holds it.
    pub fn module(&self) -> &str {
        self.name.rsplit_once('.').map_or("", |(module, _)| module)
    }

    /// Weight decay skips biases and norm weights, as transformers' Trainer does.
    pub fn decays(&self) -> bool {
        self.role != Role::Vector
    }

    /// Whether it is a matrix with a row for each token or position.
    pub fn is_table(&self) -> bool {
        matches!(self.role, Role::Embedding | Role::Head)
    }

    /// Returns the number of experts whose matrices it stacks, if it does.
    pub fn experts(&self) -> Option<usize> {
        (self.role == Role::Experts).then(|| self.shape[0])
    }

    /// Whether it is stored with the weights but never trains, like a buffer of PyTorch.
    pub fn is_buffer(&self) -> bool {
        self.role == Role::Buffer
    }

    /// Whether the base model holds it, as it does all but what an adapter adds.
    pub fn is_of_base(&self) -> bool {
        !matches!(self.role, Role::Adapter | Role::Derived)
    }

    /// Whether PyTorch would count it among the model's parameters.
    pub fn is_counted(&self) -> bool {
        !matches!(self.role, Role::Buffer | Role::Derived)
    }

    /// Whether it may be held quantised. As in transformers, no table may, nor a router that is no linear module.
    pub fn is_quantizable(&self) -> bool {
        !self.trainable && matches!(self.role, Role::Linear | Role::Experts)
    }

    /// Returns the number of matrices that it stacks, and the outputs and inputs of each.
    pub fn matrices(&self) -> (usize, [usize; 2]) {
        let (stack, &[rows, cols]) = self.shape.split_last_chunk().expect("it has matrices");
        (stack.iter().product(), if self.fan_in_fan_out { [cols, rows] } else { [rows, cols] })
    }
}

/// A layer's reference to a parameter, viewed as a matrix: `cols` is the last dimension, and `rows` all the others.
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
    /// Without LoRA, everything trains that is not named in `frozen`.
    pub(crate) lora: Option<LoraPlan>,
    pub(crate) frozen: BTreeSet<String>,
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) adapters: Vec<Adapter>,
    pub(crate) trainable_tokens: Vec<TrainableTokens>,
}

impl Registry {
    pub(crate) fn scope(&mut self, unit: usize) -> Scope<'_> {
        Scope { registry: self, unit, prefix: String::new() }
    }
}

/// Declares one unit's parameters under a module's name.
pub(crate) struct Scope<'a> {
    pub(crate) registry: &'a mut Registry,
    unit: usize,
    /// The module's full name and a dot, or nothing at the top level.
    pub(crate) prefix: String,
}

impl Scope<'_> {
    pub(crate) fn within(&mut self, module: &str) -> Scope<'_> {
        Scope { registry: self.registry, unit: self.unit, prefix: format!("{}{module}.", self.prefix) }
    }

    /// Declares a parameter of this module, with one or more dimensions.
    pub(crate) fn parameter(&mut self, name: &str, role: Role, shape: &[usize]) -> ParamRef {
        let Registry { lora, frozen, parameters, .. } = self.registry;
        let name = format!("{}{name}", self.prefix);
        let trainable = match role {
            Role::Adapter => true,
            Role::Buffer | Role::Derived => false,
            _ => lora.as_ref().map_or(!frozen.contains(&name), |lora| lora.trained.contains(&name)),
        };
        parameters.push(Parameter {
            name,
            shape: shape.to_vec(),
            unit: self.unit,
            trainable,
            storage: Storage::Dense,
            quantized_by: None,
            fan_in_fan_out: false,
            is_fused: false,
            role,
        });
        let (&cols, leading) = shape.split_last().expect("a parameter has a dimension");
        ParamRef { index: parameters.len() - 1, rows: leading.iter().product(), cols, trainable }
    }

    /// Returns the tokens whose rows in `table` are to train, if there are any.
    pub(crate) fn trainable_tokens_of(&self, table: ParamRef) -> Option<Vec<u32>> {
        self.registry.lora.as_ref()?.trainable_tokens.get(self.name_of(table)).cloned()
    }

    /// Returns the adapter that `weight` is to have, if any.
    pub(crate) fn adapter_for(&self, weight: ParamRef) -> Option<AdapterShape> {
        self.registry.lora.as_ref()?.adapters.get(self.name_of(weight)).copied()
    }

    fn name_of(&self, param: ParamRef) -> &str {
        &self.registry.parameters[param.index].name
    }
}
