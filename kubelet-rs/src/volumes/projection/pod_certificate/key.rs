//! Generates a pod's private key, and the proofs that the API server wants of its possession.

use p521::ecdsa::signature::hazmat::PrehashSigner;
use p521::elliptic_curve::Generate;
use p521::elliptic_curve::common::getrandom::SysRng;
use ring::rand::SystemRandom;
use ring::signature::{
    Ed25519KeyPair, KeyPair, RSA_PKCS1_SHA256, RSA_PSS_SHA256, RsaEncoding, RsaKeyPair,
};
use rsa::pkcs8::{EncodePrivateKey, EncodePublicKey};
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;
use yasna::models::ObjectIdentifier;
use yasna::{DERWriter, Tag};

use crate::volumes::certificates_api::encode_pem;
use crate::volumes::error::Error;

const SHA256_WITH_RSA: &[u64] = &[1, 2, 840, 113549, 1, 1, 11];
const ECDSA_WITH_SHA256: &[u64] = &[1, 2, 840, 10045, 4, 3, 2];
const ED25519: &[u64] = &[1, 3, 101, 112];

/// An RSA key takes a core for up to some seconds, so a burst of pods must not make all of theirs at once.
static RSA_GENERATIONS: Semaphore = Semaphore::const_new(2);

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Has no `Debug`, so that it cannot reach a log.
pub(super) struct Key {
    /// PKCS #8.
    pub(super) private_pem: String,
    /// A PKCS #10 request with nothing but the public key, which is the proof from 1.36.
    pub(super) stub_request: Vec<u8>,
    /// A `SubjectPublicKeyInfo`. Before 1.36 it is sent with the signature below.
    pub(super) public_key: Vec<u8>,
    pub(super) pod_uid_signature: Vec<u8>,
}

pub(super) async fn generate(key_type: &str, pod_uid: &str) -> Result<Key, Error> {
    let permit = if key_type.starts_with("RSA") {
        RSA_GENERATIONS.acquire().await.ok()
    } else {
        None
    };
    let key_type = key_type.to_owned();
    let pod_uid = pod_uid.to_owned();
    component::blocking(move || {
        let _permit = permit;
        generate_blocking(&key_type, pod_uid.as_bytes()).map_err(|cause| Error::KeyGeneration {
            key_type,
            cause: cause.to_string(),
        })
    })
    .await
}

/// The API server checks the signature of the UID against SHA-256 on every curve, which `ring` cannot sign.
macro_rules! ecdsa_key {
    ($curve:ident, $pod_uid:expr) => {{
        let secret = $curve::SecretKey::try_generate()?;
        let signer = $curve::ecdsa::SigningKey::from(&secret);
        let sign = |message: &[u8]| -> Outcome<Vec<u8>> {
            let signature: $curve::ecdsa::DerSignature =
                signer.sign_prehash(&Sha256::digest(message))?;
            Ok(signature.as_bytes().to_vec())
        };
        let public_key = secret.public_key().to_public_key_der()?.into_vec();
        Ok(Key {
            private_pem: private_pem(secret.to_pkcs8_der()?.as_bytes()),
            stub_request: stub_request(&public_key, ECDSA_WITH_SHA256, sign)?,
            public_key,
            pod_uid_signature: sign($pod_uid)?,
        })
    }};
}

fn generate_blocking(key_type: &str, pod_uid: &[u8]) -> Outcome<Key> {
    match key_type {
        "RSA3072" => rsa_key(3072, pod_uid),
        "RSA4096" => rsa_key(4096, pod_uid),
        "ECDSAP256" => ecdsa_key!(p256, pod_uid),
        "ECDSAP384" => ecdsa_key!(p384, pod_uid),
        "ECDSAP521" => ecdsa_key!(p521, pod_uid),
        "ED25519" => ed25519_key(pod_uid),
        _ => Err("kubelet-rs does not know that keyType".into()),
    }
}

