//! How the model's text is written: its end token and its chat templates, after the user's overrides.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use hub::{ModelFiles, Need, Tokenizer};
use serde::Serialize;

use crate::chat::TemplateTime;
use crate::options::DataOptions;

/// TRL rounds a vocabulary that a borrowed template has grown up to a multiple of this.
const VOCABULARY_MULTIPLE: usize = 64;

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
    pub allow_lost_content: bool,
    pub vocab_size: usize,
    /// If a template prints the time.
    pub time: Option<TemplateTime>,
}

impl Convention {
    pub(crate) fn new(options: &DataOptions, tokenizer: &Tokenizer, vocab_size: usize) -> Result<Self> {
        let (mut templates, mut eos) = (tokenizer.chat_templates().clone(), None);
        if let Some(path) = &options.chat_template_path {
            let (template, lender) = borrow_template(path)?;
            eos = lender.and_then(|lender| Some(lender.eos()?.text.clone()));
            templates = [("default".into(), template)].into();
        }
        eos = options.eos_token.clone().or(eos);
        let roles = tokenizer.special_tokens().iter();
        let mut special_tokens: BTreeMap<_, _> =
            roles.map(|(role, token)| (role.clone(), token.text.clone())).collect();
        if let Some(eos) = &eos {
            ensure!(
                tokenizer.inner().token_to_id(eos).is_some(),
                "--eos_token {eos:?} is not a token of the model's vocabulary; name one that is, or add it \
                 with --additional_special_tokens"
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
            allow_lost_content: options.allow_lost_content,
            vocab_size,
            time: reads_clock.then(|| TemplateTime::choose(options.template_time)).transpose()?,
        })
    }

    pub(crate) fn token(&self, role: &str) -> Option<&str> {
        self.special_tokens.get(role).map(String::as_str)
    }
}

/// Adds the tokens that `--chat_template_path` and `--additional_special_tokens` bring, for a model whose embedding
/// has `vocab_size` rows. The new tokens take the next free ids, which may lie past those rows.
pub fn add_tokens(options: &DataOptions, tokenizer: &mut Tokenizer, vocab_size: usize) -> Result<()> {
    let borrowed = options.chat_template_path.as_deref().map(borrow_template).transpose()?;
    let lender = borrowed
        .and_then(|(template, lender)| lender.filter(|lender| needs_new_token(&template, lender, tokenizer)));
    if let Some(lender) = &lender {
        tokenizer.borrow_tokens(lender)?;
    }
    tokenizer.add_special_tokens(&options.additional_special_tokens)?;
    if lender.is_some() && tokenizer.id_count() > vocab_size {
        tokenizer.pad_to_multiple_of(VOCABULARY_MULTIPLE)?;
    }
    Ok(())
}

/// Whether the lender's template, or its EOS, has a token that `ours` lacks.
fn needs_new_token(template: &str, lender: &Tokenizer, ours: &Tokenizer) -> bool {
    let added = lender.inner().get_added_tokens_decoder().into_values().map(|token| token.content);
    let used = added.filter(|token| template.contains(token) && !token.trim().is_empty());
    used.chain(lender.eos().map(|token| token.text.clone()))
        .any(|token| ours.inner().token_to_id(&token).is_none())
}

/// A template from a file, or from another model together with that model's tokenizer.
fn borrow_template(path: &str) -> Result<(String, Option<Tokenizer>)> {
    read_template(path).with_context(|| format!("--chat_template_path {path}"))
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
