//! The table's sets and maps, and the elements that a frontend puts in them.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::chains::Chain;
use crate::frontends::{Frontend, Kind};
use crate::model::Family;
use crate::netlink::octets;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Set {
    /// From an address to the chain that handles it.
    Frontends {
        node_port: bool,
    },
    /// From an address and a number to a backend.
    Backends {
        node_port: bool,
        outside: bool,
    },
    ClusterIps,
    /// Each backend that may be on this node, paired with itself.
    Hairpins,
}

/// One part of a key or a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Field {
    Source,
    Destination,
    Protocol,
    Port,
    /// A random number, which picks a backend.
    Index,
}

impl Set {
    pub const ALL: [Self; 8] = [
        Self::Frontends { node_port: false },
        Self::Frontends { node_port: true },
        Self::Backends {
            node_port: false,
            outside: false,
        },
        Self::Backends {
            node_port: false,
            outside: true,
        },
        Self::Backends {
            node_port: true,
            outside: false,
        },
        Self::Backends {
            node_port: true,
            outside: true,
        },
        Self::ClusterIps,
        Self::Hairpins,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Frontends { node_port: false } => "addresses",
            Self::Frontends { node_port: true } => "node-ports",
            Self::Backends {
                node_port: false,
                outside: false,
            } => "address-backends",
            Self::Backends {
                node_port: false,
                outside: true,
            } => "address-outside-backends",
            Self::Backends {
                node_port: true,
                outside: false,
            } => "node-port-backends",
            Self::Backends {
                node_port: true,
                outside: true,
            } => "node-port-outside-backends",
            Self::ClusterIps => "cluster-ips",
            Self::Hairpins => "hairpins",
        }
    }

    pub fn key(self) -> &'static [Field] {
        use Field::{Destination, Index, Port, Protocol, Source};
        match self {
            Self::Frontends { node_port: false } => &[Destination, Protocol, Port],
            Self::Frontends { node_port: true } => &[Protocol, Port],
            Self::Backends {
                node_port: false, ..
            } => &[Destination, Protocol, Port, Index],
            Self::Backends {
                node_port: true, ..
            } => &[Protocol, Port, Index],
            Self::ClusterIps => &[Destination],
            Self::Hairpins => &[Source, Destination],
        }
    }

    /// What a map leads to, where no fields stand for a verdict.
    pub fn data(self) -> Option<&'static [Field]> {
        match self {
            Self::Frontends { .. } => Some(&[]),
            Self::Backends { .. } => Some(&[Field::Destination, Field::Port]),
            Self::ClusterIps | Self::Hairpins => None,
        }
    }

    /// A key of this set, as `nft` shows it.
    pub fn describe_key(self, family: Family, mut key: &[u8]) -> String {
        let describe = |field: &Field| {
            let bytes = key.split_off(..Field::length_of(&[*field], family) as usize)?;
            Some(match (field, <[u8; 4]>::try_from(bytes)) {
                (Field::Protocol, Ok([number, ..])) => number.to_string(),
                (Field::Port, Ok([high, low, ..])) => u16::from_be_bytes([high, low]).to_string(),
                (Field::Index, Ok(word)) => u32::from_ne_bytes(word).to_string(),
                (_, Ok(ip)) => IpAddr::from(ip).to_string(),
                (_, Err(_)) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_string(),
            })
        };
        self.key()
            .iter()
            .map_while(describe)
            .collect::<Vec<_>>()
            .join(" . ")
    }

    /// A map's `typeof`, as the `nft` program records it. A random number has no named type, so it cannot list or
    /// restore the map without this.
    pub fn description(self, family: Family) -> Vec<u8> {
        const KEY: u8 = 3;
        const DATA: u8 = 4;
        const CONCATENATION: u32 = 13;
        let concatenation = |fields: &[Field]| {
            let parts = fields
                .iter()
                .zip(0..)
                .flat_map(|(field, index)| record(index, &field.description(family)));
            expression(CONCATENATION, &parts.collect::<Vec<_>>())
        };
        [
            record(KEY, &concatenation(self.key())),
            record(DATA, &concatenation(self.data().unwrap_or_default())),
        ]
        .concat()
    }
}

