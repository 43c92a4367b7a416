//! Who delivers a run. None of this is recorded in the journal.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::{DEFAULT_BASE_URL, FORMER_HOST, WandbSettings, authority};

pub(crate) enum Credential {
    Key(String),
    /// A file with a JWT, which the server exchanges for an access token.
    IdentityToken(PathBuf),
}

/// The team member to whom a service account's run is credited.
pub(crate) struct User {
    pub(crate) name: Option<String>,
    pub(crate) email: Option<String>,
}

impl WandbSettings {
    pub(crate) fn user(&self) -> Result<User> {
        let text = |name: &str| {
            let text = self.get(name).map(str::trim).filter(|text| !text.is_empty());
            let is_plain = text.is_none_or(|text| !text.contains(char::is_control));
            ensure!(
                is_plain,
                "{name} has a control character, which a header cannot hold: give one line of text"
            );
            Ok(text.map(String::from))
        };
        // The settings files call it `email`.
        Ok(User { name: text("WANDB_USERNAME")?, email: text("WANDB_USER_EMAIL")?.or(text("WANDB_EMAIL")?) })
    }

    pub(crate) fn credential(&self, base_url: &str) -> Result<Credential> {
        match (self.var("WANDB_API_KEY"), self.get("WANDB_IDENTITY_TOKEN_FILE")) {
            (Some(_), Some(_)) => {
                bail!("both WANDB_API_KEY and WANDB_IDENTITY_TOKEN_FILE are set: unset one")
            }
            (Some(key), None) => return Ok(Credential::Key(key.trim().into())),
            (None, Some(path)) => return Ok(Credential::IdentityToken(path.into())),
            (None, None) => {}
        }
        let host = authority(base_url);
        let missing = || {
            format!(
                "no API key for {host}: set WANDB_API_KEY, or add the key to ~/.netrc as `wandb login` does"
            )
        };
        let in_home =
            || [".netrc", "_netrc"].into_iter().filter_map(|name| self.home(name)).find(|path| path.exists());
        let path = self.var("NETRC").map(PathBuf::from).or_else(in_home).with_context(missing)?;
        let text =
            fs::read(&path).with_context(|| format!("{}; cannot read {}", missing(), path.display()))?;
        // The parser's own message would quote the file, and so perhaps a password.
        let netrc: netrc::Netrc = String::from_utf8_lossy(&text)
            .trim_start_matches('\u{feff}')
            .parse()
            .map_err(|_| anyhow!("{}; {} is not a well-formed netrc file", missing(), path.display()))?;
        let entry = netrc
            .hosts
            .get(host)
            .or_else(|| netrc.hosts.get(FORMER_HOST).filter(|_| base_url == DEFAULT_BASE_URL));
        let key = entry.map(|entry| entry.password.clone()).filter(|key| !key.is_empty());
        key.map(Credential::Key).with_context(missing)
    }
}
