//! The variables by which containers find Services. Only a Service's address and ports are kept.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use component::watch::{Event, Selection};
use component::{Connection, Tasks};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::api::ObjectMeta;
use tokio::sync::watch;

use crate::spec::PodExt;

/// How long a start waits for the first listing before it says so.
const LISTING_TIMEOUT: Duration = Duration::from_secs(15);

/// By namespace and name. None until they have been listed.
type Catalogue = Option<BTreeMap<(String, String), Entry>>;

#[derive(Clone)]
struct Entry {
    ip: IpAddr,
    ports: Vec<Port>,
}

#[derive(Clone)]
struct Port {
    name: String,
    number: u16,
    protocol: String,
}

#[derive(Clone)]
pub(crate) struct Services(watch::Receiver<Catalogue>);

impl Services {
    pub(crate) fn watch(tasks: &Tasks, connection: Connection) -> Self {
        let (sender, receiver) = watch::channel(None);
        let mut events = component::watch::all::<Service>(
            connection,
            Selection::by_fields("spec.clusterIP!=None"),
        );
        tasks.spawn("service-watch", async move {
            let mut listing = BTreeMap::new();
            let change = |key, entry: Option<Entry>| {
                sender.send_modify(|catalogue: &mut Catalogue| {
                    let catalogue = catalogue.get_or_insert_default();
                    catalogue.remove(&key);
                    catalogue.extend(entry.map(|entry| (key, entry)));
                });
            };
            while let Some(event) = events.next().await {
                match event {
                    Event::Init => listing.clear(),
                    Event::InitApply(service) => {
                        listing.extend(entry(&service).map(|entry| (key(&service.metadata), entry)))
                    }
                    Event::InitDone => {
                        drop(sender.send_replace(Some(std::mem::take(&mut listing))))
                    }
                    Event::Apply(service) => change(key(&service.metadata), entry(&service)),
                    Event::Delete(service) => change(key(&service), None),
                    Event::Unreadable(service) => {
                        let (key, catalogue) = (key(&service), sender.borrow());
                        let last_version =
                            catalogue.as_ref().and_then(|all| all.get(&key)).cloned();
                        listing.extend(last_version.map(|entry| (key, entry)));
                    }
                }
            }
        });
        Self(receiver)
    }

    pub(super) async fn until_listed(mut self) {
        self.0.wait_for(Option::is_some).await.ok();
    }

    /// Needs the first listing, except for a static pod, which may be the API server itself.
    pub(super) async fn variables(&self, pod: &Pod) -> Result<BTreeMap<String, String>, String> {
        if !pod.is_static() {
            let listed = tokio::time::timeout(LISTING_TIMEOUT, self.clone().until_listed());
            let too_late = "the Services have not been listed yet, so its variables are not known";
            listed.await.map_err(|_| too_late.to_owned())?;
        }
        let catalogue = self.0.borrow();
        let Some(catalogue) = catalogue.as_ref() else {
            return Ok(BTreeMap::new());
        };
        let namespace = pod.pod_namespace();
        let own = catalogue
            .range((namespace.to_owned(), String::new())..)
            .take_while(|((other, _), _)| other == namespace);
        let own = own.filter(|_| pod.pod_spec().enable_service_links != Some(false));
        let api_server = catalogue.get_key_value(&("default".to_owned(), "kubernetes".to_owned()));
        Ok(api_server
            .into_iter()
            .chain(own)
            .flat_map(|((_, name), entry)| entry.variables(name))
            .collect())
    }
}

fn key(service: &ObjectMeta) -> (String, String) {
    (
        service.namespace.clone().unwrap_or_default(),
        service.name.clone().unwrap_or_default(),
    )
}

fn entry(service: &Service) -> Option<Entry> {
    let spec = service.spec.as_ref()?;
    let ports = spec.ports.iter().flatten().filter_map(|port| {
        let protocol = port.protocol.as_deref().unwrap_or("TCP").to_lowercase();
        Some(Port {
            name: port.name.clone().unwrap_or_default(),
            number: port.port.try_into().ok()?,
            protocol,
        })
    });
    Some(Entry {
        ip: spec.cluster_ip.as_ref()?.parse().ok()?,
        ports: ports.collect(),
    })
}

impl Entry {
    fn variables(&self, service: &str) -> Vec<(String, String)> {
        let url = |port: &Port| {
            format!(
                "{}://{}",
                port.protocol,
                SocketAddr::new(self.ip, port.number)
            )
        };
        let mut variables = vec![("SERVICE_HOST".to_owned(), self.ip.to_string())];
        if let Some(first) = self.ports.first() {
            variables.extend([
                ("SERVICE_PORT".to_owned(), first.number.to_string()),
                ("PORT".to_owned(), url(first)),
            ]);
        }
        for port in &self.ports {
            let (link, number) = (
                format!("PORT_{}_{}", port.number, port.protocol),
                port.number.to_string(),
            );
            variables.extend(
                (!port.name.is_empty())
                    .then(|| (format!("SERVICE_PORT_{}", port.name), number.clone())),
            );
            let parts = [
                ("", url(port)),
                ("_PROTO", port.protocol.clone()),
                ("_PORT", number),
                ("_ADDR", self.ip.to_string()),
            ];
            variables.extend(parts.map(|(suffix, value)| (format!("{link}{suffix}"), value)));
        }
        variables
            .into_iter()
            .map(|(name, value)| {
                (
                    format!("{service}_{name}").to_uppercase().replace('-', "_"),
                    value,
                )
            })
            .collect()
    }
}
