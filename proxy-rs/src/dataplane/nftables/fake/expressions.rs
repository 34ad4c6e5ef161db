//! Decodes a rule's expressions into text like that of `nft`, by tracking what each register holds.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use super::attributes::Attributes;
use super::uapi::*;
use crate::model::IpFamily;

/// The length in bytes of a 32-bit register, and of the fields that fill exactly one.
const REGISTER_LENGTH: usize = size_of::<u32>();

// The bytes that each field takes up in its packet header.
const IPV4_SOURCE: Range<i32> = 12..16;
const IPV4_DESTINATION: Range<i32> = 16..20;
const IPV6_SOURCE: Range<i32> = 8..24;
const IPV6_DESTINATION: Range<i32> = 24..40;
const DESTINATION_PORT: Range<i32> = 2..4;

/// The text of a rule or an element, and the chain and set that it refers to.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Decoded {
    pub words: Vec<String>,
    pub chain: Option<String>,
    pub set: Option<String>,
}

impl Decoded {
    pub fn add_verdict(&mut self, data: Attributes<'_>) {
        let verdict = data.get(NFTA_DATA_VERDICT).expect("a verdict");
        self.chain = verdict.string(NFTA_VERDICT_CHAIN).map(String::from);
        self.words
            .push(match (verdict.number(NFTA_VERDICT_CODE), &self.chain) {
                (Some(libc::NF_DROP), None) => "drop".into(),
                (Some(libc::NFT_GOTO), Some(chain)) => format!("goto {chain}"),
                other => panic!("the verdict {other:?} is unknown"),
            });
    }
}

/// What a register holds.
enum Operand {
    /// A field of the packet or its metadata, and the field's length in bytes.
    Field(String, usize),
    /// A field, and what it was ANDed and XORed with.
    Masked(String, Vec<u8>, Vec<u8>),
    Constant(Vec<u8>),
    /// The result of a lookup in a map.
    Mapped(String),
}

struct Decoder<'a> {
    family: IpFamily,
    key_length: &'a dyn Fn(&str) -> usize,
    registers: BTreeMap<i32, Operand>,
    decoded: Decoded,
}

pub(super) fn decode_rule(
    family: IpFamily,
    list: Attributes<'_>,
    key_length: &dyn Fn(&str) -> usize,
) -> Decoded {
    let mut decoder = Decoder {
        family,
        key_length,
        registers: BTreeMap::new(),
        decoded: Decoded::default(),
    };
    for expression in list.items() {
        let name = expression.string(NFTA_EXPR_NAME).expect("a name");
        decoder.decode(name, expression.get(NFTA_EXPR_DATA).expect("arguments"));
    }
    assert!(decoder.registers.is_empty(), "a value is never used");
    decoder.decoded
}

