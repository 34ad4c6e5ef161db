//! As much of netfilter's netlink protocol as nftables and conntrack need.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use crate::model::Family;

const HEADER: usize = 16;
const NETFILTER_HEADER: usize = 4;
const NESTED: u16 = 0x8000;
/// An error repeats the message that caused it, whose attributes may each be 64 KiB long.
const RECEIVE_BUFFER: usize = 128 << 10;

/// Messages and attributes in the making.
#[derive(Clone, Default)]
pub(crate) struct Writer(Vec<u8>);

impl Writer {
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn messages(&self) -> impl Iterator<Item = Message<'_>> {
        messages(&self.0)
    }

    pub fn message(&mut self, kind: u16, flags: i32, family: Family, body: impl FnOnce(&mut Self)) {
        self.frame(kind, flags, [family_number(family), 0, 0, 0], body);
    }

    /// The start or the end of a transaction in a subsystem.
    pub fn batch_mark(&mut self, kind: i32, subsystem: u8) {
        self.frame(kind as u16, 0, [0, 0, 0, subsystem], |_| {});
    }

    fn frame(
        &mut self,
        kind: u16,
        flags: i32,
        header: [u8; NETFILTER_HEADER],
        body: impl FnOnce(&mut Self),
    ) {
        let start = self.0.len();
        self.0.extend([0; 4]);
        self.0.extend(kind.to_ne_bytes());
        self.0
            .extend(((flags | libc::NLM_F_REQUEST) as u16).to_ne_bytes());
        self.0.extend([0; 8]);
        self.0.extend(header);
        body(self);
        let length = (self.0.len() - start) as u32;
        self.0[start..start + 4].copy_from_slice(&length.to_ne_bytes());
    }

    pub fn nested(&mut self, kind: u16, body: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        self.attribute(kind | NESTED, body)
    }

    pub fn bytes(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.attribute(kind, |writer| writer.raw(value))
    }

    pub fn text(&mut self, kind: u16, value: &str) -> &mut Self {
        self.attribute(kind, |writer| writer.raw(value.as_bytes()).raw(&[0]))
    }

    pub fn number(&mut self, kind: u16, value: u32) -> &mut Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn attribute(&mut self, kind: u16, body: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        let start = self.0.len();
        body(self.raw(&[0; 2]).raw(&kind.to_ne_bytes()));
        let length =
            u16::try_from(self.0.len() - start).expect("callers keep an attribute under 64 KiB");
        self.0[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }
}

pub(crate) fn family_number(family: Family) -> u8 {
    family.choose(libc::NFPROTO_IPV4, libc::NFPROTO_IPV6) as u8
}

pub(crate) fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// An attribute's value, which may be more attributes.
#[derive(Clone, Copy)]
pub(crate) struct Value<'a>(pub &'a [u8]);

impl<'a> Value<'a> {
    pub fn attributes(self) -> impl Iterator<Item = (u16, Value<'a>)> {
        self.flagged_attributes()
            .map(|(kind, value)| (kind & !NESTED, value))
    }

    /// Whether all that we wrote here is in the kernel's report of it, which may say more. `same` judges single values.
    pub fn is_within(self, report: Value<'_>, same: fn(&[u8], Option<&[u8]>) -> bool) -> bool {
        self.flagged_attributes().all(|(kind, written)| {
            match (kind & NESTED, report.get(kind & !NESTED)) {
                (0, reported) => same(written.0, reported.map(|value| value.0)),
                (_, reported) => written.is_within(reported.unwrap_or(Value(&[])), same),
            }
        })
    }

    fn flagged_attributes(self) -> impl Iterator<Item = (u16, Value<'a>)> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let (length, kind) = (
                usize::from(u16::from_ne_bytes(at(rest, 0)?)),
                u16::from_ne_bytes(at(rest, 2)?),
            );
            let value = rest.get(4..length)?;
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            Some((kind, Value(value)))
        })
    }

    pub fn get(self, kind: u16) -> Option<Self> {
        self.attributes()
            .find(|(found, _)| *found == kind)
            .map(|(_, value)| value)
    }

    pub fn text(self, kind: u16) -> Option<&'a str> {
        str::from_utf8(self.get(kind)?.0.strip_suffix(&[0])?).ok()
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.get(kind)?.0.try_into().ok()
    }
}

fn at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

pub(crate) struct Message<'a> {
    pub kind: u16,
    /// In a notification, the port of the socket whose request caused it.
    pub sender: u32,
    payload: &'a [u8],
}

