//! Requests to the Hub: which hosts get the token, and what each error status means.

use std::io::Read;
use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Method, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::retry::{Cause, Failure, asked_wait};
use super::{HubEnv, announce};

const MAX_ANSWER_BYTES: u64 = 256 << 20;
const MAX_REDIRECTS: usize = 10;

pub(super) struct Client {
    http: reqwest::blocking::Client,
    endpoint: Url,
    token: Option<String>,
    /// Whether the Hub has refused the token and has answered without it.
    is_anonymous: AtomicBool,
}

impl Client {
    /// A request fails after `timeout` of silence, before the response or within it.
    pub(super) fn new(env: &HubEnv, timeout: Duration) -> Result<Self> {
        let endpoint = Url::parse(&env.endpoint)
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()))
            .context("HF_ENDPOINT is not an address such as https://huggingface.co")?;
        let proxy = net::proxy_from_env()?;
        let http = net::client(timeout, |builder| builder.proxy(proxy.clone()))?;
        Ok(Self { http, endpoint, token: env.token.clone(), is_anonymous: AtomicBool::new(false) })
    }

    /// Returns the URL of `path` on the Hub. `last` is appended as one segment, even if it contains a `/`.
    pub(super) fn url(&self, path: &str, last: Option<&str>) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path.split('/').chain(last));
        }
        url
    }

    /// The endpoint without any password.
    pub(super) fn site(&self) -> String {
        self.endpoint.origin().ascii_serialization() + self.endpoint.path().trim_end_matches('/')
    }

    pub(super) fn is_hub(&self, url: &Url) -> bool {
        let is_upgrade = (self.endpoint.scheme(), url.scheme()) == ("http", "https") && url.port().is_none();
        url.origin() == self.endpoint.origin() || is_upgrade && url.host() == self.endpoint.host()
    }

    /// Sends a `GET` or a `HEAD`, from byte `first` on. If the token is refused, it retries without one, since
    /// a public repository needs none.
    pub(super) fn read(&self, method: &Method, url: &Url, first: u64) -> Result<Response, Failure> {
        static TOLD: Once = Once::new();
        let range = |request: RequestBuilder| match first {
            0 => request,
            _ => request.header("range", format!("bytes={first}-")),
        };
        let token = self.token.as_deref().filter(|_| !self.is_anonymous.load(Relaxed));
        match self.send(method, url, token, range) {
            Err(refusal) if token.is_some() && refusal.has_status(&[401]) => {
                let answer = self.send(method, url, None, range);
                let response =
                    answer.map_err(
                        |other| if matches!(other.cause, Cause::Refused(_)) { refusal } else { other },
                    )?;
                self.is_anonymous.store(true, Relaxed);
                TOLD.call_once(|| {
                    announce("Going on without your Hub token, which is refused: `hf auth login` renews it")
                });
                Ok(response)
            }
            outcome => outcome,
        }
    }

    pub(super) fn post(&self, url: &Url, media_type: &str, body: &Value) -> Result<Response, Failure> {
        self.send(&Method::POST, url, self.token.as_deref(), |request| {
            request.header("accept", media_type).header("content-type", media_type).body(body.to_string())
        })
    }

    /// Follows redirects, except the one whose headers give a `HEAD` the hash of a large file.
    fn send(
        &self,
        method: &Method,
        url: &Url,
        token: Option<&str>,
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, Failure> {
        let mut url = url.clone();
        for _ in 0..MAX_REDIRECTS {
            let mut request = complete(self.http.request(method.clone(), url.clone()));
            if let Some(token) = token.filter(|_| self.is_hub(&url)) {
                let value = HeaderValue::from_str(&format!("Bearer {token}"))
                    .map_err(|_| Failure::permanent("the Hub token holds a character that no token has"))?;
                request = request.headers(HeaderMap::from_iter([(AUTHORIZATION, value)]));
            }
            let host = url.origin().ascii_serialization();
            let response = request
                .send()
                .map_err(|error| Failure::of_connection(&format!("cannot reach {host}"), &error))?;
            let (status, headers) = (response.status(), response.headers());
            let has_hash = method == Method::HEAD && headers.contains_key("x-linked-etag");
            if status.is_success() || status.is_redirection() && has_hash {
                return Ok(response);
            }
            let next = net::header(headers, "location").filter(|_| status.is_redirection());
            match next.and_then(|next| url.join(next).ok()) {
                Some(next) => url = next,
                None if self.is_hub(&url) => return Err(self.refusal(response)),
                // A large file's signed URL expires, and a retry gets a new one.
                None => {
                    return Err(Failure {
                        cause: Cause::Busy(asked_wait(headers)),
                        why: format!("{host} answered {status}"),
                    });
                }
            }
        }
        Err(Failure::permanent(format!("{} redirects without end", self.site())))
    }

    fn refusal(&self, response: Response) -> Failure {
        let (status, headers) = (response.status(), response.headers().clone());
        let body: Value = json(response).unwrap_or_default();
        let message = headers.get("x-error-message").map(|text| String::from_utf8_lossy(text.as_bytes()));
        let message = message.as_deref().or(body["error"].as_str());
        Failure {
            cause: Cause::of_status(status, asked_wait(&headers)),
            why: self.explain(status, net::header(&headers, "x-error-code"), message),
        }
    }

    /// Formats the status, the Hub's own message and the remedy.
    pub(super) fn explain(&self, status: StatusCode, code: Option<&str>, message: Option<&str>) -> String {
        let log_in = match (&self.token, status.as_u16()) {
            (None, _) => "set HF_TOKEN or run `hf auth login`",
            (Some(_), 401) => "your token may have expired: set HF_TOKEN anew or run `hf auth login`",
            (Some(_), _) => "check what your token is allowed to do",
        };
        let remedy = match (code, status.as_u16()) {
            (Some("GatedRepo"), _) => format!("; it is gated: ask for access on its page; {log_in}"),
            (Some("RevisionNotFound"), _) => "; the Hub has no such revision".to_owned(),
            (Some("EntryNotFound"), _) => "; the Hub has no such file".to_owned(),
            (_, 401 | 403) if self.token.is_some() => format!("; {log_in}"),
            (_, 401 | 403 | 404) => format!("; check the name; if it needs a login, {log_in}"),
            (_, 429) if self.token.is_none() => "; the limit is higher with HF_TOKEN".to_owned(),
            _ => String::new(),
        };
        let message = message.map(|text| format!(": \"{}\"", self.printable(text))).unwrap_or_default();
        format!("{} answered {status}{message}{remedy}", self.site())
    }

    /// Makes a server's text safe for a terminal and a log.
    pub(super) fn printable(&self, text: &str) -> String {
        let text = self.token.as_ref().map_or(text.to_owned(), |token| text.replace(token, "<token>"));
        text.chars().take(1000).map(|c| if c.is_control() { ' ' } else { c }).collect()
    }
}

pub(super) fn json<T: DeserializeOwned>(response: Response) -> Result<T, Failure> {
    let mut body = Vec::new();
    let read = response.take(MAX_ANSWER_BYTES).read_to_end(&mut body);
    read.map_err(|error| Failure::of_connection("the Hub's answer broke off", &error))?;
    serde_json::from_slice(&body).map_err(|error| Failure {
        // A response without a length shows truncation only as incomplete JSON.
        cause: if error.is_eof() { Cause::Interrupted } else { Cause::Permanent },
        why: "the answer is not one that the Hub gives: check HF_ENDPOINT and any proxy".to_owned(),
    })
}
