//! Folds an adapter into its base, W + scale · B A, and writes a plain model. It holds some rows of one tensor.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use config::options::ExportDtype;
use hub::{ExportSettings, ModelFiles, Need, Tokenizer, WeightWriter};
use kernels::{Backend, Cpu, Dtype, Isa, Matmul, Tensor, Transpose};
use model::{Adapter, Decoder};
use train::export::parameter_layout::ParameterLayout;
use train::export::{self, Rounding};
use train::output::{self, moves};
use train::records::{ExportRecord, WrittenFiles};
use train::weights::identity::{Base, BaseIdentity, WeightsHash};
use train::weights::initial::InitialWeights;
use train::weights::{adapter, read_spec};

/// The number of a weight's elements that are in memory at once.
const CHUNK: usize = 1 << 22;

#[derive(Clone, Debug)]
pub struct Merge {
    /// A folder, or a repository on the Hub.
    pub adapter: String,
    /// This replaces the model that the adapter names.
    pub base: Option<String>,
    /// Whether that may differ from the model that the adapter was trained on.
    pub allow_different_base: bool,
    pub dtype: ExportDtype,
    pub output_dir: PathBuf,
}

pub struct Merged {
    /// The name of the base model.
    pub base: String,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

impl Merge {
    /// The model appears whole or not at all, and a merge that was killed can be run again.
    pub fn run(&self) -> Result<Merged> {
        let (adapter, dir) = (ModelFiles::find_adapter(&self.adapter)?, &self.output_dir);
        let (had_folder, had_lock) = (dir.exists(), dir.join(output::LOCK).exists());
        let _lock = output::lock(dir)?;
        let merged = self.run_in_locked_folder(&adapter);
        // What cannot be removed does no harm.
        let _ = output::remove_partial(&dir.join(moves::PARTIAL_EXPORT));
        let _ = (!had_lock).then(|| std::fs::remove_file(dir.join(output::LOCK)));
        let _ = (!had_folder).then(|| std::fs::remove_dir(dir));
        merged
    }

    fn run_in_locked_folder(&self, adapter: &ModelFiles) -> Result<Merged> {
        let (dir, partial) = (&self.output_dir, self.output_dir.join(moves::PARTIAL_EXPORT));
        let is_taken = || {
            format!(
                "{} holds a model or an adapter already, or files of one; choose another --output_dir",
                dir.display()
            )
        };
        // A merge that was killed while it moved its files into place is complete now, and may be this one.
        let recovered = moves::recover(dir)?.then(|| ExportRecord::read(dir)).flatten();
        let is_needed = |name: &String| hub::is_model_or_tokenizer_file(name) || name == ExportRecord::FILE;
        ensure!(recovered.is_some() || !output::names(dir)?.iter().any(is_needed), is_taken());

        output::remove_partial(&partial).with_context(|| format!("cannot remove {}", partial.display()))?;
        let (record, mut merged) = self.write(adapter, &partial)?;
        if let Some(recovered) = recovered {
            ensure!(recovered.files == record.files, is_taken());
        } else if let Some(aside) = moves::publish_export(dir, &record)? {
            merged.warnings.push(moves::displaced(&aside));
        }
        Ok(merged)
    }

