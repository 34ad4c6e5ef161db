//! The chains that frontends lead to. A chain's name follows from its content, so it is made and deleted, never edited.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::batch::Batch;
use super::rule::{Rule, Verdict};
use super::sets::{Field, Set};
use super::skeleton::REFUSE;
use crate::dataplane::digest;
use crate::frontends::{Affinity, Backend, Frontend, Masquerade, Target};
use crate::model::Family;
use crate::network::Network;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Chain {
    /// Drops clients outside the ranges, and passes the others on.
    Guard(Arc<[IpNet]>, Route),
    Route(Route),
    /// Binds the client to a backend, in a set of the same name, and sends it there.
    Sticky(Sticky),
}

/// The shape of a frontend.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Route {
    node_port: bool,
    masquerade: Masquerade,
    choice: Choice,
    outside: Option<Choice>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Choice {
    /// One of so many elements of a map of backends.
    Random(u32),
    Sticky(Vec<Sticky>),
    Drop,
    Refuse,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Sticky {
    name: String,
    backend: SocketAddr,
    seconds: u32,
}

fn stickies(frontend: &Frontend) -> impl Iterator<Item = Sticky> {
    frontend.affinity.into_iter().flat_map(|affinity| {
        frontend
            .backends()
            .map(move |backend| Sticky::new(affinity, backend))
    })
}

impl Chain {
    /// The chain that the frontend's address leads to.
    pub fn entry(frontend: &Frontend) -> Self {
        let route = Route::new(frontend);
        if frontend.sources.is_empty() {
            Self::Route(route)
        } else {
            Self::Guard(frontend.sources.clone(), route)
        }
    }

    /// Each comes after those that it leads to.
    pub fn needed_by(frontend: &Frontend) -> Vec<Self> {
        let guard = (!frontend.sources.is_empty()).then(|| Self::entry(frontend));
        stickies(frontend)
            .map(Self::Sticky)
            .chain([Self::Route(Route::new(frontend))])
            .chain(guard)
            .collect()
    }

    pub fn name(&self) -> String {
        match self {
            Self::Guard(sources, route) => {
                format!("guard-{}", digest(&format!("{sources:?} {route}")))
            }
            Self::Route(route) => route.to_string(),
            Self::Sticky(sticky) => sticky.name.clone(),
        }
    }

    pub fn add(&self, batch: &mut Batch, network: &Network) {
        if let Self::Sticky(sticky) = self {
            batch.add_client_set(&sticky.name, sticky.seconds);
        }
        batch.add_chain(&self.name(), &self.rules(batch.family, network));
    }

    pub fn delete(&self, batch: &mut Batch, network: &Network) {
        batch.delete_chain(&self.name(), self.rules(batch.family, network).len());
        if let Self::Sticky(sticky) = self {
            batch.delete_set(&sticky.name);
        }
    }

    fn rules(&self, family: Family, network: &Network) -> Vec<Rule> {
        let rule = || Rule::new(family);
        match self {
            Self::Guard(sources, route) => {
                let route = route.to_string();
                let allowed = sources.iter().map(|range| {
                    rule()
                        .within(Field::Source, *range)
                        .then(Verdict::Goto(&route))
                });
                allowed.chain([rule().then(Verdict::Drop)]).collect()
            }
            Self::Route(route) => route.rules(family, network),
            // Apart, since a full set ends the rule that updates it.
            Self::Sticky(sticky) => vec![
                rule().remember_client(&sticky.name),
                rule().translate_to(sticky.backend),
            ],
        }
    }
}

impl Route {
    fn new(frontend: &Frontend) -> Self {
        let choice = |target: &Target| match (target, frontend.affinity) {
            (Target::Backends(backends), None) => Choice::Random(backends.len() as u32),
            (Target::Backends(backends), Some(affinity)) => Choice::Sticky(
                backends
                    .iter()
                    .map(|backend| Sticky::new(affinity, backend))
                    .collect(),
            ),
            (Target::Drop, _) => Choice::Drop,
            (Target::Refuse, _) => Choice::Refuse,
        };
        Self {
            node_port: frontend.address.is_node_port(),
            masquerade: frontend.masquerade,
            choice: choice(&frontend.target),
            outside: frontend.outside.as_ref().map(choice),
        }
    }

    fn rules(&self, family: Family, network: &Network) -> Vec<Rule> {
        let anyone = Rule::new(family);
        let stranger = network
            .pod_traffic(family)
            .map(|pods| anyone.clone().not_from(pods));
        let no_pod = stranger.clone().unwrap_or_else(|| anyone.clone());
        let masqueraded = match self.masquerade {
            Masquerade::Always => Some(anyone.clone()),
            Masquerade::UnlessPod => stranger,
            Masquerade::FromNode => Some(no_pod.clone().if_local(Field::Source, true)),
        };
        let backends = |outside| Set::Backends {
            node_port: self.node_port,
            outside,
        };
        let mut rules = Vec::new();
        if let Some(choice) = &self.outside {
            rules.extend(choice.rules(&no_pod.if_local(Field::Source, false), backends(true)));
        }
        if !matches!(self.choice, Choice::Drop | Choice::Refuse) {
            rules.extend(masqueraded.map(|clients| clients.set_mark(network.mark, true)));
        }
        rules.extend(self.choice.rules(&anyone, backends(false)));
        rules
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let masqueraded = match self.masquerade {
            Masquerade::Always => "all",
            Masquerade::UnlessPod => "strangers",
            Masquerade::FromNode => "node",
        };
        write!(
            f,
            "{}-{}-masq-{masqueraded}",
            if self.node_port {
                "node-port"
            } else {
                "address"
            },
            self.choice
        )?;
        self.outside
            .iter()
            .try_for_each(|choice| write!(f, "-outside-{choice}"))
    }
}

impl Choice {
    /// Rules that leave no packet of `clients` undecided.
    fn rules(&self, clients: &Rule, backends: Set) -> Vec<Rule> {
        let rule = || clients.clone();
        match self {
            Self::Drop => vec![rule().then(Verdict::Drop)],
            Self::Refuse => vec![rule().then(Verdict::Goto(REFUSE))],
            // A packet that is here while the map shrinks can miss, and must not go on untranslated.
            Self::Random(count) => vec![
                rule().translate_to_one_of(*count, backends),
                rule().translate_to_one_of(1, backends),
                rule().then(Verdict::Drop),
            ],
            Self::Sticky(stickies) => {
                let known = stickies
                    .iter()
                    .map(|sticky| (rule().client_is_in(&sticky.name), sticky));
                let chances = (1..=stickies.len() as u32)
                    .rev()
                    .map(|remaining| rule().one_time_in(remaining));
                known
                    .chain(chances.zip(stickies))
                    .map(|(rule, sticky)| rule.then(Verdict::Goto(&sticky.name)))
                    .collect()
            }
        }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Random(count) => write!(f, "pick-{count}"),
            Self::Sticky(stickies) => f.write_str(&digest(
                &stickies
                    .iter()
                    .map(|sticky| &*sticky.name)
                    .collect::<String>(),
            )),
            Self::Drop => f.write_str("drop"),
            Self::Refuse => f.write_str("refuse"),
        }
    }
}

impl Sticky {
    fn new(affinity: Affinity, backend: &Backend) -> Self {
        let name = format!("sticky-{}", digest(&affinity.key(backend)));
        Self {
            name,
            backend: backend.socket(),
            seconds: affinity.seconds,
        }
    }
}
