//! The HTTPS port's TLS settings.

use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{
    SupportedKxGroup, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme,
    SupportedCipherSuite, version,
};
use tokio_rustls::TlsAcceptor;

use super::error::Error;
use crate::config::{Config, TlsVersion};
use crate::identity::{ServingCertificate, crypto_provider};

pub(super) fn acceptor(
    config: &Config,
    certificate: ServingCertificate,
) -> Result<TlsAcceptor, Error> {
    let mut provider = crypto_provider();
    let (suites, missing) = cipher_suites(&config.tls_cipher_suites, provider.cipher_suites)?;
    if !missing.is_empty() {
        tracing::warn!(?missing, "some of tlsCipherSuites are not offered");
    }
    provider.cipher_suites = suites;
    let (curves, missing) = curves(&config.tls_curve_preferences, provider.kx_groups)?;
    if !missing.is_empty() {
        tracing::warn!(?missing, "some of tlsCurvePreferences are not offered");
    }
    provider.kx_groups = curves;
    let verifier = KeyPossessionVerifier {
        algorithms: provider.signature_verification_algorithms,
        requests_certificate: config.client_ca_file.is_some(),
    };
    let versions: &[_] = match config.tls_min_version {
        Some(TlsVersion::Tls13) => &[&version::TLS13],
        Some(TlsVersion::Tls12) | None => &[&version::TLS13, &version::TLS12],
    };
    let mut server = ServerConfig::builder_with_provider(provider.into())
        .with_protocol_versions(versions)?
        .with_client_cert_verifier(Arc::new(verifier))
        .with_cert_resolver(Arc::new(certificate));
    server.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(server).into())
}

/// As in Go, the list restricts only the TLS 1.2 suites. Also returns the names that are not offered.
pub(super) fn cipher_suites(
    names: &[String],
    mut suites: Vec<SupportedCipherSuite>,
) -> Result<(Vec<SupportedCipherSuite>, Vec<&String>), Error> {
    if names.is_empty() {
        return Ok((suites, Vec::new()));
    }
    let is_named = |suite: &SupportedCipherSuite, name: &str| {
        let iana_name = suite
            .suite()
            .as_str()
            .unwrap_or_default()
            .replace("TLS13_", "TLS_");
        // Go also accepts the names of the ChaCha20 suites without the hash suffix.
        iana_name == name || name.ends_with("POLY1305") && iana_name == format!("{name}_SHA256")
    };
    let missing: Vec<_> = names
        .iter()
        .filter(|name| !suites.iter().any(|suite| is_named(suite, name)))
        .collect();
    if missing.len() == names.len() {
        return Err(Error::NoCipherSuite);
    }
    suites
        .retain(|suite| suite.tls13().is_some() || names.iter().any(|name| is_named(suite, name)));
    Ok((suites, missing))
}

type Curve = &'static dyn SupportedKxGroup;

/// As in Go, the list restricts the curves, and its order means nothing. Also returns the IDs that are not offered.
pub(super) fn curves(ids: &[u16], mut curves: Vec<Curve>) -> Result<(Vec<Curve>, Vec<u16>), Error> {
    let id_of = |curve: &Curve| u16::from(curve.name());
    curves.retain(|curve| ids.is_empty() || ids.contains(&id_of(curve)));
    if curves.is_empty() {
        return Err(Error::NoCurve);
    }
    let is_missing = |id: &u16| !curves.iter().any(|curve| id_of(curve) == *id);
    let missing = ids.iter().copied().filter(is_missing).collect();
    Ok((curves, missing))
}

/// Verifies only that the client holds its certificate's key. The chain is verified for each request instead, so that a
/// certificate stops working when it expires, and a client with a bad one gets a 401 or can use a token.
/// It extracts the public key itself, because rustls cannot parse X.509 v1 certificates.
#[derive(Debug)]
struct KeyPossessionVerifier {
    algorithms: WebPkiSupportedAlgorithms,
    requests_certificate: bool,
}

type Verified<T> = Result<T, rustls::Error>;

impl ClientCertVerifier for KeyPossessionVerifier {
    fn offer_client_auth(&self) -> bool {
        self.requests_certificate
    }

    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Verified<ClientCertVerified> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        // In TLS 1.2 a signature scheme does not name the curve, so try every algorithm of the scheme.
        let leaf = component::tls::parse_certificate(certificate)?;
        let key = &leaf.public_key().subject_public_key.data;
        let of_scheme = self
            .algorithms
            .mapping
            .iter()
            .filter(|(scheme, _)| *scheme == signature.scheme);
        let mut algorithms = of_scheme.flat_map(|(_, algorithms)| algorithms.iter());
        if !algorithms.any(|algorithm| {
            algorithm
                .verify_signature(key, message, signature.signature())
                .is_ok()
        }) {
            return Err(CertificateError::BadSignature.into());
        }
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        let leaf = component::tls::parse_certificate(certificate)?;
        verify_tls13_signature_with_raw_key(
            message,
            &leaf.public_key().raw.into(),
            signature,
            &self.algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_curve_that_is_not_offered_is_an_error_only_if_it_leaves_none() {
        let post_quantum = 4588;
        let choose = |ids| curves(ids, crypto_provider().kx_groups);
        let ids = [post_quantum, 23];
        let (chosen, missing) = choose(&ids[..]).unwrap();
        assert_eq!((chosen.len(), missing), (1, vec![post_quantum]));
        assert!(matches!(choose(&ids[..1]), Err(Error::NoCurve)));
    }
}
