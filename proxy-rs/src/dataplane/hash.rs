//! Hashes for the names of kernel objects.

use sha2::{Digest, Sha256};

/// How much of a hash goes into a name. iptables limits a chain's name to 28 characters, including our prefix.
const SHORT_HASH_BYTES: usize = 8;

/// A short, stable hash of `text` in hexadecimal, for the name of a chain or a set.
pub(super) fn short_hash(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..SHORT_HASH_BYTES])
}
