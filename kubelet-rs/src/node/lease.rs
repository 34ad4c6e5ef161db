//! The lease by which the control plane knows that the node is alive.

use std::sync::Arc;
use std::time::Duration;

use component::tasks::STALL_LIMIT;
use component::{Api, Backoff, Causes, Connection, Tasks};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::Resource;
use kube::api::ObjectMeta;
use tokio::sync::watch;

use super::registration::existing;

const TASK: &str = "lease";

pub(crate) fn keep_lease(
    tasks: &Tasks,
    connection: Connection,
    mut node: watch::Receiver<Option<Arc<Node>>>,
    duration_seconds: u32,
) {
    let period = Duration::from_secs(duration_seconds.into()) / 4;
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
    let heartbeat = tasks.heartbeat(TASK, STALL_LIMIT);
    tasks.spawn(TASK, async move {
        // The lease belongs to the Node and goes with it, so it is not renewed while there is none.
        while let Some(owner) = heartbeat.wait(existing(&mut node)).await {
            let client = heartbeat.wait(connection.client()).await;
            let renewal = renew(
                Api::namespaced(client, "kube-node-lease"),
                &owner,
                duration_seconds,
            );
            let outcome = tokio::time::timeout(period, renewal).await;
            let pause = match outcome.unwrap_or_else(|late| Err(kube::Error::Service(late.into())))
            {
                Ok(()) => {
                    backoff.reset();
                    period.mul_f64(1.0 + 0.04 * fastrand::f64())
                }
                Err(error) => {
                    tracing::warn!(error = %Causes(&error), "cannot renew the node's lease");
                    backoff.next_pause()
                }
            };
            heartbeat.wait(tokio::time::sleep(pause)).await;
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
