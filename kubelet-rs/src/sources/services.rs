//! The environment variables that describe Services to containers. Only each Service's cluster IP and ports are cached.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use component::watch::{Event, Selector};
use component::{ClientHandle, Tasks};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::offline::{Key, OfflineStore};
use crate::spec::PodExt;

/// How long a container start waits for the first list of Services before it fails.
const INITIAL_SYNC_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
#[error("the Services have not been listed yet, so its variables are not known")]
pub(crate) struct ServicesNotListed;

/// Namespace and name.
type ServiceKey = (String, String);
type ServiceMap = BTreeMap<ServiceKey, ServiceInfo>;

/// This is also its form in the offline store.
#[derive(Clone, Deserialize, Serialize)]
struct ServiceInfo {
    cluster_ip: IpAddr,
    ports: Vec<ServicePort>,
}

#[derive(Clone, Deserialize, Serialize)]
struct ServicePort {
    name: String,
    number: u16,
    /// In lower case.
    protocol: String,
}

/// A cache of the cluster's Services.
#[derive(Clone)]
pub(crate) struct ServiceCache {
    /// `None` until they have been listed.
    listed: watch::Receiver<Option<ServiceMap>>,
    offline: OfflineStore,
}

impl ServiceCache {
    pub(crate) fn watch(tasks: &Tasks, connection: ClientHandle, offline: OfflineStore) -> Self {
        let (sender, receiver) = watch::channel(None);
        let mut events = component::watch::all::<Service>(
            connection,
            Selector::by_fields("spec.clusterIP!=None"),
        );
        tasks.spawn("service-watch", async move {
            let mut relist = ServiceMap::new();
            while let Some(event) = events.next().await {
                apply(event, &mut relist, &sender);
            }
        });
        Self {
            listed: receiver,
            offline,
        }
    }

    pub(super) async fn until_listed(mut self) {
        self.listed.wait_for(Option::is_some).await.ok();
    }

    /// As upstream's `getServiceEnvVarMap`. Waits for the first list, except for a static pod, which may be the API
    /// server itself.
    pub(super) async fn variables(
        &self,
        pod: &Pod,
    ) -> Result<BTreeMap<String, String>, ServicesNotListed> {
        if self.listed.borrow().is_none()
            && let Some(stored) = self.offline.recall::<Vec<_>>(&Key::Services)
        {
            return Ok(variables(&stored.into_iter().collect(), pod));
        }
        if !pod.is_static() {
            let listed = tokio::time::timeout(INITIAL_SYNC_TIMEOUT, self.clone().until_listed());
            listed.await.map_err(|_| ServicesNotListed)?;
        }
        let services = self.listed.borrow();
        let services = services.as_ref();
        Ok(services.map(|all| variables(all, pod)).unwrap_or_default())
    }

    /// Has the offline store keep the Services that these pods have variables for.
    pub(crate) fn remember_for(&self, pods: &[Arc<Pod>]) {
        if let Some(services) = &*self.listed.borrow() {
            let used: BTreeMap<_, _> = pods.iter().flat_map(|pod| used_by(services, pod)).collect();
            self.offline.remember(Key::Services, &Vec::from_iter(used));
        }
    }
}

fn used_by<'a>(
    services: &'a ServiceMap,
    pod: &'a Pod,
) -> impl Iterator<Item = (&'a ServiceKey, &'a ServiceInfo)> {
    let namespace = pod.pod_namespace();
    let in_namespace = services
        .range((namespace.to_owned(), String::new())..)
        .take_while(move |((other, _), _)| other == namespace);
    let linked = in_namespace.filter(|_| pod.pod_spec().enable_service_links != Some(false));
    let api_server = services.get_key_value(&("default".to_owned(), "kubernetes".to_owned()));
    api_server.into_iter().chain(linked)
}

fn variables(services: &ServiceMap, pod: &Pod) -> BTreeMap<String, String> {
    let used = used_by(services, pod);
    used.flat_map(|((_, name), info)| info.variables(name))
        .collect()
}

/// Applies a watch event. A relist is collected in `relist`, and published only once it is complete.
fn apply(
    event: Event<Service>,
    relist: &mut ServiceMap,
    published: &watch::Sender<Option<ServiceMap>>,
) {
    let update = |key: ServiceKey, info: Option<ServiceInfo>| {
        published.send_modify(|services| {
            let services = services.get_or_insert_default();
            services.remove(&key);
            services.extend(info.map(|info| (key, info)));
        });
    };
    match event {
        Event::Init => relist.clear(),
        Event::InitApply(service) => {
            if let Some(info) = service_info(&service) {
                relist.insert(key(&service.metadata), info);
            }
        }
        Event::InitDone => {
            published.send_replace(Some(std::mem::take(relist)));
        }
        Event::Apply(service) => update(key(&service.metadata), service_info(&service)),
        Event::Delete(metadata) => update(key(&metadata), None),
        Event::Undecodable(metadata) => {
            let key = key(&metadata);
            let services = published.borrow();
            if let Some(last_version) = services.as_ref().and_then(|services| services.get(&key)) {
                relist.insert(key, last_version.clone());
            }
        }
    }
}

fn key(service: &ObjectMeta) -> ServiceKey {
    (
        service.namespace.clone().unwrap_or_default(),
        service.name.clone().unwrap_or_default(),
    )
}

/// `None` for a Service without a cluster IP.
fn service_info(service: &Service) -> Option<ServiceInfo> {
    let spec = service.spec.as_ref()?;
    let ports = spec.ports.iter().flatten().filter_map(|port| {
        let protocol = port.protocol.as_deref().unwrap_or("TCP").to_lowercase();
        Some(ServicePort {
            name: port.name.clone().unwrap_or_default(),
            number: port.port.try_into().ok()?,
            protocol,
        })
    });
    Some(ServiceInfo {
        cluster_ip: spec.cluster_ip.as_ref()?.parse().ok()?,
        ports: ports.collect(),
    })
}

impl ServiceInfo {
    /// As upstream's `FromServices`, including the variables of Docker links.
    fn variables(&self, service: &str) -> Vec<(String, String)> {
        let url = |port: &ServicePort| {
            format!(
                "{}://{}",
                port.protocol,
                SocketAddr::new(self.cluster_ip, port.number)
            )
        };
        let mut variables = vec![("SERVICE_HOST".to_owned(), self.cluster_ip.to_string())];
        if let Some(first) = self.ports.first() {
            variables.extend([
                ("SERVICE_PORT".to_owned(), first.number.to_string()),
                ("PORT".to_owned(), url(first)),
            ]);
        }
        for port in &self.ports {
            if !port.name.is_empty() {
                variables.push((
                    format!("SERVICE_PORT_{}", port.name),
                    port.number.to_string(),
                ));
            }
            let link = format!("PORT_{}_{}", port.number, port.protocol);
            let parts = [
                ("", url(port)),
                ("_PROTO", port.protocol.clone()),
                ("_PORT", port.number.to_string()),
                ("_ADDR", self.cluster_ip.to_string()),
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
