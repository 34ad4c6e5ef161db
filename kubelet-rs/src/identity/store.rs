//! Issued certificates on disk, as upstream's `FileStore` keeps them: dated files, and a symlink to the current one.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use component::blocking;
use jiff::Timestamp;

use super::certificate::Certificate;
use super::error::{Error, cannot};
use super::files::{PRIVATE_FILE_MODE, read, write_atomically};

pub(super) struct CertificateStore {
    directory: PathBuf,
    prefix: &'static str,
}

impl CertificateStore {
    pub(super) fn new(directory: &Path, prefix: &'static str) -> Self {
        // The path must be absolute, because it is written into the symlink and the kubeconfig.
        Self {
            directory: std::path::absolute(directory).unwrap_or_else(|_| directory.to_owned()),
            prefix,
        }
    }

    pub(super) fn current_path(&self) -> PathBuf {
        self.path("current")
    }

    /// A damaged file is treated as missing, since both need a new certificate.
    pub(super) async fn current(&self) -> Option<Certificate> {
        let path = self.current_path();
        blocking(move || {
            if !path.exists() {
                return None;
            }
            let loaded = read(&path).and_then(|pem| Certificate::parse(&pem, &pem, &path));
            loaded
                .inspect_err(|error| tracing::warn!("{}", component::Causes(error)))
                .ok()
        })
        .await
    }

    pub(super) async fn save(&self, certificate: &Certificate) -> Result<(), Error> {
        let pem = certificate.pem.clone();
        let dated = self.path(&Timestamp::now().strftime("%Y-%m-%d-%H-%M-%S").to_string());
        let updated = self.path("updated");
        let current = self.current_path();
        blocking(move || {
            write_atomically(&dated, &pem, PRIVATE_FILE_MODE)?;
            // A crash may have left the temporary symlink behind.
            fs::remove_file(&updated).ok();
            symlink(&dated, &updated)
                .and_then(|()| fs::rename(&updated, &current))
                .map_err(cannot("link", &current))
        })
        .await
    }

    fn path(&self, suffix: &str) -> PathBuf {
        self.directory.join(format!("{}-{suffix}.pem", self.prefix))
    }
}
