//! Why an API client cannot be made.

use std::path::PathBuf;

use kube::config::KubeconfigError;

use crate::client_certificate;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the kubeconfig {}", path.display())]
    Kubeconfig {
        path: PathBuf,
        source: KubeconfigError,
    },
    #[error("cannot make an API client")]
    Client(#[from] kube::Error),
    #[error(transparent)]
    ClientCertificate(#[from] client_certificate::Error),
    #[error("the kubeconfig's client certificate or its key is not valid PEM")]
    Pem,
    #[error("cannot use the kubeconfig's certificates")]
    Tls(#[from] rustls::Error),
    #[error("the web proxy's URL must be one of HTTP or HTTPS")]
    ProxyUrl,
}
