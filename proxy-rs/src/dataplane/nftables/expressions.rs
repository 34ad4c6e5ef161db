//! Encodes the kernel's expressions, which are the instructions of a rule. Each method adds one expression.

use std::ffi::CStr;

use netlink_bindings::nftables::{
    CmpOps, CtKeys, FibFlags, MetaKeys, NatRangeFlags, NumgenTypes, PayloadBase, PushDataAttrs,
    PushExprAttrs, PushExprListAttrs, PushExprMasqAttrs, Registers, RejectTypes, VerdictCode,
};
use netlink_bindings::traits::Pusher;
use netlink_bindings::utils::{finalize_nested_header, push_nested_header};

use crate::model::IpFamily;
use crate::netlink::{nfproto, push_attribute};

// What `netlink-bindings` 0.3 lacks or gets wrong, from `linux/netfilter/nf_tables.h`.
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_DYNSET_SET_NAME: u16 = 1;
const NFTA_DYNSET_OP: u16 = 3;
const NFTA_DYNSET_SREG_KEY: u16 = 4;
const NFTA_HASH_SREG: u16 = 1;
const NFTA_HASH_DREG: u16 = 2;
const NFTA_HASH_LEN: u16 = 3;
const NFTA_HASH_MODULUS: u16 = 4;
const NFTA_HASH_SEED: u16 = 5;
/// The crate numbers this and `NFTA_LOOKUP_DREG` one too high.
const NFTA_LOOKUP_SREG: u16 = 2;
const NFTA_LOOKUP_DREG: u16 = 3;
/// The crate writes this in the host's byte order, but the kernel reads it as big-endian.
const NFTA_NG_DREG: u16 = 1;
/// The crate's `FibResult` omits `NFT_FIB_RESULT_UNSPEC`, so its values are one too low.
const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;

#[derive(Clone, Copy)]
pub(super) struct Register(u32);

impl Register {
    /// The length in bytes of a data register.
    pub const LENGTH: u32 = 4;
    pub const VERDICT: Self = Self(Registers::RegVerdict as u32);
    /// The first 32-bit data register. A longer value continues in the registers after it.
    pub const FIRST: Self = Self(Registers::Reg3200 as u32);

    /// The data register that starts `offset` bytes after the start of the first.
    pub fn at_offset(offset: u32) -> Self {
        Self(Self::FIRST.0 + offset / Self::LENGTH)
    }
}

#[derive(Clone, Copy)]
pub(super) enum Verdict<'a> {
    Drop,
    Goto(&'a str),
}

impl Verdict<'_> {
    /// Fills a data attribute with this verdict, and closes it.
    pub fn encode<Parent: Pusher>(self, data: PushDataAttrs<Parent>) -> Parent {
        let verdict = data.nested_verdict();
        let verdict = match self {
            Self::Drop => verdict.push_code(VerdictCode::Drop as u32),
            Self::Goto(chain) => verdict
                .push_code(VerdictCode::Goto as u32)
                .push_chain_bytes(chain.as_bytes()),
        };
        verdict.end_nested().end_nested()
    }
}

/// The encoded expressions of one rule.
#[derive(Clone, Default)]
pub(super) struct Expressions(Vec<u8>);

impl Expressions {
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn load_payload(&mut self, to: Register, base: PayloadBase, offset: u32, length: u32) {
        self.start_expression()
            .nested_data_payload()
            .push_dreg(to.0)
            .push_base(base as u32)
            .push_offset(offset)
            .push_len(length);
    }

    pub fn load_meta(&mut self, to: Register, key: MetaKeys) {
        self.start_expression()
            .nested_data_meta()
            .push_dreg(to.0)
            .push_key(key as u32);
    }

    pub fn load_conntrack(&mut self, to: Register, key: CtKeys) {
        self.start_expression()
            .nested_data_ct()
            .push_dreg(to.0)
            .push_key(key as u32);
    }

    /// Loads the `RTN_*` route type of the packet's source or destination address.
    pub fn load_address_type(&mut self, to: Register, address: FibFlags) {
        self.start_expression()
            .nested_data_fib()
            .push_dreg(to.0)
            .push_result(NFT_FIB_RESULT_ADDRTYPE)
            .push_flags(address as u32);
    }

    /// Loads a number below `modulus`: a random one, or the next of this expression's own counter.
    pub fn load_number(&mut self, to: Register, generator: NumgenTypes, modulus: u32) {
        let mut numgen = self.start_expression().nested_data_numgen();
        push_attribute(&mut numgen, NFTA_NG_DREG, &to.0.to_be_bytes());
        numgen.push_modulus(modulus).push_type(generator as u32);
    }

