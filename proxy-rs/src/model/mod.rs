//! What the proxy keeps of the API's objects: only the fields that it acts on, already parsed.

mod node;
mod service;
mod slice;
mod store;

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
pub(crate) use node::Node;
pub(crate) use service::{Identity, Policy, Port, Service};
pub(crate) use slice::{Endpoint, Slice};
pub(crate) use store::{Store, Update, Watched};

/// `namespace/name`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Name(Arc<str>);

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    pub fn of(metadata: &ObjectMeta) -> Self {
        Self::new(
            metadata.namespace.as_deref().unwrap_or_default(),
            metadata.name.as_deref().unwrap_or_default(),
        )
    }

    pub fn parts(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or_default()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn has(self, ip: IpAddr) -> bool {
        self == Self::of(ip)
    }

    pub fn unspecified(self) -> IpAddr {
        self.choose(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into())
    }

    pub fn everything(self) -> IpNet {
        IpNet::new_assert(self.unspecified(), 0)
    }

    pub fn loopback(self) -> IpNet {
        self.choose(
            IpNet::new_assert(Ipv4Addr::LOCALHOST.into(), 8).trunc(),
            IpAddr::V6(Ipv6Addr::LOCALHOST).into(),
        )
    }

    pub fn choose<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.choose("IPv4", "IPv6"))
    }
}

/// Numbered as in an IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

impl Protocol {
    fn parse(name: Option<&str>) -> Option<Self> {
        match name {
            None | Some("TCP") => Some(Self::Tcp),
            Some("UDP") => Some(Self::Udp),
            Some("SCTP") => Some(Self::Sctp),
            Some(_) => None,
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        })
    }
}

/// The API server admits leading zeros, which Kubernetes reads as decimal, and v4-mapped addresses.
fn parse_ip(text: &str) -> Option<IpAddr> {
    let padded = || {
        let octets: Vec<u8> = text
            .split('.')
            .map(|octet| octet.parse().ok())
            .collect::<Option<_>>()?;
        <[u8; 4]>::try_from(octets).ok().map(IpAddr::from)
    };
    text.parse()
        .ok()
        .or_else(padded)
        .map(|ip: IpAddr| ip.to_canonical())
}

pub(crate) fn parse_range(text: &str) -> Option<IpNet> {
    let (address, length) = text.trim().split_once('/')?;
    let (ip, length) = (parse_ip(address)?, length.parse::<u8>().ok()?);
    let mapped_bits = if ip.is_ipv4() && address.contains(':') {
        96
    } else {
        0
    };
    Some(
        IpNet::new(ip, length.checked_sub(mapped_bits)?)
            .ok()?
            .trunc(),
    )
}

fn parse_port(number: Option<i32>) -> Option<u16> {
    u16::try_from(number?).ok().filter(|port| *port != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_loose_forms_that_the_api_server_admits() {
        for text in [
            "10.1.0.0/16",
            " 10.1.2.3/16 ",
            "010.001.000.000/16",
            "::ffff:10.1.0.0/112",
        ] {
            assert_eq!(parse_range(text), "10.1.0.0/16".parse().ok(), "{text}");
        }
        for text in ["", "10.1.0.0", "10.1.0/16", "10.1.0.0/33", "256.0.0.0/8"] {
            assert_eq!(parse_range(text), None, "{text}");
        }
    }
}
