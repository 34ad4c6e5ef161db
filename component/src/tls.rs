//! Certificates that Go accepts and webpki does not: X.509 version 1, and a leaf that is itself in the CA bundle.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, DigitallySignedStruct, Error, InconsistentKeys, RootCertStore,
    SignatureScheme,
};
use x509_parser::certificate::X509Certificate;

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but the API client is built on it already"
)]
pub fn crypto_provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub fn parse_certificate<'a>(
    certificate: &'a CertificateDer<'_>,
) -> Result<X509Certificate<'a>, Error> {
    let parsed = x509_parser::parse_x509_certificate(certificate);
    Ok(parsed.map_err(|_| CertificateError::BadEncoding)?.1)
}

/// Pairs a chain with its leaf's private key. Unlike rustls, it accepts a leaf of any X.509 version.
pub fn certified_key(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> Result<CertifiedKey, Error> {
    let key = crypto_provider().key_provider.load_private_key(key)?;
    let leaf = parse_certificate(chain.first().ok_or(Error::NoCertificatesPresented)?)?;
    if key
        .public_key()
        .is_some_and(|public_key| *public_key != *leaf.public_key().raw)
    {
        return Err(InconsistentKeys::KeyMismatch.into());
    }
    Ok(CertifiedKey::new(chain, key))
}

pub fn check_validity_period(
    certificate: &X509Certificate<'_>,
    now: UnixTime,
) -> Result<(), Error> {
    let validity = certificate.validity();
    match now.as_secs().cast_signed() {
        now if now < validity.not_before.timestamp() => Err(CertificateError::NotValidYet.into()),
        now if now > validity.not_after.timestamp() => Err(CertificateError::Expired.into()),
        _ => Ok(()),
    }
}

/// The extended key usage that a certificate needs.
#[derive(Clone, Copy)]
pub enum KeyUsage {
    Client,
    Server,
}

/// Checks the key usage and dates of a leaf that is itself in the CA bundle, and so needs no signature check.
pub fn check_trusted_leaf(
    leaf: &CertificateDer<'_>,
    key_usage: KeyUsage,
    now: UnixTime,
) -> Result<(), Error> {
    let leaf = parse_certificate(leaf)?;
    let usages = leaf
        .extended_key_usage()
        .map_err(|_| CertificateError::BadEncoding)?;
    let is_allowed = usages.is_none_or(|usages| match key_usage {
        KeyUsage::Client => usages.value.any || usages.value.client_auth,
        KeyUsage::Server => usages.value.any || usages.value.server_auth,
    });
    if !is_allowed {
        return Err(CertificateError::InvalidPurpose.into());
    }
    check_validity_period(&leaf, now)
}

/// Verifies the API server against a kubeconfig's CA bundle, which may hold the server's own certificate.
#[derive(Debug)]
pub(crate) struct ServerVerifier {
    trusted: Vec<CertificateDer<'static>>,
    chain_verifier: Arc<WebPkiServerVerifier>,
}

impl ServerVerifier {
    pub(crate) fn new(trusted: Vec<CertificateDer<'static>>) -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        let chain_verifier =
            WebPkiServerVerifier::builder_with_provider(roots.into(), crypto_provider().into())
                .build();
        Ok(Self {
            trusted,
            chain_verifier: chain_verifier.map_err(|error| Error::General(error.to_string()))?,
        })
    }
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self.trusted.iter().any(|trusted| trusted == leaf) {
            return self.chain_verifier.verify_server_cert(
                leaf,
                intermediates,
                name,
                ocsp_response,
                now,
            );
        }
        check_trusted_leaf(leaf, KeyUsage::Server, now)?;
        rustls::client::verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chain_verifier
            .verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chain_verifier
            .verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chain_verifier.supported_verify_schemes()
    }
}
