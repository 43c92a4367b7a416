//! The loopback Hub, with an empty cache and the settings that lead to both.

use std::ops::Deref;
use std::time::Duration;

use tempfile::TempDir;

use super::server::Server;
pub(super) use super::server::{NAME, TOKEN};
use crate::repo::HubEnv;

pub(super) struct FakeHub {
    server: Server,
    pub cache: TempDir,
}

impl FakeHub {
    pub(super) fn with(files: &[(&str, &str)]) -> Self {
        let files = files.iter().map(|&(name, text)| (name.into(), text.into())).collect();
        Self { server: Server::start(files), cache: TempDir::new().unwrap() }
    }

    pub(super) fn env(&self) -> HubEnv {
        HubEnv {
            cache: self.cache.path().to_owned(),
            endpoint: self.endpoint.clone(),
            token: None,
            offline_variable: None,
            timeout: Duration::from_secs(30),
        }
    }

    pub(super) fn offline(&self) -> HubEnv {
        HubEnv { offline_variable: Some("HF_HUB_OFFLINE"), ..self.env() }
    }
}

impl Deref for FakeHub {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}
