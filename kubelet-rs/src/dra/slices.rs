//! Removes the ResourceSlices of drivers that are not on the node, so that the scheduler sends no pods for them.

use std::collections::BTreeMap;
use std::time::Duration;

use component::api::status_code;
use component::{Api, Causes, ClientHandle, Tasks};
use http::StatusCode;
use k8s_openapi::api::resource::v1::ResourceSlice;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::drivers::Registry;
use crate::retry;

/// Lets a driver restart without having to publish its slices again.
const WIPING_DELAY: Duration = Duration::from_secs(30);

/// Begins with all of the node's slices, since any driver may have gone while no kubelet ran. A driver that runs
/// publishes its own again.
pub(super) async fn wipe_unserved(
    tasks: Tasks,
    connection: ClientHandle,
    node_name: String,
    mut registry: watch::Receiver<Registry>,
) {
    let of_node = format!("spec.nodeName={node_name}");
    wipe(&connection, &of_node).await;
    let mut wipes = BTreeMap::new();
    loop {
        let absent = absent_drivers(&registry.borrow_and_update());
        wipes.retain(|driver, _| absent.contains(driver));
        for driver in absent {
            let selector = format!("{of_node},spec.driver={driver}");
            let connection = connection.clone();
            wipes.entry(driver).or_insert_with(|| {
                let delayed = async move {
                    tokio::time::sleep(WIPING_DELAY).await;
                    wipe(&connection, &selector).await;
                    tracing::info!(
                        selector,
                        "removed the ResourceSlices of a DRA driver that has gone"
                    );
                };
                AbortOnDropHandle::new(tasks.spawn_finite("dra-slice-wipe", delayed))
            });
        }
        if registry.changed().await.is_err() {
            return;
        }
    }
}

fn absent_drivers(registry: &Registry) -> Vec<String> {
    let names = registry.names();
    let absent = names.filter(|driver| registry.client(driver).is_err());
    absent.cloned().collect()
}

async fn wipe(connection: &ClientHandle, selector: &str) {
    let attempt = || async {
        let slices = Api::<ResourceSlice>::all(connection.client().await);
        match slices.delete_collection(selector).await {
            // Not found means that the API server does not serve DRA.
            Err(error) if status_code(&error) != Some(StatusCode::NOT_FOUND.as_u16()) => {
                Err(Causes(&error).to_string())
            }
            _ => Ok(()),
        }
    };
    let report = |error| tracing::warn!(selector, error, "cannot remove ResourceSlices");
    retry::until_ok(attempt, report).await;
}
