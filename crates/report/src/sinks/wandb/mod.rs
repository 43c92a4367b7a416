//! Weights & Biases, spoken to directly: no SDK, no Python.
//!
//! `rows` turns events into what transformers would log. `online` and `offline` carry that to the server or
//! to a file for `wandb sync`. The protocol is that of wandb 0.32.

mod artifact;
mod delivery;
mod history;
mod offline;
mod online;
mod python_json;
mod settings;
mod system;

use std::path::{Path, PathBuf};

pub(crate) use artifact::stage;
pub use delivery::WandbRunPath;
pub(crate) use delivery::{Delivery, InitArgs, LogModel, needs_sync};
pub(crate) use offline::write_offline;
pub(crate) use online::deliver;
pub(crate) use settings::{Mode, WandbSettings};
pub(crate) use system::{HostInfo, sample_system};

/// The client version whose protocol this is. The server and its pages choose their behaviour by it.
const PROTOCOL_VERSION: &str = "0.32.0";

/// What delivery keeps besides the journal. None of it is needed to send a run's history.
pub(crate) const STATE_FOLDER: &str = "wandb-state";

/// `name` begins with a run's id and a dot.
fn state_path(output_dir: &Path, name: String) -> PathBuf {
    output_dir.join(STATE_FOLDER).join(name)
}

/// The shell command that delivers a folder's run.
pub(crate) fn sync_command(output_dir: &Path, args: &InitArgs) -> String {
    let server = match args.base_url.as_str() {
        settings::HOSTED => String::new(),
        url => format!("WANDB_BASE_URL={} ", shell_quote(url)),
    };
    let dir = output_dir.to_string_lossy();
    format!("{server}shardtune sync {}{}", if dir.starts_with('-') { "./" } else { "" }, shell_quote(&dir))
}

fn shell_quote(word: &str) -> String {
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:".contains(c)) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
