//! A preview of prepared data: counts, a histogram of lengths, and rows as the model sees them.

use std::fmt::{self, Write};

use anyhow::{Result, anyhow};
use hub::Tokenizer;
use indicatif::HumanCount;
use serde::Serialize;

use crate::display::count;
use crate::options::RowKind;
use crate::pack::Statistics;
use crate::prepare::Prepared;
use crate::store::Row;
use crate::tokenize::IGNORE_INDEX;

const BAR_WIDTH: usize = 40;
/// A longer span is shown as its two ends, which is where masks go wrong, unless whole rows are asked for.
const PIECE_CHARACTERS: usize = 240;

/// The preview. Scripts get it serialized, and people get [`Preview::render`].
#[derive(Debug, Serialize)]
pub struct Preview {
    pub sources: Vec<String>,
    pub fingerprint: String,
    pub statistics: Statistics,
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
    pub end_of_turn_id: Option<u32>,
    pub rows: Vec<RowPreview>,
}

/// A row without its KL document, which is not trained.
#[derive(Debug, Serialize)]
pub struct RowPreview {
    pub source: usize,
    pub input_ids: Vec<u32>,
    /// The labels as Hugging Face writes them: unshifted, and -100 where nothing is trained.
    pub labels: Vec<i64>,
    pub documents: Vec<DocumentPreview>,
}

#[derive(Debug, Serialize)]
pub struct DocumentPreview {
    /// In a preference row: `chosen`, `rejected`, `desirable` or `undesirable`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer: Option<&'static str>,
    pub tokens: usize,
    pub targets: usize,
    /// The text, split wherever training starts or stops.
    pub pieces: Vec<TextSpan>,
}

#[derive(Debug, Serialize)]
pub struct TextSpan {
    pub text: String,
    pub trained: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct PreviewStyle {
    pub colour: bool,
    /// Whether long texts are shown in full.
    pub whole_rows: bool,
}

impl PreviewStyle {
    /// Returns what stands around trained text.
    fn brackets(self) -> (&'static str, &'static str) {
        if self.colour { ("\x1b[32m⟦", "⟧\x1b[0m") } else { ("⟦", "⟧") }
    }
}

impl Preview {
    /// Shows the first `rows` rows, or all if there are fewer.
    pub fn new(prepared: &Prepared, tokenizer: &Tokenizer, rows: usize) -> Result<Self> {
        let dataset = prepared.open()?;
        let kind = prepared.statistics.row_kind;
        let rows =
            (0..rows.min(dataset.len())).map(|index| RowPreview::new(dataset.row(index), kind, tokenizer));
        let Prepared { sources, fingerprint, statistics, warnings, notes, end_of_turn_id, .. } =
            prepared.clone();
        Ok(Self {
            sources,
            fingerprint,
            statistics,
            warnings,
            notes,
            end_of_turn_id,
            rows: rows.collect::<Result<_>>()?,
        })
    }

    /// Renders the counts, the histogram and the rows, but not the notes or the warnings. Trained text stands
    /// between ⟦ and ⟧, and with `colour` it is also green.
    pub fn render(&self, style: PreviewStyle) -> String {
        let mut out = String::new();
        self.write(&mut out, style).expect("writing to a string cannot fail");
        out
    }

    fn write(&self, out: &mut String, style: PreviewStyle) -> fmt::Result {
        let kind = self.statistics.row_kind;
        let measured = if kind == RowKind::Paired { "a prompt with its longer answer" } else { "a row" };
        writeln!(out, "{}\n\nTokens in {measured}, before truncation:", self.statistics)?;
        let buckets = &self.statistics.lengths;
        let tallest = buckets.iter().map(|bucket| bucket.rows).max().unwrap_or(1);
        for (index, bucket) in buckets.iter().enumerate().skip_while(|(_, bucket)| bucket.rows == 0) {
            let from = if index == 0 { 1 } else { bucket.up_to / 2 + 1 };
            let bar = "█".repeat((bucket.rows * BAR_WIDTH).div_ceil(tallest));
            writeln!(
                out,
                "{:>14}  {bar:BAR_WIDTH$}  {}",
                format!("{from}-{}", bucket.up_to),
                HumanCount(bucket.rows as u64)
            )?;
        }
        let (open, close) = style.brackets();
        if !self.rows.is_empty() {
            writeln!(out, "\nRows as the model sees them. What stands {open}like this{close} is trained.")?;
            if !style.whole_rows {
                writeln!(out, "Long texts are shortened; --show_rows N shows rows whole.")?;
            }
        }
        for (row, number) in self.rows.iter().zip(1..) {
            let targets = row.labels.iter().filter(|&&label| label != IGNORE_INDEX).count();
            write!(out, "\nRow {number}: {}, {targets} trained", count(row.input_ids.len(), "token"))?;
            if kind == RowKind::Supervised && row.documents.len() > 1 {
                write!(out, ", {} documents", row.documents.len())?;
            }
            if self.sources.len() > 1 {
                write!(out, ", from {}", self.sources[row.source])?;
            }
            row.write_documents(out, kind, style)?;
            out.push('\n');
        }
        Ok(())
    }
}

impl RowPreview {
    /// Renders the row's text, to follow a heading on the same line.
    pub fn render(&self, kind: RowKind, style: PreviewStyle) -> String {
        let mut out = String::new();
        self.write_documents(&mut out, kind, style).expect("writing to a string cannot fail");
        out
    }

