//! Finds a model's chat templates among the files that tokenizers and processors keep them in.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::ModelFiles;
use crate::disk::read_text;
use crate::repo::file_names::template_name;

type Templates = BTreeMap<String, String>;

/// TRL loads a multimodal model's processor, whose template may differ from its tokenizer's, as Qwen2.5-VL's does.
pub(super) fn read(files: &ModelFiles, config: &Map<String, Value>) -> Result<Templates> {
    let is_multimodal = files.config().get("vision_config").is_some();
    let mut templates = if is_multimodal { of_processor(files)? } else { Templates::new() };
    if templates.is_empty() {
        templates = of_tokenizer(files, config)?;
    }
    // An export keeps each template in a file of that name.
    if let Some(name) = templates.keys().find(|name| name.contains(['/', '\0'])) {
        bail!("a chat template cannot be named {name:?}");
    }
    Ok(templates)
}

/// A processor prefers these two older places to the Jinja files.
fn of_processor(files: &ModelFiles) -> Result<Templates> {
    for file in ["processor_config.json", "chat_template.json"] {
        let templates = in_config(&files.object(file)?, file)?;
        if !templates.is_empty() {
            return Ok(templates);
        }
    }
    Ok(Templates::new())
}

/// Templates in files of their own replace those in `tokenizer_config.json`.
fn of_tokenizer(files: &ModelFiles, config: &Map<String, Value>) -> Result<Templates> {
    let mut templates = Templates::new();
    for (file, path) in files.metadata() {
        if let Some(name) = template_name(file).or((file == "chat_template.jinja").then_some("default")) {
            // Python translates line ends when it reads a text file.
            templates.insert(name.to_owned(), read_text(path)?.replace("\r\n", "\n"));
        }
    }
    if templates.is_empty() { in_config(config, "tokenizer_config.json") } else { Ok(templates) }
}

fn in_config(config: &Map<String, Value>, file: &str) -> Result<Templates> {
    #[derive(Deserialize)]
    struct Named {
        name: String,
        template: String,
    }

    let templates = match config.get("chat_template") {
        None | Some(Value::Null) => Ok(Templates::new()),
        Some(Value::String(template)) => Ok([("default".to_owned(), template.clone())].into()),
        Some(by_name @ Value::Object(_)) => Templates::deserialize(by_name),
        Some(list) => Vec::<Named>::deserialize(list)
            .map(|list| list.into_iter().map(|named| (named.name, named.template)).collect()),
    };
    templates.with_context(|| format!("`chat_template` in {file} is neither a text nor a list of named ones"))
}
