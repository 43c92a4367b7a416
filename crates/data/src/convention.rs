//! How the model's text is written: its end token and its chat templates, after the user's overrides.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use hub::{ModelFiles, Need, Tokenizer};
use serde::Serialize;

use crate::chat::TemplateTime;
use crate::options::DataOptions;

/// All that decides an example's tokens and labels, besides the example.
#[derive(Serialize)]
pub(crate) struct Convention {
    tokenizer: String,
    /// By the names that templates know them by.
    pub special_tokens: BTreeMap<String, String>,
    pub templates: BTreeMap<String, String>,
    pub replaces_template: bool,
    pub replaces_eos: bool,
    pub completion_only_loss: Option<bool>,
    pub assistant_only_loss: bool,
    pub vocab_size: usize,
    /// If a template prints the time.
    pub time: Option<TemplateTime>,
}

impl Convention {
    pub(crate) fn new(options: &DataOptions, tokenizer: &Tokenizer, vocab_size: usize) -> Result<Self> {
        let (mut templates, mut eos) = (tokenizer.chat_templates().clone(), None);
        if let Some(path) = &options.chat_template_path {
            let template;
            (template, eos) =
                borrow_template(path, tokenizer).with_context(|| format!("--chat_template_path {path}"))?;
            templates = [("default".into(), template)].into();
        }
        eos = options.eos_token.clone().or(eos);
        let roles = tokenizer.special_tokens().iter();
        let mut special_tokens: BTreeMap<_, _> =
            roles.map(|(role, token)| (role.clone(), token.text.clone())).collect();
        if let Some(eos) = &eos {
            ensure!(
                tokenizer.inner().token_to_id(eos).is_some(),
                "--eos_token {eos:?} is not a token of the model's vocabulary; name one that is"
            );
            special_tokens.insert("eos_token".into(), eos.clone());
        }
        if let Some(eos) = special_tokens.get("eos_token").cloned() {
            special_tokens.entry("pad_token".into()).or_insert(eos);
        }
        let reads_clock = templates.values().any(|template| template.contains("strftime_now"));
        Ok(Self {
            tokenizer: tokenizer.fingerprint().to_owned(),
            special_tokens,
            templates,
            replaces_template: options.chat_template_path.is_some(),
            replaces_eos: eos.is_some(),
            completion_only_loss: options.completion_only_loss,
            assistant_only_loss: options.assistant_only_loss,
            vocab_size,
            time: reads_clock.then(|| TemplateTime::choose(options.template_time)).transpose()?,
        })
    }

    pub(crate) fn token(&self, role: &str) -> Option<&str> {
        self.special_tokens.get(role).map(String::as_str)
    }
}

/// A template from a file, or from another model together with that model's EOS.
fn borrow_template(path: &str, ours: &Tokenizer) -> Result<(String, Option<String>)> {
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
    let template = theirs.chat_template().context("that model has no chat template")?;
    let eos = theirs.eos().map(|token| token.text.clone());
    let added = theirs.inner().get_added_tokens_decoder().into_values().map(|token| token.content);
    let used = added.filter(|token| template.contains(token) && !token.trim().is_empty()).chain(eos.clone());
    if let Some(token) = used.filter(|token| ours.inner().token_to_id(token).is_none()).min() {
        bail!(
            "its template needs the token {token:?}, which this model lacks, and the vocabulary is never grown. \
             Use a template written with this model's tokens"
        );
    }
    Ok((template.to_owned(), eos))
}
