//! The authorities that callers' certificates must come from.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use component::Tasks;
use component::tls::{self, Purpose};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{CertificateError, RootCertStore};
use tokio::sync::watch::Receiver;
use x509_parser::certificate::X509Certificate;
use x509_parser::oid_registry::{OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA};
use x509_parser::x509::X509Version;

use super::{Error, crypto, keep_loaded, read};
use crate::file_watch::FileWatcher;

/// Follows its file.
pub(crate) struct ClientAuthorities(Receiver<Option<Arc<Authorities>>>);

struct Authorities {
    trusted: Vec<CertificateDer<'static>>,
    verifier: Arc<dyn ClientCertVerifier>,
}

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
        let authorities = self.0.borrow().clone();
        let (authorities, (leaf, rest)) = authorities
            .zip(chain.split_first())
            .ok_or(rustls::Error::NoCertificatesPresented)?;
        let now = UnixTime::now();
        let parsed = tls::parse(leaf)?;
        if authorities.trusted.iter().any(|trusted| trusted == leaf) {
            tls::check_trusted_leaf(leaf, Purpose::Client, now)
        } else if parsed.version() == X509Version::V1 {
            authorities.check_version_1(&parsed, now)
        } else {
            authorities
                .verifier
                .verify_client_cert(leaf, rest, now)
                .map(drop)
        }
    }
}

impl Authorities {
    /// webpki cannot read these, which MicroK8s issues. They have no extensions, so what is left to check is the dates
    /// and the signature. That must be an authority's own, and not that of an intermediate.
    fn check_version_1(
        &self,
        leaf: &X509Certificate<'_>,
        now: UnixTime,
    ) -> Result<(), rustls::Error> {
        tls::check_dates(leaf, now)?;
        let is_by_sha1 = leaf.signature_algorithm.algorithm == OID_PKCS1_SHA1WITHRSA
            || leaf.signature_algorithm.algorithm == OID_SHA1_WITH_RSA;
        let has_signed = |authority: X509Certificate<'_>| {
            (authority.is_ca() || authority.version() == X509Version::V1)
                && authority.subject().as_raw() == leaf.issuer().as_raw()
                && tls::check_dates(&authority, now).is_ok()
                && leaf.verify_signature(Some(authority.public_key())).is_ok()
        };
        if is_by_sha1
            || !leaf.extensions().is_empty()
            || !self.trusted.iter().flat_map(tls::parse).any(has_signed)
        {
            return Err(CertificateError::UnknownIssuer.into());
        }
        Ok(())
    }
}

fn load(path: &Path) -> Result<Arc<Authorities>, Error> {
    let trusted: Vec<_> = CertificateDer::pem_slice_iter(&read(path)?)
        .flatten()
        .collect();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    let verifier =
        WebPkiClientVerifier::builder_with_provider(roots.into(), crypto().into()).build();
    let verifier = verifier.map_err(|error| Error::Certificate {
        path: path.to_owned(),
        cause: error.to_string(),
    })?;
    Ok(Arc::new(Authorities { trusted, verifier }))
}
