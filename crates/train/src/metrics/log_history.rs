//! `log_history`, as `trainer_state.json` has it.
//!
//! Every checkpoint holds all of it. Each entry is therefore turned into text once, and a save only copies bytes.

use serde_json::{Map, Value};

pub(crate) type Entry = Map<String, Value>;

#[derive(Clone, Debug, Default)]
pub(crate) struct LogHistory {
    /// The elements of the JSON list, one on each line.
    lines: String,
    last: Option<Entry>,
}

impl LogHistory {
    /// The most bytes that a training entry and an evaluation entry take.
    pub(crate) const ENTRY_BYTES: [usize; 2] = [256, 384];

    pub(crate) fn push(&mut self, entry: Entry) {
        let comma = if self.lines.is_empty() { "" } else { "," };
        self.lines += &format!("{comma}\n    {}", Value::from(entry.clone()));
        self.last = Some(entry);
    }

    pub(crate) fn last(&self) -> Option<&Entry> {
        self.last.as_ref()
    }

    /// Returns the text of a JSON object that has the fields of the object `fields`, and `log_history`.
    pub(crate) fn trainer_state(&self, fields: &Value) -> String {
        let fields = fields.as_object().into_iter().flatten();
        let fields: String = fields.map(|(key, value)| format!("  \"{key}\": {value},\n")).collect();
        format!("{{\n{fields}  \"log_history\": [{}\n  ]\n}}\n", self.lines)
    }
}
