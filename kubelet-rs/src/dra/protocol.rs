//! Calls to one copy of a DRA driver, in the versions that it has registered with.

use std::time::Duration;

use http::uri::PathAndQuery;
use tokio::time::Instant;
use tonic::client::Grpc;
use tonic::transport::Channel;
use tonic::{Code, Request, Status, Streaming};
use tonic_prost::ProstCodec;

pub(super) use self::messages::{DeviceHealth, HealthStatus, NodeWatchResourcesResponse};
use super::error::Error;
use super::metrics;
use super::state::{ClaimInfo, Device};
use crate::grpc;

grpc::generated_module!(messages, "dra");

const CALL_TIMEOUT: Duration = Duration::from_secs(45);
const PLUGIN_SERVICES: [&str; 2] = ["v1.DRAPlugin", "v1beta1.DRAPlugin"];
/// Comes before a plugin service's name in its paths, but not in a registration.
const PLUGIN_PACKAGE: &str = "k8s.io.kubelet.pkg.apis.dra";
const HEALTH_V1: &str = "v1.DRAResourceHealth";
const HEALTH_V1ALPHA1: &str = "v1alpha1.DRAResourceHealth";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Services {
    plugin: &'static str,
    health: &'static str,
}

impl Services {
    /// Takes the driver's first choice. The older health service is tried even if the driver does not list it, as
    /// upstream does before 1.37.
    pub(super) fn choose(offered: &[String]) -> anyhow::Result<Self> {
        let is_known = |name: &String| {
            PLUGIN_SERVICES
                .into_iter()
                .find(|known| *known == name.as_str())
        };
        let Some(plugin) = offered.iter().find_map(is_known) else {
            anyhow::bail!(
                "none of services supported by the plugin ({offered:?}) are supported by the kubelet \
                 ({PLUGIN_SERVICES:?})"
            );
        };
        let has_v1 = offered.iter().any(|name| name == HEALTH_V1);
        let health = if has_v1 { HEALTH_V1 } else { HEALTH_V1ALPHA1 };
        Ok(Self { plugin, health })
    }
}

#[derive(Clone)]
pub(super) struct DriverClient {
    pub(super) driver: String,
    pub(super) services: Services,
    pub(super) channel: Channel,
}

impl DriverClient {
    pub(super) async fn prepare(&self, claim: &ClaimInfo) -> Result<Vec<Device>, Error> {
        let method = "NodePrepareResources";
        let mut response: messages::NodePrepareResourcesResponse = self.call(method, claim).await?;
        let result = response.claims.remove(&claim.uid);
        self.check(method, claim, result.as_ref().map(|result| &*result.error))?;
        let devices = result.into_iter().flat_map(|result| result.devices);
        let convert = |device: messages::Device| Device {
            pool_name: device.pool_name,
            device_name: device.device_name,
            share_id: device.share_id,
            request_names: device.request_names,
            cdi_device_ids: device.cdi_device_ids,
        };
        Ok(devices.map(convert).collect())
    }

    pub(super) async fn unprepare(&self, claim: &ClaimInfo) -> Result<(), Error> {
        let method = "NodeUnprepareResources";
        let response: messages::NodeUnprepareResourcesResponse = self.call(method, claim).await?;
        let result = response.claims.get(&claim.uid);
        self.check(method, claim, result.map(|result| &*result.error))
    }

    pub(super) async fn watch_health(
        &self,
    ) -> Result<Streaming<NodeWatchResourcesResponse>, Status> {
        let path = format!("/{}/NodeWatchResources", self.services.health);
        let (mut client, path) = self.open(&path).await?;
        let request = Request::new(messages::NodeWatchResourcesRequest {});
        let response = client.server_streaming(request, path, ProstCodec::default());
        Ok(response.await?.into_inner())
    }

    /// One claim a call, so that a claim which is slow or fails delays no other.
    async fn call<Out>(&self, method: &'static str, claim: &ClaimInfo) -> Result<Out, Error>
    where
        Out: prost::Message + Default + 'static,
    {
        let path = format!("/{PLUGIN_PACKAGE}.{}/{method}", self.services.plugin);
        let claims = vec![messages::Claim {
            namespace: claim.key.namespace.clone(),
            uid: claim.uid.clone(),
            name: claim.key.name.clone(),
        }];
        let send = |request| async {
            let (mut client, path) = self.open(&path).await?;
            client.unary(request, path, ProstCodec::default()).await
        };
        let start = Instant::now();
        let outcome =
            grpc::with_timeout(CALL_TIMEOUT, messages::ClaimsRequest { claims }, send).await;
        let code = outcome.as_ref().map_or_else(Status::code, |_| Code::Ok);
        metrics::record_call(&self.driver, &path, code, start.elapsed());
        outcome.map_err(|status| {
            let cause = format!("rpc error: code = {code:?} desc = {}", status.message());
            self.failure(method, claim, cause)
        })
    }

    async fn open(&self, path: &str) -> Result<(Grpc<Channel>, PathAndQuery), Status> {
        let path =
            PathAndQuery::try_from(path).map_err(|error| Status::internal(error.to_string()))?;
        let mut client = Grpc::new(self.channel.clone());
        let ready = client.ready().await;
        ready.map_err(|error| Status::unavailable(error.to_string()))?;
        Ok((client, path))
    }

    /// `error` is that of the claim's result, or `None` if the answer has no result for it.
    fn check(
        &self,
        method: &'static str,
        claim: &ClaimInfo,
        error: Option<&str>,
    ) -> Result<(), Error> {
        match error.unwrap_or("the answer has no result for it") {
            "" => Ok(()),
            cause => Err(self.failure(method, claim, cause.to_owned())),
        }
    }

    fn failure(&self, method: &'static str, claim: &ClaimInfo, cause: String) -> Error {
        Error::Call {
            method,
            claim: claim.key.name.clone(),
            driver: self.driver.clone(),
            cause,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_drivers_first_choice_and_the_newest_health_service_are_taken() {
        let choose = |offered: &str| {
            let offered: Vec<_> = offered.split_whitespace().map(String::from).collect();
            let services = Services::choose(&offered).ok()?;
            Some([services.plugin, services.health])
        };
        assert_eq!(
            choose("v2.DRAPlugin v1beta1.DRAPlugin v1.DRAPlugin"),
            Some(["v1beta1.DRAPlugin", HEALTH_V1ALPHA1])
        );
        assert_eq!(
            choose("v1alpha1.DRAResourceHealth v1.DRAResourceHealth v1.DRAPlugin"),
            Some(["v1.DRAPlugin", HEALTH_V1])
        );
        assert_eq!(choose("1.0.0"), None);
        assert_eq!(choose(""), None);
    }
}
