//! Why a server cannot start.

use std::net::SocketAddr;

use crate::identity;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot listen on {address}")]
    Listen {
        address: SocketAddr,
        source: std::io::Error,
    },
    #[error(transparent)]
    Identity(#[from] identity::Error),
    #[error(
        "tlsCipherSuites names no suite that is offered; those are ECDHE with AES-GCM or ChaCha20, and TLS 1.3's"
    )]
    NoCipherSuite,
    #[error("tlsCurvePreferences names no curve that is offered; those are 23, 24 and 29")]
    NoCurve,
    #[error("cannot set up TLS")]
    Tls(#[from] rustls::Error),
}
