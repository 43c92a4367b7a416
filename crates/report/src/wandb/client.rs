//! Requests to W&B, each repeated until it succeeds or can be seen never to.

use std::io::Read;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use ureq::http::{HeaderMap, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, SendBody};

use super::Settings;
use super::settings::{Credential, User};
use crate::link::{Link, Status};

const FIRST_BACK_OFF: Duration = Duration::from_millis(if cfg!(test) { 5 } else { 2000 });
const LONGEST_BACK_OFF: Duration = Duration::from_secs(60);
/// Once training is over someone is waiting, and not for long.
const LONGEST_LATE_BACK_OFF: Duration = Duration::from_secs(6);
/// The limit on one post to the file stream, and on a silence during an upload.
const STREAM_TIMEOUT: Duration = Duration::from_secs(180);
const FINAL_STATUSES: [u16; 9] = [400, 401, 403, 404, 409, 410, 413, 422, 501];

struct Failure {
    why: String,
    retry: bool,
    /// The server's `Retry-After`.
    after: Option<Duration>,
}

impl Failure {
    fn passing(why: impl Into<String>) -> Self {
        Self { why: why.into(), retry: true, after: None }
    }

    fn lasting(why: impl Into<String>) -> Self {
        Self { retry: false, ..Self::passing(why) }
    }
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        use ureq::Error::{BadUri, Http, Io, Rustls, Timeout, Tls};
        let is_certificate = |error: &io::Error| {
            matches!(
                error.get_ref().and_then(|e| e.downcast_ref()),
                Some(rustls::Error::InvalidCertificate(_))
            )
        };
        match error {
            Io(error) if is_certificate(&error) => {
                Self::lasting(format!("{error}; SSL_CERT_FILE names the authorities to trust"))
            }
            Io(error) => Self::passing(error.to_string()),
            Timeout(_) => Self::passing("the server does not answer"),
            // An upload's address is a secret of sorts, and this message would quote it.
            BadUri(_) => Self::lasting("the address is malformed"),
            Http(_) | Rustls(_) | Tls(_) => Self::lasting(error.to_string()),
            _ => Self::passing(error.to_string()),
        }
    }
}

/// An address that the server has signed for one upload.
pub(super) struct Slot {
    pub(super) url: String,
    pub(super) headers: Vec<(String, String)>,
}

impl Slot {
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
    pub(super) link: &'a Link,
    agent: Agent,
    credential: Credential,
    user: User,
    /// What an identity token was exchanged for, and until when it may be used.
    access_token: Mutex<Option<(String, Instant)>>,
    graphql_timeout: Duration,
}

