//! What must hold of our parsers for any input. Each function panics if it does not.

use crate::netlink::{Value, Writer};

/// All that is found in a reply lies within it, and an error in it is one that a kernel could give.
pub fn netlink_replies(input: &[u8]) {
    let mut reply = Writer::default();
    for message in reply.raw(input).messages() {
        assert!(
            message
                .error()
                .is_none_or(|error| error.raw_os_error() != Some(0))
        );
        assert!(size_of_leaves(message.body()) <= input.len());
    }
}

fn size_of_leaves(value: Value<'_>) -> usize {
    let size = |(kind, inner): (u16, Value<'_>)| {
        assert!(
            value
                .text(kind)
                .is_none_or(|text| text.len() < value.0.len())
        );
        size_of_leaves(inner)
    };
    value
        .attributes()
        .map(size)
        .reduce(usize::saturating_add)
        .unwrap_or(value.0.len())
}