impl<'a> Message<'a> {
    pub fn body(&self) -> Value<'a> {
        Value(self.payload.get(NETFILTER_HEADER..).unwrap_or_default())
    }

    #[cfg(test)]
    pub fn family(&self) -> Option<u8> {
        self.payload.first().copied()
    }

    fn is_last(&self) -> bool {
        [libc::NLMSG_DONE, libc::NLMSG_ERROR].contains(&self.kind.into())
    }

    pub fn error(&self) -> Option<io::Error> {
        let code = i32::from_ne_bytes(at(self.payload, 0)?);
        (self.is_last() && code != 0).then(|| io::Error::from_raw_os_error(code.saturating_neg()))
    }
}

fn messages(mut rest: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let length = u32::from_ne_bytes(at(rest, 0)?) as usize;
        let (kind, sender) = (
            u16::from_ne_bytes(at(rest, 4)?),
            u32::from_ne_bytes(at(rest, 12)?),
        );
        let payload = rest.get(HEADER..length)?;
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(Message {
            kind,
            sender,
            payload,
        })
    })
}

pub(crate) struct Socket(OwnedFd);

impl Socket {
    /// `groups` has a bit for each kind of notification to receive.
    pub fn open(groups: u32) -> io::Result<Self> {
        let fd = net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            Some(netlink::NETFILTER),
        )?;
        net::bind(&fd, &SocketAddrNetlink::new(0, groups))?;
        Ok(Self(fd))
    }

    pub fn port(&self) -> io::Result<u32> {
        Ok(SocketAddrNetlink::try_from(net::getsockname(&self.0)?)?.pid())
    }

    /// Sends requests that are answered only if they fail, and gives the first failure.
    pub fn execute(&self, requests: &Writer) -> io::Result<()> {
        self.send(requests)?;
        // The kernel has done the work by the time that `send` returns.
        let mut failure = None;
        loop {
            let mut note = |message: Message<'_>| failure = failure.take().or(message.error());
            match self.receive_with(RecvFlags::DONTWAIT, &mut note) {
                Ok(()) | Err(Errno::NOBUFS) => {}
                Err(Errno::AGAIN) => return failure.map_or(Ok(()), Err),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Sends one request that has `NLM_F_DUMP` or `NLM_F_ACK`, and visits each answer.
    pub fn query(&self, request: &Writer, mut visit: impl FnMut(Value<'_>)) -> io::Result<()> {
        self.send(request)?;
        let mut outcome = None;
        while outcome.is_none() {
            self.receive(|message| match message.is_last() {
                true => outcome = Some(message.error()),
                false => visit(message.body()),
            })?;
        }
        outcome.flatten().map_or(Ok(()), Err)
    }

    /// Waits for one datagram.
    pub fn receive(&self, mut visit: impl FnMut(Message<'_>)) -> io::Result<()> {
        Ok(self.receive_with(RecvFlags::empty(), &mut visit)?)
    }

    fn receive_with(
        &self,
        flags: RecvFlags,
        visit: &mut dyn FnMut(Message<'_>),
    ) -> Result<(), Errno> {
        let mut buffer = Vec::with_capacity(RECEIVE_BUFFER);
        retry_on_intr(|| net::recv(&self.0, rustix::buffer::spare_capacity(&mut buffer), flags))?;
        messages(&buffer).for_each(visit);
        Ok(())
    }

    fn send(&self, requests: &Writer) -> io::Result<()> {
        // A transaction must be a single datagram, however long.
        if requests.0.len() > sockopt::socket_send_buffer_size(&self.0)? / 2 {
            sockopt::set_socket_send_buffer_size_force(&self.0, requests.0.len())?;
        }
        retry_on_intr(|| net::send(&self.0, &requests.0, SendFlags::empty()))?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_can_be_read_and_no_truncation_panics() {
        let mut writer = Writer::default();
        writer.message(7, 0, Family::V4, |body| {
            body.text(1, "odd")
                .nested(2, |inner| inner.bytes(1, &[9]).number(2, 258));
        });
        let bytes = writer.as_bytes();
        let body = messages(bytes).next().unwrap().body();
        assert_eq!(
            (body.text(1), body.get(2).unwrap().array(2)),
            (Some("odd"), Some([0, 0, 1, 2]))
        );
        for length in 0..bytes.len() {
            assert_eq!(messages(&bytes[..length]).count(), 0);
            assert!(
                Value(&body.0[..length.min(body.0.len() - 1)])
                    .get(2)
                    .is_none()
            );
        }
    }
}
