//! A minimal W&B server on loopback, for tests that need no Python.
//!
//! It only stores what it is sent. The stand-in in `interop/standins/wandb` is the one that validates the protocol.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::{Value, json};

pub(crate) const KEY: &str = "0123456789abcdef0123456789abcdef01234567";

/// How the server handles one request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Handling {
    Served,
    /// The request is applied, but not answered.
    Dropped,
    Garbage,
    Status(u16),
    Hung,
}

#[derive(Default)]
pub(crate) struct State {
    /// The runs by `project/id`. Each has the inputs of `upsertBucket`, each stream's lines, and `exitcode`.
    pub(crate) runs: BTreeMap<String, Value>,
    /// The inputs of `createArtifact`, with their `state`.
    pub(crate) artifacts: Vec<Value>,
    pub(crate) uploads: BTreeMap<String, Vec<u8>>,
    /// The path, Authorization header and body size of each request.
    pub(crate) requests: Vec<(String, Option<String>, usize)>,
    /// The user's name and email address in the headers of each GraphQL request.
    pub(crate) users: Vec<[Option<String>; 2]>,
    /// How the next requests are handled. When it runs out, `outage` applies to all others.
    pub(crate) script: VecDeque<Handling>,
    pub(crate) outage: Option<Handling>,
    pub(crate) stopped: bool,
}

pub(crate) struct Server {
    pub(crate) url: String,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub(crate) fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        let state = server.state.clone();
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let state = state.clone();
                thread::spawn(move || serve(&socket, &state));
            }
        });
        server
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The one run that the server holds.
    pub(crate) fn run(&self) -> Value {
        let runs = &self.state().runs;
        assert_eq!(runs.len(), 1, "{:?}", runs.keys());
        runs.values().next().unwrap().clone()
    }

    /// The value of `key` in each row of that run's history.
    pub(crate) fn column(&self, key: &str) -> Vec<Value> {
        let run = self.run();
        let lines = run["wandb-history.jsonl"].as_array().into_iter().flatten();
        lines.map(|line| embedded(line)[key].clone()).collect()
    }
}

/// Parses the JSON that a string holds.
pub(crate) fn embedded(text: &Value) -> Value {
    serde_json::from_str(text.as_str().unwrap()).unwrap()
}

fn serve(mut socket: &TcpStream, state: &Mutex<State>) -> Option<()> {
    let mut reader = BufReader::new(socket);
    let head: Vec<_> =
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name).map(String::from));
    let mut body = vec![0; header("content-length: ")?.parse().ok()?];
    reader.read_exact(&mut body).ok()?;
    let path = head[0].split(' ').nth(1)?;
    let mut state = state.lock().unwrap();
    state.requests.push((path.into(), header("authorization: "), body.len()));
    if path == "/graphql" {
        state.users.push(["x-wandb-username: ", "x-wandb-user-email: "].map(header));
    }
    let handling = state.script.pop_front().or(state.outage).unwrap_or(Handling::Served);
    let (status, reply) = match handling {
        Handling::Served | Handling::Dropped => (200, state.apply(path, body)),
        Handling::Garbage => (200, "<html>".into()),
        Handling::Status(status) => {
            (status, json!({"errors": [{"message": format!("not for {KEY}")}]}).to_string())
        }
        Handling::Hung => {
            drop(state);
            return reader.read_to_end(&mut Vec::new()).ok().map(drop);
        }
    };
    let head = format!(
        "HTTP/1.1 {status} X\r\nConnection: close\r\nETag: \"tag\"\r\nContent-Length: {}",
        reply.len()
    );
    (handling != Handling::Dropped)
        .then(|| socket.write_all(format!("{head}\r\n\r\n{reply}").as_bytes()).ok())?
}

