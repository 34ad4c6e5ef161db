//! `nodePortAddresses`: on which of the node's addresses node ports are served.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use component::document::ErrorKind;
use ipnet::IpNet;

use super::error::invalid_field;
use crate::model::{IpFamily, parse_cidr};

pub(super) const LOCALHOST: &str = "localhost";

#[derive(Clone, Debug)]
pub(super) struct NodePortAddresses {
    cidrs: Vec<IpNet>,
    /// Whether the Node's primary addresses are among them. Those can change, so they are added late.
    has_primary: bool,
}

impl NodePortAddresses {
    /// As upstream's `expandNodePortAddressKeywords`.
    pub fn parse(given: &[String], is_primary_by_default: bool) -> Result<Self, ErrorKind> {
        let mut addresses = Self {
            cidrs: Vec::new(),
            has_primary: given.is_empty() && is_primary_by_default,
        };
        for text in given {
            match text.as_str() {
                "primary" => addresses.has_primary = true,
                "all" => addresses
                    .cidrs
                    .extend(IpFamily::ALL.map(IpFamily::zero_cidr)),
                LOCALHOST => addresses.cidrs.extend([
                    IpNet::new_assert(Ipv4Addr::LOCALHOST.into(), 8).trunc(),
                    IpAddr::from(Ipv6Addr::LOCALHOST).into(),
                ]),
                _ => addresses.cidrs.push(parse_cidr(text).ok_or_else(|| {
                    let cause = format!(
                        "{text:?} is not a range such as 10.0.0.0/8, nor primary, localhost or all"
                    );
                    invalid_field("nodePortAddresses", cause)
                })?),
            }
        }
        Ok(addresses)
    }

    /// A family that has no range has node ports on all its addresses.
    pub fn cidrs(&self, primary_ips: &[IpAddr]) -> Vec<IpNet> {
        let mut cidrs = self.cidrs.clone();
        if self.has_primary {
            cidrs.extend(primary_ips.iter().copied().map(IpNet::from));
        }
        for family in IpFamily::ALL {
            if !cidrs.iter().any(|cidr| family.contains(cidr.addr())) {
                cidrs.push(family.zero_cidr());
            }
        }
        IpNet::aggregate(&cidrs)
    }

    /// `primary` never includes it, even on a Node that has no IPv4 address.
    pub fn includes_ipv4_localhost(&self) -> bool {
        let has_localhost = |cidrs: &[IpNet]| {
            let localhost = IpAddr::V4(Ipv4Addr::LOCALHOST);
            cidrs.iter().any(|cidr| cidr.contains(&localhost))
        };
        if self.has_primary {
            has_localhost(&self.cidrs)
        } else {
            has_localhost(&self.cidrs(&[]))
        }
    }
}
