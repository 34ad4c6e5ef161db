//! The drivers that are registered, and calls to them.

use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::timeout;
use tonic::transport::Channel;

use super::protocol::{NodeCapabilities, NodeInfo};
use super::record::Record;
use crate::grpc::unary;
use crate::volumes::error::{Error, unmet};
use crate::volumes::limiter::Limiter;

const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// Drivers register again within moments of our own start, which is not worth an event.
const REGISTRATION_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Driver {
    pub(super) name: String,
    pub(super) channel: Channel,
    pub(super) info: NodeInfo,
}

impl Driver {
    /// Calls a method of the node service. After a time-out the driver may still be at work.
    pub(super) async fn call<Answer: Message + Default + 'static>(
        &self,
        call: &'static str,
        request: impl Message + 'static,
    ) -> Result<Answer, Error> {
        let answer = unary(
            &self.channel,
            format!("/csi.v1.Node/{call}"),
            request,
            CALL_TIMEOUT,
        )
        .await;
        answer.map_err(|status| Error::Driver {
            driver: self.name.clone(),
            call,
            status: Box::new(status),
        })
    }

    /// Asked each time, since a driver can be upgraded behind a registration that stays.
    pub(super) async fn abilities(&self) -> Result<NodeCapabilities, Error> {
        self.call("NodeGetCapabilities", ()).await
    }
}

#[derive(Clone, Default)]
pub(crate) struct Drivers {
    /// In the order of registration. During an upgrade a name may be there twice; the later one counts.
    registered: watch::Sender<Vec<Arc<Driver>>>,
    /// By a volume's name in the ledger.
    calls: Arc<Limiter<String, 1>>,
}

impl Drivers {
    pub(super) fn find(&self, name: &str) -> Option<Arc<Driver>> {
        self.registered
            .borrow()
            .iter()
            .rfind(|driver| driver.name == name)
            .cloned()
    }

    pub(super) async fn get(&self, name: &str) -> Result<Arc<Driver>, Error> {
        let mut drivers = self.subscribe();
        let registered =
            drivers.wait_for(|drivers| drivers.iter().any(|driver| driver.name == name));
        timeout(REGISTRATION_WAIT, registered).await.map(drop).ok();
        let Some(driver) = self.find(name) else {
            unmet!("CSI driver {name} is not registered on this node")
        };
        Ok(driver)
    }

    /// CSI allows one call at a time for a volume. Hold this during each that changes it.
    pub(super) async fn lock(&self, volume: &Record) -> Option<OwnedSemaphorePermit> {
        self.calls.acquire(volume.ledger_name()).await
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<Vec<Arc<Driver>>> {
        self.registered.subscribe()
    }

    /// The driver is registered until the result is dropped.
    pub(super) fn add(&self, driver: Driver) -> Registered {
        let driver = Arc::new(driver);
        self.registered
            .send_modify(|drivers| drivers.push(driver.clone()));
        Registered {
            drivers: self.clone(),
            driver,
        }
    }
}

pub(super) struct Registered {
    drivers: Drivers,
    driver: Arc<Driver>,
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.drivers
            .registered
            .send_modify(|drivers| drivers.retain(|driver| !Arc::ptr_eq(driver, &self.driver)));
    }
}
