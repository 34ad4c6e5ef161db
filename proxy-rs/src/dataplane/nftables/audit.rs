//! Compares the table in the kernel with the batch that would create it.

use std::collections::BTreeMap;

use netlink_bindings::nftables::{
    IterableRuleAttrs, IterableSetelemAttrs, RuleAttrs, SetelemListAttrs,
};
use netlink_bindings::utils::{IterableChunks, find_attr};

use super::base_rules::TABLE;
use super::batch::{Batch, message_type};
use super::connection::{Connection, confirm_mismatch};
use super::sets::Set;
use crate::dataplane::{Difference, Error};
use crate::model::IpFamily;
use crate::netlink::Dump;

/// The 32-bit registers that start a 128-bit register, each with that register. The kernel reports the latter.
const REGISTER_ALIASES: [(i32, i32); 4] = [
    (libc::NFT_REG32_00, libc::NFT_REG_1),
    (libc::NFT_REG32_04, libc::NFT_REG_2),
    (libc::NFT_REG32_08, libc::NFT_REG_3),
    (libc::NFT_REG32_12, libc::NFT_REG_4),
];

/// Encoded attributes, keyed by the descriptions of their chain or set and of their rule or element.
type DescribedAttributes<'a> = BTreeMap<(String, String), &'a [u8]>;

#[derive(Default)]
struct TableContents {
    /// The encoded expressions of each chain's rules, in order.
    rules: BTreeMap<String, Vec<Vec<u8>>>,
    /// The encoded attributes of each element, by set and key.
    elements: BTreeMap<(Set, Vec<u8>), Vec<u8>>,
}

impl TableContents {
    fn from_batch(batch: &Batch) -> Self {
        let mut contents = Self::default();
        for message in batch.without_end().messages() {
            if message.message_type == message_type(libc::NFT_MSG_NEWRULE) {
                contents.add_rule(RuleAttrs::new(message.attributes()));
            } else if message.message_type == message_type(libc::NFT_MSG_NEWSETELEM) {
                let list = SetelemListAttrs::new(message.attributes());
                let name = list.get_set().unwrap_or_default().to_string_lossy();
                let Some(set) = Set::from_name(&name) else {
                    continue;
                };
                for element in list.get_elements().unwrap_or_default().get_elem() {
                    contents.add_element(set, element);
                }
            }
        }
        contents
    }

    fn from_kernel(connection: &Connection, family: IpFamily) -> Result<Dump<Self>, Error> {
        let mut contents = Self::default();
        let mut dump = connection.visit_rules(family, TABLE, |rule| contents.add_rule(rule))?;
        for set in Set::ALL {
            let elements = connection.visit_elements(family, TABLE, set.name(), |element| {
                contents.add_element(set, element);
            })?;
            dump.is_interrupted |= elements.is_interrupted;
        }
        Ok(dump.with_value(contents))
    }

    fn add_rule(&mut self, rule: IterableRuleAttrs<'_>) {
        let chain = rule.get_chain().unwrap_or_default();
        let chain = chain.to_str().unwrap_or_default();
        let expressions = rule.get_expressions().unwrap_or_default();
        let rules = self.rules.entry(chain.to_owned()).or_default();
        rules.push(expressions.get_buf().to_vec());
    }

    fn add_element(&mut self, set: Set, element: IterableSetelemAttrs<'_>) {
        let key = element.get_key().and_then(|key| key.get_value());
        let key = key.unwrap_or_default().to_vec();
        self.elements.insert((set, key), element.get_buf().to_vec());
    }

    fn described_rules(&self, family: IpFamily) -> DescribedAttributes<'_> {
        let mut described = DescribedAttributes::new();
        for (chain, rules) in &self.rules {
            for (expressions, number) in rules.iter().zip(1..) {
                let chain = format!("{family} chain {chain}");
                described.insert((chain, format!("rule {number}")), expressions);
            }
        }
        described
    }

    fn described_elements(&self, family: IpFamily) -> DescribedAttributes<'_> {
        let mut described = DescribedAttributes::new();
        for ((set, key), attributes) in &self.elements {
            let key = set.describe_key(family, key);
            described.insert((format!("{family} set {}", set.name()), key), attributes);
        }
        described
    }
}

pub(super) fn differences(
    connection: &Connection,
    batch: &Batch,
) -> Result<Vec<Difference>, Error> {
    let family = batch.family;
    let expected = TableContents::from_batch(batch);
    let compare_with_kernel = || {
        let actual = TableContents::from_kernel(connection, family)?;
        Ok(Dump {
            value: compare(family, &expected, &actual.value),
            is_interrupted: actual.is_interrupted,
        })
    };
    confirm_mismatch(compare_with_kernel, Vec::is_empty)
}

fn compare(family: IpFamily, expected: &TableContents, actual: &TableContents) -> Vec<Difference> {
    let mut differences = Difference::between(
        expected.described_rules(family),
        actual.described_rules(family),
        |expected, actual| rule_matches(expected, actual),
    );
    differences.extend(Difference::between(
        expected.described_elements(family),
        actual.described_elements(family),
        |expected, actual| element_matches(expected, actual),
    ));
    differences
}

fn rule_matches(expected: &[u8], actual: &[u8]) -> bool {
    let expected = IterableChunks::new(expected);
    let actual = IterableChunks::new(actual);
    expected.count() == actual.count()
        && expected.zip(actual).all(|((_, expected), (_, actual))| {
            attributes_match(expected, actual, expression_value_matches)
        })
}

fn element_matches(expected: &[u8], actual: &[u8]) -> bool {
    attributes_match(expected, actual, |expected, actual| {
        Some(expected) == actual
    })
}

/// Whether every expected attribute has a match in `actual`. The kernel may report more attributes than were written.
fn attributes_match(
    expected: &[u8],
    actual: &[u8],
    value_matches: fn(&[u8], Option<&[u8]>) -> bool,
) -> bool {
    IterableChunks::new(expected).all(|(header, expected)| {
        let actual = find_attr(actual, header.r#type);
        if header.is_nested {
            attributes_match(expected, actual.unwrap_or_default(), value_matches)
        } else {
            value_matches(expected, actual)
        }
    })
}

fn expression_value_matches(expected: &[u8], actual: Option<&[u8]>) -> bool {
    let Some(actual) = actual else {
        // The kernel omits some attributes when they are zero.
        return expected.iter().all(|byte| *byte == 0);
    };
    let is_alias = |(narrow, wide): &(i32, i32)| {
        expected == narrow.to_be_bytes() && actual == wide.to_be_bytes()
    };
    expected == actual || REGISTER_ALIASES.iter().any(is_alias)
}
