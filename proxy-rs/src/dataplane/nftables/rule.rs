//! Builds rules from matches and statements. Each public method's comment shows it in the syntax of `nft`.

use std::net::SocketAddr;

use ipnet::IpNet;
use netlink_bindings::conntrack::NfCtStatus;
use netlink_bindings::nftables::{
    CmpOps, CtKeys, FibFlags, MetaKeys, NatRangeFlags, NumgenTypes, PayloadBase, RejectTypes,
};

use super::expressions::{Expressions, Register, Verdict};
use super::sets::{Field, Set};
use crate::dataplane::selection::Condition;
use crate::model::{IpFamily, Protocol, octets};
use crate::network::LocalTrafficDetector;

const IPV4_SOURCE_OFFSET: u32 = 12;
const IPV4_DESTINATION_OFFSET: u32 = 16;
const IPV6_SOURCE_OFFSET: u32 = 8;
const IPV6_DESTINATION_OFFSET: u32 = 24;
/// TCP, UDP and SCTP all have the destination port here.
const DESTINATION_PORT_OFFSET: u32 = 2;
const PORT_LENGTH: u32 = 2;

const ICMP_PORT_UNREACH: u8 = 3;
const ICMPV6_PORT_UNREACH: u8 = 4;
const UNUSED_ICMP_CODE: u8 = 0;

const ZERO: [u8; 4] = 0u32.to_ne_bytes();

/// How a rule generates the index into a backend map. Each has the number of backends.
#[derive(Clone, Copy)]
pub(super) enum BackendIndex {
    Random(u32),
    InTurn(u32),
}

#[derive(Clone)]
pub(super) struct Rule {
    family: IpFamily,
    expressions: Expressions,
}

/// Matches.
impl Rule {
    /// `ip saddr CIDR` or `ip daddr CIDR`
    pub fn match_cidr(self, field: Field, cidr: IpNet) -> Self {
        if cidr.prefix_len() == 0 {
            self
        } else {
            self.compare_cidr(field, CmpOps::Eq, cidr)
        }
    }

    /// `ip saddr != CIDR` or `ip daddr != CIDR`
    pub fn match_outside_cidr(self, field: Field, cidr: IpNet) -> Self {
        self.compare_cidr(field, CmpOps::Neq, cidr)
    }

    /// `ip saddr != CIDR` or `iifname != NAME`
    pub fn match_non_pod_client(self, detector: &LocalTrafficDetector) -> Self {
        let interface = match detector {
            LocalTrafficDetector::Cidr(cidr) => {
                return self.match_outside_cidr(Field::SourceIp, *cidr);
            }
            // The padding makes the kernel compare the whole name instead of a prefix.
            LocalTrafficDetector::BridgeInterface(name) => {
                format!("{name:\0<width$}", width = libc::IFNAMSIZ)
            }
            LocalTrafficDetector::InterfaceNamePrefix(prefix) => prefix.clone(),
        };
        self.load_meta(MetaKeys::Iifname)
            .compare(CmpOps::Neq, interface.as_bytes())
    }

    /// `fib saddr type local` or `fib daddr type local`
    pub fn match_local(self, field: Field) -> Self {
        self.compare_with_local(field, CmpOps::Eq)
    }

    /// `fib saddr type != local` or `fib daddr type != local`
    pub fn match_non_local(self, field: Field) -> Self {
        self.compare_with_local(field, CmpOps::Neq)
    }

    /// `meta l4proto PROTOCOL`
    pub fn match_protocol(self, protocol: Protocol) -> Self {
        self.load_fields(&[Field::Protocol])
            .compare(CmpOps::Eq, &[protocol as u8])
    }

    /// `meta mark & MARK != 0`
    pub fn match_mark(self, mark: u32) -> Self {
        self.load_meta(MetaKeys::Mark).test_bit(mark)
    }

    /// `ct mark & MARK != 0`
    pub fn match_conntrack_mark(mut self, mark: u32) -> Self {
        self.expressions
            .load_conntrack(Register::FIRST, CtKeys::Mark);
        self.test_bit(mark)
    }

