//! HTTP requests to W&B, with retries.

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
use crate::sinks::wandb::delivery::warn_and_wait_for_end;
use crate::sinks::wandb::readers::ProgressReader;
use crate::sinks::wandb::settings::WandbSettings;
use crate::sinks::wandb::settings::credentials::{Credential, User};

const INITIAL_BACKOFF: Duration = Duration::from_millis(if cfg!(test) { 5 } else { 2000 });
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// After training the user is waiting, so retries are closer together.
const MAX_BACKOFF_AFTER_TRAINING: Duration = Duration::from_secs(6);
/// The limit on one post to the file stream, and on a silence during an upload.
const STREAM_TIMEOUT: Duration = Duration::from_secs(180);
/// An upload's timeout allows for a rate as low as this many bytes a second.
const MIN_UPLOAD_RATE: u64 = 16 << 10;
const PERMANENT_STATUSES: [u16; 9] = [400, 401, 403, 404, 409, 410, 413, 422, 501];

struct RequestError {
    why: String,
    is_transient: bool,
    /// The wait that the server's `Retry-After` header asks for.
    retry_after: Option<Duration>,
}

impl RequestError {
    fn transient(why: impl Into<String>) -> Self {
        Self { why: why.into(), is_transient: true, retry_after: None }
    }

    fn permanent(why: impl Into<String>) -> Self {
        Self { is_transient: false, ..Self::transient(why) }
    }
}

impl<E: std::error::Error + 'static> From<E> for RequestError {
    fn from(error: E) -> Self {
        let failure = net::RequestFailure::of(&error);
        Self { why: failure.why, is_transient: !failure.is_permanent, retry_after: None }
    }
}

/// A URL that the server has signed for one upload.
pub(super) struct UploadUrl {
    pub(super) url: String,
    pub(super) headers: Vec<(String, String)>,
}

impl UploadUrl {
    /// Takes a reply's URL and its list of `Name:value` headers. Without a URL, the server has the file already.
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
    /// The `Authorization` header that an identity token was exchanged for, and when it expires.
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
        let should_retry =
            |status| is_transient_status(status) || status == 409 && name == Some("UpsertBucket");
        let user = [("X-WANDB-USERNAME", &self.user.name), ("X-WANDB-USER-EMAIL", &self.user.email)];
        let headers: Vec<_> =
            user.into_iter().filter_map(|(name, text)| Some((name, text.as_deref()?))).collect();
        self.with_retries(what, || {
            let (_, reply) = self.post(&url, &headers, &body, self.graphql_timeout, should_retry)?;
            if let Some(message) = first_error(&reply) {
                return Err(RequestError::permanent(message));
            }
            let field = reply["data"].as_object().and_then(|data| data.values().next());
            field.cloned().ok_or_else(|| RequestError::transient("the reply holds no data"))
        })
    }

    /// Posts to a run's file stream. Returns the reply, and the pause that the server's rate limit asks for.
    pub(super) fn post_file_stream(
        &self,
        what: &str,
        run_path: &str,
        body: &Value,
    ) -> Result<(Value, Duration)> {
        let (url, body) = (format!("{}/files/{run_path}/file_stream", self.base_url), body.to_string());
        self.with_retries(what, || {
            let (headers, reply) = self.post(&url, &[], &body, STREAM_TIMEOUT, is_transient_status)?;
            if let Some(message) = first_error(&reply) {
                return Err(RequestError::transient(message));
            }
            let limit = number(&headers, "ratelimit-reset").zip(number(&headers, "ratelimit-remaining"));
            let pause =
                Duration::from_secs_f64(limit.map_or(0.0, |(reset, remaining)| reset / (remaining + 1.0)));
            Ok((reply, pause.min(MAX_BACKOFF)))
        })
    }

    /// Uploads `size` bytes from a reader that `open` makes for each try, and returns the ETag.
    ///
    /// The API key is not sent, because the URL belongs to an object store.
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
        self.with_retries(what, || {
            let request =
                destination.headers.iter().fold(self.http.put(&url), |request, (k, v)| request.header(k, v));
            let request = request.timeout(STREAM_TIMEOUT + Duration::from_secs(size / MIN_UPLOAD_RATE));
            let response = send_with_body(request, ProgressReader::new(open(), what, self.ctx), size)?;
            let (headers, reply) =
                read_response(response, |status| status == 429 || status >= 500 && status != 501)?;
            // Object stores answer an upload with an empty body. A page of text comes from a proxy in between.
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
        should_retry: impl Fn(u16) -> bool,
    ) -> Result<(HeaderMap, Value), RequestError> {
        let request = self.http.post(url).timeout(timeout);
        // A name need not be ASCII, and reqwest takes such a header only as bytes.
        let request =
            headers.iter().fold(request, |request, &(name, text)| request.header(name, text.as_bytes()));
        let response = request
            .header("Authorization", self.authorization()?)
            .header("Content-Type", "application/json")
            .body(body.to_owned())
            .send()?;
        if response.status() == 401 {
            let remedy = "check WANDB_API_KEY, or the entry in ~/.netrc";
            return Err(RequestError::permanent(format!(
                "{} rejected the API key (HTTP 401): {remedy}",
                self.base_url
            )));
        }
        let (headers, reply) = read_response(response, should_retry)?;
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
            .map_err(|e| RequestError::permanent(format!("cannot read {}: {e}", path.display())))?;
        let form = [("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"), ("assertion", jwt.trim())];
        let request = self.http.post(format!("{}/oidc/token", self.base_url));
        let reply = parse(&read_response(request.form(&form).send()?, is_transient_status)?.1)?;
        let token = reply["access_token"]
            .as_str()
            .ok_or_else(|| RequestError::transient("the reply holds no access token"))?;
        let lifetime = Duration::from_secs(reply["expires_in"].as_u64().unwrap_or(0).min(86_400) / 2);
        Ok(cached.insert((format!("Bearer {token}"), Instant::now() + lifetime)).0.clone())
    }

    /// Repeats `request` with exponential back-off and no limit. The supervisor or `sync` decides when to give up.
    ///
    /// Even a permanent failure is tried once more after training, so this returns an error only when the run has
    /// ended.
    fn with_retries<T>(&self, what: &str, mut request: impl FnMut() -> Result<T, RequestError>) -> Result<T> {
        let (mut backoff, mut has_failed) = (INITIAL_BACKOFF, false);
        loop {
            let had_ended = self.ctx.has_ended();
            let error = match request() {
                Ok(value) => {
                    self.ctx.send(Status::Progress(what.into()));
                    if has_failed {
                        self.ctx.send(Status::Recovered);
                    }
                    return Ok(value);
                }
                Err(error) => error,
            };
            let why = match &self.credential {
                Credential::Key(key) if key.len() >= 8 => error.why.replace(key, "<key>"),
                _ => error.why,
            };
            let why = format!("{what}: {why}");
            if !error.is_transient && had_ended {
                return Err(anyhow!(why));
            } else if !error.is_transient {
                warn_and_wait_for_end(self.ctx, &why);
                continue;
            }
            self.ctx.send(Status::Retrying(why));
            has_failed = true;
            let wait = backoff.mul_f64(1.0 + fastrand::f64() / 4.0).min(MAX_BACKOFF);
            backoff = (backoff * 2).min(MAX_BACKOFF);
            match error.retry_after {
                Some(after) => thread::sleep(after.max(Duration::from_millis(100))),
                None if had_ended => thread::sleep(wait.min(MAX_BACKOFF_AFTER_TRAINING)),
                // The end of training interrupts the wait and resets the back-off, since little time is left.
                None if self.ctx.wait_for_end(wait) => backoff = INITIAL_BACKOFF,
                None => {}
            }
        }
    }
}

