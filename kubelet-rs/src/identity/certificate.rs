//! A certificate with its key, and when to renew it.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use jiff::Timestamp;
use prometheus::PullingGauge;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::extensions::GeneralName;

use super::Error;

#[derive(Clone)]
pub(super) struct Certificate {
    /// The chain, then the key.
    pub(super) pem: Vec<u8>,
    pub(super) signer: Arc<CertifiedKey>,
    pub(super) not_before: Timestamp,
    pub(super) not_after: Timestamp,
    /// The host names and addresses that it is valid for.
    pub(super) names: Vec<String>,
}

impl Certificate {
    /// The chain and the key may be the same text. `path` is for messages.
    pub(super) fn parse(chain: &[u8], key: &[u8], path: &Path) -> Result<Self, Error> {
        let pem = if chain == key {
            chain.to_vec()
        } else {
            [chain.trim_ascii_end(), b"\n", key].concat()
        };
        Self::from_pem(pem, chain, key).map_err(|cause| Error::Certificate {
            path: path.to_owned(),
            cause,
        })
    }

    fn from_pem(pem: Vec<u8>, chain: &[u8], key: &[u8]) -> Result<Self, String> {
        let chain: Vec<_> = CertificateDer::pem_slice_iter(chain)
            .collect::<Result<_, _>>()
            .map_err(describe_pem)?;
        let key = PrivateKeyDer::from_pem_slice(key).map_err(describe_pem)?;
        let leaf = chain.first().ok_or("there is no certificate in it")?;
        let (_, leaf) = x509_parser::parse_x509_certificate(leaf).map_err(describe)?;
        let time = |time: x509_parser::time::ASN1Time| {
            Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX)
        };
        let (not_before, not_after) = (
            time(leaf.validity().not_before),
            time(leaf.validity().not_after),
        );
        let alternatives = leaf.subject_alternative_name().map_err(describe)?;
        let names = alternatives
            .iter()
            .flat_map(|names| &names.value.general_names)
            .filter_map(name)
            .collect();
        let signer = component::tls::certified_key(chain, key).map_err(describe)?;
        Ok(Self {
            pem,
            signer: Arc::new(signer),
            not_before,
            not_after,
            names,
        })
    }

    pub(super) fn has_expired(&self) -> bool {
        self.not_after <= Timestamp::now()
    }

    /// From 70% to 90% of its life, so that nodes that joined together do not renew together. The point depends on
    /// the certificate alone, so restarts do not move it.
    pub(super) fn renew_at(&self) -> Timestamp {
        let spread = f64::from(
            self.signer
                .cert
                .first()
                .and_then(|leaf| leaf.last().copied())
                .unwrap_or(0),
        ) / 255.0;
        self.not_before
            + self
                .not_before
                .duration_until(self.not_after)
                .mul_f64(0.7 + 0.2 * spread)
    }
}

/// The library's own message could quote a line of the key.
fn describe_pem(error: pem::Error) -> String {
    describe(match error {
        pem::Error::NoItemsFound => "there is no private key",
        pem::Error::MissingSectionEnd { .. } => "it is cut short",
        _ => "it is not valid PEM",
    })
}

fn describe(error: impl ToString) -> String {
    error.to_string()
}

fn name(name: &GeneralName<'_>) -> Option<String> {
    match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(bytes) => {
            let address = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            address
                .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
                .ok()
                .map(|address| address.to_string())
        }
        _ => None,
    }
}

/// A gauge of the seconds that a certificate has left, which is infinite until there is one.
pub(super) struct TimeToLive(Arc<AtomicI64>);

impl TimeToLive {
    pub(super) fn register(name: &str) -> Self {
        let expiry = Arc::new(AtomicI64::new(0));
        let shared = expiry.clone();
        let left = move || match shared.load(Ordering::Relaxed) {
            0 => f64::INFINITY,
            second => (second - Timestamp::now().as_second()) as f64,
        };
        component::metrics::register(PullingGauge::new(
            name,
            "Seconds until the certificate expires.",
            Box::new(left),
        ));
        Self(expiry)
    }

    pub(super) fn follow(&self, certificate: &Certificate) {
        self.0
            .store(certificate.not_after.as_second(), Ordering::Relaxed);
    }
}
