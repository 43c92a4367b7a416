//! A model repository to which files are committed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::progress::{ProgressEvent, ProgressHandler, UploadEvent};
use hf_hub::repository::CommitOperation;
use hf_hub::{HFClient, HFError};
use indicatif::ProgressBar;
use reqwest::Url;
use serde_json::{Value, json};

use super::client::{Client, json};
use super::download::progress_bar;
use super::retry::{Cause, Failure, Retries};
use super::{HubEnv, RepoKind, is_repo_name};

const JSON: &str = "application/json";
const LFS_JSON: &str = "application/vnd.git-lfs+json";
/// The Hub checks a commit's files before it answers, so it may be silent for this many times longer.
const COMMIT_TIMEOUT_FACTOR: u32 = 10;

/// This does not implement `Debug`, since it holds the token.
pub struct UploadRepo {
    env: HubEnv,
    /// `owner/name`.
    name: String,
    branch: String,
}

impl UploadRepo {
    /// Creates the repository and the branch unless they exist, and checks that weights can be uploaded there.
    /// A `name` without an owner belongs to the token's user.
    pub fn prepare(name: &str, branch: Option<&str>, is_private: bool, token: Option<&str>) -> Result<Self> {
        let mut env = HubEnv::from_env()?;
        env.token = token.map(str::to_owned).or(env.token);
        if let Some(variable) = env.offline_variable {
            bail!("{variable} is set; unset it to upload");
        }
        ensure!(is_repo_name(name), "`{name}` is not a Hub name like `owner/name`");
        let client = Client::new(&env, env.timeout)?;
        let name = create(&client, name, is_private).with_context(|| format!("cannot make {name}"))?;
        let destination = Self { env, name, branch: branch.unwrap_or("main").to_owned() };
        let Self { name, branch, .. } = &destination;

        let repo_info = || Retries::default().run(|| client.repo_info(RepoKind::Model, name, branch));
        let info = match repo_info() {
            Err(failure) if failure.has_status(&[404]) => {
                match post(&client, &destination.branch_url(&client, "branch"), JSON, json!({})) {
                    Err(failure) if !failure.has_status(&[409]) => {
                        bail!("cannot make the branch {branch}: {failure}")
                    }
                    _ => repo_info()?,
                }
            }
            info => info?,
        };
        ensure!(
            !is_private || info.private != Some(false),
            "{name} exists and is public: make it private on its page, or name another repository"
        );
        destination.check_write_access(&client).with_context(|| format!("cannot write to {name}"))?;
        Ok(destination)
    }

    fn branch_url(&self, client: &Client, action: &str) -> Url {
        client.url(&format!("api/models/{}/{action}", self.name), Some(&self.branch))
    }

    /// Asks how a weights file would be uploaded. That needs write access and changes nothing.
    fn check_write_access(&self, client: &Client) -> Result<()> {
        let size = 20_000_000;
        let files = json!({"files": [{"path": "model.safetensors", "size": size, "sample": "AAAA"}]});
        if post(client, &self.branch_url(client, "preupload"), JSON, files)?["files"][0]["uploadMode"]
            != "lfs"
        {
            return Ok(());
        }
        let batch = json!({
            "operation": "upload", "transfers": ["basic", "multipart", "xet"], "hash_algo": "sha256",
            "objects": [{"oid": "1".repeat(64), "size": size}], "ref": {"name": self.branch},
        });
        let url = client.url(&format!("{}.git/info/lfs/objects/batch", self.name), None);
        // Without Xet, `hf-hub` would hold all the weights in memory and put them into the commit's own text.
        ensure!(
            post(client, &url, LFS_JSON, batch)?["transfer"] == "xet",
            "{} does not take large files by Xet: send the model with `hf upload` after training",
            client.site()
        );
        Ok(())
    }

