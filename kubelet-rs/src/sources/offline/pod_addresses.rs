//! Tells the proxy where this node's pods are. After a reboot, its EndpointSlices on disk have their old addresses.

use std::path::Path;
use std::time::Duration;

use component::offline::{
    API_SERVER_TIMEOUT, FILE_MODE, POD_ADDRESSES_FILE, PodAddress, PodAddresses,
};
use component::{atomic_file, blocking};
use tokio::time::Instant;

use crate::pod_store::PodStore;
use crate::spec::PodExt;

const WRITE_INTERVAL: Duration = Duration::from_millis(500);
/// Longer than a kubelet that restarts while it is cut off takes to find its pods again.
const ADOPTION_TIME: Duration = API_SERVER_TIMEOUT.saturating_mul(6);

pub(crate) async fn publish_pod_addresses(pods: PodStore) {
    let mut changes = pods.subscribe();
    let mut written = None;
    let began = Instant::now();
    let left = tokio::fs::read(POD_ADDRESSES_FILE)
        .await
        .unwrap_or_default();
    // The last kubelet's pods run on, and their Services must not lose them meanwhile.
    let mut unadopted: PodAddresses = serde_json::from_slice(&left).unwrap_or_default();
    loop {
        changes.mark_unchanged();
        let mut addresses = addresses(&pods);
        unadopted
            .retain(|name, _| began.elapsed() < ADOPTION_TIME && !addresses.contains_key(name));
        addresses.extend(unadopted.clone());
        let text = serde_json::to_vec(&addresses).unwrap_or_default();
        if written.as_ref() != Some(&text) {
            let write = move || {
                atomic_file::write(Path::new(POD_ADDRESSES_FILE), &text, FILE_MODE).map(|()| text)
            };
            let warn = |error: &_| tracing::warn!(%error, "cannot write {POD_ADDRESSES_FILE}");
            written = blocking(write).await.inspect_err(warn).ok();
        }
        tokio::time::sleep(WRITE_INTERVAL).await;
        changes.changed().await.ok();
    }
}

fn addresses(pods: &PodStore) -> PodAddresses {
    let mut addresses = PodAddresses::new();
    for snapshot in pods.all().iter().filter(|one| !one.is_removed_from_source) {
        let pod = &snapshot.pod;
        let ips = pod.pod_status().pod_ips.iter().flatten();
        let address = PodAddress {
            ips: ips.filter_map(|one| one.ip.parse().ok()).collect(),
            ready: pod.is_ready(),
        };
        addresses.insert(pod.full_name(), address);
    }
    addresses
}