impl<'a> Client<'a> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds far sooner than AWS-LC")]
    pub(super) fn new(settings: &Settings, link: &'a Link) -> Result<Self> {
        let base_url = settings.base_url()?;
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .disable_verification(settings.is_on("WANDB_INSECURE_DISABLE_SSL"));
        let is_local =
            matches!(base_url.parse::<ureq::http::Uri>()?.host(), Some("127.0.0.1" | "localhost" | "[::1]"));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(ureq::Proxy::try_from_env().filter(|_| !is_local))
            .user_agent(concat!("shardtune/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_per_read(Some(STREAM_TIMEOUT))
            .timeout_per_write(Some(STREAM_TIMEOUT));
        Ok(Self {
            credential: settings.credential(&base_url)?,
            user: settings.user()?,
            base_url,
            link,
            agent: config.build().new_agent(),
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
                return Err(Failure::lasting(message));
            }
            let field = reply["data"].as_object().and_then(|data| data.values().next());
            field.cloned().ok_or_else(|| Failure::passing("the reply holds no data"))
        })
    }

    /// Posts to a run's file stream. Returns the reply, and the pause that the server's rate limit asks for.
    pub(super) fn stream(&self, what: &str, run_path: &str, body: &Value) -> Result<(Value, Duration)> {
        let (url, body) = (format!("{}/files/{run_path}/file_stream", self.base_url), body.to_string());
        self.persist(what, || {
            let (headers, reply) = self.post(&url, &[], &body, STREAM_TIMEOUT, is_retried)?;
            if let Some(message) = first_error(&reply) {
                return Err(Failure::passing(message));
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
        slot: &Slot,
        size: u64,
        open: impl Fn() -> R,
    ) -> Result<Option<String>> {
        let url = if slot.url.starts_with('/') {
            format!("{}{}", self.base_url, slot.url)
        } else {
            slot.url.clone()
        };
        self.persist(what, || {
            let request =
                slot.headers.iter().fold(self.agent.put(&url), |request, (k, v)| request.header(k, v));
            let mut body = Metered::new(open(), what, self.link);
            let response = request.header("Content-Length", size).send(SendBody::from_reader(&mut body))?;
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
    ) -> Result<(HeaderMap, Value), Failure> {
        let request = self.agent.post(url).config().timeout_global(Some(timeout)).build();
        // A name need not be ASCII, and only bytes may make such a header.
        let request =
            headers.iter().fold(request, |request, &(name, text)| request.header(name, text.as_bytes()));
        let response = request
            .header("Authorization", self.authorization()?)
            .content_type("application/json")
            .send(body)?;
        if response.status() == 401 {
            let remedy = "check WANDB_API_KEY, or the entry in ~/.netrc";
            return Err(Failure::lasting(format!(
                "{} rejected the API key (HTTP 401): {remedy}",
                self.base_url
            )));
        }
        let (headers, reply) = accept(response, retried)?;
        Ok((headers, parse(&reply)?))
    }

    fn authorization(&self) -> Result<String, Failure> {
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
            .map_err(|e| Failure::lasting(format!("cannot read {}: {e}", path.display())))?;
        let form = [("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"), ("assertion", jwt.trim())];
        let request = self.agent.post(format!("{}/oidc/token", self.base_url));
        let reply = parse(&accept(request.send_form(form)?, is_retried)?.1)?;
        let token = reply["access_token"]
            .as_str()
            .ok_or_else(|| Failure::passing("the reply holds no access token"))?;
        let life = Duration::from_secs(reply["expires_in"].as_u64().unwrap_or(0).min(86_400) / 2);
        Ok(cached.insert((format!("Bearer {token}"), Instant::now() + life)).0.clone())
    }

    /// Repeats `attempt` with back-off, without limit: whoever waits for us decides when to give up. Even a
    /// lasting failure is tried once more when training is over, so an error means that it is.
    fn persist<T>(&self, what: &str, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        let (mut back_off, mut troubled) = (FIRST_BACK_OFF, false);
        loop {
            let was_over = self.link.is_over();
            let failure = match attempt() {
                Ok(value) => {
                    self.link.tell(Status::Progress(what.into()));
                    if troubled {
                        self.link.tell(Status::Recovered);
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
            if !failure.retry && was_over {
                return Err(anyhow!(why));
            } else if !failure.retry {
                self.link.tell(Status::Warn(format!(
                    "W&B: {why}\nTraining goes on; `shardtune sync` can send the run later."
                )));
                self.link.nap(Duration::MAX);
                continue;
            }
            self.link.tell(Status::Trouble(why));
            troubled = true;
            let wait = back_off.mul_f64(1.0 + fastrand::f64() / 4.0).min(LONGEST_BACK_OFF);
            back_off = (back_off * 2).min(LONGEST_BACK_OFF);
            match failure.after {
                Some(after) => thread::sleep(after.max(Duration::from_millis(100))),
                None if was_over => thread::sleep(wait.min(LONGEST_LATE_BACK_OFF)),
                // The end of training cuts the wait short and starts the series again: time is now short.
                None if self.link.nap(wait) => back_off = FIRST_BACK_OFF,
                None => {}
            }
        }
    }
}

fn is_retried(status: u16) -> bool {
    status >= 400 && !FINAL_STATUSES.contains(&status)
}

/// The headers and body of a successful reply.
fn accept(response: Response<Body>, retried: impl Fn(u16) -> bool) -> Result<(HeaderMap, Vec<u8>), Failure> {
    let (head, mut body) = response.into_parts();
    let body = body.with_config().limit(64 << 20).read_to_vec();
    if head.status.is_success() {
        return Ok((head.headers, body?));
    }
    let message = body.ok().and_then(|body| first_error(&serde_json::from_slice(&body).ok()?));
    Err(Failure {
        why: format!("HTTP {}{}", head.status, message.map(|text| format!(": {text}")).unwrap_or_default()),
        retry: retried(head.status.as_u16()),
        after: retry_after(&head.headers),
    })
}

fn parse(body: &[u8]) -> Result<Value, Failure> {
    serde_json::from_slice(body)
        .ok()
        .filter(Value::is_object)
        .ok_or_else(|| Failure::passing("the reply is not JSON"))
}

fn first_error(reply: &Value) -> Option<String> {
    let error = reply["errors"].get(0)?;
    Some(
        error["message"].as_str().map_or_else(|| error.to_string(), String::from).chars().take(500).collect(),
    )
}

/// It is given in seconds or as a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    number(headers, "retry-after").map(Duration::from_secs_f64).or_else(|| {
        let date = jiff::fmt::rfc2822::parse(headers.get("retry-after")?.to_str().ok()?).ok()?;
        jiff::Timestamp::now().duration_until(date.timestamp()).try_into().ok()
    })
}

fn number(headers: &HeaderMap, name: &str) -> Option<f64> {
    headers.get(name)?.to_str().ok()?.trim().parse().ok().filter(|x| (0.0..1e9).contains(x))
}

/// `name` as one segment of a URL's path.
pub(super) fn segment(name: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
    utf8_percent_encode(name, RESERVED).to_string()
}

/// A reader whose every MiB counts as progress, so that a long upload or checksum is waited for.
pub(super) struct Metered<'a, R> {
    inner: R,
    what: &'a str,
    link: &'a Link,
    bytes: u64,
}

impl<'a, R> Metered<'a, R> {
    pub(super) fn new(inner: R, what: &'a str, link: &'a Link) -> Self {
        Self { inner, what, link, bytes: 0 }
    }
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, before) = (self.inner.read(buffer)?, self.bytes >> 20);
        self.bytes += count as u64;
        if self.bytes >> 20 > before && self.link.is_over() {
            self.link.tell(Status::Progress(format!("{}, MiB {}", self.what, self.bytes >> 20)));
        }
        Ok(count)
    }
}
