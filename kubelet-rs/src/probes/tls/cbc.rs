//! The four suites of TLS 1.2 with AES-CBC and SHA-1 that Go offers (RFC 5246, 6.2.3.2).
//!
//! rustls omits them because of timing attacks on their padding, which apply here too. That adds no risk: such an
//! attacker must be on the path, and could simply impersonate the server, since probes do not verify certificates.

use aes::cipher::block_padding::NoPadding;
use aes::cipher::{BlockModeDecrypt, BlockModeEncrypt, KeyIvInit};
use aes::{Aes128, Aes256};
use ring::hmac;
use ring::rand::SystemRandom;
use rustls::crypto::CipherSuiteCommon;
use rustls::crypto::cipher::{
    AeadKey, InboundOpaqueMessage, InboundPlainMessage, KeyBlockShape, MessageDecrypter,
    MessageEncrypter, OutboundOpaqueMessage, OutboundPlainMessage, PrefixedPayload,
    Tls12AeadAlgorithm, UnsupportedOperationError, make_tls12_aad,
};
use rustls::crypto::ring::cipher_suite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256;
use rustls::{
    CipherSuite, ConnectionTrafficSecrets, Error, SignatureScheme, SupportedCipherSuite,
    Tls12CipherSuite,
};

use super::{ECDSA_SCHEMES, RSA_SCHEMES};

const BLOCK_BYTES: usize = 16;
const MAC_BYTES: usize = 20;
const AES_128: Cbc = Cbc { key_bytes: 16 };
const AES_256: Cbc = Cbc { key_bytes: 32 };

pub(super) static SUITES: [Tls12CipherSuite; 4] = [
    suite(
        CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA,
        ECDSA_SCHEMES,
        &AES_128,
    ),
    suite(
        CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA,
        RSA_SCHEMES,
        &AES_128,
    ),
    suite(
        CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA,
        ECDSA_SCHEMES,
        &AES_256,
    ),
    suite(
        CipherSuite::TLS_ECDHE_RSA_WITH_AES_256_CBC_SHA,
        RSA_SCHEMES,
        &AES_256,
    ),
];

/// Copies the handshake parameters of a built-in suite with ECDHE and SHA-256, and replaces the cipher.
const fn suite(
    name: CipherSuite,
    sign: &'static [SignatureScheme],
    cipher: &'static Cbc,
) -> Tls12CipherSuite {
    let SupportedCipherSuite::Tls12(template) = TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256 else {
        panic!("the template is a suite of TLS 1.2")
    };
    Tls12CipherSuite {
        common: CipherSuiteCommon {
            suite: name,
            ..template.common
        },
        sign,
        aead_alg: cipher,
        ..*template
    }
}

struct Cbc {
    key_bytes: usize,
}

/// These suites derive two MAC keys and then two AES keys. rustls passes the MAC keys as its "keys", and the AES keys
/// as its "IVs".
impl Tls12AeadAlgorithm for Cbc {
    fn key_block_shape(&self) -> KeyBlockShape {
        KeyBlockShape {
            enc_key_len: MAC_BYTES,
            fixed_iv_len: self.key_bytes,
            explicit_nonce_len: 0,
        }
    }

    fn encrypter(&self, mac_key: AeadKey, aes_key: &[u8], _: &[u8]) -> Box<dyn MessageEncrypter> {
        Box::new(RecordKeys::new(&mac_key, aes_key))
    }

    fn decrypter(&self, mac_key: AeadKey, aes_key: &[u8]) -> Box<dyn MessageDecrypter> {
        Box::new(RecordKeys::new(&mac_key, aes_key))
    }

    fn extract_keys(
        &self,
        _: AeadKey,
        _: &[u8],
        _: &[u8],
    ) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        Err(UnsupportedOperationError)
    }
}

struct RecordKeys {
    mac: hmac::Key,
    aes: Vec<u8>,
}

