//! Rules, built from the kernel's expressions. Each method's comment shows it as `nft` does.
//!
//! An expression's attributes are numbered from one, so each is written as a list, in the order of
//! `linux/netfilter/nf_tables.h`, after a comment that names them.

use std::net::SocketAddr;

use ipnet::IpNet;

use super::batch::LIST_ITEM;
use super::sets::{Field, Set};
use crate::model::{Family, Protocol};
use crate::netlink::{Writer, family_number, octets};
use crate::network::PodTraffic;
use Argument::{Absent, Bytes, Data, Number, Text};

pub(super) const DATA_VALUE: u16 = 1;
pub(super) const DATA_VERDICT: u16 = 2;
const VERDICT_REGISTER: i32 = libc::NFT_REG_VERDICT;
/// The first of the 32-bit registers.
const REGISTER: i32 = libc::NFT_REG32_00;

#[derive(Clone, Copy)]
pub(super) enum Verdict<'a> {
    Drop,
    Goto(&'a str),
}

impl Verdict<'_> {
    pub fn write(self, data: &mut Writer) -> &mut Writer {
        // code, chain
        data.nested(DATA_VERDICT, |verdict| match self {
            Self::Drop => verdict.number(1, libc::NF_DROP as u32),
            Self::Goto(chain) => verdict
                .number(1, libc::NFT_GOTO.cast_unsigned())
                .text(2, chain),
        })
    }
}

