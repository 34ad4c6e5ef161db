//! Issued certificates on disk, as upstream keeps them: dated files, and a link to the current one.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::certificate::Certificate;
use super::{Error, cannot, read};

pub(super) struct Store {
    folder: PathBuf,
    prefix: &'static str,
}

impl Store {
    pub(super) fn new(folder: &Path, prefix: &'static str) -> Self {
        // Links and the kubeconfig name these files from elsewhere.
        Self {
            folder: std::path::absolute(folder).unwrap_or_else(|_| folder.to_owned()),
            prefix,
        }
    }

    pub(super) fn current_path(&self) -> PathBuf {
        self.path("current")
    }

    /// A damaged file counts as none, since the remedy is the same: a new certificate.
    pub(super) fn current(&self) -> Option<Certificate> {
        let path = Some(self.current_path()).filter(|path| path.exists())?;
        let loaded = read(&path).and_then(|pem| Certificate::parse(&pem, &pem, &path));
        loaded
            .inspect_err(|error| tracing::warn!("{}", component::Causes(error)))
            .ok()
    }

    pub(super) fn save(&self, certificate: &Certificate) -> Result<(), Error> {
        let dated = self.path(&Timestamp::now().strftime("%Y-%m-%d-%H-%M-%S").to_string());
        write_whole(&dated, &certificate.pem, 0o600)?;
        let (updated, current) = (self.path("updated"), self.current_path());
        // A crash may have left one.
        fs::remove_file(&updated).ok();
        symlink(&dated, &updated)
            .and_then(|()| fs::rename(&updated, &current))
            .map_err(cannot("link", &current))
    }

    fn path(&self, suffix: &str) -> PathBuf {
        self.folder.join(format!("{}-{suffix}.pem", self.prefix))
    }
}

pub(super) fn write_whole(path: &Path, content: &[u8], mode: u32) -> Result<(), Error> {
    crate::whole_file::write(path, content, mode).map_err(cannot("write", path))
}
