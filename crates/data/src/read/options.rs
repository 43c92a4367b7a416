//! The options with which a card says how to read its files. They are the arguments of `datasets`' builders.

use anyhow::{Result, bail};
use encoding_rs::{Encoding, UTF_8};
use serde::Serialize;
use serde_json::{Map, Value};

/// The defaults apply to files without a card.
#[derive(Debug, Default, Serialize)]
pub(crate) struct ReadOptions {
    /// The only columns that are read.
    pub columns: Option<Vec<String>>,
    /// `None` means UTF-8, which is validated and not decoded.
    pub(super) encoding: Option<&'static Encoding>,
    /// The member of a JSON file's one object that holds the rows.
    pub(super) field: Option<String>,
    pub(super) sample_by: SampleBy,
    pub(super) keep_linebreaks: bool,
    pub(super) table: CsvOptions,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(super) enum SampleBy {
    #[default]
    Line,
    Paragraph,
    Document,
}

#[derive(Debug, Serialize)]
pub(super) struct CsvOptions {
    pub delimiter: Option<u8>,
    /// `None` if quotes are text like any other.
    pub quote: Option<u8>,
    pub skips_initial_space: bool,
    /// The number of lines to skip at the start of the file.
    pub skipped_lines: usize,
    pub header: HeaderLine,
    /// Column names that replace those in the header.
    pub names: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(super) enum HeaderLine {
    Unstated,
    Absent,
    /// The header's index among the lines that are not blank.
    At(usize),
}

impl Default for CsvOptions {
    fn default() -> Self {
        Self {
            delimiter: None,
            quote: Some(b'"'),
            skips_initial_space: false,
            skipped_lines: 0,
            header: HeaderLine::Unstated,
            names: None,
        }
    }
}

/// These arguments change the rows and are not implemented. They are refused unless they are null, false, 0 or
/// empty.
const REFUSED: [&str; 10] = [
    "comment",
    "converters",
    "dialect",
    "escapechar",
    "filters",
    "index_col",
    "lineterminator",
    "nrows",
    "prefix",
    "skipfooter",
];

impl ReadOptions {
    /// Arguments that are neither honoured nor refused are ignored. They only affect speed, the inference of
    /// cell types (cells are read as text here), or the handling of a broken row (which stops the run here).
    pub(crate) fn new(arguments: &Map<String, Value>) -> Result<Self> {
        let mut options = Self::default();
        let mut arguments: Vec<_> = arguments.iter().collect();
        // When two arguments set the same option, these take precedence.
        arguments.sort_by_key(|(name, _)| {
            ["delimiter", "column_names", "columns", "usecols", "quoting"].contains(&name.as_str())
        });
        for (name, value) in arguments {
            if (!value.is_null() || name == "header") && options.set(name, value).is_none() {
                bail!(
                    "its card's setting `{name}: {value}` is not supported; load the data with `datasets`, and \
                     name the folder that `save_to_disk` writes"
                );
            }
        }
        Ok(options)
    }

    fn set(&mut self, name: &str, value: &Value) -> Option<()> {
        let number = || usize::try_from(value.as_u64()?).ok();
        let texts = || serde_json::from_value(value.clone()).ok();
        let table = &mut self.table;
        match name {
            "columns" | "usecols" => self.columns = Some(texts()?),
            "features" => {
                let name = |feature: &Value| Some(feature["name"].as_str()?.to_owned());
                self.columns = Some(value.as_array()?.iter().map(name).collect::<Option<_>>()?);
            }
            "encoding" => self.encoding = Some(encoding(value.as_str()?)?).filter(|&found| found != UTF_8),
            "field" => self.field = Some(value.as_str()?.to_owned()),
            "keep_linebreaks" => self.keep_linebreaks = is_true(value),
            "sample_by" => {
                self.sample_by = match value.as_str()? {
                    "line" => SampleBy::Line,
                    "paragraph" => SampleBy::Paragraph,
                    "document" => SampleBy::Document,
                    _ => return None,
                }
            }
            "sep" | "delimiter" => table.delimiter = Some(byte(value)?),
            "quotechar" => table.quote = Some(byte(value)?),
            // Python's csv.QUOTE_NONE.
            "quoting" if number()? == 3 => table.quote = None,
            "skipinitialspace" => table.skips_initial_space = is_true(value),
            "skiprows" => table.skipped_lines = number()?,
            "names" | "column_names" => {
                table.names = Some(texts().filter(|names: &Vec<_>| !names.is_empty())?)
            }
            "header" if value.is_null() => table.header = HeaderLine::Absent,
            "header" if value != "infer" => table.header = HeaderLine::At(number()?),
            // pandas takes one character, so a longer value is just a note by the card's author.
            "comment" if byte(value).is_none() => {}
            "doublequote" if !is_true(value) => return None,
            "index_col" | "nrows" if *value == 0 => return None,
            _ if REFUSED.contains(&name) && is_true(value) => return None,
            _ => {}
        }
        Some(())
    }
}

/// Python's truthiness, given that YAML 1.1 reads `no` and `off` as false.
pub(crate) fn is_true(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(value) => *value,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !["", "no", "off"].contains(&text.to_lowercase().as_str()),
        Value::Array(items) => !items.is_empty(),
        Value::Object(members) => !members.is_empty(),
    }
}

/// pandas takes a longer delimiter for a regular expression, in which `\t` is a tab.
fn byte(value: &Value) -> Option<u8> {
    match value.as_str()?.as_bytes() {
        br"\t" => Some(b'\t'),
        &[byte] if !b"\r\n".contains(&byte) => Some(byte),
        _ => None,
    }
}

/// Looks up an encoding by its Python name. Python accepts more spellings than the WHATWG labels.
fn encoding(name: &str) -> Option<&'static Encoding> {
    let name = name.to_lowercase().replace('_', "-");
    let label = match name.as_str() {
        "utf-8-sig" | "ascii" => "utf-8",
        "cp932" => "shift_jis",
        "cp936" => "gbk",
        "cp949" => "euc-kr",
        name => name,
    };
    let spellings = [label.to_owned(), label.replace('-', "")];
    spellings.iter().find_map(|label| Encoding::for_label_no_replacement(label.as_bytes()))
}
