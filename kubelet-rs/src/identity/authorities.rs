//! The authorities that callers' certificates must come from.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use component::Tasks;
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use tokio::sync::watch::Receiver;

use super::{Error, crypto, keep_loaded, read};
use crate::file_watch::FileWatcher;

/// Follows its file.
pub(crate) struct ClientAuthorities(Receiver<Option<Arc<dyn ClientCertVerifier>>>);

impl ClientAuthorities {
    pub(crate) fn start(
        tasks: &Tasks,
        path: PathBuf,
        watcher: &FileWatcher,
    ) -> Result<Self, Error> {
        keep_loaded(
            tasks,
            "client-authorities",
            watcher,
            &[&path.clone()],
            move || load(&path),
        )
        .map(Self)
    }

    /// Whether the chain is valid for a client, now.
    pub(crate) fn vouch_for(&self, chain: &[CertificateDer<'_>]) -> Result<(), rustls::Error> {
        let verifier = self.0.borrow().clone();
        let (verifier, (leaf, rest)) = verifier
            .zip(chain.split_first())
            .ok_or(rustls::Error::NoCertificatesPresented)?;
        verifier
            .verify_client_cert(leaf, rest, UnixTime::now())
            .map(drop)
    }
}

fn load(path: &Path) -> Result<Arc<dyn ClientCertVerifier>, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&read(path)?).flatten());
    let verifier =
        WebPkiClientVerifier::builder_with_provider(roots.into(), crypto().into()).build();
    verifier.map_err(|error| Error::Certificate {
        path: path.to_owned(),
        cause: error.to_string(),
    })
}
