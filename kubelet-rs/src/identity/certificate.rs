//! A certificate with its key, and when to rotate it.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use jiff::Timestamp;
use prometheus::PullingGauge;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::extensions::GeneralName;

use super::error::{Error, InvalidCertificate};

/// Fractions of a certificate's lifetime.
const MIN_ROTATION_FRACTION: f64 = 0.7;
const MAX_ROTATION_JITTER: f64 = 0.2;

#[derive(Clone)]
pub(super) struct Certificate {
    /// The chain, then the key.
    pub(super) pem: Vec<u8>,
    pub(super) certified_key: Arc<CertifiedKey>,
    pub(super) not_before: Timestamp,
    pub(super) not_after: Timestamp,
    /// The host names and addresses that it is valid for.
    pub(super) names: Vec<String>,
}

impl Certificate {
    /// The chain and the key may be the same PEM bundle. `path` is used only in errors.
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

    fn from_pem(pem: Vec<u8>, chain: &[u8], key: &[u8]) -> Result<Self, InvalidCertificate> {
        let chain: Vec<_> = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>()?;
        let key = PrivateKeyDer::from_pem_slice(key)?;
        let leaf = chain.first().ok_or(InvalidCertificate::NoCertificate)?;
        let (_, leaf) = x509_parser::parse_x509_certificate(leaf)?;
        let time = |time: x509_parser::time::ASN1Time| {
            Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX)
        };
        let not_before = time(leaf.validity().not_before);
        let not_after = time(leaf.validity().not_after);
        let alternative_names = leaf.subject_alternative_name()?;
        let names = alternative_names
            .iter()
            .flat_map(|names| &names.value.general_names)
            .filter_map(dns_name_or_ip)
            .collect();
        let certified_key = component::tls::certified_key(chain, key)?;
        Ok(Self {
            pem,
            certified_key: Arc::new(certified_key),
            not_before,
            not_after,
            names,
        })
    }

    pub(super) fn has_expired(&self) -> bool {
        self.not_after <= Timestamp::now()
    }

    /// When to rotate: at 70% to 90% of the lifetime, as upstream's `nextRotationDeadline`, so that nodes that joined
    /// together do not renew together. The jitter comes from the certificate's last byte, so a restart does not
    /// change it.
    pub(super) fn rotation_deadline(&self) -> Timestamp {
        let last_byte = self
            .certified_key
            .cert
            .first()
            .and_then(|leaf| leaf.last().copied());
        let jitter = f64::from(last_byte.unwrap_or(0)) / f64::from(u8::MAX);
        let lifetime = self.not_before.duration_until(self.not_after);
        self.not_before + lifetime.mul_f64(MIN_ROTATION_FRACTION + MAX_ROTATION_JITTER * jitter)
    }
}

fn dns_name_or_ip(name: &GeneralName<'_>) -> Option<String> {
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

/// A gauge of the seconds that a certificate has left, or infinity while there is no certificate.
pub(super) struct TtlGauge(Arc<AtomicI64>);

impl TtlGauge {
    pub(super) fn register(name: &str) -> Self {
        let expiry = Arc::new(AtomicI64::new(0));
        let shared = expiry.clone();
        let seconds_left = move || match shared.load(Ordering::Relaxed) {
            0 => f64::INFINITY,
            second => (second - Timestamp::now().as_second()) as f64,
        };
        component::metrics::register(PullingGauge::new(
            name,
            "Seconds until the certificate expires.",
            Box::new(seconds_left),
        ));
        Self(expiry)
    }

    pub(super) fn set(&self, certificate: &Certificate) {
        self.0
            .store(certificate.not_after.as_second(), Ordering::Relaxed);
    }
}
