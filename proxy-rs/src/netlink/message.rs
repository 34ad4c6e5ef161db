//! Writes and parses the headers of netfilter's netlink messages.

use std::io;

use netlink_bindings::builtin::Nlmsghdr;
use netlink_bindings::nftables::Nfgenmsg;
use netlink_bindings::traits::{NetlinkRequest, Protocol, Pusher};
use netlink_bindings::utils::{align, nla_align_up, push_header};

use crate::model::IpFamily;

/// An attribute's length has 16 bits, and `netlink-bindings` truncates a greater one without an error.
const MAX_PAYLOAD_LENGTH: usize = u16::MAX as usize;

/// Encoded requests, which are sent as one datagram.
#[derive(Default)]
pub(crate) struct MessageBuffer(Vec<u8>);

impl MessageBuffer {
    pub fn from_request(request: &impl NetlinkRequest) -> Self {
        let mut buffer = Self::default();
        buffer.push(request);
        buffer
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn messages(&self) -> impl Iterator<Item = Message<'_>> {
        parse_messages(&self.0)
    }

    pub fn push(&mut self, request: &impl NetlinkRequest) {
        let Protocol::Raw { request_type, .. } = request.protocol() else {
            unreachable!("netfilter does not use generic netlink");
        };
        self.push_raw(request_type, request.flags(), request.payload());
    }

    /// Adds a request that `netlink-bindings` has no type for. `payload` starts with an [`Nfgenmsg`].
    pub fn push_raw(&mut self, message_type: u16, flags: u16, payload: &[u8]) {
        assert!(
            payload.len() <= MAX_PAYLOAD_LENGTH,
            "callers keep a message under 64 KiB"
        );
        let header = Nlmsghdr {
            len: nla_align_up(Nlmsghdr::len() + payload.len()) as u32,
            r#type: message_type,
            flags: flags | libc::NLM_F_REQUEST as u16,
            ..Nlmsghdr::default()
        };
        self.0.extend_from_slice(header.as_slice());
        self.0.extend_from_slice(payload);
        align(&mut self.0);
    }
}

/// Adds an attribute that `netlink-bindings` lacks or encodes wrongly.
pub(crate) fn push_attribute(attributes: &mut impl Pusher, attribute_type: u16, value: &[u8]) {
    let buffer = attributes.as_vec_mut();
    push_header(buffer, attribute_type, value.len() as u16);
    buffer.extend_from_slice(value);
}

/// The family's `NFPROTO_*` number.
pub(crate) fn nfproto(family: IpFamily) -> u8 {
    family.select(libc::NFPROTO_IPV4, libc::NFPROTO_IPV6) as u8
}

pub(crate) struct Message<'a> {
    pub message_type: u16,
    /// In a notification, the port ID of the socket whose request caused it.
    pub port_id: u32,
    flags: u16,
    payload: &'a [u8],
}

impl<'a> Message<'a> {
    pub fn attributes(&self) -> &'a [u8] {
        self.payload.get(Nfgenmsg::len()..).unwrap_or_default()
    }

    #[cfg(test)]
    pub fn nfproto(&self) -> u8 {
        Nfgenmsg::new_from_zeroed(self.payload).nfgen_family
    }

    /// Whether this ends the reply to a request. An acknowledgement is an `NLMSG_ERROR` with the code 0.
    pub(super) fn ends_reply(&self) -> bool {
        [libc::NLMSG_DONE, libc::NLMSG_ERROR].contains(&self.message_type.into())
    }

    pub(super) fn is_dump_interrupted(&self) -> bool {
        self.flags & libc::NLM_F_DUMP_INTR as u16 != 0
    }

    pub fn error(&self) -> Option<io::Error> {
        let code = i32::from_ne_bytes(*self.payload.first_chunk()?);
        let is_error = self.ends_reply() && code != 0;
        is_error.then(|| io::Error::from_raw_os_error(code.saturating_neg()))
    }
}

/// Splits a datagram into messages, and stops at the first that is truncated.
pub(crate) fn parse_messages(mut datagram: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let header = Nlmsghdr::new_from_array(*datagram.first_chunk()?);
        let length = header.len as usize;
        let payload = datagram.get(Nlmsghdr::len()..length)?;
        datagram = datagram.get(nla_align_up(length)..).unwrap_or_default();
        Some(Message {
            message_type: header.r#type,
            port_id: header.pid,
            flags: header.flags,
            payload,
        })
    })
}

#[cfg(test)]
mod tests {
    use netlink_bindings::nftables::{ChainAttrs, Request};

    use super::*;

    #[test]
    fn the_flag_of_an_interrupted_dump_is_parsed() {
        let mut buffer = MessageBuffer::default();
        for flags in [libc::NLM_F_MULTI, libc::NLM_F_MULTI | libc::NLM_F_DUMP_INTR] {
            buffer.push_raw(libc::NLMSG_DONE as u16, flags as u16, &[]);
        }
        let interrupted = buffer
            .messages()
            .map(|message| message.is_dump_interrupted());
        assert_eq!(interrupted.collect::<Vec<_>>(), [false, true]);
    }

    #[test]
    fn a_request_parses_back_and_a_truncated_one_is_ignored() {
        let mut request = Request::new().op_newchain_do(&Nfgenmsg::default());
        let chain = request.encode().push_name(c"odd");
        chain.nested_hook().push_num(258).push_dev(c"lo");
        let buffer = MessageBuffer::from_request(&request);

        let attributes = buffer.messages().next().unwrap().attributes();
        let chain = ChainAttrs::new(attributes);
        assert_eq!(chain.get_name(), Ok(c"odd"));
        assert_eq!(chain.get_hook().unwrap().get_num(), Ok(258));

        let bytes = buffer.as_bytes();
        for length in 0..bytes.len() {
            assert_eq!(parse_messages(&bytes[..length]).count(), 0);
        }
        for length in 0..attributes.len() {
            assert!(ChainAttrs::new(&attributes[..length]).get_hook().is_err());
        }
    }
}
