//! Requests to W&B, each repeated until it succeeds or can be seen never to.

use std::io::Read;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use net::number;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Url;
use reqwest::blocking::{Body, RequestBuilder, Response};
use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use crate::sinks::context::{SinkContext, Status};
use crate::sinks::wandb::readers::ProgressReader;
use crate::sinks::wandb::settings::WandbSettings;
use crate::sinks::wandb::settings::credentials::{Credential, User};

const FIRST_BACK_OFF: Duration = Duration::from_millis(if cfg!(test) { 5 } else { 2000 });
const LONGEST_BACK_OFF: Duration = Duration::from_secs(60);
/// Once training is over someone is waiting, and not for long.
const LONGEST_LATE_BACK_OFF: Duration = Duration::from_secs(6);
/// The limit on one post to the file stream, and on a silence during an upload.
const STREAM_TIMEOUT: Duration = Duration::from_secs(180);
/// An upload is given the time that it would take at this many bytes a second.
const SLOWEST_UPLOAD: u64 = 16 << 10;
const FINAL_STATUSES: [u16; 9] = [400, 401, 403, 404, 409, 410, 413, 422, 501];

struct RequestError {
    why: String,
    retry: bool,
    /// The server's `Retry-After`.
    after: Option<Duration>,
}

impl RequestError {
    fn passing(why: impl Into<String>) -> Self {
        Self { why: why.into(), retry: true, after: None }
    }

    fn lasting(why: impl Into<String>) -> Self {
        Self { retry: false, ..Self::passing(why) }
    }
}

impl<E: std::error::Error + 'static> From<E> for RequestError {
    fn from(error: E) -> Self {
        let fault = net::RequestFailure::of(&error);
        Self { why: fault.why, retry: !fault.is_lasting, after: None }
    }
}

/// An address that the server has signed for one upload.
pub(super) struct UploadUrl {
    pub(super) url: String,
    pub(super) headers: Vec<(String, String)>,
}

impl UploadUrl {
    /// From a reply's URL and its list of `Name:value`. No URL means that the file is there already.
    pub(super) fn new(url: &Value, headers: &Value) -> Option<Self> {
        let pairs =
            headers.as_array().into_iter().flatten().filter_map(|header| header.as_str()?.split_once(':'));
        Some(Self {
            url: url.as_str()?.into(),
            headers: pairs.map(|(k, v)| (k.into(), v.trim().into())).collect(),
        })
    }
}

pub(super) struct Client<'a> {
    pub(super) base_url: String,
    pub(super) ctx: &'a SinkContext,
    http: reqwest::blocking::Client,
    credential: Credential,
    user: User,
    /// What an identity token was exchanged for, and until when it may be used.
    access_token: Mutex<Option<(String, Instant)>>,
    graphql_timeout: Duration,
}

impl<'a> Client<'a> {
    pub(super) fn new(settings: &WandbSettings, ctx: &'a SinkContext) -> Result<Self> {
        let base_url = settings.base_url()?;
        let is_local = matches!(Url::parse(&base_url)?.host_str(), Some("127.0.0.1" | "localhost" | "[::1]"));
        let proxy = (!is_local).then(net::proxy_from_env).transpose()?;
        let http = net::client(STREAM_TIMEOUT, |builder| {
            let builder = builder
                .tls_danger_accept_invalid_certs(settings.is_on("WANDB_INSECURE_DISABLE_SSL"))
                .connect_timeout(Duration::from_secs(30));
            match proxy.clone() {
                Some(proxy) => builder.proxy(proxy),
                None => builder.no_proxy(),
            }
        })?;
        Ok(Self {
            credential: settings.credential(&base_url)?,
            user: settings.user()?,
            base_url,
            ctx,
            http,
            access_token: Mutex::new(None),
            graphql_timeout: settings.http_timeout()?,
        })
    }

