//! Folds an adapter into its base, W + scale · B A, and writes a plain model. It holds some rows of one tensor.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use hub::{ExportSettings, ModelFiles, Need, Tokenizer, WeightLayout, WeightWriter};
use kernels::{Backend, Cpu, Dtype, Isa, Product, Tensor};
use model::{Adapter, Decoder};

use crate::options::ExportDtype;
use crate::starting_weights::StartingWeights;
use crate::{adapter, inputs};

/// Elements of a weight that are in memory at once.
const CHUNK: usize = 1 << 22;

#[derive(Clone, Debug)]
pub struct Merge {
    /// A folder, or a repository on the Hub.
    pub adapter: String,
    /// In place of the model that the adapter names.
    pub base: Option<String>,
    pub dtype: ExportDtype,
    pub output_dir: PathBuf,
}

impl Merge {
    /// Returns the name of the base model, and a warning if some of its tensors were left out.
    pub fn run(&self) -> Result<(String, Option<String>)> {
        let (adapter, dir) = (ModelFiles::find_adapter(&self.adapter)?, &self.output_dir);
        let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
        let names: Vec<String> = entries.map(|entry| entry.file_name().to_string_lossy().into()).collect();
        ensure!(
            hub::replaced_files(&names).is_empty() && hub::exported_files(dir, &names).is_empty(),
            "{} holds a model or an adapter already, or files of one; choose another --output_dir",
            dir.display()
        );
        let find_base = |need| adapter::find_base(&adapter, self.base.as_deref(), need);
        let decoder = adapter::stored_decoder(inputs::describe(&find_base(Need::Metadata)?)?, &adapter)?;
        let base = find_base(Need::Weights)?;
        let weights = StartingWeights::open(&base, Some(&adapter), &decoder, 0)?;
        let warning = weights.check_unused()?;
        // An adapter's folder has the tokenizer and the template that it was trained with.
        let tokenizer = Tokenizer::load(if adapter.has_tokenizer() { &adapter } else { &base })?;
        let dtype = self.dtype.or_stored(weights.dtype());
        let settings =
            ExportSettings { extra_eos_ids: adapter.generation_eos_ids()?, ..ExportSettings::new(dtype) };

        let tensors = decoder.parameters.iter().filter(|parameter| parameter.is_of_base());
        let layout = WeightLayout::new("model", tensors.map(|p| (p.name.clone(), p.shape.clone())), dtype);
        layout.create(dir)?;
        write_merged(&decoder, &weights, &layout.writer(dir)?).inspect_err(|_| layout.discard(dir))?;
        layout.finish(dir)?;
        hub::write_model_folder(dir, &base, &tokenizer, &settings)?;
        Ok((base.name().to_owned(), warning))
    }
}

fn write_merged(decoder: &Decoder, weights: &StartingWeights, writer: &WeightWriter) -> Result<()> {
    let cpu = Cpu::new(Isa::choose()?, std::thread::available_parallelism()?.get())?;
    let load = |index: usize, first_row: usize, rows: usize| {
        let cols = *decoder.parameters[index].shape.last().context("a parameter has no shape")?;
        let (mut values, tensor) = (vec![0.0; rows * cols], cpu.allocate(rows, cols, Dtype::F32)?);
        weights.read(index, first_row * cols, &mut values)?;
        cpu.write(&values, &tensor)?;
        anyhow::Ok(tensor)
    };
    let whole = |index: usize| load(index, 0, decoder.parameters[index].shape[0]);
    let of_base = decoder.parameters.iter().enumerate().filter(|(_, parameter)| parameter.is_of_base());
    for (place, (index, parameter)) in of_base.enumerate() {
        let adapter = decoder.adapters.iter().find(|adapter| adapter.weight == index);
        let factors = adapter
            .map(|adapter| anyhow::Ok((adapter, [whole(adapter.a)?, whole(adapter.b)?])))
            .transpose()?;
        let cols = parameter.shape[parameter.shape.len() - 1];
        let (rows, at_once) = (parameter.elements() / cols, CHUNK.div_ceil(cols));
        for first_row in (0..rows).step_by(at_once) {
            let part = load(index, first_row, at_once.min(rows - first_row))?;
            if let Some((adapter, matrices)) = &factors {
                add_change(&cpu, adapter, matrices, first_row, &part)?;
            }
            writer.write(place, first_row * cols, &cpu.read(&part)?)?;
        }
    }
    writer.sync()
}

/// `part` is a weight's rows from `first_row` on.
fn add_change(
    cpu: &Cpu,
    adapter: &Adapter,
    [a, b]: &[Tensor; 2],
    first_row: usize,
    part: &Tensor,
) -> Result<()> {
    let (rows, Adapter { scale, input_major, .. }) = (first_row..first_row + part.rows(), *adapter);
    // A weight that is stored [in, out] gains Aᵀ Bᵀ.
    let (left, right) = if input_major { (a.col_range(rows), b) } else { (b.row_range(rows), a) };
    let product =
        Product { transpose_a: input_major, transpose_b: input_major, ..Product::new(&left, right) };
    cpu.matmul(Product { scale, addend: Some(part), ..product }, part)
}
