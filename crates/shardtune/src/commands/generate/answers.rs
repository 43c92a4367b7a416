//! Prints answers as they come, as text or as lines of JSON.

use anyhow::Result;
use infer::{Completion, Ending, Progress};

use crate::console;

pub(super) struct Printer {
    pub(super) as_json: bool,
    /// Whether there are several answers, which then get a heading each.
    pub(super) is_batch: bool,
    /// The config's `max_position_embeddings`.
    pub(super) context_length: Option<usize>,
}

impl Printer {
    pub(super) fn show(&self, index: usize, progress: Progress) -> Result<()> {
        match progress {
            Progress::End(completion) => self.end(index, &completion),
            _ if self.as_json => Ok(()),
            Progress::Start if self.is_batch => {
                let gap = if index > 0 { "\n" } else { "" };
                console::stream(&format!("{gap}==> prompt {} <==\n", index + 1))
            }
            Progress::Start => Ok(()),
            Progress::Text(piece) => console::stream(piece),
        }
    }

    fn end(&self, index: usize, completion: &Completion) -> Result<()> {
        let line = if self.as_json { serde_json::to_string(completion)? } else { String::new() };
        console::stream(&(line + "\n"))?;
        let which = if self.is_batch { format!("prompt {}: ", index + 1) } else { String::new() };
        let length = completion.prompt_tokens.len() + completion.tokens.len();
        if let Some(limit) = self.context_length.filter(|&limit| length > limit) {
            console::warning(&format!(
                "{which}the text has grown to {length} tokens, and the model was made for {limit} \
                 (max_position_embeddings), so it may answer badly"
            ));
        }
        match completion.ending {
            Ending::EndToken => {}
            _ if self.as_json => {}
            Ending::MaxNewTokens => {
                console::note(&format!("{which}no end token came within --max_new_tokens"))
            }
            Ending::LastPosition => {
                console::note(&format!("{which}no end token came before the model's last position"))
            }
        }
        Ok(())
    }
}