    fn write_documents(&self, out: &mut String, kind: RowKind, style: PreviewStyle) -> fmt::Result {
        let (open, close) = style.brackets();
        for document in &self.documents {
            match (document.answer, kind) {
                (Some(answer), RowKind::Paired) => {
                    write!(
                        out,
                        "\n  {answer}: {}, {} trained",
                        count(document.tokens, "token"),
                        document.targets
                    )?;
                }
                (Some(answer), _) => write!(out, ", {answer}")?,
                (None, _) => {}
            }
            out.push_str("\n  > ");
            for (piece, number) in document.pieces.iter().zip(1..) {
                let (open, close) = if piece.trained { (open, close) } else { ("", "") };
                write!(out, "{open}{}{close}", printable(&piece.text, style.whole_rows))?;
                if piece.text.ends_with('\n') && number < document.pieces.len() {
                    out.push_str("\n    ");
                }
            }
        }
        Ok(())
    }

    pub fn new(row: Row, kind: RowKind, tokenizer: &Tokenizer) -> Result<Self> {
        let answers = match kind {
            RowKind::Supervised => vec![None; row.documents().count()],
            RowKind::Paired => vec![Some("chosen"), Some("rejected")],
            RowKind::Unpaired => vec![Some(if row.is_desirable() { "desirable" } else { "undesirable" })],
        };
        let end = row.documents().take(answers.len()).last().map_or(0, |document| document.end);
        let tokens = &row.tokens()[..end];
        let decode = |ids: &[u32]| tokenizer.inner().decode(ids, false).map_err(|error| anyhow!(error));
        let labels: Vec<i64> =
            (0..tokens.len()).map(|position| row.label(position).map_or(IGNORE_INDEX, i64::from)).collect();
        let mut documents = Vec::new();
        for (document, answer) in row.documents().zip(answers) {
            let (mut pieces, mut start) = (Vec::new(), document.start);
            for run in labels[document.clone()].chunk_by(|a, b| (*a == IGNORE_INDEX) == (*b == IGNORE_INDEX))
            {
                // Some decoders drop a text's first space, so a piece is decoded after the token before it.
                let (lead, end) = (start.saturating_sub(1).max(document.start), start + run.len());
                let text = match decode(&tokens[lead..end])?.strip_prefix(&decode(&tokens[lead..start])?) {
                    Some(text) => text.to_owned(),
                    None => decode(&tokens[start..end])?,
                };
                pieces.push(TextSpan { text, trained: run[0] != IGNORE_INDEX });
                start = end;
            }
            let targets = labels[document.clone()].iter().filter(|&&label| label != IGNORE_INDEX).count();
            documents.push(DocumentPreview { answer, tokens: document.len(), targets, pieces });
        }
        Ok(Self { source: row.source(), input_ids: tokens.to_vec(), labels, documents })
    }
}

/// Shortens `text` unless it is wanted `whole`, shows its line ends, and keeps its control characters from the terminal.
fn printable(text: &str, whole: bool) -> String {
    let characters: Vec<char> = text.chars().collect();
    let show = |characters: &[char]| -> String {
        let one = |&character: &char| match character {
            '\n' => "\\n\n    ".to_owned(),
            _ if character.is_control() => character.escape_default().to_string(),
            _ => character.to_string(),
        };
        characters.iter().map(one).collect()
    };
    let shown = match characters.len().saturating_sub(PIECE_CHARACTERS) {
        hidden if whole || hidden <= 40 => show(&characters),
        hidden => {
            let (start, rest) = characters.split_at(PIECE_CHARACTERS / 2);
            format!("{} [… {hidden} more characters …] {}", show(start), show(&rest[hidden..]))
        }
    };
    shown.strip_suffix("\n    ").map(str::to_owned).unwrap_or(shown)
}
