//! Invariants of our parsers that must hold for any input. Each function panics if one is broken.

use netlink_bindings::nftables::TableAttrs;
use netlink_bindings::utils::IterableChunks;

use crate::netlink::parse_messages;

/// Checks that the attributes of a reply are no longer than the reply, and that no error has the code 0.
pub fn netlink_replies(input: &[u8]) {
    for message in parse_messages(input) {
        let error = message.error();
        assert!(error.is_none_or(|error| error.raw_os_error() != Some(0)));
        assert!(leaf_length(message.attributes()) <= input.len());
    }
}

/// The total length of the innermost values, when every value is parsed as nested attributes.
fn leaf_length(attributes: &[u8]) -> usize {
    if let Ok(name) = TableAttrs::new(attributes).get_name() {
        assert!(name.count_bytes() < attributes.len());
    }
    IterableChunks::new(attributes)
        .map(|(_, value)| leaf_length(value))
        .reduce(usize::saturating_add)
        .unwrap_or(attributes.len())
}
