//! Weights on one device, whose tables may take their gradients in pieces as they do under FSDP.

use std::cell::RefCell;

use anyhow::Result;
use kernels::{Gradient, Tensor};

use crate::{Decoder, ShardedTables, UnitWeights, WeightProvider, WriteRows};

const PIECE_ROWS: usize = 4;

pub(super) struct Provider {
    weights: Vec<Option<Tensor>>,
    gradients: Vec<Option<Gradient>>,
    /// The gradients that the layers do not get whole, each as a matrix.
    tables: RefCell<Vec<Option<Gradient>>>,
}

impl Provider {
    pub(super) fn new(
        decoder: &Decoder,
        weights: Vec<Option<Tensor>>,
        mut gradients: Vec<Option<Gradient>>,
        tables_in_pieces: bool,
    ) -> Self {
        let tables = decoder.parameters.iter().zip(&mut gradients).map(|(parameter, gradient)| {
            let flat = gradient.take_if(|_| tables_in_pieces && parameter.is_table())?;
            Some(Gradient { tensor: flat.tensor.reshape(parameter.shape[0], parameter.shape[1]), ..flat })
        });
        Self { tables: RefCell::new(tables.collect()), weights, gradients }
    }
}

impl WeightProvider for Provider {
    fn forward<T>(&mut self, _: usize, compute: impl FnOnce(UnitWeights) -> Result<T>) -> Result<T> {
        compute(UnitWeights { weights: &self.weights, gradients: &self.gradients, tables: Some(self) })
    }

    fn backward<T>(&mut self, unit: usize, compute: impl FnOnce(UnitWeights) -> Result<T>) -> Result<T> {
        self.forward(unit, compute)
    }
}

impl ShardedTables for Provider {
    fn is_over_network(&self) -> bool {
        false
    }

    /// Another rank is taken to have one more.
    fn largest(&self, count: usize) -> Result<usize> {
        Ok(count + 1)
    }

    fn add_gradient(&self, table: usize, write: WriteRows) -> Result<()> {
        let mut tables = self.tables.borrow_mut();
        let Gradient { tensor, accumulate } = tables[table].as_mut().unwrap();
        for first in (0..tensor.rows()).step_by(PIECE_ROWS) {
            let rows = first..tensor.rows().min(first + PIECE_ROWS);
            let piece = tensor.row_range(rows.clone());
            write(rows, Gradient { tensor: piece.reshape(1, piece.len()), accumulate: *accumulate })?;
        }
        *accumulate = true;
        Ok(())
    }
}