fn is_transient_status(status: u16) -> bool {
    status >= 400 && !PERMANENT_STATUSES.contains(&status)
}

/// reqwest's body must own its reader, so a borrowed reader is copied to it through a pipe.
fn send_with_body(request: RequestBuilder, mut body: impl Read, size: u64) -> Result<Response, RequestError> {
    let (pipe_reader, mut pipe_writer) = io::pipe()?;
    let sending =
        thread::Builder::new().spawn(move || request.body(Body::sized(pipe_reader, size)).send())?;
    let copied = io::copy(&mut body, &mut pipe_writer);
    drop(pipe_writer);
    let sent = sending.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    match copied {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(sent?),
    }
}

/// Returns the headers and body of a successful reply, and turns any other into an error.
fn read_response(
    response: Response,
    should_retry: impl Fn(u16) -> bool,
) -> Result<(HeaderMap, Vec<u8>), RequestError> {
    let (status, headers, mut body) = (response.status(), response.headers().clone(), Vec::new());
    let body = response.take(64 << 20).read_to_end(&mut body).map(|_| body);
    if status.is_success() {
        return Ok((headers, body?));
    }
    let message = body.ok().and_then(|body| first_error(&serde_json::from_slice(&body).ok()?));
    Err(RequestError {
        why: format!("HTTP {status}{}", message.map(|text| format!(": {text}")).unwrap_or_default()),
        is_transient: should_retry(status.as_u16()),
        retry_after: net::retry_after(&headers),
    })
}

fn parse(body: &[u8]) -> Result<Value, RequestError> {
    serde_json::from_slice(body)
        .ok()
        .filter(Value::is_object)
        .ok_or_else(|| RequestError::transient("the reply is not JSON"))
}

fn first_error(reply: &Value) -> Option<String> {
    let error = reply["errors"].get(0)?;
    Some(
        error["message"].as_str().map_or_else(|| error.to_string(), String::from).chars().take(500).collect(),
    )
}

/// Percent-encodes `name` as one segment of a URL's path.
pub(super) fn escape_path_segment(name: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
    utf8_percent_encode(name, RESERVED).to_string()
}
