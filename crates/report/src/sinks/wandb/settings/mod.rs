//! W&B's settings, from the environment variables and files where its own client looks.

pub(super) mod credentials;
pub(super) mod sweep;

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::Url;

pub(super) const DEFAULT_BASE_URL: &str = "https://api.forge.coreweave.com";
const FORMER_HOST: &str = "api.wandb.ai";
const CREDENTIAL_SETTINGS: [&str; 6] = [
    "WANDB_BASE_URL",
    "WANDB_IDENTITY_TOKEN_FILE",
    "WANDB_INSECURE_DISABLE_SSL",
    "WANDB_USERNAME",
    "WANDB_USER_EMAIL",
    "WANDB_EMAIL",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Online,
    Offline,
    Disabled,
}

/// This is not `Debug`, because it holds the API key.
#[derive(Clone)]
pub(crate) struct WandbSettings {
    env: HashMap<String, String>,
    /// The values in the settings files, under the names of their variables.
    files: HashMap<String, String>,
}

impl WandbSettings {
    pub(crate) fn load() -> Result<Self> {
        Self::new(std::env::vars_os())
    }

    /// Variables that are not UTF-8 count as unset.
    pub(crate) fn new(env: impl IntoIterator<Item = (OsString, OsString)>) -> Result<Self> {
        let to_utf8 =
            |(key, value): (OsString, OsString)| key.into_string().ok().zip(value.into_string().ok());
        Self::read(env.into_iter().filter_map(to_utf8).collect(), None)
    }

    /// Reloads the settings, so that a local settings file inside `folder` cannot set [`CREDENTIAL_SETTINGS`].
    ///
    /// The folder may have come from someone else.
    pub(crate) fn with_untrusted_dir(&self, folder: &Path) -> Result<Self> {
        Self::read(self.env.clone(), folder.canonicalize().ok())
    }

    fn read(env: HashMap<String, String>, untrusted_dir: Option<PathBuf>) -> Result<Self> {
        let mut settings = Self { env, files: HashMap::new() };
        let local = settings.wandb_dir();
        let root = Path::new(settings.var("WANDB_DIR").unwrap_or(".")).canonicalize();
        let is_untrusted =
            untrusted_dir.zip(root.ok()).is_some_and(|(folder, root)| root.starts_with(folder));
        let global =
            settings.var("WANDB_CONFIG_DIR").map(PathBuf::from).or_else(|| settings.home(".config/wandb"));
        for (dir, is_untrusted) in global.map(|dir| (dir, false)).into_iter().chain([(local, is_untrusted)]) {
            let path = dir.join("settings");
            let file = match ini::Ini::load_from_file_noescape(&path) {
                Ok(file) => file,
                Err(ini::Error::Io(error))
                    if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
                {
                    continue;
                }
                Err(error) => bail!("cannot read W&B's settings in {}: {error}", path.display()),
            };
            for (key, value) in file.section(Some("default")).into_iter().flatten() {
                let name = format!("WANDB_{}", key.to_uppercase());
                let is_ignored = is_untrusted && CREDENTIAL_SETTINGS.contains(&name.as_str());
                if !value.is_empty() && !is_ignored {
                    settings.files.insert(name, value.into());
                }
            }
        }
        Ok(settings)
    }

    /// Looks in the environment only. An empty variable counts as unset.
    pub(crate) fn var(&self, name: &str) -> Option<&str> {
        self.env.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Looks in the environment, and then in the settings files.
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.var(name).or_else(|| self.files.get(name).map(String::as_str))
    }

    pub(super) fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| {
            ["true", "t", "1", "yes", "y", "on"].contains(&value.to_lowercase().as_str())
        })
    }

    fn home(&self, path: &str) -> Option<PathBuf> {
        self.var("HOME").map(|home| PathBuf::from(home).join(path))
    }

    /// The folder of the offline runs and the local settings file.
    pub(super) fn wandb_dir(&self) -> PathBuf {
        let root = PathBuf::from(self.var("WANDB_DIR").unwrap_or_default());
        root.join(if root.join(".wandb").is_dir() { ".wandb" } else { "wandb" })
    }

    pub(super) fn auto_resume_file(&self) -> PathBuf {
        self.wandb_dir().join("wandb-resume.json")
    }

    pub(crate) fn mode(&self) -> Result<Mode> {
        Ok(match self.get("WANDB_MODE").unwrap_or("online") {
            "online" | "run" => Mode::Online,
            "offline" | "dryrun" => Mode::Offline,
            "disabled" => Mode::Disabled,
            "shared" => {
                bail!("WANDB_MODE=shared is not supported: one process reports for all ranks, so use online")
            }
            other => bail!("WANDB_MODE={other} is not known: use online, offline or disabled"),
        })
    }

    pub(super) fn base_url(&self) -> Result<String> {
        let url = self.get("WANDB_BASE_URL").unwrap_or(DEFAULT_BASE_URL).trim().trim_end_matches('/');
        ensure!(!url.contains('@'), "WANDB_BASE_URL must hold no password: use WANDB_API_KEY or netrc");
        let uri = Url::parse(url).ok().filter(|uri| matches!(uri.scheme(), "http" | "https"));
        let uri = uri
            .with_context(|| format!("WANDB_BASE_URL={url} is not an address such as {DEFAULT_BASE_URL}"))?;
        if url == "https://forge.coreweave.com/api/wandb" {
            return Ok(DEFAULT_BASE_URL.into());
        }
        ensure!(uri.scheme() == "https" || !is_hosted(url), "WANDB_BASE_URL={url} is not secure: use https");
        Ok(url.into())
    }

    /// The base of the links that people open.
    pub(super) fn app_url(&self, base_url: &str) -> String {
        match self.get("WANDB_APP_URL") {
            Some(url) => url.trim_end_matches('/').into(),
            None if is_hosted(base_url) => "https://forge.coreweave.com/wandb".into(),
            None => base_url.replacen("://api.", "://app.", 1),
        }
    }

    /// The limit on one GraphQL request.
    pub(super) fn http_timeout(&self) -> Result<Duration> {
        Ok(self.seconds("WANDB_HTTP_TIMEOUT")?.unwrap_or(Duration::from_secs(30)))
    }

    /// The limit on the whole wait after training, even while there is progress.
    pub(crate) fn finish_timeout(&self) -> Result<Option<Duration>> {
        self.seconds("WANDB_FINISH_TIMEOUT")
    }

    fn seconds(&self, name: &str) -> Result<Option<Duration>> {
        let Some(text) = self.get(name) else { return Ok(None) };
        let seconds = text.trim().parse().ok().filter(|seconds| (0.0..1e9).contains(seconds));
        let time = Duration::from_secs_f64(
            seconds.with_context(|| format!("{name}={text} is not a number of seconds"))?,
        );
        Ok(Some(time).filter(|time| !time.is_zero()))
    }
}

/// The host, with its port.
fn authority(url: &str) -> &str {
    url.split('/').nth(2).unwrap_or_default()
}

fn is_hosted(url: &str) -> bool {
    [authority(DEFAULT_BASE_URL), FORMER_HOST].contains(&authority(url))
}

pub(super) fn is_same_server(a: &str, b: &str) -> bool {
    a == b || is_hosted(a) && is_hosted(b)
}