    /// `ct status dnat`
    pub fn match_dnat_status(mut self) -> Self {
        self.expressions
            .load_conntrack(Register::FIRST, CtKeys::Status);
        self.test_bit(NfCtStatus::DstNat as u32)
    }

    /// For each, `numgen random mod COUNT 0`, `numgen inc mod COUNT 0` or `jhash ip saddr mod COUNT seed SEED 0`
    pub fn match_conditions(mut self, conditions: &[Condition]) -> Self {
        let register = Register::FIRST;
        for condition in conditions {
            match *condition {
                Condition::Random { count } => {
                    self.expressions
                        .load_number(register, NumgenTypes::Random, count)
                }
                Condition::Turn { count } => {
                    self.expressions
                        .load_number(register, NumgenTypes::Incremental, count)
                }
                Condition::SourceHash { count, seed } => {
                    let length = Field::SourceIp.length(self.family);
                    self = self.load_fields(&[Field::SourceIp]);
                    self.expressions.hash(register, length, count, seed);
                }
            }
            self = self.compare(CmpOps::Eq, &ZERO);
        }
        self
    }

    /// `KEY @SET`
    pub fn match_set(self, set: Set) -> Self {
        self.load_fields(set.key()).lookup(set.name(), None)
    }

    /// `ip saddr @SET`
    pub fn match_affinity_set(self, set: &str) -> Self {
        self.load_fields(&[Field::SourceIp]).lookup(set, None)
    }
}

/// Statements.
impl Rule {
    /// `drop` or `goto CHAIN`
    pub fn verdict(mut self, verdict: Verdict<'_>) -> Self {
        self.expressions.set_verdict(verdict);
        self
    }

    /// `KEY vmap @MAP`
    pub fn verdict_map(self, map: Set) -> Self {
        self.load_fields(map.key())
            .lookup(map.name(), Some(Register::VERDICT))
    }

    /// `dnat to KEY . numgen random mod COUNT map @MAP`, or with `numgen inc`
    pub fn dnat_by_map(self, index: BackendIndex, map: Set) -> Self {
        self.load_fields_with_index(map.key(), index)
            .lookup(map.name(), Some(Register::FIRST))
            .dnat()
    }

    /// `meta l4proto PROTOCOL dnat to BACKEND`. Without the match, `nft` could not restore the rule that it has listed.
    pub fn dnat_to(mut self, protocol: Protocol, backend: SocketAddr) -> Self {
        self = self.match_protocol(protocol);
        let port_register = self.register_after(&[Field::DestinationIp]);
        self.expressions
            .load_immediate(Register::FIRST, &octets(backend.ip()));
        self.expressions
            .load_immediate(port_register, &backend.port().to_be_bytes());
        self.dnat()
    }

    /// `update @SET { ip saddr }`
    pub fn update_affinity_set(mut self, set: &str) -> Self {
        self = self.load_fields(&[Field::SourceIp]);
        self.expressions.update_set(set, Register::FIRST);
        self
    }

    /// `meta mark set meta mark | MARK`
    pub fn set_mark(self, mark: u32) -> Self {
        self.replace_mark_bits(mark, mark)
    }

    /// `meta mark set meta mark & ~MARK`
    pub fn clear_mark(self, mark: u32) -> Self {
        self.replace_mark_bits(mark, 0)
    }

    /// `ct mark set ct mark & ~BITS | VALUE`
    pub fn replace_conntrack_mark_bits(mut self, bits: u32, value: u32) -> Self {
        self.expressions
            .load_conntrack(Register::FIRST, CtKeys::Mark);
        self = self.bitwise(&(!bits).to_ne_bytes(), &value.to_ne_bytes());
        self.expressions
            .set_conntrack(CtKeys::Mark, Register::FIRST);
        self
    }

    /// `masquerade fully-random`
    pub fn masquerade(mut self) -> Self {
        self.expressions.masquerade(NatRangeFlags::ProtoRandomFully);
        self
    }

    /// `reject with tcp reset`
    pub fn reject_with_tcp_reset(mut self) -> Self {
        self.expressions
            .reject(RejectTypes::TcpRst, UNUSED_ICMP_CODE);
        self
    }

