//! A model's tokenizer, put together from its files as transformers 5 does it, except that
//! `tokenizer.json` decides how text is split, unless its expression for words is known to be wrong.

mod add_tokens;
mod chat_templates;
mod class;
mod companions;
mod special;
mod text_stream;
mod words;

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail};
use ring::digest;
use serde_json::{Map, Value};
use tokenizers::processors::template::TemplateProcessing;

use crate::disk::read_text;
use crate::repo::hash::hex;
use crate::{ModelFiles, catch_panic};
use class::TokenizerClass;
use companions::Companions;
pub(crate) use special::USUAL_ROLES;
pub use text_stream::TextStream;

/// Saving a tokenizer takes memory for every id up to its largest, used or not.
const MAX_ID: u32 = 1 << 24;

/// A token with a role, such as the end of a text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpecialToken {
    pub text: String,
    pub id: u32,
}

#[derive(Clone, Debug)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    config: Map<String, Value>,
    roles: BTreeMap<String, SpecialToken>,
    chat_templates: BTreeMap<String, String>,
    /// The special tokens that the files list apart from the roles.
    additional_special_tokens: Vec<String>,
    companions: Companions,
    fingerprint: String,
}

impl Tokenizer {
    pub fn load(files: &ModelFiles) -> Result<Self> {
        catch_panic(|| Self::assemble(files))
            .unwrap_or_else(|| bail!("its files are damaged: download or copy them again"))
            .with_context(|| format!("cannot load the tokenizer of {}", files.name()))
    }

    fn assemble(files: &ModelFiles) -> Result<Self> {
        let mut config = special::merged_config(files)?;
        let class = TokenizerClass::of(&config, files.config());
        if class == TokenizerClass::Gemma {
            config.entry("padding_side").or_insert("left".into());
        }
        let file = |name: &str| files.metadata().get(name);
        let mut inner: tokenizers::Tokenizer =
            match (file("tokenizer.json"), file("vocab.json"), file("merges.txt")) {
                (Some(path), ..) => read_text(path)?
                    .parse()
                    .map_err(|error| anyhow!("{} is damaged: {error}", path.display()))?,
                (None, Some(vocab), Some(merges)) => class.byte_level_bpe(vocab, merges, &config)?,
                _ => bail!(
                    "it has neither tokenizer.json nor vocab.json with merges.txt. \
                 To get the first, load its tokenizer in transformers and call save_pretrained"
                ),
            };
        inner.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;
        inner.set_encode_special_tokens(is_on(&config, "split_special_tokens"));
        words::correct(&mut inner, class, &config, files.config())?;
        let roles = special::register(&mut inner, files, &config, class)?;
        if file("tokenizer.json").is_none() {
            inner.with_post_processor(Some(post_processor(&config, &roles)?));
        } else if class == TokenizerClass::GptNeoX {
            // This class drops the file's post-processor, and so adds neither BOS nor EOS.
            inner.with_post_processor(Some(post_processor(&Map::new(), &roles)?));
        }
        if let Some(id) = inner.get_vocab(true).into_values().max().filter(|&id| id > MAX_ID) {
            bail!("it has the token id {id}, over the limit of {MAX_ID}");
        }
        // A post-processor that names an unknown token panics on first use, which must happen here, where panics are caught.
        _ = inner.encode("", true);
        let chat_templates = chat_templates::read(files, &config)?;
        let additional_special_tokens = special::additional(&config).map(|token| token.content).collect();
        let (companions, fingerprint) = (Companions::read(files)?, fingerprint(files, class, &inner)?);
        Ok(Self { inner, config, roles, chat_templates, additional_special_tokens, companions, fingerprint })
    }

    /// The underlying tokenizer, which neither pads nor truncates. Encoding with `add_special_tokens` adds the
    /// model's BOS, if it has one.
    pub fn inner(&self) -> &tokenizers::Tokenizer {
        &self.inner
    }

    pub fn eos(&self) -> Option<&SpecialToken> {
        self.roles.get("eos_token")
    }

    /// Returns the tokens that end a generated text: EOS, and those that the generation configs of `models` name.
    pub fn end_tokens<'a>(&self, models: impl IntoIterator<Item = &'a ModelFiles>) -> Vec<u32> {
        let named = models.into_iter().flat_map(ModelFiles::generation_eos_ids);
        self.eos().map(|token| token.id).into_iter().chain(named).collect()
    }

    /// Every token with a role, under the name that chat templates know it by: `eos_token` and so on.
    pub fn special_tokens(&self) -> &BTreeMap<String, SpecialToken> {
        &self.roles
    }

    /// The template named `default`.
    pub fn chat_template(&self) -> Option<&str> {
        self.chat_templates.get("default").map(String::as_str)
    }

    /// All templates by name. Besides `default`, a few models have one for `tool_use`.
    pub fn chat_templates(&self) -> &BTreeMap<String, String> {
        &self.chat_templates
    }

    /// A hash, in hex, of everything that decides the ids; the same wherever the files lie.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    pub(crate) fn with_roles_and_templates(
        self,
        roles: BTreeMap<String, SpecialToken>,
        chat_templates: BTreeMap<String, String>,
    ) -> Self {
        Self { roles, chat_templates, ..self }
    }

    pub(crate) fn config(&self) -> &Map<String, Value> {
        &self.config
    }
}

fn is_on(config: &Map<String, Value>, key: &str) -> bool {
    config.get(key).and_then(Value::as_bool).unwrap_or(false)
}

/// Builds the post-processor from `add_bos_token` and `add_eos_token`.
fn post_processor(
    config: &Map<String, Value>,
    roles: &BTreeMap<String, SpecialToken>,
) -> Result<TemplateProcessing> {
    let added = |role: &str| roles.get(role).filter(|_| is_on(config, &format!("add_{role}")));
    let (bos, eos) = (added("bos_token"), added("eos_token"));
    let pieces = |text: &str, type_id: u32| -> Vec<String> {
        let around = |token: Option<&SpecialToken>| token.map(|token| format!("{}:{type_id}", token.text));
        [around(bos), Some(format!("{text}:{type_id}")), around(eos)].into_iter().flatten().collect()
    };
    let tokens: Vec<_> =
        [bos, eos].into_iter().flatten().map(|token| (token.text.clone(), token.id)).collect();
    Ok(TemplateProcessing::builder()
        .try_single(pieces("$A", 0))
        .map_err(anyhow::Error::msg)?
        .try_pair([pieces("$A", 0), pieces("$B", 1)].concat())
        .map_err(anyhow::Error::msg)?
        .special_tokens(tokens)
        .build()?)
}

fn fingerprint(files: &ModelFiles, class: TokenizerClass, inner: &tokenizers::Tokenizer) -> Result<String> {
    let mut hash = digest::Context::new(&digest::SHA256);
    hash.update(format!("{} {class:?}", env!("CARGO_PKG_VERSION")).as_bytes());
    // A correction of the pre-tokenizer also depends on `config.json`, which is not among these files.
    hash.update(&serde_json::to_vec(&inner.get_pre_tokenizer())?);
    for (file, path) in files.metadata().iter().filter(|(file, _)| *file != "generation_config.json") {
        let text = read_text(path)?;
        hash.update(format!("\n{file} {}\n", text.len()).as_bytes());
        hash.update(text.as_bytes());
    }
    Ok(hex(hash.finish()))
}
