//! The files of a folder or of a Hub repository. Only listed names are fetched, so a card cannot reach outside.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hub::DatasetRepo;
use walkdir::WalkDir;

use super::RunFiles;
use super::file_kind::FileKind;

pub(super) struct FileTree {
    root: PathBuf,
    repo: Option<DatasetRepo>,
    /// Sorted, with `/` between folders.
    names: Vec<String>,
    /// Links to outside folders, which were not followed.
    pub(super) skipped_links: Vec<String>,
}

impl FileTree {
    /// Hidden folders, such as `.git`, are not listed.
    pub(super) fn open(root: &Path, run_files: &mut RunFiles) -> Result<Self> {
        let mut tree = Self { root: root.into(), repo: None, names: Vec::new(), skipped_links: Vec::new() };
        if root.is_dir() {
            tree.list(run_files, false)?;
            return Ok(tree);
        }
        let name = root.to_string_lossy();
        let is_file_name =
            matches!(FileKind::of(&name), FileKind::Rows(_) | FileKind::Zip) && !name.ends_with(".xml");
        let is_local = name.starts_with(['/', '.', '~']) || is_file_name;
        ensure!(!is_local, "there is no such file or folder");
        let repo = DatasetRepo::open(&name, None)?;
        Ok(Self { names: repo.files().to_vec(), repo: Some(repo), ..tree })
    }

    pub(super) fn enter_hidden_folders(&mut self, run_files: &mut RunFiles) -> Result<()> {
        if self.repo.is_some() { Ok(()) } else { self.list(run_files, true) }
    }

    fn list(&mut self, run_files: &mut RunFiles, with_hidden: bool) -> Result<()> {
        let (root, mut names, mut skipped_links) = (&self.root, Vec::new(), Vec::new());
        let is_listed = |entry: &walkdir::DirEntry| {
            let is_hidden_folder = entry.file_type().is_dir() && is_hidden(entry.path());
            (with_hidden || !is_hidden_folder) && !run_files.holds(entry.path(), entry.depth())
        };
        let mut walk = WalkDir::new(root).min_depth(1).follow_links(true).into_iter().filter_entry(is_listed);
        while let Some(entry) = walk.next() {
            let entry = match entry {
                Err(error) if is_hidden_broken_link(&error) => continue,
                entry => entry?,
            };
            let name = entry.path().strip_prefix(root)?.to_string_lossy().into_owned();
            if entry.file_type().is_file() {
                names.push(name);
            } else if entry.file_type().is_dir()
                && entry.path_is_symlink()
                && hub::leads_outside(entry.path(), root)?.is_some()
            {
                walk.skip_current_dir();
                skipped_links.push(name);
            }
        }
        names.sort();
        (self.names, self.skipped_links) = (names, skipped_links);
        Ok(())
    }

    pub(super) fn names(&self) -> &[String] {
        &self.names
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.names.binary_search_by(|listed| listed.as_str().cmp(name)).is_ok()
    }

    /// Returns the name by which the user knows the file `name`.
    pub(super) fn full_name(&self, name: &str) -> String {
        self.root.join(name).display().to_string()
    }

    pub(super) fn fetch(&self, name: &str) -> Result<PathBuf> {
        ensure!(self.has(name), "{name} is missing");
        if let Some(repo) = &self.repo {
            return repo.fetch(name);
        }
        let path = self.root.join(name);
        // The folder may be untrusted, and a link in it could get a private file trained into the model.
        if let Some(target) = hub::leads_outside(&path, &self.root)? {
            bail!(
                "{name} is a link to {}, outside the data set's folder; if that is meant, copy the file in, or give \
                 --dataset_name the file itself",
                target.display()
            );
        }
        Ok(path)
    }

    /// Reads a file that describes the data, up to a size limit.
    pub(super) fn text(&self, name: &str) -> Result<String> {
        /// The largest published cards have a few megabytes.
        const MAX_BYTES: u64 = 64 << 20;
        let (path, mut bytes) = (self.fetch(name)?, Vec::new());
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes));
        read.with_context(|| format!("cannot read {name}"))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Finds a loading script by its content. Its name is no guide, since data sets get renamed.
    pub(super) fn loading_script(&self) -> Option<&str> {
        let has_builder = |name: &&String| {
            let is_builder =
                |code: String| ["BasedBuilder", "DatasetBuilder"].iter().any(|class| code.contains(class));
            self.text(name).is_ok_and(is_builder)
        };
        let mut scripts = self.names.iter().filter(|name| name.ends_with(".py") && !name.contains('/'));
        scripts.find(has_builder).map(String::as_str)
    }

    pub(super) fn remember_revision(&self) {
        self.repo.iter().for_each(DatasetRepo::remember_revision);
    }
}

/// Emacs locks a file that is being edited with such a link. Any other broken link may stand for missing data.
fn is_hidden_broken_link(error: &walkdir::Error) -> bool {
    error.path().is_some_and(|path| is_hidden(path) && path.is_symlink() && !path.exists())
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}
