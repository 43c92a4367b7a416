//! The weights of a merged model: W + scale · B A, which DoRA then scales. Only some rows of one tensor are in memory.

use anyhow::Result;
use hub::WeightWriter;
use kernels::{Backend, Cpu, Dtype, Isa, Matmul, Tensor, Transpose};
use model::{Adapter, Decoder};
use train::export::Rounding;
use train::export::parameter_layout::ParameterLayout;
use train::weights::identity::WeightsHash;
use train::weights::initial::InitialWeights;
use train::weights::norms::output_norms;

/// The number of a weight's elements that are in memory at once.
const CHUNK: usize = 1 << 22;

/// Returns the hash of the base's weights.
pub(crate) fn write_merged(
    (decoder, places): (&Decoder, &ParameterLayout),
    weights: &InitialWeights,
    writer: &WeightWriter,
    mut rounding: Option<&mut Rounding>,
) -> Result<WeightsHash> {
    let mut hash = WeightsHash::default();
    let cpu = Cpu::new(Isa::choose()?, std::thread::available_parallelism()?.get())?;
    for (index, parameter) in
        decoder.parameters.iter().enumerate().filter(|(_, parameter)| parameter.is_of_base())
    {
        let update = Update::new(&cpu, decoder, weights, index)?;
        let is_trained = update.lora.is_some() || update.token_rows.is_some() || parameter.trainable;
        let at_once = CHUNK.div_ceil(update.cols);
        let starts = |expert| (0..update.rows).step_by(at_once).map(move |row| (expert, row));
        for (expert, row) in (0..update.experts).flat_map(starts) {
            let first = (expert * update.rows + row) * update.cols;
            let mut values = vec![0.0; at_once.min(update.rows - row) * update.cols];
            weights.read(index, first, &mut values, &mut hash)?;
            let rounding = rounding.as_deref_mut().filter(|_| is_trained);
            let mut before = vec![0.0; if rounding.is_some() { values.len() } else { 0 }];
            if parameter.quantized_by.is_some() {
                before.clone_from(&values);
            } else {
                weights.read_untrained(index, first, &mut before)?;
            }
            update.apply(expert, row, &mut values)?;
            if let Some(rounding) = rounding {
                rounding.add(&before, &values);
            }
            // A buffer that is copied has no place here, but the hash has covered it.
            places.write(writer, index, first, &values)?;
        }
    }
    Ok(hash)
}