impl State {
    fn apply(&mut self, path: &str, body: Vec<u8>) -> String {
        if let Some(name) = path.strip_prefix("/upload/") {
            self.uploads.insert(name.into(), body);
            return String::new();
        }
        if path == "/oidc/token" {
            return json!({"access_token": "exchanged", "expires_in": 3600}).to_string();
        }
        let body: Value = serde_json::from_slice(&body).unwrap();
        match path.strip_prefix("/files/team/").and_then(|path| path.strip_suffix("/file_stream")) {
            Some(run) => self.stream(&run.replace("%20", " "), &body),
            None => json!({"data": {"field": self.graphql(body["operationName"].as_str().unwrap(), &body["variables"])}}),
        }
        .to_string()
    }

    fn stream(&mut self, run: &str, body: &Value) -> Value {
        let run = self.runs.get_mut(run).unwrap();
        for (name, chunk) in body["files"].as_object().into_iter().flatten() {
            let mut lines = run[name].as_array().cloned().unwrap_or_default();
            let (offset, new) =
                (chunk["offset"].as_u64().unwrap() as usize, chunk["content"].as_array().unwrap());
            lines.splice(offset..lines.len().min(offset + new.len()), new.iter().cloned());
            run[name] = lines.into();
        }
        run["exitcode"] = body["exitcode"].clone();
        json!({"stopped": self.stopped})
    }

    fn graphql(&mut self, operation: &str, variables: &Value) -> Value {
        let input = &variables["input"];
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        match operation {
            "RunResumeStatus" => {
                let run =
                    self.runs.get(&format!("{}/{}", text(&variables["project"]), text(&variables["name"])));
                json!({"bucket": run.map(|run| {
                    let lines = |name| run[name].as_array().cloned().unwrap_or_default();
                    let history = lines("wandb-history.jsonl");
                    // A run that a sweep has made, and no client has opened, has no host.
                    let client = if run["host"].is_null() { "{}" } else { r#"{"t": {}}"# };
                    json!({
                        "config": run["config"], "wandbConfig": client,
                        "summaryMetrics": run["wandb-summary.json"][0],
                        "historyTail": json!(history.last().as_slice()).to_string(), "historyLineCount": history.len(),
                        "eventsLineCount": lines("wandb-events.jsonl").len(), "logLineCount": lines("output.log").len(),
                    })
                })})
            }
            "UpsertBucket" => {
                let key = format!("{}/{}", text(&input["modelName"]), text(&input["name"]));
                let run = self.runs.entry(key).or_insert(json!({}));
                run.as_object_mut().unwrap().extend(input.as_object().unwrap().clone());
                json!({"bucket": {"project": {"name": input["modelName"], "entity": {"name": "team"}}}})
            }
            "CreateRunFiles" => {
                json!({"files": [{"uploadUrl": format!("/upload/{}", text(&input["files"][0]))}]})
            }
            "CreateArtifact" => {
                let id =
                    self.artifacts.iter().position(|old| old["digest"] == input["digest"]).unwrap_or_else(
                        || {
                            self.artifacts.push(input.clone());
                            self.artifacts.len() - 1
                        },
                    );
                json!({"artifact": {"id": id, "state": self.artifacts[id]["state"]}})
            }
            "CreateArtifactFiles" => {
                let file = &input["artifactFiles"][0];
                let url = format!("/upload/{}/{}", file["artifactID"], text(&file["name"]));
                let numbers =
                    file["uploadPartsInput"].as_array().into_iter().flatten().map(|part| &part["partNumber"]);
                let parts: Vec<_> =
                    numbers.map(|n| json!({"partNumber": n, "uploadUrl": format!("{url}/{n}")})).collect();
                json!({"files": {"edges": [{"node": {"uploadUrl": url, "uploadMultipartUrls": {"uploadUrlParts": parts}}}]}})
            }
            "CommitArtifact" => {
                self.artifacts[input["artifactID"].as_u64().unwrap() as usize]["state"] = "COMMITTED".into();
                json!({})
            }
            _ => json!({}),
        }
    }
}
