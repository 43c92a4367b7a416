//! One line of the journal: an event, and the header fields that every line has.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::event::Event;

pub(crate) const JOURNAL_FILE: &str = "events.jsonl";
pub(crate) const VERSION: u32 = 1;

/// The fields that every line has besides its event.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Header {
    pub(crate) version: u32,
    pub(crate) run: String,
    pub(crate) seq: u64,
    /// The time in Unix seconds.
    pub(crate) time: f64,
    /// The seconds since the run began, without the pauses before its resumes.
    pub(crate) runtime: f64,
}

impl Header {
    /// The id must be safe in a file name, and `seq` must leave room to count on.
    pub(crate) fn is_valid(&self) -> bool {
        self.run.bytes().all(|byte| byte.is_ascii_alphanumeric()) && self.seq < 1 << 53
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    pub(crate) header: Header,
    pub(crate) event: Event,
}

impl Record {
    /// This parses the line twice, for the header and for the event. That is several times faster than the buffering
    /// behind serde's tagged enums.
    pub(super) fn parse(line: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct TaggedHeader<'a> {
            event: &'a str,
            version: u32,
            run: String,
            seq: u64,
            time: f64,
            runtime: f64,
        }
        fn body<T: DeserializeOwned>(line: &str, kind: fn(T) -> Event) -> Option<Event> {
            serde_json::from_str(line).ok().map(kind)
        }
        let TaggedHeader { event, version, run, seq, time, runtime } = serde_json::from_str(line).ok()?;
        let event = match event {
            "start" => body(line, Event::Start),
            "reference" => body(line, Event::Reference),
            "step" => body(line, Event::Step),
            "log" => body(line, Event::Log),
            "histograms" => body(line, Event::Histograms),
            "samples" => body(line, Event::Samples),
            "notice" => body(line, Event::Notice),
            "skipped" => body(line, Event::Skipped),
            "saved" => body(line, Event::Saved),
            "end" => body(line, Event::End),
            _ => None,
        }?;
        let header = Header { version, run, seq, time, runtime };
        header.is_valid().then_some(Self { header, event })
    }
}

/// A random id in W&B's alphabet, which is digits and lower-case letters.
pub(crate) fn random_id(length: usize) -> String {
    (0..length).map(|_| fastrand::digit(36)).collect()
}
