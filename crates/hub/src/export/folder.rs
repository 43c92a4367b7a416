//! Everything in an export but the weights. transformers 4 and 5 both load these files.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::configs::{
    adapter_config, generation_config, model_config, tokenizer_config, without_other_template,
};
use super::{ExportSettings, ModelCard};
use crate::disk::{create_dir, write_json};
use crate::repo::file_names::{ADAPTER_CONFIG, TEMPLATE_FOLDER};
use crate::{ModelFiles, Tokenizer, write_atomically};

/// Writes the configs, the tokenizer, its chat templates, the processor's files and the model card into `dir`, which
/// holds no earlier model. Returns the files' paths inside it. Nothing is read from the disk.
pub fn write_model_folder(
    dir: &Path,
    files: &ModelFiles,
    tokenizer: &Tokenizer,
    settings: &ExportSettings,
) -> Result<Vec<PathBuf>> {
    let roles = settings.roles(tokenizer)?;
    let generation = generation_config(files, &roles, settings);
    create_dir(dir)?;
    write_atomically(&dir.join("tokenizer.json"), serde_json::to_vec(tokenizer.inner())?)?;
    write_json(&dir.join("tokenizer_config.json"), &tokenizer_config(tokenizer, &roles))?;
    let mut written = write_chat_templates(dir, tokenizer, settings)?;
    for (name, contents) in tokenizer.companions(&roles, settings.chat_template.is_some()) {
        write_atomically(&dir.join(name), contents)?;
        written.push(name.into());
    }
    let template = settings.chat_template.as_deref().or(tokenizer.chat_template());
    for (name, contents) in files.processor_files() {
        match without_other_template(contents, template) {
            Some(config) => write_json(&dir.join(name), &config)?,
            None => write_atomically(&dir.join(name), contents)?,
        }
        written.push(name.into());
    }
    write_json(&dir.join("generation_config.json"), &generation)?;
    let (config_name, config) = match &settings.adapter {
        Some(adapter) => (ADAPTER_CONFIG, adapter_config(files, adapter)?),
        None => ("config.json", model_config(files, &roles, settings)),
    };
    write_json(&dir.join(config_name), &config)?;
    written.extend(
        ["tokenizer.json", "tokenizer_config.json", "generation_config.json", config_name].map(PathBuf::from),
    );
    if let Some(card) = &settings.card {
        card.write(dir, settings.adapter.is_some(), files.config()["vision_config"].is_object())?;
        written.push(ModelCard::FILE.into());
    }
    Ok(written)
}

fn write_chat_templates(
    dir: &Path,
    tokenizer: &Tokenizer,
    settings: &ExportSettings,
) -> Result<Vec<PathBuf>> {
    let mut written = Vec::new();
    for (name, template) in settings.chat_templates(tokenizer) {
        let mut file = PathBuf::from("chat_template.jinja");
        if name != "default" {
            create_dir(&dir.join(TEMPLATE_FOLDER))?;
            file = Path::new(TEMPLATE_FOLDER).join(format!("{name}.jinja"));
        }
        write_atomically(&dir.join(&file), template)?;
        written.push(file);
    }
    Ok(written)
}