/// `ring` cannot generate RSA keys, but it makes the signatures, in constant time.
fn rsa_key(bits: usize, pod_uid: &[u8]) -> Outcome<Key> {
    let secret = rsa::PrivateKey::new(&mut SysRng, bits)?;
    let pkcs8 = secret.to_pkcs8_der()?;
    let signer = RsaKeyPair::from_pkcs8(pkcs8.as_bytes()).map_err(|error| error.to_string())?;
    let sign = |padding: &'static dyn RsaEncoding, message: &[u8]| -> Outcome<Vec<u8>> {
        let mut signature = vec![0; signer.public().modulus_len()];
        signer
            .sign(padding, &SystemRandom::new(), message, &mut signature)
            .map_err(|_| "signing failed")?;
        Ok(signature)
    };
    let public_key = secret.to_public_key().to_public_key_der()?.into_vec();
    Ok(Key {
        private_pem: private_pem(pkcs8.as_bytes()),
        stub_request: stub_request(&public_key, SHA256_WITH_RSA, |message| {
            sign(&RSA_PKCS1_SHA256, message)
        })?,
        public_key,
        pod_uid_signature: sign(&RSA_PSS_SHA256, pod_uid)?,
    })
}

/// `ring` would write version 2 of PKCS #8, which many programs cannot read.
fn ed25519_key(pod_uid: &[u8]) -> Outcome<Key> {
    let seed = <[u8; 32]>::try_generate()?;
    let signer = Ed25519KeyPair::from_seed_unchecked(&seed).map_err(|error| error.to_string())?;
    let sign = |message: &[u8]| signer.sign(message).as_ref().to_vec();
    let pkcs8 = yasna::construct_der(|writer| {
        writer.write_sequence(|fields| {
            fields.next().write_u8(0);
            write_algorithm(fields.next(), ED25519);
            fields
                .next()
                .write_bytes(&yasna::construct_der(|writer| writer.write_bytes(&seed)));
        });
    });
    let public_key = yasna::construct_der(|writer| {
        writer.write_sequence(|fields| {
            write_algorithm(fields.next(), ED25519);
            write_bits(fields.next(), signer.public_key().as_ref());
        });
    });
    Ok(Key {
        private_pem: private_pem(&pkcs8),
        stub_request: stub_request(&public_key, ED25519, |message| Ok(sign(message)))?,
        public_key,
        pod_uid_signature: sign(pod_uid),
    })
}

fn private_pem(pkcs8: &[u8]) -> String {
    encode_pem("PRIVATE KEY", pkcs8)
}

/// A `CertificationRequest` of RFC 2986. `rcgen` cannot write one for P-521 when it is built on `ring`.
fn stub_request(
    public_key: &[u8],
    algorithm: &[u64],
    sign: impl Fn(&[u8]) -> Outcome<Vec<u8>>,
) -> Outcome<Vec<u8>> {
    // Version 0, an empty subject, the key, and no attributes.
    let info = yasna::construct_der(|writer| {
        writer.write_sequence(|fields| {
            fields.next().write_u8(0);
            fields.next().write_sequence(|_| {});
            fields.next().write_der(public_key);
            fields
                .next()
                .write_tagged_implicit(Tag::context(0), |writer| writer.write_set(|_| {}));
        });
    });
    let signature = sign(&info)?;
    Ok(yasna::construct_der(|writer| {
        writer.write_sequence(|fields| {
            fields.next().write_der(&info);
            write_algorithm(fields.next(), algorithm);
            write_bits(fields.next(), &signature);
        });
    }))
}

fn write_algorithm(writer: DERWriter, algorithm: &[u64]) {
    writer.write_sequence(|fields| {
        fields
            .next()
            .write_oid(&ObjectIdentifier::from_slice(algorithm));
        // Only RSA's identifier has parameters.
        if algorithm == SHA256_WITH_RSA {
            fields.next().write_null();
        }
    });
}

fn write_bits(writer: DERWriter, bytes: &[u8]) {
    writer.write_bitvec_bytes(bytes, bytes.len() * 8);
}

#[cfg(test)]
mod tests {
    use x509_parser::prelude::{FromDer, X509CertificationRequest};

    use super::*;

    /// The API server checks every type in the black-box test, but only the proof of its own release.
    #[tokio::test]
    async fn a_stub_request_is_signed_by_the_key_that_it_holds() {
        for key_type in ["RSA3072", "ECDSAP256", "ECDSAP384", "ED25519"] {
            let key = generate(key_type, "uid").await.unwrap();
            let (_, request) = X509CertificationRequest::from_der(&key.stub_request).unwrap();
            request.verify_signature().unwrap();
            assert_eq!(
                request.certification_request_info.subject_pki.raw,
                key.public_key
            );
        }
    }

    #[tokio::test]
    async fn an_unknown_key_type_is_named() {
        let error = generate("MLDSA65", "uid").await.err().unwrap().to_string();
        assert!(error.contains("MLDSA65"), "{error}");
    }
}
