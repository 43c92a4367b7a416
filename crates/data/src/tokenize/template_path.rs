//! Loads `--chat_template_path`, which names a Jinja file or another model.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use hub::{ModelFiles, Need, Tokenizer};

use crate::options::TemplateOverride;

/// Returns a template from a file, or from another model together with that model's tokenizer.
pub(super) fn borrow_template(path: &str) -> Result<(TemplateOverride, Option<Tokenizer>)> {
    let (template, template_tokenizer) =
        read_template(path).with_context(|| format!("--chat_template_path {path}"))?;
    let eos_token = template_tokenizer.as_ref().and_then(Tokenizer::eos).map(|token| token.text.clone());
    Ok((TemplateOverride { template, eos_token }, template_tokenizer))
}

fn read_template(path: &str) -> Result<(String, Option<Tokenizer>)> {
    if Path::new(path).is_file() {
        ensure!(
            !path.ends_with(".json"),
            "give a Jinja file, or the folder of the model that has the template"
        );
        let mut template = String::new();
        DecodeReaderBytesBuilder::new()
            .strip_bom(true)
            .build(std::fs::File::open(path)?)
            .read_to_string(&mut template)?;
        return Ok((template.replace("\r\n", "\n"), None));
    }
    ensure!(!path.ends_with(".jinja") && !path.ends_with(".j2"), "there is no such file");
    let theirs = Tokenizer::load(&ModelFiles::find(path, None, Need::Metadata)?)?;
    let template = theirs.chat_template().context("that model has no chat template")?.to_owned();
    Ok((template, Some(theirs)))
}
