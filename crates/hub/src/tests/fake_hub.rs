//! A Hub on loopback that serves one repository, and answers as the real one does.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use percent_encoding::percent_decode_str;
use serde_json::json;
use tempfile::TempDir;

use crate::repo::Settings;

pub(super) const NAME: &str = "owner/name";
pub(super) const TOKEN: &str = "hf_secret";

#[derive(Default)]
pub(super) struct State {
    pub commit: String,
    pub files: BTreeMap<String, String>,
    pub gated: bool,
    /// Connections are closed without an answer.
    pub down: bool,
    /// A download is broken off after this many bytes.
    pub cut_after: Option<usize>,
    /// The file and the first byte of each download.
    pub downloads: Vec<(String, usize)>,
}

pub(super) struct FakeHub {
    state: Arc<Mutex<State>>,
    endpoint: String,
    pub cache: TempDir,
}

impl FakeHub {
    pub(super) fn with(files: &[(&str, &str)]) -> Self {
        let files = files.iter().map(|&(name, text)| (name.to_owned(), text.to_owned())).collect();
        let state = Arc::new(Mutex::new(State { commit: "a".repeat(40), files, ..State::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let served = state.clone();
        std::thread::spawn(move || {
            listener.incoming().for_each(|stream| served.lock().unwrap().serve(&stream.unwrap()))
        });
        Self { state, endpoint, cache: TempDir::new().unwrap() }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(super) fn settings(&self) -> Settings {
        Settings {
            cache: self.cache.path().to_owned(),
            endpoint: self.endpoint.clone(),
            token: None,
            offline: false,
            patience: Duration::from_secs(30),
        }
    }
}

impl State {
    fn serve(&mut self, mut stream: &TcpStream) {
        let lines = BufReader::new(stream).lines().map(Result::unwrap);
        let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        if !self.down {
            let (status, headers, body) = self.answer(&request);
            let _ = write!(stream, "HTTP/1.1 {status} X\r\nconnection: close\r\n{headers}\r\n\r\n{body}");
        }
    }

    fn answer(&mut self, request: &[String]) -> (u16, String, String) {
        let refuse =
            |status, code| (status, format!("x-error-code: {code}\r\ncontent-length: 0"), String::new());
        let header = |name: &str| request.iter().find_map(|line| line.strip_prefix(name));
        let (method, path) = request[0].trim_end_matches(" HTTP/1.1").split_once(' ').unwrap();
        let path = percent_decode_str(path).decode_utf8().unwrap();

        if let Some((_, revision)) = path.split_once(&format!("/{NAME}/revision/")) {
            if !["main", "refs/pr/1", &self.commit].contains(&revision) {
                return refuse(404, "RevisionNotFound");
            }
            let siblings: Vec<_> = self.files.keys().map(|name| json!({"rfilename": name})).collect();
            let body = json!({"id": NAME, "sha": self.commit, "siblings": siblings}).to_string();
            return (200, format!("content-length: {}", body.len()), body);
        }
        if let Some((_, name)) = path.split_once(&format!("/{NAME}/resolve/{}/", self.commit)) {
            if self.gated && header("authorization: Bearer ") != Some(TOKEN) {
                return refuse(401, "GatedRepo");
            }
            let mut hash = DefaultHasher::new();
            self.files[name].hash(&mut hash);
            let (etag, size, name) = (hash.finish(), self.files[name].len(), name.replace(' ', "%20"));
            let linked = format!("x-linked-etag: \"{etag:x}\"\r\nx-linked-size: {size}");
            return (
                302,
                format!("{linked}\r\nlocation: /storage/{name}\r\ncontent-length: 0"),
                String::new(),
            );
        }
        let Some(name) = path.strip_prefix("/storage/") else { return refuse(401, "RepoNotFound") };
        assert_eq!(method, "GET");
        let first = header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        self.downloads.push((name.to_owned(), first));
        let rest = &self.files[name][first..];
        let sent = &rest[..rest.len().min(self.cut_after.unwrap_or(usize::MAX))];
        (if first > 0 { 206 } else { 200 }, format!("content-length: {}", rest.len()), sent.to_owned())
    }
}