    /// Commits these files of `folder`, and returns the address at which they can be seen.
    pub fn commit(&self, folder: &Path, files: &[PathBuf], message: &str) -> Result<String> {
        let client = Client::new(&self.env, self.env.timeout)?;
        let http = reqwest::Client::builder()
            .user_agent(net::USER_AGENT)
            .proxy(net::proxy_from_env()?)
            .read_timeout(self.env.timeout * COMMIT_TIMEOUT_FACTOR);
        // `hf-hub` would retry within a few seconds, whatever the Hub asks for, so its retries are off.
        let mut hub = HFClient::builder().endpoint(&self.env.endpoint).retry_max_attempts(0);
        if let Some(token) = &self.env.token {
            hub = hub.token(token);
        }
        let (owner, name) = hf_hub::split_id(&self.name);
        let repository = hub.client(http.build()?).build_sync()?.model(owner, name);

        let (mut operations, mut size) = (Vec::new(), 0);
        for file in files {
            let path = folder.join(file);
            size += path.metadata().with_context(|| format!("cannot read {}", path.display()))?.len();
            operations.push(CommitOperation::add_file(file.to_string_lossy(), path));
        }
        let progress = progress_bar("Uploading", &self.name, size)?;
        Retries::default().run(|| {
            // `hf-hub` hides how long a rate limit lasts, so this request finds that out first.
            client.repo_info(RepoKind::Model, &self.name, &self.branch)?;
            let commit = repository.create_commit().operations(operations.clone()).commit_message(message);
            let commit = commit.revision(&self.branch).progress(Bar(progress.clone()));
            commit.send().map_err(|error| failure(&client, error))
        })?;
        Ok(format!("{}/{}/tree/{}", client.site(), self.name, self.branch.replace('/', "%2F")))
    }
}

/// Returns the name with its owner. `hf-hub` would ask for a public repository, even where the owner's default
/// is private.
fn create(client: &Client, name: &str, is_private: bool) -> Result<String> {
    let (owner, short_name) = name.split_once('/').map_or((None, name), |(owner, name)| (Some(owner), name));
    let mut body = json!({"type": "model", "organization": owner, "name": short_name});
    if is_private {
        body["visibility"] = "private".into();
    }
    let made = post(client, &client.url("api/repos/create", None), JSON, body);
    if let Some(url) = made.as_ref().ok().and_then(|made| made["url"].as_str()) {
        let owner = url.trim_end_matches('/').rsplit('/').nth(1).unwrap_or_default();
        return Ok(format!("{owner}/{short_name}"));
    }
    let whole_name = || -> Result<String, Failure> {
        let me: Value = match owner {
            Some(_) => return Ok(name.to_owned()),
            None => json(client.read(&reqwest::Method::GET, &client.url("api/whoami-v2", None), 0)?)?,
        };
        Ok(format!("{}/{name}", me["name"].as_str().unwrap_or_default()))
    };
    match made {
        Err(refusal) if !refusal.has_status(&[401, 402, 403, 409]) => Err(refusal.into()),
        // A token may be allowed to write to a repository that exists, though not to make one.
        Err(refusal) if !refusal.has_status(&[409]) => Retries::default()
            .run(|| {
                whole_name().and_then(|name| client.repo_info(RepoKind::Model, &name, "main").map(|_| name))
            })
            .map_err(|_| refusal.into()),
        _ => Ok(Retries::default().run(whole_name)?),
    }
}

fn post(client: &Client, url: &Url, media_type: &str, body: Value) -> Result<Value, Failure> {
    // Some answers have no body.
    Retries::default().run(|| Ok(json(client.post(url, media_type, &body)?).unwrap_or_default()))
}

/// Converts an `hf-hub` error. Its own messages quote URLs, which may hold a password.
fn failure(client: &Client, error: HFError) -> Failure {
    let (answer, wait) = match error {
        HFError::RateLimited { context, retry_after } => (context, retry_after),
        HFError::Http { context }
        | HFError::AuthRequired { context }
        | HFError::Forbidden { context }
        | HFError::Conflict { context }
        | HFError::RepoNotFound { context: Some(context), .. } => (context, None),
        HFError::Request { source, .. } => {
            return Failure::of_connection(&format!("cannot reach {}", client.site()), &source);
        }
        // Xet has already retried.
        other => return Failure::permanent(client.printable(&other.to_string())),
    };
    Failure {
        cause: Cause::of_status(answer.status, wait),
        why: client.explain(answer.status, answer.error_code.as_deref(), answer.server_message.as_deref()),
    }
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        if let ProgressEvent::Upload(UploadEvent::Progress { bytes_completed, .. }) = event {
            self.0.set_position(*bytes_completed);
        }
    }
}