impl RecordKeys {
    fn new(mac_key: &AeadKey, aes_key: &[u8]) -> Self {
        Self {
            mac: hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, mac_key.as_ref()),
            aes: aes_key.to_vec(),
        }
    }

    fn encrypt_blocks(&self, iv: &[u8], blocks: &mut [u8]) -> Option<()> {
        fn with_mode<Mode: KeyIvInit + BlockModeEncrypt>(
            key: &[u8],
            iv: &[u8],
            blocks: &mut [u8],
        ) -> Option<()> {
            let length = blocks.len();
            Mode::new_from_slices(key, iv)
                .ok()?
                .encrypt_padded::<NoPadding>(blocks, length)
                .ok()?;
            Some(())
        }
        if self.aes.len() == AES_128.key_bytes {
            with_mode::<cbc::Encryptor<Aes128>>(&self.aes, iv, blocks)
        } else {
            with_mode::<cbc::Encryptor<Aes256>>(&self.aes, iv, blocks)
        }
    }

    fn decrypt_blocks(&self, iv: &[u8], blocks: &mut [u8]) -> Option<()> {
        fn with_mode<Mode: KeyIvInit + BlockModeDecrypt>(
            key: &[u8],
            iv: &[u8],
            blocks: &mut [u8],
        ) -> Option<()> {
            Mode::new_from_slices(key, iv)
                .ok()?
                .decrypt_padded::<NoPadding>(blocks)
                .ok()?;
            Some(())
        }
        if self.aes.len() == AES_128.key_bytes {
            with_mode::<cbc::Decryptor<Aes128>>(&self.aes, iv, blocks)
        } else {
            with_mode::<cbc::Decryptor<Aes256>>(&self.aes, iv, blocks)
        }
    }

    /// Decrypts a record in place, and returns the length of the plaintext, which follows the IV.
    fn open(&self, record: &mut InboundOpaqueMessage<'_>, sequence: u64) -> Option<usize> {
        let (iv, blocks) = record.payload.split_at_mut_checked(BLOCK_BYTES)?;
        self.decrypt_blocks(iv, blocks)?;
        let padding = usize::from(*blocks.last()?) + 1;
        let length = blocks.len().checked_sub(MAC_BYTES + padding)?;
        let (plaintext, mac) = blocks[..length + MAC_BYTES].split_at(length);
        let header = make_tls12_aad(sequence, record.typ, record.version, length);
        hmac::verify(&self.mac, &[&header, plaintext].concat(), mac).ok()?;
        Some(length)
    }
}

impl MessageEncrypter for RecordKeys {
    fn encrypt(
        &mut self,
        message: OutboundPlainMessage<'_>,
        sequence: u64,
    ) -> Result<OutboundOpaqueMessage, Error> {
        let mut blocks = message.payload.to_vec();
        let header = make_tls12_aad(sequence, message.typ, message.version, blocks.len());
        let mac = hmac::sign(&self.mac, &[&header[..], &blocks].concat());
        blocks.extend(mac.as_ref());
        let padding = BLOCK_BYTES - blocks.len() % BLOCK_BYTES;
        blocks.resize(blocks.len() + padding, padding as u8 - 1);
        let iv = ring::rand::generate(&SystemRandom::new())
            .map_err(|_| Error::FailedToGetRandomBytes)?;
        let iv: [u8; BLOCK_BYTES] = iv.expose();
        self.encrypt_blocks(&iv, &mut blocks)
            .ok_or(Error::EncryptError)?;
        let mut payload = PrefixedPayload::with_capacity(BLOCK_BYTES + blocks.len());
        payload.extend_from_slice(&iv);
        payload.extend_from_slice(&blocks);
        Ok(OutboundOpaqueMessage::new(
            message.typ,
            message.version,
            payload,
        ))
    }

    fn encrypted_payload_len(&self, plaintext_bytes: usize) -> usize {
        BLOCK_BYTES + (plaintext_bytes + MAC_BYTES + 1).next_multiple_of(BLOCK_BYTES)
    }
}

impl MessageDecrypter for RecordKeys {
    fn decrypt<'a>(
        &mut self,
        mut record: InboundOpaqueMessage<'a>,
        sequence: u64,
    ) -> Result<InboundPlainMessage<'a>, Error> {
        let length = self
            .open(&mut record, sequence)
            .ok_or(Error::DecryptError)?;
        Ok(record.into_plain_message_range(BLOCK_BYTES..BLOCK_BYTES + length))
    }
}