    /// Runs a query or mutation with one top-level field, and returns that field. `what` names the work.
    pub(super) fn graphql(&self, what: &str, query: &str, variables: Value) -> Result<Value> {
        let name = query.split([' ', '(']).nth(1);
        let body = json!({"query": query, "variables": variables, "operationName": name}).to_string();
        let url = format!("{}/graphql", self.base_url);
        let retried = |status| is_retried(status) || status == 409 && name == Some("UpsertBucket");
        let user = [("X-WANDB-USERNAME", &self.user.name), ("X-WANDB-USER-EMAIL", &self.user.email)];
        let headers: Vec<_> =
            user.into_iter().filter_map(|(name, text)| Some((name, text.as_deref()?))).collect();
        self.persist(what, || {
            let (_, reply) = self.post(&url, &headers, &body, self.graphql_timeout, retried)?;
            if let Some(message) = first_error(&reply) {
                return Err(RequestError::lasting(message));
            }
            let field = reply["data"].as_object().and_then(|data| data.values().next());
            field.cloned().ok_or_else(|| RequestError::passing("the reply holds no data"))
        })
    }

    /// Posts to a run's file stream. Returns the reply, and the pause that the server's rate limit asks for.
    pub(super) fn stream(&self, what: &str, run_path: &str, body: &Value) -> Result<(Value, Duration)> {
        let (url, body) = (format!("{}/files/{run_path}/file_stream", self.base_url), body.to_string());
        self.persist(what, || {
            let (headers, reply) = self.post(&url, &[], &body, STREAM_TIMEOUT, is_retried)?;
            if let Some(message) = first_error(&reply) {
                return Err(RequestError::passing(message));
            }
            let limit = number(&headers, "ratelimit-reset").zip(number(&headers, "ratelimit-remaining"));
            let pause =
                Duration::from_secs_f64(limit.map_or(0.0, |(reset, remaining)| reset / (remaining + 1.0)));
            Ok((reply, pause.min(LONGEST_BACK_OFF)))
        })
    }

    /// Uploads `size` bytes from a reader that `open` makes afresh for each try, and returns the ETag.
    /// The key is not sent: the address is another party's.
    pub(super) fn put<R: Read>(
        &self,
        what: &str,
        destination: &UploadUrl,
        size: u64,
        open: impl Fn() -> R,
    ) -> Result<Option<String>> {
        let url = if destination.url.starts_with('/') {
            format!("{}{}", self.base_url, destination.url)
        } else {
            destination.url.clone()
        };
        self.persist(what, || {
            let request =
                destination.headers.iter().fold(self.http.put(&url), |request, (k, v)| request.header(k, v));
            let request = request.timeout(STREAM_TIMEOUT + Duration::from_secs(size / SLOWEST_UPLOAD));
            let response = send_from(request, ProgressReader::new(open(), what, self.ctx), size)?;
            let (headers, reply) =
                accept(response, |status| status == 429 || status >= 500 && status != 501)?;
            // Object stores answer an upload with nothing; a page of text comes from something in between.
            if !reply.trim_ascii().is_empty() {
                parse(&reply)?;
            }
            Ok(headers.get("etag").and_then(|tag| tag.to_str().ok()).map(String::from))
        })
    }

    fn post(
        &self,
        url: &str,
        headers: &[(&str, &str)],
        body: &str,
        timeout: Duration,
        retried: impl Fn(u16) -> bool,
    ) -> Result<(HeaderMap, Value), RequestError> {
        let request = self.http.post(url).timeout(timeout);
        // A name need not be ASCII, and only bytes may make such a header.
        let request =
            headers.iter().fold(request, |request, &(name, text)| request.header(name, text.as_bytes()));
        let response = request
            .header("Authorization", self.authorization()?)
            .header("Content-Type", "application/json")
            .body(body.to_owned())
            .send()?;
        if response.status() == 401 {
            let remedy = "check WANDB_API_KEY, or the entry in ~/.netrc";
            return Err(RequestError::lasting(format!(
                "{} rejected the API key (HTTP 401): {remedy}",
                self.base_url
            )));
        }
        let (headers, reply) = accept(response, retried)?;
        Ok((headers, parse(&reply)?))
    }

    fn authorization(&self) -> Result<String, RequestError> {
        let path = match &self.credential {
            Credential::Key(key) => {
                return Ok(format!("Basic {}", BASE64_STANDARD.encode(format!("api:{key}"))));
            }
            Credential::IdentityToken(path) => path,
        };
        let mut cached = self.access_token.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((header, _)) = cached.as_ref().filter(|(_, until)| Instant::now() < *until) {
            return Ok(header.clone());
        }
        let jwt = fs::read_to_string(path)
            .map_err(|e| RequestError::lasting(format!("cannot read {}: {e}", path.display())))?;
        let form = [("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"), ("assertion", jwt.trim())];
        let request = self.http.post(format!("{}/oidc/token", self.base_url));
        let reply = parse(&accept(request.form(&form).send()?, is_retried)?.1)?;
        let token = reply["access_token"]
            .as_str()
            .ok_or_else(|| RequestError::passing("the reply holds no access token"))?;
        let life = Duration::from_secs(reply["expires_in"].as_u64().unwrap_or(0).min(86_400) / 2);
        Ok(cached.insert((format!("Bearer {token}"), Instant::now() + life)).0.clone())
    }