    /// Replaces `length` bytes with their Jenkins hash, scaled to a number below `modulus`.
    pub fn hash(&mut self, register: Register, length: u32, modulus: u32, seed: u32) {
        self.add_by_name(c"hash", |data| {
            for (attribute, value) in [
                (NFTA_HASH_SREG, register.0),
                (NFTA_HASH_DREG, register.0),
                (NFTA_HASH_LEN, length),
                (NFTA_HASH_MODULUS, modulus),
                (NFTA_HASH_SEED, seed),
            ] {
                push_attribute(data, attribute, &value.to_be_bytes());
            }
        });
    }

    pub fn load_immediate(&mut self, to: Register, value: &[u8]) {
        self.start_expression()
            .nested_data_immediate()
            .push_dreg(to.0)
            .nested_data()
            .push_value(value);
    }

    pub fn set_meta(&mut self, key: MetaKeys, from: Register) {
        self.start_expression()
            .nested_data_meta()
            .push_key(key as u32)
            .push_sreg(from.0);
    }

    pub fn set_conntrack(&mut self, key: CtKeys, from: Register) {
        self.start_expression()
            .nested_data_ct()
            .push_key(key as u32)
            .push_sreg(from.0);
    }

    pub fn set_verdict(&mut self, verdict: Verdict<'_>) {
        let immediate = self.start_expression().nested_data_immediate();
        verdict.encode(immediate.push_dreg(Register::VERDICT.0).nested_data());
    }

    /// Ends the rule unless the comparison holds.
    pub fn compare(&mut self, register: Register, operator: CmpOps, value: &[u8]) {
        self.start_expression()
            .nested_data_cmp()
            .push_sreg(register.0)
            .push_op(operator as u32)
            .nested_data()
            .push_value(value);
    }

    /// Computes `register = (register & mask) ^ xor`.
    pub fn bitwise(&mut self, register: Register, mask: &[u8], xor: &[u8]) {
        self.start_expression()
            .nested_data_bitwise()
            .push_sreg(register.0)
            .push_dreg(register.0)
            .push_len(mask.len() as u32)
            .nested_mask()
            .push_value(mask)
            .end_nested()
            .nested_xor()
            .push_value(xor);
    }

    /// Ends the rule unless the set has the key. For a map, it also loads the element's data into `to`.
    pub fn lookup(&mut self, set: &str, key: Register, to: Option<Register>) {
        let mut lookup = self
            .start_expression()
            .nested_data_lookup()
            .push_set_bytes(set.as_bytes());
        push_attribute(&mut lookup, NFTA_LOOKUP_SREG, &key.0.to_be_bytes());
        if let Some(to) = to {
            push_attribute(&mut lookup, NFTA_LOOKUP_DREG, &to.0.to_be_bytes());
        }
    }

    /// Adds the key to the set, or restarts its timeout.
    pub fn update_set(&mut self, set: &str, key: Register) {
        self.add_by_name(c"dynset", |data| {
            push_attribute(data, NFTA_DYNSET_SET_NAME, format!("{set}\0").as_bytes());
            push_attribute(
                data,
                NFTA_DYNSET_OP,
                &libc::NFT_DYNSET_OP_UPDATE.to_be_bytes(),
            );
            push_attribute(data, NFTA_DYNSET_SREG_KEY, &key.0.to_be_bytes());
        });
    }

    pub fn dnat(&mut self, family: IpFamily, ip: Register, port: Register) {
        self.start_expression()
            .nested_data_nat()
            .push_type(libc::NFT_NAT_DNAT as u32)
            .push_family(nfproto(family).into())
            .push_reg_addr_min(ip.0)
            .push_reg_proto_min(port.0);
    }

    pub fn masquerade(&mut self, flag: NatRangeFlags) {
        self.add_by_name(c"masq", |data| {
            PushExprMasqAttrs::new(data).push_flags(flag as u32);
        });
    }

    pub fn reject(&mut self, reject_type: RejectTypes, icmp_code: u8) {
        self.start_expression()
            .nested_data_reject()
            .push_type(reject_type as u32)
            .push_icmp_code(icmp_code);
    }

    /// The expression's nested attributes are closed when the builder is dropped.
    fn start_expression(&mut self) -> PushExprAttrs<PushExprListAttrs<&mut Vec<u8>>> {
        PushExprListAttrs::new(&mut self.0).nested_elem()
    }

    /// Adds an expression that `netlink-bindings` has no `nested_data_*` method for.
    fn add_by_name(&mut self, name: &CStr, encode_data: impl FnOnce(&mut Vec<u8>)) {
        let mut expression = self.start_expression().push_name(name);
        let buffer = expression.as_vec_mut();
        let data_offset = push_nested_header(buffer, NFTA_EXPR_DATA);
        encode_data(buffer);
        finalize_nested_header(buffer, data_offset);
    }
}
