//! The node's client and serving certificates: TLS bootstrap, rotation and reloading.

mod certificate;
mod client;
mod client_ca;
mod csr;
mod error;
mod files;
mod serving;
mod store;

pub(crate) use component::tls::crypto_provider;

pub(crate) use self::client::{connect, require_kubeconfig};
pub(crate) use self::client_ca::ClientCaBundle;
pub(crate) use self::error::Error;
pub(crate) use self::serving::ServingCertificate;
