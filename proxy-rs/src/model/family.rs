//! The IP families.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

/// All of 127.0.0.0/8 is loopback.
const IPV4_LOOPBACK_PREFIX_LENGTH: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum IpFamily {
    V4,
    V6,
}

impl IpFamily {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn contains(self, ip: IpAddr) -> bool {
        self == Self::of(ip)
    }

    pub fn unspecified(self) -> IpAddr {
        self.select(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into())
    }

    /// `0.0.0.0/0` or `::/0`.
    pub fn zero_cidr(self) -> IpNet {
        IpNet::new_assert(self.unspecified(), 0)
    }

    pub fn loopback(self) -> IpNet {
        self.select(
            IpNet::new_assert(Ipv4Addr::LOCALHOST.into(), IPV4_LOOPBACK_PREFIX_LENGTH).trunc(),
            IpAddr::V6(Ipv6Addr::LOCALHOST).into(),
        )
    }

    pub fn select<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }
}

impl fmt::Display for IpFamily {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.select("IPv4", "IPv6"))
    }
}

/// The address in network byte order.
pub(crate) fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}
