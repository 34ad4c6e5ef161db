//! The CAs of `clientCAFile`, which verify the certificates of the HTTPS server's clients.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use component::Tasks;
use component::tls::{self, KeyUsage, crypto_provider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{CertificateError, RootCertStore};
use tokio::sync::watch::Receiver;
use x509_parser::certificate::X509Certificate;
use x509_parser::oid_registry::{OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA};
use x509_parser::x509::X509Version;

use super::error::Error;
use super::files::{load_and_watch, read};
use crate::file_watch::FileWatcher;

/// Reloaded whenever the file changes.
pub(crate) struct ClientCaBundle(Receiver<Option<Arc<LoadedBundle>>>);

struct LoadedBundle {
    trusted: Vec<CertificateDer<'static>>,
    verifier: Arc<dyn ClientCertVerifier>,
}

impl ClientCaBundle {
    pub(crate) fn start(
        tasks: &Tasks,
        path: PathBuf,
        watcher: &FileWatcher,
    ) -> Result<Self, Error> {
        load_and_watch(
            tasks,
            "client-authorities",
            watcher,
            &[&path.clone()],
            move || load(&path),
        )
        .map(Self)
    }

    /// Fails if [`Self::start`] would. Blocks.
    pub(crate) fn try_load(path: &Path) -> Result<(), Error> {
        load(path).map(drop)
    }

    /// Verifies that the chain is valid for client authentication at this time.
    pub(crate) fn verify(&self, chain: &[CertificateDer<'_>]) -> Result<(), rustls::Error> {
        let bundle = self.0.borrow().clone();
        let (bundle, (leaf, intermediates)) = bundle
            .zip(chain.split_first())
            .ok_or(rustls::Error::NoCertificatesPresented)?;
        let now = UnixTime::now();
        let parsed = tls::parse_certificate(leaf)?;
        if bundle.trusted.iter().any(|trusted| trusted == leaf) {
            tls::check_trusted_leaf(leaf, KeyUsage::Client, now)
        } else if parsed.version() == X509Version::V1 {
            bundle.verify_v1(&parsed, now)
        } else {
            bundle
                .verifier
                .verify_client_cert(leaf, intermediates, now)?;
            Ok(())
        }
    }
}

impl LoadedBundle {
    /// Verifies an X.509 v1 certificate, which MicroK8s issues and webpki cannot parse. It has no extensions, so only
    /// its dates and signature are checked. It must be signed by a CA of the bundle, not by an intermediate.
    fn verify_v1(&self, leaf: &X509Certificate<'_>, now: UnixTime) -> Result<(), rustls::Error> {
        tls::check_validity_period(leaf, now)?;
        let uses_sha1 = leaf.signature_algorithm.algorithm == OID_PKCS1_SHA1WITHRSA
            || leaf.signature_algorithm.algorithm == OID_SHA1_WITH_RSA;
        let is_issuer = |ca: X509Certificate<'_>| {
            (ca.is_ca() || ca.version() == X509Version::V1)
                && ca.subject().as_raw() == leaf.issuer().as_raw()
                && tls::check_validity_period(&ca, now).is_ok()
                && leaf.verify_signature(Some(ca.public_key())).is_ok()
        };
        if uses_sha1
            || !leaf.extensions().is_empty()
            || !self
                .trusted
                .iter()
                .flat_map(tls::parse_certificate)
                .any(is_issuer)
        {
            return Err(CertificateError::UnknownIssuer.into());
        }
        Ok(())
    }
}

fn load(path: &Path) -> Result<Arc<LoadedBundle>, Error> {
    let trusted: Vec<_> = CertificateDer::pem_slice_iter(&read(path)?)
        .flatten()
        .collect();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    let verifier =
        WebPkiClientVerifier::builder_with_provider(roots.into(), crypto_provider().into()).build();
    let verifier = verifier.map_err(|error| Error::Certificate {
        path: path.to_owned(),
        cause: error.into(),
    })?;
    Ok(Arc::new(LoadedBundle { trusted, verifier }))
}