enum Argument<'a> {
    Absent,
    Number(i32),
    Text(&'a str),
    Bytes(&'a [u8]),
    Data(&'a [u8]),
    Verdict(Verdict<'a>),
}

#[derive(Clone)]
pub(super) struct Rule {
    family: Family,
    expressions: Writer,
}

/// Conditions.
impl Rule {
    /// `ip saddr RANGE` or `ip daddr RANGE`
    pub fn within(self, field: Field, range: IpNet) -> Self {
        if range.prefix_len() == 0 {
            self
        } else {
            self.compare_range(field, libc::NFT_CMP_EQ, range)
        }
    }

    /// `ip saddr != RANGE` or `ip daddr != RANGE`
    pub fn not_within(self, field: Field, range: IpNet) -> Self {
        self.compare_range(field, libc::NFT_CMP_NEQ, range)
    }

    /// `ip saddr != RANGE` or `iifname != NAME`
    pub fn not_from(self, pods: &PodTraffic) -> Self {
        let name = match pods {
            PodTraffic::Range(range) => return self.not_within(Field::Source, *range),
            PodTraffic::Interface(name) => format!("{name:\0<16}"),
            PodTraffic::InterfacePrefix(prefix) => prefix.clone(),
        };
        self.meta(libc::NFT_META_IIFNAME, REGISTER)
            .compare(libc::NFT_CMP_NEQ, name.as_bytes())
    }

    /// `fib saddr type local` or `fib daddr type local`, or the opposite
    pub fn if_local(self, field: Field, local: bool) -> Self {
        const ADDRESS_TYPE: i32 = 3;
        let end = if field == Field::Source { 1 } else { 2 };
        let operator = if local {
            libc::NFT_CMP_EQ
        } else {
            libc::NFT_CMP_NEQ
        };
        // destination register, result, flags
        self.push(
            "fib",
            &[Number(REGISTER), Number(ADDRESS_TYPE), Number(end)],
        )
        .compare(operator, &u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    /// `meta l4proto tcp`
    pub fn if_tcp(self) -> Self {
        self.load(&[Field::Protocol], 0)
            .compare(libc::NFT_CMP_EQ, &[Protocol::Tcp as u8])
    }

    /// `meta mark & MARK != 0`
    pub fn has_mark(self, mark: u32) -> Self {
        self.meta(libc::NFT_META_MARK, REGISTER).has_bit(mark)
    }

    /// `ct status dnat`
    pub fn if_translated(self) -> Self {
        const DESTINATION_NAT: u32 = 1 << 5;
        // destination register, key
        self.push("ct", &[Number(REGISTER), Number(libc::NFT_CT_STATUS)])
            .has_bit(DESTINATION_NAT)
    }

    /// `numgen random mod COUNT 0`
    pub fn one_time_in(self, count: u32) -> Self {
        self.load(&[Field::Index], count)
            .compare(libc::NFT_CMP_EQ, &[0; 4])
    }

    /// `KEY @SET`
    pub fn if_in(self, set: Set) -> Self {
        self.load(set.key(), 0).look_up(set.name(), Absent)
    }

    /// `ip saddr @SET`
    pub fn client_is_in(self, set: &str) -> Self {
        self.load(&[Field::Source], 0).look_up(set, Absent)
    }
}

/// Actions.
impl Rule {
    pub fn then(self, verdict: Verdict<'_>) -> Self {
        // destination register, data
        self.push(
            "immediate",
            &[Number(VERDICT_REGISTER), Argument::Verdict(verdict)],
        )
    }

    /// `KEY vmap @SET`
    pub fn dispatch(self, set: Set) -> Self {
        self.load(set.key(), 0)
            .look_up(set.name(), Number(VERDICT_REGISTER))
    }

    /// `dnat to KEY . numgen random mod COUNT map @SET`
    pub fn translate_to_one_of(self, count: u32, set: Set) -> Self {
        self.load(set.key(), count)
            .look_up(set.name(), Number(REGISTER))
            .translate()
    }

    /// `dnat to BACKEND`
    pub fn translate_to(self, backend: SocketAddr) -> Self {
        let port_register = self.register_after(&[Field::Destination]);
        self.push(
            "immediate",
            &[Number(REGISTER), Data(&octets(backend.ip()))],
        )
        .push(
            "immediate",
            &[Number(port_register), Data(&backend.port().to_be_bytes())],
        )
        .translate()
    }

    /// `update @SET { ip saddr }`
    pub fn remember_client(self, set: &str) -> Self {
        // set, set's id, operation, key's register
        let arguments = [
            Text(set),
            Absent,
            Number(libc::NFT_DYNSET_OP_UPDATE),
            Number(REGISTER),
        ];
        self.load(&[Field::Source], 0).push("dynset", &arguments)
    }

    /// `meta mark set meta mark | MARK`, or `& ~MARK`
    pub fn set_mark(self, mark: u32, on: bool) -> Self {
        self.meta(libc::NFT_META_MARK, REGISTER)
            .mask(
                &(!mark).to_ne_bytes(),
                &(if on { mark } else { 0 }).to_ne_bytes(),
            )
            .push(
                "meta",
                &[Absent, Number(libc::NFT_META_MARK), Number(REGISTER)],
            )
    }

    /// `masquerade fully-random`
    pub fn masquerade(self) -> Self {
        const FULLY_RANDOM: i32 = 1 << 4;
        self.push("masq", &[Number(FULLY_RANDOM)])
    }

    /// `reject with tcp reset`
    pub fn reset(self) -> Self {
        self.push("reject", &[Number(libc::NFT_REJECT_TCP_RST), Bytes(&[0])])
    }

    /// `reject`
    pub fn reject(self) -> Self {
        let port_unreachable = self.family.choose(3, 4);
        // type, ICMP code
        self.push(
            "reject",
            &[
                Number(libc::NFT_REJECT_ICMP_UNREACH),
                Bytes(&[port_unreachable]),
            ],
        )
    }
}

impl Rule {
    pub fn new(family: Family) -> Self {
        Self {
            family,
            expressions: Writer::default(),
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.expressions.as_bytes()
    }

    /// Loads fields into consecutive registers. An index is a random number below `count`.
    fn load(mut self, fields: &[Field], count: u32) -> Self {
        const NETWORK: i32 = libc::NFT_PAYLOAD_NETWORK_HEADER;
        let (length, source, destination) = self.family.choose((4, 12, 16), (16, 8, 24));
        for (position, field) in fields.iter().enumerate() {
            let register = self.register_after(&fields[..position]);
            // destination register, header, offset, length
            let payload = |header, offset, length| [register, header, offset, length].map(Number);
            self = match field {
                Field::Source => self.push("payload", &payload(NETWORK, source, length)),
                Field::Destination => self.push("payload", &payload(NETWORK, destination, length)),
                Field::Port => self.push(
                    "payload",
                    &payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2),
                ),
                Field::Protocol => self.meta(libc::NFT_META_L4PROTO, register),
                // destination register, modulus, type
                Field::Index => self.push(
                    "numgen",
                    &[register, count as i32, libc::NFT_NG_RANDOM].map(Number),
                ),
            };
        }
        self
    }

    fn register_after(&self, fields: &[Field]) -> i32 {
        REGISTER + Field::length_of(fields, self.family) as i32 / 4
    }

    fn meta(self, key: i32, register: i32) -> Self {
        // destination register, key, source register
        self.push("meta", &[Number(register), Number(key)])
    }

    fn compare(self, operator: i32, value: &[u8]) -> Self {
        // source register, operator, data
        self.push("cmp", &[Number(REGISTER), Number(operator), Data(value)])
    }

    fn compare_range(self, field: Field, operator: i32, range: IpNet) -> Self {
        let zeros = octets(self.family.unspecified());
        self.load(&[field], 0)
            .mask(&octets(range.netmask()), &zeros)
            .compare(operator, &octets(range.network()))
    }

    fn has_bit(self, bit: u32) -> Self {
        self.mask(&bit.to_ne_bytes(), &[0; 4])
            .compare(libc::NFT_CMP_NEQ, &[0; 4])
    }

    fn mask(self, and: &[u8], xor: &[u8]) -> Self {
        // source register, destination register, length, mask, xor
        self.push(
            "bitwise",
            &[
                Number(REGISTER),
                Number(REGISTER),
                Number(and.len() as i32),
                Data(and),
                Data(xor),
            ],
        )
    }

    fn look_up(self, set: &str, result: Argument<'_>) -> Self {
        // set, source register, destination register
        self.push("lookup", &[Text(set), Number(REGISTER), result])
    }

    fn translate(self) -> Self {
        let (family, port) = (
            family_number(self.family).into(),
            self.register_after(&[Field::Destination]),
        );
        // type, family, the registers of the lowest address, of the highest, and of the lowest port
        self.push(
            "nat",
            &[
                Number(libc::NFT_NAT_DNAT),
                Number(family),
                Number(REGISTER),
                Absent,
                Number(port),
            ],
        )
    }

    fn push(mut self, name: &str, arguments: &[Argument<'_>]) -> Self {
        // name, arguments
        self.expressions.nested(LIST_ITEM, |expression| {
            expression.text(1, name).nested(2, |list| {
                arguments
                    .iter()
                    .zip(1..)
                    .fold(list, |list, (argument, kind)| match argument {
                        Absent => list,
                        Number(number) => list.number(kind, number.cast_unsigned()),
                        Text(text) => list.text(kind, text),
                        Bytes(bytes) => list.bytes(kind, bytes),
                        Data(value) => list.nested(kind, |data| data.bytes(DATA_VALUE, value)),
                        Argument::Verdict(verdict) => list.nested(kind, |data| verdict.write(data)),
                    })
            })
        });
        self
    }
}
