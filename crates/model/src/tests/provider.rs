//! Weights on one device, whose tables may take their gradients in pieces, and whose experts may come in groups, as under
//! FSDP.

use std::cell::RefCell;

use anyhow::Result;
use kernels::{Gradient, Tensor};

use crate::{
    Decoder, Direction, ExpertGroups, ShardedTables, UnitWeights, VisitExperts, WeightProvider, WriteRows,
};

const PIECE_ROWS: usize = 4;
const GROUP_EXPERTS: usize = 2;

pub(super) struct Provider {
    weights: Vec<Option<Tensor>>,
    gradients: Vec<Option<Gradient>>,
    /// The gradients that the layers do not get whole, each as a matrix.
    tables: RefCell<Vec<Option<Gradient>>>,
    /// The parameters that come in groups, each with its number of experts.
    stacked: Vec<(usize, usize)>,
}

impl Provider {
    pub(super) fn new(
        decoder: &Decoder,
        weights: Vec<Option<Tensor>>,
        mut gradients: Vec<Option<Gradient>>,
        is_sharded: bool,
    ) -> Self {
        let tables = decoder.parameters.iter().zip(&mut gradients).map(|(parameter, gradient)| {
            let flat = gradient.take_if(|_| is_sharded && parameter.is_table())?;
            Some(Gradient { tensor: flat.tensor.reshape(parameter.shape[0], parameter.shape[1]), ..flat })
        });
        let stacked = decoder.parameters.iter().enumerate().filter(|_| is_sharded);
        let stacked = stacked.filter_map(|(index, parameter)| Some((index, parameter.experts()?))).collect();
        Self { tables: RefCell::new(tables.collect()), weights, gradients, stacked }
    }
}

impl WeightProvider for Provider {
    fn forward<T>(&mut self, _: usize, compute: impl FnOnce(UnitWeights) -> Result<T>) -> Result<T> {
        let expert_groups = (!self.stacked.is_empty()).then_some(self as &dyn ExpertGroups);
        compute(UnitWeights {
            weights: &self.weights,
            gradients: &self.gradients,
            tables: Some(self),
            expert_groups,
        })
    }

    fn backward<T>(&mut self, unit: usize, compute: impl FnOnce(UnitWeights) -> Result<T>) -> Result<T> {
        self.forward(unit, compute)
    }
}

impl ExpertGroups for Provider {
    fn for_each(&self, _: Direction, visit: VisitExperts) -> Result<()> {
        let experts = self.stacked[0].1;
        for first in (0..experts).step_by(GROUP_EXPERTS) {
            let end = experts.min(first + GROUP_EXPERTS);
            let narrow = |all: &mut Tensor| {
                *all = all.col_range(all.len() / experts * first..all.len() / experts * end)
            };
            let (mut weights, mut gradients) = (self.weights.clone(), self.gradients.clone());
            for &(index, _) in &self.stacked {
                weights[index].iter_mut().for_each(narrow);
                gradients
                    .get_mut(index)
                    .into_iter()
                    .flatten()
                    .for_each(|gradient| narrow(&mut gradient.tensor));
            }
            visit(
                first..end,
                UnitWeights { weights: &weights, gradients: &gradients, tables: None, expert_groups: None },
            )?;
        }
        Ok(())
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
