//! Why a certificate cannot be loaded, requested or stored.

use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rustls::pki_types::pem;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot {action} {}", path.display())]
    File {
        action: &'static str,
        path: PathBuf,
        source: io::Error,
    },
    #[error("cannot use the certificate of {}: {cause}", path.display())]
    Certificate {
        path: PathBuf,
        cause: InvalidCertificate,
    },
    #[error(transparent)]
    Kubeconfig(#[from] component::connection::Error),
    #[error(
        "the client certificate expired at {0}, and there is no bootstrap kubeconfig to ask for a new one with"
    )]
    Expired(Timestamp),
    #[error("cannot make a key or a certificate")]
    Generate(#[from] rcgen::Error),
    #[error("cannot create a certificate signing request")]
    CreateCsr(#[source] kube::Error),
    #[error("the certificate signing request {name} {outcome}")]
    NotIssued { name: String, outcome: CsrFailure },
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum InvalidCertificate {
    #[error("there is no certificate in it")]
    NoCertificate,
    #[error("there is no private key")]
    NoPrivateKey,
    #[error("it is cut short")]
    TruncatedPem,
    #[error("it is not valid PEM")]
    InvalidPem,
    #[error(transparent)]
    Der(#[from] x509_parser::nom::Err<x509_parser::error::X509Error>),
    #[error(transparent)]
    Extension(#[from] x509_parser::error::X509Error),
    #[error(transparent)]
    Key(#[from] rustls::Error),
    #[error(transparent)]
    CaBundle(#[from] rustls::server::VerifierBuilderError),
}

/// Drops the library's message, which could quote a line of the private key.
impl From<pem::Error> for InvalidCertificate {
    fn from(error: pem::Error) -> Self {
        match error {
            pem::Error::NoItemsFound => Self::NoPrivateKey,
            pem::Error::MissingSectionEnd { .. } => Self::TruncatedPem,
            _ => Self::InvalidPem,
        }
    }
}

/// Why a CertificateSigningRequest gave no certificate.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CsrFailure {
    #[error("was not approved in time")]
    Timeout,
    #[error("was deleted")]
    Deleted,
    #[error("ended as Denied: {message}")]
    Denied { message: String },
    #[error("ended as Failed: {message}")]
    Failed { message: String },
}

pub(super) fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::File {
        action,
        path: path.to_owned(),
        source,
    }
}