impl Decoder<'_> {
    fn decode(&mut self, name: &str, arguments: Attributes<'_>) {
        let has = |attribute| arguments.get(attribute).is_some();
        let number = |attribute| arguments.number(attribute).expect("a number");
        let string = |attribute| arguments.string(attribute).expect("a name");
        let nested = |attribute| arguments.get(attribute).expect("an argument");
        let data = |attribute| {
            nested(attribute)
                .get(NFTA_DATA_VALUE)
                .expect("a value")
                .0
                .to_vec()
        };
        match name {
            "payload" => {
                let length = number(NFTA_PAYLOAD_LEN);
                let field = self.payload(
                    number(NFTA_PAYLOAD_BASE),
                    number(NFTA_PAYLOAD_OFFSET),
                    length,
                );
                self.load(number(NFTA_PAYLOAD_DREG), field, length as usize);
            }
            "meta" if has(NFTA_META_DREG) => {
                let register = number(NFTA_META_DREG);
                match number(NFTA_META_KEY) {
                    libc::NFT_META_L4PROTO => self.load(register, "l4proto", size_of::<u8>()),
                    libc::NFT_META_MARK => self.load(register, "mark", REGISTER_LENGTH),
                    libc::NFT_META_IIFNAME => self.load(register, "iifname", libc::IFNAMSIZ),
                    key => panic!("the meta key {key} is unknown"),
                }
            }
            "meta" if number(NFTA_META_KEY) == libc::NFT_META_MARK => {
                self.set_mark("mark", number(NFTA_META_SREG))
            }
            "numgen" if number(NFTA_NG_TYPE) == libc::NFT_NG_RANDOM => {
                let field = format!("random mod {}", number(NFTA_NG_MODULUS));
                self.load(number(NFTA_NG_DREG), &field, REGISTER_LENGTH);
            }
            "numgen" if number(NFTA_NG_TYPE) == libc::NFT_NG_INCREMENTAL => {
                let field = format!("inc mod {}", number(NFTA_NG_MODULUS));
                self.load(number(NFTA_NG_DREG), &field, REGISTER_LENGTH);
            }
            "hash" => {
                let hashed =
                    self.take_fields(number(NFTA_HASH_SREG), number(NFTA_HASH_LEN) as usize);
                let field = format!(
                    "jhash {hashed} mod {} seed {:#x}",
                    number(NFTA_HASH_MODULUS),
                    number(NFTA_HASH_SEED)
                );
                self.load(number(NFTA_HASH_DREG), &field, REGISTER_LENGTH);
            }
            "fib" if number(NFTA_FIB_RESULT) == NFT_FIB_RESULT_ADDRTYPE => {
                let field = match number(NFTA_FIB_FLAGS) {
                    NFTA_FIB_F_SADDR => "fib saddr type",
                    NFTA_FIB_F_DADDR => "fib daddr type",
                    flags => panic!("the fib flags {flags} are unknown"),
                };
                self.load(number(NFTA_FIB_DREG), field, REGISTER_LENGTH);
            }
            "ct" if number(NFTA_CT_KEY) == libc::NFT_CT_STATUS => {
                self.load(number(NFTA_CT_DREG), "ct status", REGISTER_LENGTH)
            }
            "ct" if number(NFTA_CT_KEY) == libc::NFT_CT_MARK && has(NFTA_CT_DREG) => {
                self.load(number(NFTA_CT_DREG), "ct mark", REGISTER_LENGTH)
            }
            "ct" if number(NFTA_CT_KEY) == libc::NFT_CT_MARK => {
                self.set_mark("ct mark", number(NFTA_CT_SREG))
            }
            "bitwise" => {
                let field =
                    self.take_fields(number(NFTA_BITWISE_SREG), number(NFTA_BITWISE_LEN) as usize);
                let masked =
                    Operand::Masked(field, data(NFTA_BITWISE_MASK), data(NFTA_BITWISE_XOR));
                self.registers.insert(number(NFTA_BITWISE_DREG), masked);
            }
            "cmp" => self.compare(
                number(NFTA_CMP_SREG),
                number(NFTA_CMP_OP),
                &data(NFTA_CMP_DATA),
            ),
            "lookup" => self.lookup(
                string(NFTA_LOOKUP_SET),
                number(NFTA_LOOKUP_SREG),
                arguments.number(NFTA_LOOKUP_DREG),
            ),
            "dynset" if number(NFTA_DYNSET_OP) == libc::NFT_DYNSET_OP_UPDATE => {
                let set = string(NFTA_DYNSET_SET_NAME);
                let key = self.take_key(set, number(NFTA_DYNSET_SREG_KEY));
                self.emit(format!("update @{set} {{ {key} }}"));
            }
            "immediate" if number(NFTA_IMMEDIATE_DREG) == libc::NFT_REG_VERDICT => {
                self.decoded.add_verdict(nested(NFTA_IMMEDIATE_DATA))
            }
            "immediate" => {
                let constant = Operand::Constant(data(NFTA_IMMEDIATE_DATA));
                self.registers.insert(number(NFTA_IMMEDIATE_DREG), constant);
            }
            "nat" if number(NFTA_NAT_TYPE) == libc::NFT_NAT_DNAT => self.dnat(
                number(NFTA_NAT_REG_ADDR_MIN),
                number(NFTA_NAT_REG_PROTO_MIN),
            ),
            "masq" if number(NFTA_MASQ_FLAGS) == NF_NAT_RANGE_PROTO_RANDOM_FULLY => {
                self.emit("masquerade fully-random".into())
            }
            "reject" if number(NFTA_REJECT_TYPE) == libc::NFT_REJECT_TCP_RST => {
                self.emit("reject with tcp reset".into());
            }
            "reject" => {
                let [code] = arguments.array(NFTA_REJECT_ICMP_CODE).expect("a code");
                self.emit(format!("reject with icmp code {code}"));
            }
            _ => panic!("this use of {name} is unknown"),
        }
    }

    fn emit(&mut self, words: String) {
        self.decoded.words.push(words);
    }

    fn payload(&self, base: i32, offset: i32, length: i32) -> &'static str {
        const NETWORK: i32 = libc::NFT_PAYLOAD_NETWORK_HEADER;
        const TRANSPORT: i32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER;
        match (self.family, base, offset..offset + length) {
            (IpFamily::V4, NETWORK, IPV4_SOURCE) | (IpFamily::V6, NETWORK, IPV6_SOURCE) => "saddr",
            (IpFamily::V4, NETWORK, IPV4_DESTINATION)
            | (IpFamily::V6, NETWORK, IPV6_DESTINATION) => "daddr",
            (_, TRANSPORT, DESTINATION_PORT) => "dport",
            other => panic!("the payload {other:?} is unknown"),
        }
    }

    fn load(&mut self, register: i32, field: &str, length: usize) {
        let operand = Operand::Field(field.into(), length);
        self.registers.insert(register, operand);
    }

    fn take(&mut self, register: i32) -> Operand {
        self.registers.remove(&register).expect("a loaded register")
    }

    /// Takes the fields that fill `length` bytes, starting at the register `first`.
    fn take_fields(&mut self, first: i32, length: usize) -> String {
        let mut fields = Vec::new();
        let mut taken = 0;
        while taken < length {
            let Operand::Field(field, size) = self.take(first + (taken / REGISTER_LENGTH) as i32)
            else {
                panic!("a register holds no field");
            };
            fields.push(field);
            taken += size.next_multiple_of(REGISTER_LENGTH);
        }
        assert_eq!(taken, length, "{fields:?}");
        fields.join(" . ")
    }

    fn take_key(&mut self, set: &str, register: i32) -> String {
        self.decoded.set = Some(set.into());
        self.take_fields(register, (self.key_length)(set))
    }

    fn lookup(&mut self, set: &str, source: i32, destination: Option<i32>) {
        let key = self.take_key(set, source);
        match destination {
            None => self.emit(format!("{key} @{set}")),
            Some(libc::NFT_REG_VERDICT) => self.emit(format!("{key} vmap @{set}")),
            Some(register) => {
                let mapped = Operand::Mapped(format!("{key} map @{set}"));
                self.registers.insert(register, mapped);
            }
        }
    }

    fn compare(&mut self, register: i32, operator: i32, value: &[u8]) {
        let operator = match operator {
            libc::NFT_CMP_EQ => "==",
            libc::NFT_CMP_NEQ => "!=",
            _ => panic!("the operator {operator} is unknown"),
        };
        let words = match self.take(register) {
            Operand::Field(field, _) => {
                format!("{field} {operator} {}", format_constant(&field, value))
            }
            Operand::Masked(field, _, xor) if xor.iter().any(|byte| *byte != 0) => {
                panic!("{field} is flipped before it is compared")
            }
            Operand::Masked(field, and, _) if field.ends_with("addr") => {
                let prefix = ipnet::ip_mask_to_prefix(ip(&and)).expect("a prefix");
                format!("{field} {operator} {}/{prefix}", ip(value))
            }
            Operand::Masked(field, and, _) => {
                format!(
                    "{field} & {:#x} {operator} {}",
                    native_u32(&and),
                    native_u32(value)
                )
            }
            _ => panic!("nothing of the packet is compared"),
        };
        self.emit(words);
    }

    fn set_mark(&mut self, name: &str, register: i32) {
        let Operand::Masked(field, and, xor) = self.take(register) else {
            panic!("the whole mark is overwritten");
        };
        self.emit(match (!native_u32(&and), native_u32(&xor)) {
            (cleared, 0) => format!("{name} set {field} & ~{cleared:#x}"),
            (cleared, set) if cleared == set => format!("{name} set {field} | {set:#x}"),
            other => panic!("the change {other:?} of the mark is unknown"),
        });
    }

    fn dnat(&mut self, address: i32, port: i32) {
        let ip_bytes = self.family.select(IPV4_DESTINATION, IPV6_DESTINATION);
        assert_eq!((port - address) as usize, ip_bytes.len() / REGISTER_LENGTH);
        let target = match (self.take(address), self.registers.remove(&port)) {
            (Operand::Mapped(lookup), None) => lookup,
            (Operand::Constant(ip), Some(Operand::Constant(port))) => format_socket(&ip, &port),
            _ => panic!("the registers hold no backend"),
        };
        self.emit(format!("dnat to {target}"));
    }
}

fn format_constant(field: &str, value: &[u8]) -> String {
    match (field, value) {
        ("iifname", [.., 0]) => String::from_utf8_lossy(value).replace('\0', ""),
        ("iifname", _) => format!("{}*", String::from_utf8_lossy(value)),
        ("l4proto", [protocol]) => protocol.to_string(),
        _ if field.starts_with("fib") && native_u32(value) == u32::from(libc::RTN_LOCAL) => {
            "local".into()
        }
        _ => native_u32(value).to_string(),
    }
}

pub(super) fn format_socket(address: &[u8], port: &[u8]) -> String {
    SocketAddr::new(ip(address), u16::from_be_bytes([port[0], port[1]])).to_string()
}

fn ip(bytes: &[u8]) -> IpAddr {
    match <[u8; 4]>::try_from(bytes) {
        Ok(v4) => v4.into(),
        Err(_) => <[u8; 16]>::try_from(bytes).expect("an address").into(),
    }
}

fn native_u32(bytes: &[u8]) -> u32 {
    u32::from_ne_bytes(bytes.try_into().expect("four bytes"))
}
