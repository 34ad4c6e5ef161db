//! The registered CSI drivers, and the calls to their node services.

use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::Duration;

use component::metrics::histogram_by;
use prometheus::HistogramVec;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::{Instant, timeout};
use tonic::transport::Channel;
use tonic::{Code, Request, Response, Status};

use super::protocol::node_client::NodeClient;
use super::protocol::{
    NodeExpandVolumeRequest, NodeGetCapabilitiesRequest, NodeGetCapabilitiesResponse,
    NodeGetInfoRequest, NodeGetInfoResponse, NodeGetVolumeStatsRequest, NodeGetVolumeStatsResponse,
    NodePublishVolumeRequest, NodeStageVolumeRequest, NodeUnpublishVolumeRequest,
    NodeUnstageVolumeRequest,
};
use super::volume_data::VolumeData;
use crate::grpc;
use crate::metrics::STORAGE_BUCKETS;
use crate::volumes::error::{Error, failed_precondition};
use crate::volumes::limiter::KeyedSemaphore;

const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// Drivers register again just after the kubelet starts. Waiting this long for them avoids a needless event.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(2);

static CALL_DURATION: LazyLock<HistogramVec> = LazyLock::new(|| {
    let labels = ["driver_name", "grpc_status_code", "method_name", "migrated"];
    let help = "Time of calls to CSI drivers.";
    histogram_by("csi_operations_seconds", help, &labels, STORAGE_BUCKETS)
});

pub(super) struct Driver {
    pub(super) name: String,
    /// The latest answer to `NodeGetInfo`.
    info: Mutex<NodeGetInfoResponse>,
    client: NodeClient<Channel>,
}

impl Driver {
    pub(super) async fn connect(name: String, endpoint: &Path) -> Result<Self, Error> {
        let driver = Self {
            name,
            info: Mutex::default(),
            client: NodeClient::new(grpc::unix_channel(endpoint)),
        };
        driver.fetch_info().await?;
        Ok(driver)
    }

    pub(super) fn info(&self) -> NodeGetInfoResponse {
        let info = self.info.lock().unwrap_or_else(PoisonError::into_inner);
        info.clone()
    }

    /// Returns whether the answer has changed.
    async fn fetch_info(&self) -> Result<bool, Error> {
        let mut client = self.client.clone();
        let new = self
            .call("NodeGetInfo", NodeGetInfoRequest {}, |request| {
                client.node_get_info(request)
            })
            .await?;
        let mut info = self.info.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(std::mem::replace(&mut *info, new) != *info)
    }

    /// Not cached, because a driver can be upgraded while its registrar keeps running.
    pub(super) async fn capabilities(&self) -> Result<NodeGetCapabilitiesResponse, Error> {
        let mut client = self.client.clone();
        self.call(
            "NodeGetCapabilities",
            NodeGetCapabilitiesRequest {},
            |request| client.node_get_capabilities(request),
        )
        .await
    }

    pub(super) async fn stage_volume(&self, request: NodeStageVolumeRequest) -> Result<(), Error> {
        let mut client = self.client.clone();
        self.call("NodeStageVolume", request, |request| {
            client.node_stage_volume(request)
        })
        .await?;
        Ok(())
    }

    pub(super) async fn unstage_volume(
        &self,
        request: NodeUnstageVolumeRequest,
    ) -> Result<(), Error> {
        let mut client = self.client.clone();
        self.call("NodeUnstageVolume", request, |request| {
            client.node_unstage_volume(request)
        })
        .await?;
        Ok(())
    }

    pub(super) async fn publish_volume(
        &self,
        request: NodePublishVolumeRequest,
    ) -> Result<(), Error> {
        let mut client = self.client.clone();
        self.call("NodePublishVolume", request, |request| {
            client.node_publish_volume(request)
        })
        .await?;
        Ok(())
    }

    pub(super) async fn unpublish_volume(
        &self,
        request: NodeUnpublishVolumeRequest,
    ) -> Result<(), Error> {
        let mut client = self.client.clone();
        self.call("NodeUnpublishVolume", request, |request| {
            client.node_unpublish_volume(request)
        })
        .await?;
        Ok(())
    }

