//! Checks that a checkpoint that can be decoded is unchanged by encoding and decoding it again.

use super::checkpoint::{decode, encode};

pub(crate) fn check(file: &[u8]) {
    let Ok(state) = decode(file) else { return };
    let decoded = encode(&state)
        .and_then(|written| decode(&written))
        .expect("what we wrote to be readable");
    assert_eq!(decoded.allocations, state.allocations);
    assert_eq!(decoded.devices, state.devices);
}
