//! Compares the table in the kernel with the transaction that would fill an empty one.

use std::collections::BTreeMap;

use super::batch::{
    Batch, ELEMENT_KEY, ELEMENT_LIST, ELEMENT_SET, RULE_CHAIN, RULE_EXPRESSIONS, message_type,
};
use super::rule::DATA_VALUE;
use super::sets::Set;
use super::{Connection, TABLE};
use crate::dataplane::{Difference, Error};
use crate::model::Family;
use crate::netlink::Value;

/// The attributes of each rule by chain and place, and of each element by set and key.
#[derive(Default)]
struct Contents {
    rules: BTreeMap<String, Vec<Vec<u8>>>,
    elements: BTreeMap<(Set, Vec<u8>), Vec<u8>>,
}

impl Contents {
    fn add_rule(&mut self, rule: Value<'_>) {
        let expressions = rule
            .get(RULE_EXPRESSIONS)
            .map(|list| list.0.to_vec())
            .unwrap_or_default();
        self.rules
            .entry(rule.text(RULE_CHAIN).unwrap_or_default().to_owned())
            .or_default()
            .push(expressions);
    }

    fn add_elements(&mut self, message: Value<'_>) {
        let Some(set) = Set::ALL
            .into_iter()
            .find(|set| message.text(ELEMENT_SET) == Some(set.name()))
        else {
            return;
        };
        for (_, element) in message
            .get(ELEMENT_LIST)
            .into_iter()
            .flat_map(Value::attributes)
        {
            let key = element
                .get(ELEMENT_KEY)
                .and_then(|key| key.get(DATA_VALUE))
                .map(|key| key.0.to_vec());
            self.elements
                .insert((set, key.unwrap_or_default()), element.0.to_vec());
        }
    }
}

pub(super) fn differences(
    connection: &Connection,
    filling: &Batch,
) -> Result<Vec<Difference>, Error> {
    let (family, mut wanted, mut found) =
        (filling.family, Contents::default(), Contents::default());
    for message in filling.unfinished().messages() {
        if message.kind == message_type(libc::NFT_MSG_NEWRULE) {
            wanted.add_rule(message.body());
        } else if message.kind == message_type(libc::NFT_MSG_NEWSETELEM) {
            wanted.add_elements(message.body());
        }
    }
    connection.visit_rules(family, TABLE, |rule| found.add_rule(rule))?;
    for set in Set::ALL {
        connection.visit_elements(family, TABLE, set.name(), |elements| {
            found.add_elements(elements)
        })?;
    }
    Ok(compare(family, wanted, found))
}

fn compare(family: Family, wanted: Contents, found: Contents) -> Vec<Difference> {
    let rules = |chains: BTreeMap<String, Vec<Vec<u8>>>| {
        let of_chain = |(chain, rules): (String, Vec<Vec<u8>>)| {
            let place = format!("{family} chain {chain}");
            rules
                .into_iter()
                .zip(1..)
                .map(move |(rule, number)| ((place.clone(), format!("rule {number}")), rule))
        };
        chains.into_iter().flat_map(of_chain).collect()
    };
    let elements = |elements: BTreeMap<(Set, Vec<u8>), Vec<u8>>| {
        let name = |set: Set, key: &[u8]| {
            (
                format!("{family} set {}", set.name()),
                set.describe_key(family, key),
            )
        };
        elements
            .into_iter()
            .map(|((set, key), element)| (name(set, &key), element))
            .collect()
    };
    let same_rule = |wanted: &Vec<u8>, found: &Vec<u8>| {
        let [wanted, found] =
            [wanted, found].map(|list| Value(list).attributes().collect::<Vec<_>>());
        wanted.len() == found.len()
            && wanted
                .iter()
                .zip(found)
                .all(|((_, wanted), (_, found))| wanted.is_within(found, same))
    };
    let same_element = |wanted: &Vec<u8>, found: &Vec<u8>| {
        Value(wanted).is_within(Value(found), |a, b| Some(a) == b)
    };
    let mut differences = Difference::between(rules(wanted.rules), rules(found.rules), same_rule);
    differences.extend(Difference::between(
        elements(wanted.elements),
        elements(found.elements),
        same_element,
    ));
    differences
}

/// The kernel leaves zeros out, and calls every fourth register by the name of the wide one that starts there.
fn same(written: &[u8], reported: Option<&[u8]>) -> bool {
    let Some(reported) = reported else {
        return written.iter().all(|byte| *byte == 0);
    };
    match (written, reported) {
        ([0, 0, 0, narrow @ (8 | 12 | 16 | 20)], [0, 0, 0, wide]) if *wide == narrow / 4 - 1 => {
            true
        }
        _ => written == reported,
    }
}
