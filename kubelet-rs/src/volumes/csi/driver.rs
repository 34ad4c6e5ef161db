//! The drivers that are registered, and calls to them.

use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::transport::Channel;

use super::protocol::{NodeCapabilities, NodeInfo};
use crate::grpc::unary;
use crate::volumes::error::{Error, unmet};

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

/// In the order of registration. During an upgrade a name may be there twice; the later one counts.
#[derive(Clone, Default)]
pub(crate) struct Drivers(watch::Sender<Vec<Arc<Driver>>>);

impl Drivers {
    pub(super) async fn get(&self, name: &str) -> Result<Arc<Driver>, Error> {
        let find = |drivers: &Vec<Arc<Driver>>| {
            drivers.iter().rfind(|driver| driver.name == name).cloned()
        };
        drop(
            timeout(
                REGISTRATION_WAIT,
                self.subscribe().wait_for(|drivers| find(drivers).is_some()),
            )
            .await,
        );
        let Some(driver) = find(&self.0.borrow()) else {
            unmet!("CSI driver {name} is not registered on this node")
        };
        Ok(driver)
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<Vec<Arc<Driver>>> {
        self.0.subscribe()
    }

    /// The driver is registered until the result is dropped.
    pub(super) fn add(&self, driver: Driver) -> Registered {
        let driver = Arc::new(driver);
        self.0.send_modify(|drivers| drivers.push(driver.clone()));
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
            .0
            .send_modify(|drivers| drivers.retain(|driver| !Arc::ptr_eq(driver, &self.driver)));
    }
}