/// What the adapter does to one parameter, which is `experts` matrices of `rows` by `cols`.
struct Update<'a> {
    cpu: &'a dyn Backend,
    experts: usize,
    rows: usize,
    cols: usize,
    /// Both matrices are stacked by expert.
    lora: Option<(&'a Adapter, [Tensor; 2])>,
    /// DoRA's factor for each output.
    factors: Option<Vec<f32>>,
    token_rows: Option<(&'a [u32], Tensor)>,
}

impl<'a> Update<'a> {
    fn new(
        cpu: &'a dyn Backend,
        decoder: &'a Decoder,
        weights: &InitialWeights,
        index: usize,
    ) -> Result<Self> {
        let load = |index: usize| {
            let (parameter, hash) = (&decoder.parameters[index], &mut WeightsHash::default());
            let (mut values, rows) = (vec![0.0; parameter.elements()], parameter.shape[0]);
            weights.read(index, 0, &mut values, hash)?;
            let tensor = cpu.allocate(rows, values.len() / rows, Dtype::F32)?;
            cpu.write(&values, &tensor).map(|()| tensor)
        };
        let (parameter, adapter) = (&decoder.parameters[index], decoder.adapter_of(index));
        let (experts, cols) = (parameter.experts().unwrap_or(1), parameter.shape[parameter.shape.len() - 1]);
        let rows = parameter.elements() / experts / cols;
        let mut update = Self { cpu, experts, rows, cols, lora: None, factors: None, token_rows: None };
        if let Some(tokens) = decoder.trainable_tokens_of(index) {
            update.token_rows = Some((&tokens.ids, load(tokens.rows)?));
        }
        let Some(adapter) = adapter else { return Ok(update) };
        update.lora = Some((adapter, [load(adapter.a)?, by_expert(cpu, load(adapter.b)?, experts)?]));
        if let Some(dora) = adapter.dora {
            let magnitudes = cpu.read(&load(dora.magnitudes)?)?;
            let norms = output_norms(adapter, &parameter.shape, 0..magnitudes.len(), |first, values| {
                weights.read_decoded(index, first, values)?;
                update.apply(0, first / cols, values)
            })?;
            let factor = |(magnitude, norm): (&f32, f32)| if norm == 0.0 { 0.0 } else { magnitude / norm };
            update.factors = Some(magnitudes.iter().zip(norms).map(factor).collect());
        }
        Ok(update)
    }

    /// `values` are an expert's rows from `first_row` on.
    fn apply(&self, expert: usize, first_row: usize, values: &mut [f32]) -> Result<()> {
        let (cpu, part) = (self.cpu, self.cpu.allocate(values.len() / self.cols, self.cols, Dtype::F32)?);
        cpu.write(values, &part)?;
        if let Some((adapter, stacked)) = &self.lora {
            let own = stacked.each_ref().map(|all| {
                let rows = all.rows() / self.experts;
                all.row_range(rows * expert..rows * (expert + 1))
            });
            add_lora_delta(cpu, adapter, &own, first_row, &part)?;
        }
        if let Some((ids, rows)) = &self.token_rows {
            replace_rows(cpu, ids, rows, first_row, &part)?;
        }
        values.copy_from_slice(&cpu.read(&part)?);
        let Some(((adapter, _), factors)) = self.lora.as_ref().zip(self.factors.as_ref()) else {
            return Ok(());
        };
        for (values, row) in values.chunks_mut(self.cols).zip(first_row..) {
            for (col, value) in values.iter_mut().enumerate() {
                *value *= factors[if adapter.fan_in_fan_out { col } else { row }];
            }
        }
        Ok(())
    }
}

/// Stacks an adapter's B by expert, as A is. PEFT has the experts alternate along its rows.
fn by_expert(cpu: &dyn Backend, b: Tensor, experts: usize) -> Result<Tensor> {
    let stacked = cpu.allocate(experts, b.len() / experts, Dtype::F32)?;
    cpu.run(Transpose { x: &b.reshape(b.len() / experts, experts), out: &stacked })?;
    Ok(stacked.reshape(experts * b.rows(), b.cols() / experts))
}

/// Puts each of `rows` in the place of its token. `part` is a table's rows from `first_row` on.
fn replace_rows(
    cpu: &dyn Backend,
    ids: &[u32],
    rows: &Tensor,
    first_row: usize,
    part: &Tensor,
) -> Result<()> {
    for (row, &id) in ids.iter().enumerate() {
        if let Some(place) = (id as usize).checked_sub(first_row).filter(|&place| place < part.rows()) {
            cpu.copy(&rows.row_range(row..row + 1), &part.row_range(place..place + 1))?;
        }
    }
    Ok(())
}

/// `part` is a weight's rows, or one expert's, from `first_row` on.
fn add_lora_delta(
    cpu: &dyn Backend,
    adapter: &Adapter,
    [a, b]: &[Tensor; 2],
    first_row: usize,
    part: &Tensor,
) -> Result<()> {
    let (rows, Adapter { scale, fan_in_fan_out, .. }) = (first_row..first_row + part.rows(), *adapter);
    // A weight that is stored [in, out] gains Aᵀ Bᵀ.
    let (left, right) = if fan_in_fan_out { (a.col_range(rows), b) } else { (b.row_range(rows), a) };
    cpu.run(Matmul {
        transpose_a: fan_in_fan_out,
        transpose_b: fan_in_fan_out,
        scale,
        addend: Some(part),
        ..Matmul::new(&left, right, part)
    })
}