    /// `reject`
    pub fn reject(mut self) -> Self {
        let code = self.family.select(ICMP_PORT_UNREACH, ICMPV6_PORT_UNREACH);
        self.expressions.reject(RejectTypes::IcmpUnreach, code);
        self
    }
}

impl Rule {
    pub fn new(family: IpFamily) -> Self {
        Self {
            family,
            expressions: Expressions::default(),
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.expressions.as_bytes()
    }

    /// Loads fields into consecutive registers. None of them may be a backend index.
    fn load_fields(self, fields: &[Field]) -> Self {
        self.load_fields_with_index(fields, BackendIndex::Random(1))
    }

    /// Loads fields into consecutive registers.
    fn load_fields_with_index(mut self, fields: &[Field], index: BackendIndex) -> Self {
        use PayloadBase::{NetworkHeader, TransportHeader};
        let family = self.family;
        for (position, field) in fields.iter().enumerate() {
            let register = self.register_after(&fields[..position]);
            let expressions = &mut self.expressions;
            match field {
                Field::SourceIp => {
                    let offset = family.select(IPV4_SOURCE_OFFSET, IPV6_SOURCE_OFFSET);
                    expressions.load_payload(register, NetworkHeader, offset, field.length(family));
                }
                Field::DestinationIp => {
                    let offset = family.select(IPV4_DESTINATION_OFFSET, IPV6_DESTINATION_OFFSET);
                    expressions.load_payload(register, NetworkHeader, offset, field.length(family));
                }
                Field::DestinationPort => {
                    let offset = DESTINATION_PORT_OFFSET;
                    expressions.load_payload(register, TransportHeader, offset, PORT_LENGTH);
                }
                Field::Protocol => expressions.load_meta(register, MetaKeys::L4Proto),
                Field::BackendIndex => match index {
                    BackendIndex::Random(count) => {
                        expressions.load_number(register, NumgenTypes::Random, count)
                    }
                    BackendIndex::InTurn(count) => {
                        expressions.load_number(register, NumgenTypes::Incremental, count)
                    }
                },
            }
        }
        self
    }

    fn load_meta(mut self, key: MetaKeys) -> Self {
        self.expressions.load_meta(Register::FIRST, key);
        self
    }

    fn register_after(&self, fields: &[Field]) -> Register {
        Register::at_offset(Field::total_length(fields, self.family))
    }

    fn compare(mut self, operator: CmpOps, value: &[u8]) -> Self {
        self.expressions.compare(Register::FIRST, operator, value);
        self
    }

    fn compare_cidr(self, field: Field, operator: CmpOps, cidr: IpNet) -> Self {
        let zeros = octets(self.family.unspecified());
        self.load_fields(&[field])
            .bitwise(&octets(cidr.netmask()), &zeros)
            .compare(operator, &octets(cidr.network()))
    }

    fn compare_with_local(mut self, field: Field, operator: CmpOps) -> Self {
        let address = match field {
            Field::SourceIp => FibFlags::Saddr,
            _ => FibFlags::Daddr,
        };
        self.expressions.load_address_type(Register::FIRST, address);
        self.compare(operator, &u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    fn test_bit(self, bit: u32) -> Self {
        self.bitwise(&bit.to_ne_bytes(), &ZERO)
            .compare(CmpOps::Neq, &ZERO)
    }

    fn replace_mark_bits(mut self, bits: u32, value: u32) -> Self {
        self = self
            .load_meta(MetaKeys::Mark)
            .bitwise(&(!bits).to_ne_bytes(), &value.to_ne_bytes());
        self.expressions.set_meta(MetaKeys::Mark, Register::FIRST);
        self
    }

    fn bitwise(mut self, mask: &[u8], xor: &[u8]) -> Self {
        self.expressions.bitwise(Register::FIRST, mask, xor);
        self
    }

    fn lookup(mut self, set: &str, to: Option<Register>) -> Self {
        self.expressions.lookup(set, Register::FIRST, to);
        self
    }

    /// Translates the destination to the IP and port that the first registers hold.
    fn dnat(mut self) -> Self {
        let port_register = self.register_after(&[Field::DestinationIp]);
        self.expressions
            .dnat(self.family, Register::FIRST, port_register);
        self
    }
}
