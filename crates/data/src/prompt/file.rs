//! Reads prompts, and the tools that go with them, from a file or a pipe.

use std::fs::File;
use std::io::Read;
use std::ops::ControlFlow;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs::UTF_8;
use indicatif::ProgressBar;
use serde_json::{Deserializer, Value};

use super::{Prompt, Tool};
use crate::MAX_ROW_BYTES;
use crate::chat::tools;
use crate::read::{Body, DataFile, Format, Sink};
use crate::rows::{Schema, read_prompt};
use crate::source::format_of;

/// All prompts are held in memory, so a pipe that never ends must be refused.
const MAX_PROMPTS: usize = 1_000_000;
/// This many bytes are examined to tell JSON from text.
const HEAD_BYTES: u64 = 4096;

/// Reads a file in any format of training's, and leaves out the answers. There is at least one prompt.
pub fn read_prompts(path: &Path) -> Result<Vec<Prompt>> {
    let name = path.display().to_string();
    ensure!(!path.is_dir(), "{name} is a folder; name a file of prompts");
    let Some(format) = format_of(&name)? else {
        return read_prompts_from(&name, File::open(path).with_context(|| name.clone())?);
    };
    let file = DataFile { name, path: path.to_owned(), member: None, format, options: Default::default() };
    collect(&file, |schema, sink| file.read(schema, &ProgressBar::hidden(), sink))
}

/// The same for a stream of JSON, or of text with a prompt on each line. Errors call it `name`.
pub fn read_prompts_from(name: &str, mut input: impl Read) -> Result<Vec<Prompt>> {
    let mut head = Vec::new();
    input.by_ref().take(HEAD_BYTES).read_to_end(&mut head).with_context(|| name.to_owned())?;
    let format = if is_json(&UTF_8.decode(&head).0) { Format::Json } else { Format::Text };
    let file =
        DataFile { name: name.into(), path: name.into(), member: None, format, options: Default::default() };
    collect(&file, |schema, sink| file.read_stream(head.chain(input), schema, sink).context(name.to_owned()))
}

/// A line of text may start with a bracket too, as `[INST]` does.
fn is_json(head: &str) -> bool {
    let mut visible = head.chars().filter(|letter| !letter.is_whitespace());
    matches!(
        (visible.next(), visible.next()),
        (Some('{'), Some('"' | '}')) | (Some('['), Some('{' | '"' | ']'))
    )
}

fn collect(file: &DataFile, read: impl FnOnce(&Schema, Sink) -> Result<()>) -> Result<Vec<Prompt>> {
    let (schema, mut prompts, mut failure) = (Schema::for_prompts()?, Vec::new(), None);
    let mut add = |body: Body, place: &str| {
        ensure!(prompts.len() < MAX_PROMPTS, "there are more than {MAX_PROMPTS} prompts; split them");
        let (chat, kind) = read_prompt(&mut body.parse(&schema)?)?;
        prompts.push(Prompt { place: Some(place.to_owned()), ..Prompt::new(chat, kind) });
        Ok(())
    };
    read(&schema, &mut |record| {
        let place = file.place(record.number);
        failure = add(record.body, &place).context(place).err();
        if failure.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    failure.map_or(Ok(()), Err)?;
    ensure!(!prompts.is_empty(), "{} has no prompts; give one on each line", file.name);
    Ok(prompts)
}

/// Reads JSON: a list of tools, an object with that list as `tools`, or one tool after another.
pub fn read_tools(path: &Path) -> Result<Vec<Tool>> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_ROW_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= MAX_ROW_BYTES, "it is larger than the limit of {} MiB", MAX_ROW_BYTES >> 20);
        let (text, _, is_malformed) = UTF_8.decode(&bytes);
        ensure!(!is_malformed, "this is not UTF-8 text; save the file as UTF-8");
        let mut found = Vec::new();
        for value in Deserializer::from_str(&text).into_iter::<Value>() {
            let value = value.context("invalid JSON")?;
            found.extend(tools::tools(value.get("tools").unwrap_or(&value).clone())?);
        }
        let is_named = |tool: &Tool| tools::function(tool).contains_key("name") || tool.contains_key("type");
        ensure!(
            !found.is_empty() && found.iter().all(is_named),
            "it must be a JSON list of tools, each with its `name`, `description` and `parameters`"
        );
        Ok(found)
    };
    read().with_context(|| format!("cannot read the tools in {}", path.display()))
}
