//! Reads a rule's expressions back into words like those of `nft`, by following what each register holds.
//!
//! The attributes' numbers are those of `linux/netfilter/nf_tables.h`.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use super::number;
use crate::dataplane::nftables::rule::{DATA_VALUE, DATA_VERDICT};
use crate::model::Family;
use crate::netlink::Value;

/// A rule or an element, and what it refers to.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Decoded {
    pub words: Vec<String>,
    pub chain: Option<String>,
    pub set: Option<String>,
}

impl Decoded {
    pub fn add_verdict(&mut self, data: Value<'_>) {
        let verdict = data.get(DATA_VERDICT).expect("a verdict");
        self.chain = verdict.text(2).map(String::from);
        self.words.push(match (number(verdict, 1), &self.chain) {
            (Some(libc::NF_DROP), None) => "drop".into(),
            (Some(libc::NFT_GOTO), Some(chain)) => format!("goto {chain}"),
            other => panic!("the verdict {other:?} is unknown"),
        });
    }
}

/// What a register holds.
enum Operand {
    /// Something of the packet's, and its length in bytes.
    Field(String, usize),
    /// A field, and what it was ANDed and XORed with.
    Masked(String, Vec<u8>, Vec<u8>),
    Constant(Vec<u8>),
    /// The result of a lookup in a map.
    Mapped(String),
}

struct Decoder<'a> {
    family: Family,
    key_length: &'a dyn Fn(&str) -> usize,
    registers: BTreeMap<i32, Operand>,
    decoded: Decoded,
}

pub(super) fn rule(family: Family, list: Value<'_>, key_length: &dyn Fn(&str) -> usize) -> Decoded {
    let mut decoder = Decoder {
        family,
        key_length,
        registers: BTreeMap::new(),
        decoded: Decoded::default(),
    };
    for (_, expression) in list.attributes() {
        let name = expression.text(1).expect("a name");
        decoder.read(name, expression.get(2).expect("arguments"));
    }
    assert!(decoder.registers.is_empty(), "a value is never used");
    decoder.decoded
}

