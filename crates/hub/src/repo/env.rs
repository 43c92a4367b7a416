//! The environment variables of `huggingface_hub`, with its defaults.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

/// `HF_HOME`, or its default `~/.cache/huggingface`.
pub fn hf_home() -> PathBuf {
    path_var("HF_HOME").unwrap_or_else(|| {
        path_var("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache")).join("huggingface")
    })
}

/// This does not implement `Debug`, since it holds the token.
#[derive(Clone)]
pub(crate) struct HubEnv {
    pub cache: PathBuf,
    pub endpoint: String,
    pub token: Option<String>,
    /// The variable that forbids all requests, if one does.
    pub offline_variable: Option<&'static str>,
    /// How long the Hub may stay silent.
    pub timeout: Duration,
}

impl HubEnv {
    pub(crate) fn from_env() -> Result<Self> {
        let saved_token = || {
            std::fs::read_to_string(path_var("HF_TOKEN_PATH").unwrap_or_else(|| hf_home().join("token"))).ok()
        };
        let token = var("HF_TOKEN").or_else(|| var("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let seconds = var("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or_else(|| "30".to_owned());
        let seconds: u32 = seconds.trim().parse().with_context(|| {
            format!("HF_HUB_DOWNLOAD_TIMEOUT is {seconds:?}; give it a whole number of seconds")
        })?;
        Ok(Self {
            cache: path_var("HF_HUB_CACHE")
                .or_else(|| path_var("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or_else(|| hf_home().join("hub")),
            endpoint: var("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned()),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline_variable: ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| is_on(name)),
            timeout: Duration::from_secs(seconds.max(1).into()),
        })
    }
}

fn var(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    var(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// A path from the environment. A leading `~` is expanded, since `.env` files leave it unexpanded.
fn path_var(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    Some(path.strip_prefix("~").map(|rest| user_home().join(rest)).unwrap_or(path))
}

fn user_home() -> PathBuf {
    env::home_dir().unwrap_or_default()
}
