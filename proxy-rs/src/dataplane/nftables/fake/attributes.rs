//! Reads netlink attributes by their type numbers.

use netlink_bindings::utils::{IterableChunks, find_attr};

/// The value of an attribute, which may consist of nested attributes.
#[derive(Clone, Copy)]
pub(super) struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn items(self) -> impl Iterator<Item = Attributes<'a>> {
        IterableChunks::new(self.0).map(|(_, value)| Attributes(value))
    }

    pub fn get(self, attribute_type: u16) -> Option<Self> {
        find_attr(self.0, attribute_type).map(Self)
    }

    pub fn string(self, attribute_type: u16) -> Option<&'a str> {
        str::from_utf8(self.get(attribute_type)?.0.strip_suffix(b"\0")?).ok()
    }

    pub fn number(self, attribute_type: u16) -> Option<i32> {
        self.array(attribute_type).map(i32::from_be_bytes)
    }

    pub fn array<const N: usize>(self, attribute_type: u16) -> Option<[u8; N]> {
        self.get(attribute_type)?.0.try_into().ok()
    }
}
