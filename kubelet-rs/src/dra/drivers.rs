//! The registered DRA drivers, and the connection to each. During its upgrade a driver has two copies.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use component::{Backoff, Tasks};
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tonic::Code;

use super::error::Error;
use super::health::{DeviceReports, Report};
use super::protocol::{DriverClient, Services};
use super::state::Device;
use crate::grpc;
use crate::plugins::{Plugin, PluginHandler, PluginType, RegistrationGuard};

const RECONNECT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
const HEALTH_RETRY_DELAY: Duration = Duration::from_secs(5);

/// One registration of a driver.
struct DriverCopy {
    /// `None` while its socket takes no connection.
    client: Option<DriverClient>,
    health: DeviceReports,
}

/// By driver, and then by the number of the registration. A driver that has gone keeps its empty entry.
#[derive(Default)]
pub(crate) struct Registry(BTreeMap<String, BTreeMap<u64, DriverCopy>>);

impl Registry {
    /// The newest copy that is connected.
    pub(super) fn client(&self, driver: &str) -> Result<DriverClient, Error> {
        let client = self.copies(driver).find_map(|copy| copy.client.clone());
        client.ok_or_else(|| {
            let is_registered = self.copies(driver).next().is_some();
            let driver = driver.to_owned();
            if is_registered {
                Error::NotConnected { driver }
            } else {
                Error::NotRegistered { driver }
            }
        })
    }

    pub(super) fn health(&self, driver: &str, device: &Device) -> Option<&Report> {
        self.copies(driver).find_map(|copy| copy.health.get(device))
    }

    /// Every driver that has registered since the kubelet started.
    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    /// The newest first.
    fn copies(&self, driver: &str) -> impl Iterator<Item = &DriverCopy> + use<'_> {
        let copies = self.0.get(driver).into_iter();
        copies.flat_map(|copies| copies.values().rev())
    }
}

#[derive(Clone)]
pub(super) struct Drivers {
    pub(super) registry: watch::Sender<Registry>,
    tasks: Tasks,
    watches_health: bool,
    next_number: Arc<AtomicU64>,
}

impl Drivers {
    pub(super) fn new(tasks: Tasks, watches_health: bool) -> Self {
        Self {
            registry: watch::Sender::default(),
            tasks,
            watches_health,
            next_number: Arc::default(),
        }
    }

    fn register(&self, plugin: Plugin) -> anyhow::Result<RegistrationGuard> {
        anyhow::ensure!(!plugin.name.is_empty(), "DRA driver name is empty");
        let services = Services::choose(&plugin.supported_versions)?;
        let registration = Registration {
            registry: self.registry.clone(),
            driver: plugin.name,
            number: self.next_number.fetch_add(1, Ordering::Relaxed),
        };
        self.registry.send_modify(|registry| {
            let copy = DriverCopy {
                client: None,
                health: DeviceReports::default(),
            };
            let copies = registry.0.entry(registration.driver.clone()).or_default();
            copies.insert(registration.number, copy);
        });
        let task = registration.stay_connected(plugin.endpoint, services, self.watches_health);
        let task = self.tasks.spawn_finite("dra-driver", task);
        Ok(Box::new(AbortOnDropHandle::new(task)))
    }
}

impl PluginHandler for Drivers {
    fn plugin_type(&self) -> PluginType {
        PluginType::Dra
    }

    fn register_plugin(
        &self,
        plugin: Plugin,
    ) -> BoxFuture<'_, anyhow::Result<Option<RegistrationGuard>>> {
        std::future::ready(self.register(plugin).map(Some)).boxed()
    }
}

/// Dropping it removes the copy from the registry.
struct Registration {
    registry: watch::Sender<Registry>,
    driver: String,
    number: u64,
}

impl Registration {
    /// A driver that is killed leaves its registration socket behind, so only the connection shows that it has gone.
    async fn stay_connected(self, endpoint: PathBuf, services: Services, watches_health: bool) {
        let mut backoff = RECONNECT_BACKOFF;
        loop {
            if let Ok((channel, closed)) = grpc::connect_once(&endpoint).await {
                let client = DriverClient {
                    driver: self.driver.clone(),
                    services,
                    channel,
                };
                self.update(|copy| copy.client.replace(client.clone()).is_none());
                tokio::select! {
                    () = closed.cancelled() => {}
                    never = self.follow_health(&client), if watches_health => match never {},
                }
                tracing::info!(
                    driver = self.driver,
                    "the connection to a DRA driver has closed"
                );
                self.update(|copy| copy.client.take().is_some() | copy.health.clear());
            }
            backoff.wait().await;
        }
    }

    async fn follow_health(&self, client: &DriverClient) -> Infallible {
        loop {
            let outcome = self.read_health_stream(client).await;
            self.update(|copy| copy.health.clear());
            if let Err(status) = outcome {
                if status.code() == Code::Unimplemented {
                    return std::future::pending().await;
                }
                let error = status.message();
                tracing::debug!(
                    driver = self.driver,
                    error,
                    "cannot watch the health of devices"
                );
            }
            tokio::time::sleep(HEALTH_RETRY_DELAY).await;
        }
    }

    async fn read_health_stream(&self, client: &DriverClient) -> Result<(), tonic::Status> {
        let mut stream = client.watch_health().await?;
        let mut next_expiry = None;
        loop {
            let expiry = tokio::time::sleep_until(next_expiry.unwrap_or_else(Instant::now));
            let devices = tokio::select! {
                message = stream.message() => match message? {
                    Some(response) => response.devices,
                    None => return Ok(()),
                },
                () = expiry, if next_expiry.is_some() => Vec::new(),
            };
            self.update(|copy| {
                let has_changed = copy.health.update(devices, Instant::now());
                next_expiry = copy.health.next_expiry();
                has_changed
            });
        }
    }

    /// `change` returns whether subscribers should look again.
    fn update(&self, change: impl FnOnce(&mut DriverCopy) -> bool) {
        self.registry.send_if_modified(|registry| {
            let copies = registry.0.get_mut(&self.driver);
            let copy = copies.and_then(|copies| copies.get_mut(&self.number));
            copy.is_some_and(change)
        });
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.registry.send_modify(|registry| {
            if let Some(copies) = registry.0.get_mut(&self.driver) {
                copies.remove(&self.number);
            }
        });
    }
}
