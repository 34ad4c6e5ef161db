//! The IP families.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

/// All of 127.0.0.0/8 is loopback.
const IPV4_LOOPBACK_PREFIX_LENGTH: u8 = 8;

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

    /// `0.0.0.0/0` or `::/0`.
    pub fn everything(self) -> IpNet {
        IpNet::new_assert(self.unspecified(), 0)
    }

    pub fn loopback(self) -> IpNet {
        self.choose(
            IpNet::new_assert(Ipv4Addr::LOCALHOST.into(), IPV4_LOOPBACK_PREFIX_LENGTH).trunc(),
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