impl Decoder<'_> {
    fn read(&mut self, name: &str, arguments: Value<'_>) {
        let has = |kind| arguments.get(kind).is_some();
        let int = |kind| number(arguments, kind).expect("a number");
        let text = |kind| arguments.text(kind).expect("a name");
        let nested = |kind| arguments.get(kind).expect("an argument");
        let data = |kind| nested(kind).get(DATA_VALUE).expect("a value").0.to_vec();
        match name {
            "payload" => {
                let field = self.payload(int(2), int(3), int(4));
                self.load(int(1), field, int(4) as usize);
            }
            "meta" if has(1) => match int(2) {
                libc::NFT_META_L4PROTO => self.load(int(1), "l4proto", 1),
                libc::NFT_META_MARK => self.load(int(1), "mark", 4),
                libc::NFT_META_IIFNAME => self.load(int(1), "iifname", libc::IFNAMSIZ),
                key => panic!("the meta key {key} is unknown"),
            },
            "meta" if int(2) == libc::NFT_META_MARK => self.set_mark(int(3)),
            "numgen" if int(3) == libc::NFT_NG_RANDOM => {
                self.load(int(1), &format!("random mod {}", int(2)), 4);
            }
            "fib" if (int(2), int(3)) == (3, 1) => self.load(int(1), "fib saddr type", 4),
            "fib" if (int(2), int(3)) == (3, 2) => self.load(int(1), "fib daddr type", 4),
            "ct" if int(2) == libc::NFT_CT_STATUS => self.load(int(1), "ct status", 4),
            "bitwise" => {
                let field = self.take_fields(int(1), int(3) as usize);
                let masked = Operand::Masked(field, data(4), data(5));
                self.registers.insert(int(2), masked);
            }
            "cmp" => self.compare(int(1), int(2), &data(3)),
            "lookup" => self.look_up(text(1), int(2), number(arguments, 3)),
            "dynset" if int(3) == libc::NFT_DYNSET_OP_UPDATE => {
                let key = self.take_key(text(1), int(4));
                self.say(format!("update @{} {{ {key} }}", text(1)));
            }
            "immediate" if int(1) == libc::NFT_REG_VERDICT => self.decoded.add_verdict(nested(2)),
            "immediate" => drop(self.registers.insert(int(1), Operand::Constant(data(2)))),
            "nat" if int(1) == libc::NFT_NAT_DNAT => self.dnat(int(3), int(5)),
            "masq" if int(1) == 1 << 4 => self.say("masquerade fully-random".into()),
            "reject" if int(1) == libc::NFT_REJECT_TCP_RST => {
                self.say("reject with tcp reset".into());
            }
            "reject" => self.say(format!("reject with icmp code {}", nested(2).0[0])),
            _ => panic!("this use of {name} is unknown"),
        }
    }

    fn say(&mut self, words: String) {
        self.decoded.words.push(words);
    }

    fn payload(&self, header: i32, offset: i32, length: i32) -> &'static str {
        const NETWORK: i32 = libc::NFT_PAYLOAD_NETWORK_HEADER;
        match (self.family, header, offset, length) {
            (Family::V4, NETWORK, 12, 4) | (Family::V6, NETWORK, 8, 16) => "saddr",
            (Family::V4, NETWORK, 16, 4) | (Family::V6, NETWORK, 24, 16) => "daddr",
            (_, libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2) => "dport",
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

    /// The fields that fill so many bytes, from a register on.
    fn take_fields(&mut self, first: i32, length: usize) -> String {
        let mut fields = Vec::new();
        let mut taken = 0;
        while taken < length {
            let Operand::Field(field, size) = self.take(first + taken as i32 / 4) else {
                panic!("a register holds no field");
            };
            fields.push(field);
            taken += size.next_multiple_of(4);
        }
        assert_eq!(taken, length, "{fields:?}");
        fields.join(" . ")
    }

    fn take_key(&mut self, set: &str, register: i32) -> String {
        self.decoded.set = Some(set.into());
        self.take_fields(register, (self.key_length)(set))
    }

    fn look_up(&mut self, set: &str, source: i32, destination: Option<i32>) {
        let key = self.take_key(set, source);
        match destination {
            None => self.say(format!("{key} @{set}")),
            Some(libc::NFT_REG_VERDICT) => self.say(format!("{key} vmap @{set}")),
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
            Operand::Field(field, _) => format!("{field} {operator} {}", constant(&field, value)),
            Operand::Masked(field, _, xor) if xor.iter().any(|byte| *byte != 0) => {
                panic!("{field} is flipped before it is compared")
            }
            Operand::Masked(field, and, _) if field.ends_with("addr") => {
                let prefix = ipnet::ip_mask_to_prefix(ip(&and)).expect("a prefix");
                format!("{field} {operator} {}/{prefix}", ip(value))
            }
            Operand::Masked(field, and, _) => {
                format!("{field} & {:#x} {operator} {}", word(&and), word(value))
            }
            _ => panic!("nothing of the packet is compared"),
        };
        self.say(words);
    }

    fn set_mark(&mut self, register: i32) {
        let Operand::Masked(field, and, xor) = self.take(register) else {
            panic!("the whole mark is overwritten");
        };
        self.say(match (!word(&and), word(&xor)) {
            (cleared, 0) => format!("mark set {field} & ~{cleared:#x}"),
            (cleared, set) if cleared == set => format!("mark set {field} | {set:#x}"),
            other => panic!("the change {other:?} of the mark is unknown"),
        });
    }

    fn dnat(&mut self, address: i32, port: i32) {
        assert_eq!(port - address, self.family.choose(1, 4));
        let target = match (self.take(address), self.registers.remove(&port)) {
            (Operand::Mapped(lookup), None) => lookup,
            (Operand::Constant(ip), Some(Operand::Constant(port))) => socket(&ip, &port),
            _ => panic!("the registers hold no backend"),
        };
        self.say(format!("dnat to {target}"));
    }
}

fn constant(field: &str, value: &[u8]) -> String {
    match (field, value) {
        ("iifname", [.., 0]) => String::from_utf8_lossy(value).replace('\0', ""),
        ("iifname", _) => format!("{}*", String::from_utf8_lossy(value)),
        ("l4proto", [protocol]) => protocol.to_string(),
        _ if field.starts_with("fib") && word(value) == u32::from(libc::RTN_LOCAL) => {
            "local".into()
        }
        _ => word(value).to_string(),
    }
}

pub(super) fn socket(address: &[u8], port: &[u8]) -> String {
    SocketAddr::new(ip(address), u16::from_be_bytes([port[0], port[1]])).to_string()
}

fn ip(bytes: &[u8]) -> IpAddr {
    match <[u8; 4]>::try_from(bytes) {
        Ok(v4) => v4.into(),
        Err(_) => <[u8; 16]>::try_from(bytes).expect("an address").into(),
    }
}

fn word(bytes: &[u8]) -> u32 {
    u32::from_ne_bytes(bytes.try_into().expect("four bytes"))
}
