//! A Hub on loopback, with its storage on a second port. The tests of the binary use it too.

#![allow(dead_code, reason = "each test file uses its own part")]

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use percent_encoding::percent_decode_str;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};

/// Both the model and the data set have this name.
pub(crate) const NAME: &str = "owner/name";
pub(crate) const TOKEN: &str = "hf_secret";
/// No more files than this are in a repository's description.
const SIBLINGS: usize = 1100;

/// A failure that the server can inject into a response.
#[derive(Clone)]
pub(crate) enum Fault {
    /// An answer with this status and these lines of headers.
    Status(u16, &'static str),
    Json(u16, Value),
    /// The body ends after this many bytes.
    Disconnect(usize),
    /// After this many bytes of the body nothing comes, until the client leaves.
    Stall(usize),
    WrongBytes,
    IgnoredRange,
    /// No answer, until the client leaves.
    Silence,
}

#[derive(Clone)]
pub(crate) struct Request {
    pub method: String,
    pub path: String,
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
    pub is_to_storage: bool,
}

#[derive(Default)]
pub(crate) struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    pub gated: bool,
    /// Connections are closed without an answer.
    pub down: bool,
    /// Entries in a page of the tree.
    pub page: usize,
    /// The file and the first byte of each download.
    pub downloads: Vec<(String, usize)>,
    pub requests: Vec<Request>,
    /// Each fault applies to this many requests whose path contains the text.
    faults: Vec<(&'static str, usize, Fault)>,
    storage: String,
}

pub(crate) struct Server {
    state: Arc<Mutex<State>>,
    pub endpoint: String,
}

pub(crate) const ALWAYS: usize = usize::MAX;

impl Server {
    pub(crate) fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let state =
            Arc::new(Mutex::new(State { commit: "a".repeat(40), files, page: 1000, ..State::default() }));
        let [endpoint, storage] = [false, true].map(|is_storage| {
            let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
            let address = format!("http://{}", listener.local_addr().unwrap());
            std::thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let state = state.clone();
                    std::thread::spawn(move || serve(&state, &stream, is_storage));
                }
            });
            address
        });
        state.lock().unwrap().storage = storage;
        Self { state, endpoint }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(crate) fn inject(&self, path: &'static str, times: usize, fault: Fault) {
        self.state().faults.push((path, times, fault));
    }

    pub(crate) fn recover(&self) {
        self.state().faults.clear();
    }

    pub(crate) fn requests(&self, path: &str) -> Vec<Request> {
        self.state().requests.iter().filter(|request| request.path.contains(path)).cloned().collect()
    }
}

/// As on the Hub, weights and data files are in storage under their SHA-256, and the rest is in git.
fn is_large(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".jsonl")
}

