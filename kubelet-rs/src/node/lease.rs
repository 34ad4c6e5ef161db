//! The lease by which the control plane knows that the node is alive.

use std::sync::Arc;
use std::time::Duration;

use component::{Backoff, Causes, Connection};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::Resource;
use kube::api::{Api, ObjectMeta, Patch, PatchParams};
use tokio::sync::watch;

pub(crate) async fn keep_lease(
    connection: Connection,
    mut node: watch::Receiver<Option<Arc<Node>>>,
    duration_seconds: u32,
) {
    let period = Duration::from_secs(duration_seconds.into()) / 4;
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(7));
    loop {
        // The lease belongs to the Node and goes with it, so it is not renewed while there is none.
        let Ok(Some(owner)) = node
            .wait_for(Option::is_some)
            .await
            .map(|node| node.clone())
        else {
            return;
        };
        let renewal = renew(
            Api::namespaced(connection.client().await, "kube-node-lease"),
            &owner,
            duration_seconds,
        );
        match tokio::time::timeout(period, renewal)
            .await
            .unwrap_or_else(|late| Err(kube::Error::Service(late.into())))
        {
            Ok(()) => {
                backoff.reset();
                tokio::time::sleep(period.mul_f64(1.0 + 0.04 * fastrand::f64())).await;
            }
            Err(error) => {
                tracing::warn!(error = %Causes(&error), "cannot renew the node's lease");
                backoff.wait().await;
            }
        }
    }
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
    api.patch(
        &name,
        &PatchParams::apply("kubelet").force(),
        &Patch::Apply(lease),
    )
    .await
    .map(drop)
}