    pub(super) async fn expand_volume(
        &self,
        request: NodeExpandVolumeRequest,
    ) -> Result<(), Error> {
        let mut client = self.client.clone();
        self.call("NodeExpandVolume", request, |request| {
            client.node_expand_volume(request)
        })
        .await?;
        Ok(())
    }

    pub(super) async fn volume_stats(
        &self,
        request: NodeGetVolumeStatsRequest,
    ) -> Result<NodeGetVolumeStatsResponse, Error> {
        let mut client = self.client.clone();
        self.call("NodeGetVolumeStats", request, |request| {
            client.node_get_volume_stats(request)
        })
        .await
    }

    /// After a timeout, the operation may still be in progress in the driver.
    async fn call<In, Out, F>(
        &self,
        method: &'static str,
        message: In,
        send: impl FnOnce(Request<In>) -> F,
    ) -> Result<Out, Error>
    where
        F: Future<Output = Result<Response<Out>, Status>>,
    {
        let began = Instant::now();
        let outcome = grpc::with_timeout(CALL_TIMEOUT, message, send).await;
        let code = grpc::code_name(outcome.as_ref().err().map_or(Code::Ok, Status::code));
        let path = format!("/csi.v1.Node/{method}");
        CALL_DURATION
            .with_label_values(&[self.name.as_str(), &code, &path, "false"])
            .observe(began.elapsed().as_secs_f64());
        outcome.map_err(|status| Error::Driver {
            driver: self.name.clone(),
            method,
            status: Box::new(status),
        })
    }
}

#[derive(Clone, Default)]
pub(crate) struct Drivers {
    /// In order of registration. During an upgrade a name may appear twice, and the later one is used.
    registered: watch::Sender<Vec<Arc<Driver>>>,
    /// By unique volume name.
    volume_locks: Arc<KeyedSemaphore<String, 1>>,
}

impl Drivers {
    pub(super) fn find(&self, name: &str) -> Option<Arc<Driver>> {
        self.registered
            .borrow()
            .iter()
            .rfind(|driver| driver.name == name)
            .cloned()
    }

    /// As `find`, but waits briefly for the driver to register.
    pub(super) async fn get(&self, name: &str) -> Result<Arc<Driver>, Error> {
        let mut drivers = self.subscribe();
        let registered =
            drivers.wait_for(|drivers| drivers.iter().any(|driver| driver.name == name));
        timeout(REGISTRATION_TIMEOUT, registered).await.ok();
        let Some(driver) = self.find(name) else {
            failed_precondition!("CSI driver {name} is not registered on this node")
        };
        Ok(driver)
    }

    /// CSI allows one operation at a time on a volume. Hold this during each call that changes the volume.
    pub(super) async fn lock(&self, volume: &VolumeData) -> Option<OwnedSemaphorePermit> {
        self.volume_locks.acquire(volume.unique_name()).await
    }

    /// Asks the driver for its volume limit again, and tells the subscribers of a change. A failure keeps the old one.
    pub(super) async fn refresh_info(&self, driver: &Driver) {
        match driver.fetch_info().await {
            Ok(has_changed) => drop(self.registered.send_if_modified(|_| has_changed)),
            Err(error) => tracing::warn!(%error, "cannot update a CSI driver's volume limit"),
        }
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<Vec<Arc<Driver>>> {
        self.registered.subscribe()
    }

    /// The driver is registered until the result is dropped.
    pub(super) fn add(&self, driver: Driver) -> DriverRegistration {
        let driver = Arc::new(driver);
        self.registered
            .send_modify(|drivers| drivers.push(driver.clone()));
        DriverRegistration {
            drivers: self.clone(),
            driver,
        }
    }
}

pub(super) struct DriverRegistration {
    drivers: Drivers,
    driver: Arc<Driver>,
}

impl Drop for DriverRegistration {
    fn drop(&mut self) {
        self.drivers
            .registered
            .send_modify(|drivers| drivers.retain(|driver| !Arc::ptr_eq(driver, &self.driver)));
    }
}
