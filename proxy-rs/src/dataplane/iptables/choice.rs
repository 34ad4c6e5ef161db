//! The rules that choose a backend. A packet tries rules one by one, so many backends are split into groups.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

use super::rules::PREFIX;
use crate::dataplane::digest;
use crate::frontends::{Backend, Frontend};
use crate::netlink::octets;

const MOST_UNGROUPED: usize = 32;

/// The rules of chains in the `nat` table, by name.
pub(super) type ChainRules = BTreeMap<String, Vec<String>>;

/// Rules that send `clients` to the backend that they are bound to, or else to any with equal chance.
/// The chains that they lead to are added to `chains`.
pub(super) fn choose(
    frontend: &Frontend,
    clients: &str,
    backends: &[Backend],
    chains: &mut ChainRules,
) -> Vec<String> {
    let protocol = format!("-p {}", frontend.address.protocol);
    let clients = format!("{protocol} {clients}");
    let mut rules = Vec::new();
    if let Some(affinity) = frontend.affinity {
        rules.extend(backends.iter().map(|backend| {
            let list = client_list(&affinity.key(backend));
            format!(
                "{clients} {list} --update --seconds {} --reap {}",
                affinity.seconds,
                translate(backend)
            )
        }));
    }
    let any_of = |clients: &str, backends: &[Backend]| {
        let action = |backend| match frontend.affinity {
            Some(affinity) => format!(
                "{} --set {}",
                client_list(&affinity.key(backend)),
                translate(backend)
            ),
            None => translate(backend),
        };
        by_chance(
            clients,
            backends
                .iter()
                .map(|backend| (1, action(backend)))
                .collect(),
        )
    };
    if backends.len() <= MOST_UNGROUPED {
        return [rules, any_of(&clients, backends)].concat();
    }
    let jumps = groups(backends).into_iter().map(|(number, group)| {
        let chain = format!(
            "{PREFIX}{}",
            digest(&format!("{} {clients} {number}", frontend.address))
        );
        let jump = (group.len(), format!("-j {chain}"));
        chains.insert(chain, any_of(&protocol, &group));
        jump
    });
    [rules, by_chance(&clients, jumps.collect())].concat()
}

/// A backend's own address picks its group, so a change to one leaves the other groups as they are.
fn groups(backends: &[Backend]) -> BTreeMap<u64, Vec<Backend>> {
    let count = backends.len().isqrt().next_power_of_two() as u64;
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for backend in backends {
        // The standard library's hash may change with the compiler, and the rules with it.
        let hash = Sha256::new()
            .chain_update(octets(backend.ip))
            .chain_update(backend.port.to_be_bytes())
            .finalize();
        let number = u64::from(u16::from_be_bytes([hash[0], hash[1]])) % count;
        groups.entry(number).or_default().push(*backend);
    }
    groups
}

/// Takes each action in proportion to its weight.
fn by_chance(clients: &str, actions: Vec<(usize, String)>) -> Vec<String> {
    let mut remaining: usize = actions.iter().map(|(weight, _)| weight).sum();
    let rule = |(weight, action)| {
        let chance = weight as f64 / remaining as f64;
        remaining -= weight;
        match remaining {
            0 => format!("{clients} {action}"),
            _ => {
                format!("{clients} -m statistic --mode random --probability {chance:.10} {action}")
            }
        }
    };
    actions.into_iter().map(rule).collect()
}

fn client_list(key: &str) -> String {
    format!("-m recent --name {PREFIX}{}", digest(key))
}

fn translate(backend: &Backend) -> String {
    format!("-j DNAT --to-destination {}", backend.socket())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_action_is_as_likely_as_its_weight() {
        let rules = by_chance(
            "",
            [(1, "a"), (6, "b"), (2, "c")]
                .map(|(weight, name)| (weight, name.into()))
                .into(),
        );
        let random = " -m statistic --mode random --probability";
        assert_eq!(
            rules,
            [
                format!("{random} 0.1111111111 a"),
                format!("{random} 0.7500000000 b"),
                " c".into()
            ]
        );
    }

    #[test]
    fn groups_are_small_and_a_change_touches_one() {
        let backend = |number| Backend {
            ip: std::net::Ipv4Addr::from_bits(number).into(),
            port: 80,
            hairpin: false,
        };
        let backends: Vec<_> = (0..5000).map(backend).collect();
        let (before, after) = (groups(&backends), groups(&backends[1..]));
        assert!(before.len() <= 128 && before.values().all(|group| group.len() < 100));
        assert_eq!(
            before
                .iter()
                .filter(|(number, group)| after.get(number) != Some(group))
                .count(),
            1
        );
    }
}