impl Field {
    /// In a concatenation, each field takes up whole 32-bit registers.
    pub fn length_of(fields: &[Self], family: Family) -> u32 {
        let is_address = |field: &Self| matches!(field, Self::Source | Self::Destination);
        fields
            .iter()
            .map(|field| {
                if is_address(field) {
                    family.choose(4, 16)
                } else {
                    4
                }
            })
            .sum()
    }

    /// The number that the `nft` program gives to the type of these fields. The kernel only stores it.
    pub fn type_of(fields: &[Self], family: Family) -> u32 {
        let number = |field: &Self| match field {
            Self::Source | Self::Destination => family.choose(7, 8),
            Self::Protocol => 12,
            Self::Port => 13,
            Self::Index => 4,
        };
        fields
            .iter()
            .fold(0, |kind, field| kind << 6 | number(field))
    }

    fn description(self, family: Family) -> Vec<u8> {
        const PAYLOAD: u32 = 7;
        const META: u32 = 9;
        const NUMGEN: u32 = 23;
        let (kind, arguments): (u32, &[u32]) = match self {
            Self::Source => (PAYLOAD, family.choose(&[12, 11], &[13, 8])),
            Self::Destination => (PAYLOAD, family.choose(&[12, 12], &[13, 9])),
            Self::Protocol => (META, &[libc::NFT_META_L4PROTO as u32]),
            Self::Port => (PAYLOAD, &[11, 2]),
            Self::Index => (NUMGEN, &[libc::NFT_NG_RANDOM as u32, 1, 0]),
        };
        let records = arguments
            .iter()
            .zip(0..)
            .flat_map(|(argument, index)| record(index, &argument.to_ne_bytes()));
        expression(kind, &records.collect::<Vec<_>>())
    }
}

fn expression(kind: u32, arguments: &[u8]) -> Vec<u8> {
    [record(0, &kind.to_ne_bytes()), record(1, arguments)].concat()
}

fn record(kind: u8, value: &[u8]) -> Vec<u8> {
    [&[kind, value.len() as u8], value].concat()
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Element {
    pub set: Set,
    pub key: Vec<u8>,
    pub data: Data,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Data {
    None,
    Value(Vec<u8>),
    Goto(String),
}

/// The elements that belong to this frontend alone.
pub(super) fn own_elements(frontend: &Frontend) -> BTreeSet<Element> {
    let address = frontend.address;
    let node_port = address.is_node_port();
    let ip = if node_port {
        Vec::new()
    } else {
        octets(address.ip)
    };
    let key = [
        &ip[..],
        &[address.protocol as u8, 0, 0, 0],
        &port_field(address.port),
    ]
    .concat();
    let mut elements = BTreeSet::new();
    // With affinity, the frontend's chain names the backends itself.
    let targets = [
        (false, Some(&frontend.target)),
        (true, frontend.outside.as_ref()),
    ];
    for (outside, target) in targets.into_iter().filter(|_| frontend.affinity.is_none()) {
        let backends = target.into_iter().flat_map(|target| target.backends());
        elements.extend(backends.zip(0u32..).map(|(backend, index)| Element {
            set: Set::Backends { node_port, outside },
            key: [&key[..], &index.to_ne_bytes()].concat(),
            data: Data::Value([&octets(backend.ip)[..], &port_field(backend.port)].concat()),
        }));
    }
    elements.insert(Element {
        set: Set::Frontends { node_port },
        key,
        data: Data::Goto(Chain::entry(frontend).name()),
    });
    elements
}

/// The elements that other frontends may need too.
pub(super) fn shared_elements(frontend: &Frontend) -> impl Iterator<Item = Element> {
    let cluster_ip =
        (frontend.kind == Kind::ClusterIp).then(|| (Set::ClusterIps, octets(frontend.address.ip)));
    let hairpins = frontend
        .hairpins()
        .map(|ip| (Set::Hairpins, octets(ip).repeat(2)));
    hairpins.chain(cluster_ip).map(|(set, key)| Element {
        set,
        key,
        data: Data::None,
    })
}

fn port_field(port: u16) -> [u8; 4] {
    (u32::from(port) << 16).to_be_bytes()
}
