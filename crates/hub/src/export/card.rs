//! The export's `README.md`: a model card that the Hub can read.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use crate::write_atomically;

/// The tag on a card that a trainer wrote, whether shardtune or TRL.
const GENERATED: &str = "generated_from_trainer";

/// What the card says of the run.
#[derive(Clone, Debug, Default)]
pub struct ModelCard {
    /// The training method as TRL tags it, such as `dpo`.
    pub method_tag: &'static str,
    /// The method's name in a sentence.
    pub method_name: &'static str,
    /// A name on the Hub, or a folder's.
    pub base_model: String,
    pub base_is_on_hub: bool,
    /// The data set's name or path.
    pub dataset: String,
    /// Rows of its table: a label, such as `Steps`, and a value.
    pub facts: Vec<(String, String)>,
}

impl ModelCard {
    pub const FILE: &str = "README.md";

    /// Whether the card in `dir` comes from a trainer, though a person may have added to it.
    pub fn is_generated(dir: &Path) -> bool {
        std::fs::read_to_string(dir.join(Self::FILE)).is_ok_and(|text| text.contains(GENERATED))
    }

    pub(super) fn write(&self, dir: &Path, is_adapter: bool, takes_images: bool) -> Result<()> {
        // The Hub refuses a card whose base model is a local path. A JSON string is a YAML string.
        let base = match self.base_is_on_hub {
            true => format!("base_model: {}\n", Value::from(self.base_model.as_str())),
            false => String::new(),
        };
        let sources = [("Base model", self.base_model.as_str()), ("Data", self.dataset.as_str())];
        let facts = self.facts.iter().map(|(label, value)| (label.as_str(), value.as_str()));
        let row = |(label, value)| format!("| {} | {} |\n", plain(label), plain(value));
        let rows: String = sources.into_iter().chain(facts).map(row).collect();
        let Self { method_tag, method_name, .. } = self;
        let version = env!("CARGO_PKG_VERSION");
        let (library, what) =
            if is_adapter { ("peft", "LoRA adapter") } else { ("transformers", "language model") };
        let task = if takes_images { "image-text-to-text" } else { "text-generation" };
        write_atomically(
            &dir.join(Self::FILE),
            format!(
                "---\n{base}library_name: {library}\npipeline_tag: {task}\n\
                 tags: [{GENERATED}, {method_tag}, shardtune]\n---\n\n\
                 # A fine-tuned {what}\n\n\
                 Trained by {method_name} with shardtune {version}.\n\n\
                 | | |\n|---|---|\n{rows}\n\
                 ```python\nfrom transformers import pipeline\n\n\
                 generate = pipeline(\"{task}\", model=\"PATH_OF_THIS_FOLDER\")\n```\n"
            ),
        )
    }
}

/// Escapes text so that Markdown shows it literally inside one table cell.
fn plain(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '&' | '~' | '$' => format!("\\{c}"),
        _ if c.is_control() => " ".to_owned(),
        _ => c.to_string(),
    };
    text.chars().map(escape).collect()
}
