//! Takes an implicit prompt out of the answers that begin with it, as TRL's `extract_prompt` does.
//!
//! Where one answer is the start of the other, its last character or message stays in both, so that neither is empty.

use anyhow::{Result, bail, ensure};

use super::opens_chat;
use crate::chat::message::Message;

const NO_PROMPT: &str = "the row has no prompt; put it in `prompt`";

pub(super) fn extract_text(answers: &mut [String]) -> Result<String> {
    let [chosen, rejected] = answers else { bail!(NO_PROMPT) };
    let mut length = 0;
    for ((start, one), other) in chosen.char_indices().zip(rejected.chars()) {
        length = start;
        if one != other {
            // Tokenizers join a space to the word after it.
            length -= usize::from(chosen[..start].ends_with(' '));
            break;
        }
    }
    rejected.drain(..length);
    Ok(chosen.drain(..length).collect())
}

/// A single answer is the last message of its chat.
pub(super) fn extract_messages(answers: &mut [Vec<Message>]) -> Result<Vec<Message>> {
    let shortest = answers.iter().map(Vec::len).min().unwrap_or_default();
    let is_shared = |&index: &usize| answers.iter().all(|answer| answer[index] == answers[0][index]);
    let length = (0..shortest.saturating_sub(1)).take_while(is_shared).count();
    ensure!(length > 0, "{NO_PROMPT}, or begin each answer with the same messages");
    let prompt = answers[0][..length].to_vec();
    for answer in answers {
        answer.drain(..length);
    }
    Ok(prompt)
}

/// Removes an explicit `prompt` from the answers that repeat it. Returns it with whatever they put before it,
/// such as a system message.
pub(super) fn remove_repeated(prompt: Vec<Message>, answers: &mut [Vec<Message>]) -> Vec<Message> {
    let through_prompt = |chat: &Vec<Message>| {
        let start = (0..chat.len()).find(|&start| chat[start..].starts_with(&prompt))?;
        Some(chat[..start + prompt.len()].to_vec())
    };
    let repeated = answers.iter().filter(|answer| opens_chat(answer)).find_map(through_prompt);
    let is_removable = |repeated: &Vec<Message>| {
        answers.iter().all(|answer| answer.starts_with(repeated) || !opens_chat(answer))
    };
    let Some(repeated) = repeated.filter(is_removable) else { return prompt };
    for answer in answers.iter_mut().filter(|answer| opens_chat(answer)) {
        answer.drain(..repeated.len());
    }
    repeated
}
