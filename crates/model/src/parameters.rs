//! Each parameter is declared once; loading, sharding, the optimizer and the export all walk the list.

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// As transformers names it.
    pub name: String,
    /// A vector or a matrix.
    pub shape: Vec<usize>,
    /// The embedding is unit 0, the blocks follow, and the head is last.
    pub unit: usize,
    pub trainable: bool,
}

impl Parameter {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Matrices decay. Vectors are biases and norm weights, which do not.
    pub fn decays(&self) -> bool {
        self.shape.len() > 1
    }
}

/// A layer's reference to a parameter. A vector is a matrix of one row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Handle {
    pub(crate) index: usize,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
}

/// Declares one unit's parameters under a module's name.
pub(crate) struct Scope<'a> {
    pub(crate) parameters: &'a mut Vec<Parameter>,
    pub(crate) unit: usize,
    /// Empty, or ending in a dot.
    pub(crate) prefix: String,
}

impl Scope<'_> {
    pub(crate) fn within(&mut self, module: &str) -> Scope<'_> {
        Scope { parameters: self.parameters, unit: self.unit, prefix: format!("{}{module}.", self.prefix) }
    }

    pub(crate) fn vector(&mut self, name: &str, len: usize) -> Handle {
        Handle { index: self.declare(name, vec![len]), rows: 1, cols: len }
    }

    pub(crate) fn matrix(&mut self, name: &str, rows: usize, cols: usize) -> Handle {
        Handle { index: self.declare(name, vec![rows, cols]), rows, cols }
    }

    fn declare(&mut self, name: &str, shape: Vec<usize>) -> usize {
        self.parameters.push(Parameter {
            name: format!("{}{name}", self.prefix),
            shape,
            unit: self.unit,
            trainable: true,
        });
        self.parameters.len() - 1
    }
}
