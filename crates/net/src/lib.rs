//! The HTTP code that the Hub and W&B clients share: client settings, proxy rules, and the parsing of errors
//! and headers.

mod proxy;

use std::error::Error;
use std::io;
use std::time::Duration;

use reqwest::blocking::{Client, ClientBuilder};
use reqwest::header::HeaderMap;
use reqwest::redirect::Policy;

pub use proxy::proxy_from_env;

pub const USER_AGENT: &str = concat!("shardtune/", env!("CARGO_PKG_VERSION"));

/// Builds a client that fails after `timeout` of silence. It follows no redirects, so that a secret cannot leak
/// through one. It owns a thread for as long as it lives.
pub fn client(timeout: Duration, adjust: impl Fn(ClientBuilder) -> ClientBuilder) -> reqwest::Result<Client> {
    let builder = || {
        let builder = Client::builder().user_agent(USER_AGENT).redirect(Policy::none());
        // An HTTP/2 connection that has gone silent would be used for the next try as well.
        adjust(builder.http1_only().timeout(timeout).tcp_user_timeout(timeout))
    };
    // A system without certificates can still speak plain HTTP.
    builder().build().or_else(|_| builder().tls_certs_only([]).build())
}

/// Why a request got no answer, or only part of one.
pub struct RequestFailure {
    /// The reason. It holds no URL, since that may be signed or contain a password.
    pub why: String,
    pub timed_out: bool,
    /// Whether a retry would fail in the same way.
    pub is_permanent: bool,
}

impl RequestFailure {
    pub fn of(error: &(dyn Error + 'static)) -> Self {
        let (mut root, mut timed_out, mut is_permanent) = (error, false, false);
        for error in std::iter::successors(Some(error), |error| cause(*error)) {
            if let Some(error) = error.downcast_ref::<reqwest::Error>() {
                timed_out |= error.is_timeout();
                is_permanent |= error.is_builder();
            }
            root = error;
        }
        let is_certificate = matches!(root.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)));
        let why = match root {
            _ if timed_out => "the server does not answer".to_owned(),
            _ if is_certificate => format!("{root}; SSL_CERT_FILE names the authorities to trust"),
            _ if root.is::<reqwest::Error>() => "the request failed".to_owned(),
            _ => root.to_string(),
        };
        Self { why, timed_out, is_permanent: is_permanent || is_certificate }
    }
}

/// Like `Error::source`, which skips the error that an `io::Error` wraps.
fn cause<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a (dyn Error + 'static)> {
    match error.downcast_ref::<io::Error>() {
        Some(error) => Some(error.get_ref()?),
        None => error.source(),
    }
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// A header's value, if it is a number small enough for a [`Duration`].
pub fn number(headers: &HeaderMap, name: &str) -> Option<f64> {
    header(headers, name)?.trim().parse().ok().filter(|x| (0.0..1e9).contains(x))
}

/// Parses `Retry-After`, which holds seconds or a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    number(headers, "retry-after").map(Duration::from_secs_f64).or_else(|| {
        let date = jiff::fmt::rfc2822::parse(header(headers, "retry-after")?).ok()?;
        jiff::Timestamp::now().duration_until(date.timestamp()).try_into().ok()
    })
}