    /// Repeats `attempt` with back-off, without limit: whoever waits for us decides when to give up. Even a
    /// lasting failure is tried once more when training is over, so an error means that it is.
    fn persist<T>(&self, what: &str, mut attempt: impl FnMut() -> Result<T, RequestError>) -> Result<T> {
        let (mut back_off, mut troubled) = (FIRST_BACK_OFF, false);
        loop {
            let had_ended = self.ctx.has_ended();
            let failure = match attempt() {
                Ok(value) => {
                    self.ctx.send(Status::Progress(what.into()));
                    if troubled {
                        self.ctx.send(Status::Recovered);
                    }
                    return Ok(value);
                }
                Err(failure) => failure,
            };
            let why = match &self.credential {
                Credential::Key(key) if key.len() >= 8 => failure.why.replace(key, "<key>"),
                _ => failure.why,
            };
            let why = format!("{what}: {why}");
            if !failure.retry && had_ended {
                return Err(anyhow!(why));
            } else if !failure.retry {
                self.ctx.send(Status::Warning(format!(
                    "W&B: {why}\nTraining goes on; `shardtune sync` can send the run later."
                )));
                self.ctx.wait_for_end(Duration::MAX);
                continue;
            }
            self.ctx.send(Status::Retrying(why));
            troubled = true;
            let wait = back_off.mul_f64(1.0 + fastrand::f64() / 4.0).min(LONGEST_BACK_OFF);
            back_off = (back_off * 2).min(LONGEST_BACK_OFF);
            match failure.after {
                Some(after) => thread::sleep(after.max(Duration::from_millis(100))),
                None if had_ended => thread::sleep(wait.min(LONGEST_LATE_BACK_OFF)),
                // The end of training cuts the wait short and starts the series again: time is now short.
                None if self.ctx.wait_for_end(wait) => back_off = FIRST_BACK_OFF,
                None => {}
            }
        }
    }
}

fn is_retried(status: u16) -> bool {
    status >= 400 && !FINAL_STATUSES.contains(&status)
}

/// A request's body must own its reader, so one that borrows reaches it through a pipe.
fn send_from(request: RequestBuilder, mut body: impl Read, size: u64) -> Result<Response, RequestError> {
    let (outlet, mut inlet) = io::pipe()?;
    let sending = thread::Builder::new().spawn(move || request.body(Body::sized(outlet, size)).send())?;
    let copied = io::copy(&mut body, &mut inlet);
    drop(inlet);
    let sent = sending.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    match copied {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(sent?),
    }
}

/// The headers and body of a successful reply.
fn accept(response: Response, retried: impl Fn(u16) -> bool) -> Result<(HeaderMap, Vec<u8>), RequestError> {
    let (status, headers, mut body) = (response.status(), response.headers().clone(), Vec::new());
    let body = response.take(64 << 20).read_to_end(&mut body).map(|_| body);
    if status.is_success() {
        return Ok((headers, body?));
    }
    let message = body.ok().and_then(|body| first_error(&serde_json::from_slice(&body).ok()?));
    Err(RequestError {
        why: format!("HTTP {status}{}", message.map(|text| format!(": {text}")).unwrap_or_default()),
        retry: retried(status.as_u16()),
        after: net::retry_after(&headers),
    })
}

fn parse(body: &[u8]) -> Result<Value, RequestError> {
    serde_json::from_slice(body)
        .ok()
        .filter(Value::is_object)
        .ok_or_else(|| RequestError::passing("the reply is not JSON"))
}

fn first_error(reply: &Value) -> Option<String> {
    let error = reply["errors"].get(0)?;
    Some(
        error["message"].as_str().map_or_else(|| error.to_string(), String::from).chars().take(500).collect(),
    )
}

/// `name` as one segment of a URL's path.
pub(super) fn escape_path_segment(name: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
    utf8_percent_encode(name, RESERVED).to_string()
}