pub(crate) fn etag(name: &str, bytes: &[u8]) -> String {
    let hash = match is_large(name) {
        true => digest(&SHA256, bytes),
        false => {
            digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat())
        }
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn serve(state: &Mutex<State>, mut stream: &TcpStream, is_to_storage: bool) -> Option<()> {
    let mut reader = BufReader::new(stream);
    let head: Vec<_> =
        (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let (method, path) = head.first()?.trim_end_matches(" HTTP/1.1").split_once(' ')?;
    let pairs = head.iter().filter_map(|line| line.split_once(": "));
    let headers: BTreeMap<_, _> =
        pairs.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
    let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body).ok()?;
    let path = percent_decode_str(path).decode_utf8().unwrap().into_owned();
    let mut request = Request { method: method.to_owned(), path, headers, body, is_to_storage };

    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    if state.down {
        return None;
    }
    let due = state.faults.iter_mut().find(|(path, times, _)| *times > 0 && request.path.contains(path));
    let fault = due.map(|(_, times, fault)| {
        *times -= 1;
        fault.clone()
    });
    if matches!(fault, Some(Fault::IgnoredRange)) {
        request.headers.remove("range");
    }
    let (status, headers, mut body) = match &fault {
        Some(Fault::Status(status, headers)) => (*status, format!("{headers}\r\n"), Vec::new()),
        Some(Fault::Json(status, body)) => reply(*status, body),
        _ => state.answer(&request),
    };
    drop(state);
    let head = format!(
        "HTTP/1.1 {status} X\r\nconnection: close\r\n{headers}content-length: {}\r\n\r\n",
        body.len()
    );
    match fault {
        _ if method == "HEAD" => body.clear(),
        Some(Fault::Disconnect(bytes) | Fault::Stall(bytes)) => body.truncate(bytes),
        Some(Fault::WrongBytes) => *body.last_mut()? ^= 1,
        _ => {}
    }
    if !matches!(fault, Some(Fault::Silence)) {
        stream.write_all(&[head.as_bytes(), &body].concat()).ok()?;
    }
    if matches!(fault, Some(Fault::Stall(_) | Fault::Silence)) {
        reader.read_to_end(&mut body).ok()?;
    }
    Some(())
}

/// A status, lines of headers, and a body.
type Answer = (u16, String, Vec<u8>);

fn reply(status: u16, body: &Value) -> Answer {
    (status, String::new(), body.to_string().into())
}

fn refuse(status: u16, code: &str, message: &str) -> Answer {
    (status, format!("x-error-code: {code}\r\nx-error-message: {message}\r\n"), Vec::new())
}

impl State {
    fn answer(&mut self, request: &Request) -> Answer {
        let token = request.headers.get("authorization").and_then(|value| value.strip_prefix("Bearer "));
        let may_read = !self.gated || token.is_some();
        let below = |route: &str| Some(request.path.split_once(&format!("/{NAME}/{route}"))?.1);
        if let Some(name) = request.path.strip_prefix("/storage/") {
            self.download(name, request)
        } else if let Some(token) = token.filter(|token| *token != TOKEN) {
            refuse(401, "Unauthorized", &format!("The token {token} has expired"))
        } else if let Some(revision) = below("revision/") {
            if !["main", "refs/pr/1", &self.commit].contains(&revision) {
                return refuse(404, "RevisionNotFound", "Invalid rev id");
            }
            let siblings: Vec<_> =
                self.files.keys().take(SIBLINGS).map(|name| json!({"rfilename": name})).collect();
            reply(200, &json!({"id": NAME, "sha": self.commit, "siblings": siblings}))
        } else if let Some(query) = below(&format!("tree/{}?recursive=true", self.commit)) {
            self.tree(query.split_once("cursor=").map_or(0, |(_, at)| at.parse().unwrap()), may_read)
        } else if let Some(name) = below(&format!("resolve/{}/", self.commit)) {
            if !may_read {
                return refuse(401, "GatedRepo", "Access is restricted");
            } else if !is_large(name) {
                return self.download(name, request);
            }
            let (etag, size) = (etag(name, &self.files[name]), self.files[name].len());
            let location = format!("{}/storage/{}", self.storage, name.replace(' ', "%20"));
            (
                302,
                format!("x-linked-etag: \"{etag}\"\r\nx-linked-size: {size}\r\nlocation: {location}\r\n"),
                vec![],
            )
        } else {
            refuse(401, "RepoNotFound", "Repository not found")
        }
    }

    /// The link to the next page names another host, as it does behind some mirrors.
    fn tree(&self, first: usize, may_read: bool) -> Answer {
        let files = self.files.iter().skip(first).take(self.page).map(|(name, bytes)| {
            let mut entry =
                json!({"type": "file", "path": name, "size": bytes.len(), "oid": etag("", bytes)});
            if is_large(name) {
                entry["lfs"] = json!({"oid": if may_read { etag(name, bytes) } else { "*".repeat(64) }});
            }
            entry
        });
        let folder = json!({"type": "directory", "path": "folder", "size": 0, "oid": "f".repeat(40)});
        let (status, mut headers, body) = reply(200, &files.chain([folder]).collect());
        let next = first + self.page;
        if next < self.files.len() {
            headers = format!("link: <{}/tree?recursive=true&cursor={next}>; rel=\"next\"\r\n", self.storage);
        }
        (status, headers, body)
    }

    fn download(&mut self, name: &str, request: &Request) -> Answer {
        let range =
            request.headers.get("range").map(|range| range.trim_matches(|c: char| !c.is_ascii_digit()));
        let first = range.map_or(0, |first| first.parse().unwrap());
        if request.method == "GET" {
            self.downloads.push((name.to_owned(), first));
        }
        let bytes = &self.files[name];
        (
            if first > 0 { 206 } else { 200 },
            format!("etag: \"{}\"\r\n", etag(name, bytes)),
            bytes[first..].into(),
        )
    }
}
