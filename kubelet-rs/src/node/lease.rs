//! Renews the node's Lease, which tells the control plane that the node is alive.

use std::sync::Arc;
use std::time::Duration;

use component::tasks::STALL_TIMEOUT;
use component::{Api, Backoff, Causes, ClientHandle, Tasks};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::Resource;
use kube::api::ObjectMeta;
use tokio::sync::watch;

use super::registration::wait_for_node;

pub(crate) const LEASE_NAMESPACE: &str = "kube-node-lease";
const TASK: &str = "lease";
const RENEWALS_PER_LEASE_DURATION: u32 = 4;
/// The largest share by which the renew interval is randomly lengthened.
const MAX_JITTER: f64 = 0.04;
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));

pub(crate) fn spawn_lease_renewal(
    tasks: &Tasks,
    connection: ClientHandle,
    mut node: watch::Receiver<Option<Arc<Node>>>,
    duration_seconds: u32,
) {
    let renew_interval = Duration::from_secs(duration_seconds.into()) / RENEWALS_PER_LEASE_DURATION;
    let mut backoff = RETRY_BACKOFF;
    let heartbeat = tasks.heartbeat(TASK, STALL_TIMEOUT);
    tasks.spawn(TASK, async move {
        // The Lease is owned by the Node and deleted with it, so it is not renewed while there is no Node.
        while let Some(owner) = heartbeat.wait(wait_for_node(&mut node)).await {
            let client = heartbeat.wait(connection.client()).await;
            let renewal = renew(
                Api::namespaced(client, LEASE_NAMESPACE),
                &owner,
                duration_seconds,
            );
            let outcome = tokio::time::timeout(renew_interval, renewal)
                .await
                .unwrap_or_else(|elapsed| Err(kube::Error::Service(elapsed.into())));
            let delay = match outcome {
                Ok(()) => {
                    backoff.reset();
                    renew_interval.mul_f64(1.0 + MAX_JITTER * fastrand::f64())
                }
                Err(error) => {
                    tracing::warn!(error = %Causes(&error), "cannot renew the node's lease");
                    backoff.next_delay()
                }
            };
            heartbeat.wait(tokio::time::sleep(delay)).await;
        }
    });
}

async fn renew(api: Api<Lease>, node: &Node, duration_seconds: u32) -> kube::Result<()> {
    let name = node.metadata.name.clone().unwrap_or_default();
    let lease = Lease {
        metadata: ObjectMeta {
            name: Some(name.clone()),
            owner_references: Some(node.owner_ref(&()).into_iter().collect()),
            ..Default::default()
        },
        spec: Some(LeaseSpec {
            holder_identity: Some(name.clone()),
            lease_duration_seconds: duration_seconds.try_into().ok(),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..Default::default()
        }),
    };
    api.apply(&name, "kubelet", &lease).await
}
