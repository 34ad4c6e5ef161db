//! The answers to `services` and `explain`.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use component::console::Answer;
use component::report::{Report, Table};

use super::problems::Problem;
use crate::frontends::{Frontend, Here, Kind, Target, derive, left_out};
use crate::model::{Name, Port, Service, Store};

pub(super) struct Explainer<'a> {
    pub store: &'a Store,
    pub here: &'a Here,
    pub problems: Vec<Problem>,
}

/// A Service with its frontends, the endpoints that they leave out, and what keeps it from working.
struct Account {
    frontends: Vec<Frontend>,
    left_out: BTreeSet<[String; 3]>,
    trouble: Option<String>,
}

impl Explainer<'_> {
    pub fn services(&self) -> Report {
        let accounts: Vec<_> = self
            .store
            .names()
            .filter_map(|name| self.account(name))
            .collect();
        let rows = accounts.iter().flat_map(|account| {
            account.frontends.iter().map(|frontend| {
                let (name, kind) = (
                    frontend.service.name.to_string(),
                    format!("{:?}", frontend.kind),
                );
                let backends = frontend.target.backends().len().to_string();
                [
                    name,
                    kind,
                    address(frontend),
                    backends,
                    account.trouble.clone().unwrap_or_default(),
                ]
            })
        });
        let columns = ["service", "kind", "address", "backends", "cause"];
        let table = Table::new("frontends", columns, rows.collect::<BTreeSet<_>>());
        let troubled = accounts
            .iter()
            .filter(|account| account.trouble.is_some())
            .count();
        let summary = format!(
            "{troubled} of {} Services do not serve every client.",
            accounts.len()
        );
        Report {
            is_well: troubled == 0,
            summary,
            tables: vec![table],
        }
    }

    pub fn explain(&self, subject: &str) -> Answer {
        let name = match (subject.parse(), subject.split_once('/')) {
            (Ok(address), _) => self
                .owner(address)
                .ok_or_else(|| format!("no Service has the address {address}"))?,
            (Err(_), Some((namespace, name))) => Name::new(namespace, name),
            (Err(_), None) => Name::new("default", subject),
        };
        let absent = || {
            format!(
                "{name} is not a Service, or is headless, an external name or meant for another proxy"
            )
        };
        let Account {
            frontends,
            left_out,
            trouble,
        } = self.account(&name).ok_or_else(absent)?;
        let routes = frontends.iter().flat_map(routes);
        Ok(Report {
            is_well: trouble.is_none(),
            summary: format!(
                "{name}: {}",
                trouble
                    .as_deref()
                    .unwrap_or("every address leads to a backend")
            ),
            tables: vec![
                Table::new(
                    "frontends",
                    ["address", "kind", "clients", "backends"],
                    routes,
                ),
                Table::new("unused", ["endpoint", "address", "reason"], left_out),
            ],
        })
    }

    /// A node port is found under any IP that is no Service's own.
    fn owner(&self, wanted: SocketAddr) -> Option<Name> {
        let all = self
            .store
            .names()
            .filter_map(|name| self.store.service(name));
        let claims = all
            .flat_map(|(service, _)| derive(service, &[], self.here))
            .filter(|frontend| {
                let address = frontend.address;
                address.socket() == wanted
                    || address.is_node_port() && address.port == wanted.port()
            });
        let first = claims.min_by_key(|claim| {
            (
                claim.address.is_node_port(),
                claim.kind,
                claim.service.clone(),
            )
        })?;
        Some(first.service.name.clone())
    }

    fn account(&self, name: &Name) -> Option<Account> {
        let (service, slices) = self.store.service(name)?;
        let frontends = derive(service, &slices, self.here);
        let problem = self
            .problems
            .iter()
            .find(|problem| problem.service.name == *name);
        let mut trouble = problem.map(|problem| problem.message.clone());
        let mut unused = BTreeSet::new();
        for (frontend, port) in frontends
            .iter()
            .filter_map(|frontend| Some((frontend, port_of(service, frontend)?)))
        {
            for (clients, target, policy) in frontend.targets(service) {
                let reasons = left_out(&slices, port, frontend.address.family(), target, policy);
                if trouble.is_none() && target.backends().is_empty() {
                    let causes = reasons
                        .iter()
                        .map(|(_, reason)| &**reason)
                        .collect::<BTreeSet<_>>();
                    trouble = Some(format!(
                        "{} {} {clients}: {}",
                        address(frontend),
                        fate(target),
                        cause(causes)
                    ));
                }
                unused.extend(
                    reasons
                        .into_iter()
                        .map(|(ip, reason)| [ip.to_string(), address(frontend), reason]),
                );
            }
        }
        let no_family = || {
            frontends
                .is_empty()
                .then(|| "this node has no address of its IP family".to_owned())
        };
        Some(Account {
            trouble: trouble.or_else(no_family),
            frontends,
            left_out: unused,
        })
    }
}

fn port_of<'a>(
    service: &'a Service,
    Frontend { kind, address, .. }: &Frontend,
) -> Option<&'a Port> {
    service
        .ports
        .iter()
        .filter(|port| port.protocol == address.protocol)
        .find(|port| match kind {
            Kind::HealthCheck => false,
            Kind::NodePort => port.node_port == Some(address.port),
            Kind::ClusterIp | Kind::LoadBalancer | Kind::ExternalIp => port.number == address.port,
        })
}

fn routes(frontend: &Frontend) -> Vec<[String; 4]> {
    let row = |clients: &str, target: &Target| {
        let backends: Vec<_> = target
            .backends()
            .iter()
            .map(|backend| backend.socket().to_string())
            .collect();
        let backends = match frontend.kind {
            Kind::HealthCheck => {
                format!("the proxy answers that {} are on this node", backends.len())
            }
            _ if backends.is_empty() => format!("none: it {} them", fate(target)),
            _ => backends.join(" "),
        };
        let sources: String = frontend
            .sources
            .iter()
            .map(|range| format!(" {range}"))
            .collect();
        let only = if sources.is_empty() {
            ""
        } else {
            ", only from"
        };
        [
            address(frontend),
            format!("{:?}", frontend.kind),
            format!("{clients}{only}{sources}"),
            backends,
        ]
    };
    match &frontend.outside {
        None => vec![row("all", &frontend.target)],
        Some(outside) => vec![
            row("pods and this node", &frontend.target),
            row("outside", outside),
        ],
    }
}

fn address(Frontend { address, .. }: &Frontend) -> String {
    if address.is_node_port() {
        format!("{}:{}/{}", address.family(), address.port, address.protocol)
    } else {
        address.to_string()
    }
}

fn fate(target: &Target) -> &'static str {
    if *target == Target::Drop {
        "drops"
    } else {
        "refuses"
    }
}

fn cause(reasons: BTreeSet<&str>) -> String {
    if reasons.is_empty() {
        return "it has no endpoints, so no pod with an address matches its selector and target port".to_owned();
    }
    format!("each endpoint {}", Vec::from_iter(reasons).join(", or "))
}
