//! The requests made of the Hub, and what its refusals mean.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::{DecimalBytes, ProgressBar, ProgressStyle};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::{Kind, Settings, is_repo_name};

const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const PATH: &AsciiSet = &SEGMENT.remove(b'/');
/// With a copy in the cache, a Hub that is slower than this is not waited for.
const PATIENCE_WHEN_CACHED: Duration = Duration::from_secs(10);
const MAX_LISTING_BYTES: u64 = 64 << 20;
/// Attempts in a row that may add no byte to a download.
const FRUITLESS_ATTEMPTS: u32 = 3;

pub(super) struct Client {
    agent: Agent,
    token: Option<String>,
    endpoint: String,
    /// The repository's path on the Hub's site.
    page: String,
}

pub(super) struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

pub(super) struct RemoteFile {
    name: String,
    url: String,
    size: Option<u64>,
    pub etag: String,
}

impl Client {
    pub(super) fn connect(
        settings: &Settings,
        kind: Kind,
        name: &str,
        revision: &str,
        is_cached: bool,
    ) -> Result<(Self, Listing)> {
        #[derive(Deserialize)]
        struct Info {
            id: Option<String>,
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let page =
            |name: &str| if kind == Kind::Dataset { format!("datasets/{name}") } else { name.to_owned() };
        let mut client = Self {
            agent: agent(settings.patience),
            token: settings.token.clone(),
            endpoint: settings.endpoint.trim_end_matches('/').to_owned(),
            page: page(name),
        };
        let revision = utf8_percent_encode(revision, SEGMENT);
        let url = format!("{}/api/{}/{name}/revision/{revision}", client.endpoint, kind.plural());
        let request =
            client.agent.get(url).config().timeout_global(is_cached.then_some(PATIENCE_WHEN_CACHED));
        let mut response = client.send(request.build())?;
        let body = response.body_mut().with_config().limit(MAX_LISTING_BYTES).read_to_vec()?;
        let info: Info = serde_json::from_slice(&body).context("the Hub's answer is not a list of files")?;
        ensure!(is_hash(&info.sha), "the Hub's answer names no commit");
        if let Some(renamed) = info.id.filter(|id| is_repo_name(id)) {
            client.page = page(&renamed);
        }
        let files = info.siblings.into_iter().map(|sibling| sibling.rfilename).collect();
        Ok((client, Listing { commit: info.sha, files }))
    }

    /// Asks for a file's hash and size. For a large file the Hub gives them with its redirect to storage.
    pub(super) fn locate(&self, commit: &str, name: &str) -> Result<RemoteFile> {
        let url =
            format!("{}/{}/resolve/{commit}/{}", self.endpoint, self.page, utf8_percent_encode(name, PATH));
        let mut response = self.send(self.agent.head(&url).config().max_redirects(0).build())?;
        if response.status().is_redirection() && header(&response, "x-linked-etag").is_none() {
            response = self.send(self.agent.head(&url))?;
        }
        let etag = header(&response, "x-linked-etag").or(header(&response, "etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        ensure!(is_hash(etag), "the Hub gave no usable ETag");
        let own_length = header(&response, "content-length").filter(|_| response.status().is_success());
        let size = header(&response, "x-linked-size").or(own_length).and_then(|size| size.parse().ok());
        Ok(RemoteFile { name: name.to_owned(), url, size, etag: etag.to_owned() })
    }

    /// Appends to `part` what it lacks of the file, and takes a broken connection up where it stopped.
    pub(super) fn download(&self, remote: &RemoteFile, part: &mut File) -> Result<()> {
        let progress = progress_bar(remote)?;
        let (mut furthest, mut fruitless) = (part.metadata()?.len(), 0);
        let outcome = loop {
            let Err(error) = self.append_rest(remote, part, &progress) else { break Ok(()) };
            let reached = part.metadata()?.len();
            fruitless = if reached > furthest { 0 } else { fruitless + 1 };
            furthest = furthest.max(reached);
            if fruitless == FRUITLESS_ATTEMPTS {
                break Err(error);
            }
            std::thread::sleep(Duration::from_millis(500) * fruitless);
        };
        progress.finish_and_clear();
        outcome
    }

    fn append_rest(&self, remote: &RemoteFile, part: &mut File, progress: &ProgressBar) -> Result<()> {
        let have = part.metadata()?.len();
        let mut request = self.agent.get(&remote.url);
        if have > 0 && remote.size.is_some_and(|size| have < size) {
            request = request.header("Range", format!("bytes={have}-"));
        }
        let response = self.send(request)?;
        if response.status() != 206 {
            part.set_len(0)?;
        }
        progress.set_position(part.metadata()?.len());
        let mut body = io::BufReader::with_capacity(1 << 20, response.into_body().into_reader());
        io::copy(&mut body, &mut progress.wrap_write(&mut *part))?;
        let got = part.metadata()?.len();
        match remote.size {
            Some(size) if size != got => bail!("the Hub sent {got} bytes of {size}"),
            _ => Ok(()),
        }
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let response = request.call().map_err(|error| anyhow!("cannot reach {} ({error})", self.site()))?;
        let status = response.status();
        if !status.is_client_error() && !status.is_server_error() {
            return Ok(response);
        }
        let log_in = match self.token {
            Some(_) => "check that your token may read it",
            None => "set HF_TOKEN or run `hf auth login`",
        };
        match (header(&response, "x-error-code"), status.as_u16()) {
            (Some("GatedRepo"), _) => {
                bail!("it is gated: ask for access at {}/{}, then {log_in}", self.site(), self.page)
            }
            (Some("RevisionNotFound"), _) => bail!("the Hub has no such revision"),
            (Some("EntryNotFound"), _) => bail!("the Hub has no such file"),
            (_, 401 | 403 | 404) => {
                bail!(
                    "the Hub does not have it or refuses it ({status}): check the name; if it is private, {log_in}"
                )
            }
            _ => bail!("{} answered {status}", self.site()),
        }
    }

    /// The endpoint, less any password in it.
    fn site(&self) -> &str {
        self.endpoint.rsplit('@').next().unwrap_or_default()
    }
}

fn agent(patience: Duration) -> Agent {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but builds minutes sooner than AWS-LC"
    )]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("shardtune/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        // The token must not follow a redirect to the storage servers.
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_resolve(Some(patience))
        .timeout_connect(Some(patience))
        .timeout_per_read(Some(patience))
        .build()
        .new_agent()
}

/// A bar on a terminal; elsewhere one line, and that only for a file that takes a while.
fn progress_bar(remote: &RemoteFile) -> Result<ProgressBar> {
    let size = remote.size.unwrap_or(0);
    if !io::stderr().is_terminal() && size >= 10_000_000 {
        _ = writeln!(io::stderr(), "Downloading {} ({})", remote.name, DecimalBytes(size));
    }
    let style = "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}";
    Ok(ProgressBar::new(size)
        .with_style(ProgressStyle::with_template(style)?)
        .with_message(remote.name.clone()))
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Commits and ETags become names in the cache.
fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
}
