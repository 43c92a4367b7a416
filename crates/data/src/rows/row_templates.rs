//! `--prompt_template` and `--completion_template`: Jinja over a row's fields, for rows of any shape.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, anyhow, bail, ensure};
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, UndefinedBehavior, Value};
use regex::{Captures, Regex};
use serde::Serialize;

use super::fields::{Field, Fields};
use crate::MAX_ROW_BYTES;
use crate::chat::message::{Message, new_message};
use crate::display::list_names;
use crate::options::DataOptions;

/// Each flag, and the role of the turn that it makes.
const TURNS: [(&str, &str); 2] = [("--prompt_template", "user"), ("--completion_template", "assistant")];
/// The variable through which a template reaches a field whose name is no identifier: `row["first name"]`.
pub(super) const ROW: &str = "row";

static MEMBER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"\brow(?:\[\s*(?:"([^"]*)"|'([^']*)')\s*\]|\.(\w+))"#).expect("the pattern is valid")
});
static TAG_OR_NEWLINE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?s)(\{\{.*?\}\}|\{%.*?%\})|\\n").expect("the pattern is valid"));

#[derive(Clone, Serialize)]
pub(crate) struct RowTemplates {
    sources: [String; 2],
    /// The fields that the templates name.
    pub variables: Vec<String>,
    #[serde(skip)]
    jinja: Arc<Environment<'static>>,
}

impl RowTemplates {
    pub(crate) fn new(options: &DataOptions) -> Result<Option<Self>> {
        let (Some(prompt), Some(completion)) = (&options.prompt_template, &options.completion_template)
        else {
            return Ok(None);
        };
        // A shell passes `\n` as two characters, but the user means a line break.
        let sources = [prompt, completion].map(|source| {
            let keep_tag =
                |found: &Captures| found.get(1).map_or("{{ '\\n' }}", |tag| tag.as_str()).to_owned();
            TAG_OR_NEWLINE.replace_all(source, keep_tag).into_owned()
        });
        let mut jinja = crate::chat::environment(None)?;
        jinja.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        let mut variables = BTreeSet::new();
        for ((flag, role), source) in TURNS.into_iter().zip(&sources) {
            jinja.add_template_owned(flag, source.clone()).map_err(|error| explain(flag, &error))?;
            let mut named = jinja.get_template(flag)?.undeclared_variables(false);
            if MEMBER.is_match(source) && named.remove(ROW) {
                named
                    .extend(MEMBER.captures_iter(source).map(|member| member.extract::<1>().1[0].to_owned()));
            }
            // A prompt may be constant, but braces suggest a mistyped variable.
            ensure!(
                !named.is_empty() || role == "user" && !source.contains('{'),
                "{flag} names no field of a row; write one as {{{{ name }}}}"
            );
            variables.extend(named);
        }
        Ok(Some(Self { sources, variables: variables.into_iter().collect(), jinja: Arc::new(jinja) }))
    }

    /// Renders a user's turn and its reply. A null field counts as empty text, like an empty cell of a table.
    pub(crate) fn render(&self, row: &mut Fields) -> Result<Vec<Message>> {
        let (mut values, mut absent, mut has_structure) = (Vec::new(), Vec::new(), false);
        for (index, name) in self.variables.iter().enumerate() {
            // A line of a text file is a row with the one field `text`.
            let field =
                if name == "text" && row.has(Field::Text) { Field::Text } else { Field::Variable(index) };
            if row.has_column(field) {
                let value = row.optional(field, Ok)?.unwrap_or_else(|| "".into());
                has_structure |= !value.is_string();
                values.push((name.as_str(), Value::from(Serde(value))));
            } else if self.jinja.globals().all(|(global, _)| global != name) {
                absent.push(name);
            }
        }
        let whole = (ROW, Value::from_pairs(values.clone()));
        let values = Value::from_pairs([whole].into_iter().chain(values));
        let turn = |(flag, role)| {
            let text = match self.jinja.get_template(flag)?.render(values.clone()) {
                Err(error) if error.kind() == ErrorKind::UndefinedError && !absent.is_empty() => bail!(
                    "{flag} needs a field that this row lacks: {}. Check the name, or test for it with {{% if %}}",
                    list_names(absent.iter().copied())
                ),
                outcome => outcome.map_err(|error| explain(flag, &error))?,
            };
            ensure!(!text.trim().is_empty(), "{flag} makes no text of this row; fill it in or remove it");
            ensure!(
                !has_structure || !["'role': '", "'from': '"].iter().any(|sign| text.contains(sign)),
                "{flag} prints messages as Python would; take the text of one, as in {{{{ chosen[-1].content }}}}"
            );
            ensure!(text.len() <= MAX_ROW_BYTES, "{flag} writes more than the limit for a row");
            Ok(new_message(role, text))
        };
        TURNS.into_iter().map(turn).collect()
    }
}

fn explain(flag: &str, error: &minijinja::Error) -> anyhow::Error {
    anyhow!("{flag} fails: {}: {:.500}", error.kind(), error.detail().unwrap_or("no detail"))
}
