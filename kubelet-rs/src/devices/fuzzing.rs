//! What can be read of a checkpoint survives being written and read again.

use super::checkpoint::{decode, encode};

pub(crate) fn check(file: &[u8]) {
    let Ok(ledger) = decode(file) else { return };
    let again = encode(&ledger)
        .and_then(|written| decode(&written))
        .expect("what we wrote to be readable");
    assert_eq!(
        (again.holdings, again.devices),
        (ledger.holdings, ledger.devices)
    );
}
