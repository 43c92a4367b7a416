//! Folds an adapter into its base, and writes a plain model.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use config::options::ExportDtype;
use hub::{ExportSettings, ModelFiles, Need};
use train::export::parameter_layout::ParameterLayout;
use train::export::{self, Rounding};
use train::output::{self, moves};
use train::records::{ExportRecord, WrittenFiles};
use train::weights::identity::{Base, BaseIdentity};
use train::weights::pretrained::Pretrained;
use train::weights::quantization::StoredQuantization;
use train::weights::{adapter, quantization, read_spec};

use crate::BaseQuantization;
use crate::merged_weights::write_merged;

#[derive(Clone, Debug)]
pub struct Merge {
    /// A folder, or a repository on the Hub.
    pub adapter: String,
    /// This replaces the model that the adapter names.
    pub base: Option<String>,
    /// Whether that may differ from the model that the adapter was trained on.
    pub allow_different_base: bool,
    /// With this, the adapter goes into the weights as they are once they are quantised and decoded.
    pub dequantize: Option<BaseQuantization>,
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
        if !had_lock {
            let _ = std::fs::remove_file(dir.join(output::LOCK));
        }
        if !had_folder {
            // This removes only an empty folder, as a merge that failed leaves it.
            let _ = std::fs::remove_dir(dir);
        }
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
        let mut decoder = adapter::stored_decoder(read_spec(&find_base(Need::Metadata)?)?, adapter)?;
        let files = Pretrained { base: find_base(Need::Weights)?, adapter: Some(adapter.clone()) };
        let base = &files.base;
        if let Some(quantization) = self.dequantize {
            let scheme = quantization.scheme(Some(adapter))?;
            ensure!(
                scheme.is_some() || !base.quantization_config().is_null(),
                "--dequantize needs a quantised base, and the adapter {} records none; name it with \
                 --base_quantization, or leave out --dequantize",
                adapter.name()
            );
            StoredQuantization::of(base)?.choose(&mut decoder, scheme);
        }
        let weights = files.weights(&decoder)?;
        let recorded = weights.recorded_base().filter(|_| !self.allow_different_base);
        let check =
            |found: &BaseIdentity| files.check_base(recorded.as_ref(), found, adapter::DIFFERENT_BASE_HINT);
        check(&BaseIdentity::of_config(base.config()))?;
        weights.check_towers_unchanged()?;
        let warnings = Vec::from_iter(weights.check_unused()?);
        let mut tokenizer = files.tokenizer()?;
        tokenizer.inherit_companions(base);
        let dtype = self.dtype.or_stored(weights.dtype());
        let settings = ExportSettings {
            extra_eos_ids: adapter.generation_eos_ids(),
            raw_prompts: Some(adapter.takes_raw_prompts()),
            ..export::settings(base, &decoder, dtype)?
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
        written.files.extend(hub::write_model_folder(dir, base, &tokenizer, &settings)?);
        let record = ExportRecord::new(Base::new(base, identity), None, written.checksums(dir)?);
        record.write(dir)?;

        let mut merged = Merged { base: base.name().to_owned(), notes: Vec::new(), warnings };
        if let Some(scheme) = quantization::recorded(adapter)?.filter(|_| self.dequantize.is_none()) {
            merged.notes.push(format!(
                "The adapter was trained over {scheme} weights, and is merged into the original ones. --dequantize \
                 gives the model exactly as it was trained."
            ));
        }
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