    /// Writes the whole model into the new folder `dir`.
    fn write(&self, adapter: &ModelFiles, dir: &Path) -> Result<(ExportRecord, Merged)> {
        let find_base = |need| adapter::find_base(adapter, self.base.as_deref(), need);
        let decoder = adapter::stored_decoder(read_spec(&find_base(Need::Metadata)?)?, adapter)?;
        let base = find_base(Need::Weights)?;
        let weights = InitialWeights::open(&base, Some(adapter), &decoder, 0)?;
        let recorded = weights.recorded_base().filter(|_| !self.allow_different_base);
        let check = |found: &BaseIdentity| {
            adapter::check_base((adapter, recorded.as_ref()), (&base, found), adapter::DIFFERENT_BASE_HINT)
        };
        check(&BaseIdentity::of_config(base.config()))?;
        weights.check_towers_unchanged()?;
        let warnings = Vec::from_iter(weights.check_unused()?);
        // An adapter's folder has the tokenizer and the template that it was trained with.
        let mut tokenizer = Tokenizer::load(if adapter.has_tokenizer() { adapter } else { &base })?;
        tokenizer.inherit_companions(&base);
        let dtype = self.dtype.or_stored(weights.dtype());
        let settings = ExportSettings {
            extra_eos_ids: adapter.generation_eos_ids(),
            raw_prompts: Some(adapter.takes_raw_prompts()),
            ..export::settings(&base, &decoder, dtype)?
        };

        let saved = weights.saved_model();
        let written = saved.parameters.iter().map(|named| saved.written(named.clone(), dtype));
        let places = ParameterLayout::new(&decoder, "model", written, &saved.copies, &[]);
        let layout = &places.files;
        layout.create(dir)?;
        let writer = layout.writer(dir)?;
        let mut rounding = (dtype != hub::Dtype::F32).then(|| Rounding::new(dtype));
        let hash = write_merged((&decoder, &places), &weights, &writer, rounding.as_mut())?;
        let identity = BaseIdentity::new(base.config(), hash);
        check(&identity)?;
        writer.copy(weights.stored(), 0, 1)?;
        writer.sync()?;
        let mut written =
            WrittenFiles { files: layout.finish(dir)?, crcs: layout.checksums(&writer.partial_crc32s()) };
        written.files.extend(hub::write_model_folder(dir, &base, &tokenizer, &settings)?);
        let record = ExportRecord::new(Base::new(&base, identity), None, written.checksums(dir)?);
        record.write(dir)?;

        let mut merged = Merged { base: base.name().to_owned(), notes: Vec::new(), warnings };
        match rounding {
            Some(rounding) if rounding.is_large() => {
                merged.warnings.push(format!("{rounding}. Keep the adapter, or merge with --dtype float32."))
            }
            Some(rounding) => merged.notes.push(format!("{rounding}.")),
            None => {}
        }
        Ok((record, merged))
    }
}

/// Returns the hash of the base's weights.
fn write_merged(
    (decoder, places): (&Decoder, &ParameterLayout),
    weights: &InitialWeights,
    writer: &WeightWriter,
    mut rounding: Option<&mut Rounding>,
) -> Result<WeightsHash> {
    let mut hash = WeightsHash::default();
    let cpu = Cpu::new(Isa::choose()?, std::thread::available_parallelism()?.get())?;
    let mut load = |index: usize, first_row: usize, rows: usize| {
        let cols = *decoder.parameters[index].shape.last().context("a parameter has no shape")?;
        let (mut values, tensor) = (vec![0.0; rows * cols], cpu.allocate(rows, cols, Dtype::F32)?);
        weights.read(index, first_row * cols, &mut values, &mut hash)?;
        cpu.write(&values, &tensor)?;
        anyhow::Ok(tensor)
    };
    let of_base = decoder.parameters.iter().enumerate().filter(|(_, parameter)| parameter.is_of_base());
    for (index, parameter) in of_base {
        let experts = parameter.experts().unwrap_or(1);
        let adapter = decoder.adapter_of(index);
        let mut whole = |index: usize| load(index, 0, decoder.parameters[index].shape[0]);
        let factors = adapter
            .map(|adapter| {
                anyhow::Ok((adapter, [whole(adapter.a)?, by_expert(&cpu, whole(adapter.b)?, experts)?]))
            })
            .transpose()?;
        let trainable = decoder
            .trainable_tokens_of(index)
            .map(|rows| anyhow::Ok((&rows.ids, whole(rows.rows)?)))
            .transpose()?;
        let is_trained = adapter.is_some() || trainable.is_some() || parameter.trainable;
        let mut rounding = rounding.as_deref_mut().filter(|_| is_trained);
        let cols = parameter.shape[parameter.shape.len() - 1];
        let (rows, at_once) = (parameter.elements() / experts / cols, CHUNK.div_ceil(cols));
        for (expert, row) in
            (0..experts).flat_map(|expert| (0..rows).step_by(at_once).map(move |row| (expert, row)))
        {
            let first_row = expert * rows + row;
            let part = load(index, first_row, at_once.min(rows - row))?;
            if let Some((adapter, stacked)) = &factors {
                let own = stacked.each_ref().map(|all| {
                    all.row_range(all.rows() / experts * expert..all.rows() / experts * (expert + 1))
                });
                add_lora_delta(&cpu, adapter, &own, row, &part)?;
            }
            if let Some((ids, rows)) = &trainable {
                replace_rows(&cpu, ids, rows, first_row, &part)?;
            }
            let merged = cpu.read(&part)?;
            if let Some(rounding) = &mut rounding {
                let mut before = vec![0.0; merged.len()];
                weights.read_untrained(index, first_row * cols, &mut before)?;
                rounding.add(&before, &merged);
            }
            // A buffer that is copied has no place here, but the hash has covered it.
            places.write(writer, index, first_row * cols, &merged)?;
        }
    }
    Ok(hash)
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
