//! Keeps the checkpoints and the cpusets of running containers in step with the allocations.

use std::collections::HashMap;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{MissedTickBehavior, interval};
use tonic::Code;

use super::allocator::Allocator;
use super::topology::{Cpus, cpu_list};
use crate::ids::ContainerId;
use crate::pod_store::PodStore;
use crate::runtime::{Runtime, cri};
use crate::spec::PodExt;

const CONCURRENT_UPDATES: usize = 8;
const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);

/// The values of `cpuset.cpus` and `cpuset.mems`. One that is empty is left as it is.
#[derive(Clone, Default, PartialEq)]
struct Cpuset {
    cpus: String,
    memory_nodes: String,
}

enum Update {
    Running,
    Applied(Cpuset),
    Failed(Cpuset),
}

/// Acts whenever an allocation or a pod changes, and after `retry_delay` if something has failed.
/// An update that hangs holds up only its own container.
pub(crate) async fn sync_cpusets(
    allocator: Allocator,
    pods: PodStore,
    runtime: Runtime,
    retry_delay: Duration,
) {
    let mut allocation_changes = allocator.allocations.subscribe();
    let mut pod_changes = pods.subscribe();
    let mut retries = interval(retry_delay.max(MIN_RETRY_DELAY));
    retries.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut updates = HashMap::new();
    let mut running = FuturesUnordered::new();
    loop {
        allocator.update_gauges();
        let written = allocator.write_checkpoints().await;
        if let Err(error) = &written {
            tracing::warn!("{error}");
        }
        let mut wanted = wanted_cpusets(&allocator, &pods);
        updates.retain(|id, update| match update {
            Update::Running => true,
            Update::Applied(cpuset) | Update::Failed(cpuset) => wanted.get(id) == Some(&*cpuset),
        });
        wanted.retain(|id, _| !updates.contains_key(id));
        for (id, cpuset) in wanted.into_iter().take(CONCURRENT_UPDATES - running.len()) {
            updates.insert(id.clone(), Update::Running);
            running.push(update(&runtime, id, cpuset));
        }
        let is_failed = |update: &Update| matches!(update, Update::Failed(_));
        let has_failed = written.is_err() || updates.values().any(is_failed);
        tokio::select! {
            Some((id, outcome)) = running.next() => drop(updates.insert(id, outcome)),
            _ = allocation_changes.changed() => {}
            _ = pod_changes.changed() => {}
            _ = retries.tick(), if has_failed => updates.retain(|_, update| !is_failed(update)),
        }
    }
}

fn wanted_cpusets(allocator: &Allocator, pods: &PodStore) -> HashMap<ContainerId, Cpuset> {
    let shared: Cpus = (allocator.policy).shared_pool(&allocator.allocations.borrow());
    let mut wanted = HashMap::new();
    for (pod, instance) in pods.running_containers() {
        let held = allocator.container(&pod.pod_uid(), &instance.name);
        let cpuset = Cpuset {
            cpus: cpu_list(if held.cpus.is_empty() {
                &shared
            } else {
                &held.cpus
            }),
            memory_nodes: held.memory_nodes().to_string(),
        };
        if cpuset != Cpuset::default() {
            wanted.insert(instance.id.clone(), cpuset);
        }
    }
    wanted
}

async fn update(runtime: &Runtime, id: ContainerId, cpuset: Cpuset) -> (ContainerId, Update) {
    let request = cri::UpdateContainerResourcesRequest {
        container_id: id.to_string(),
        linux: Some(cri::LinuxContainerResources {
            cpuset_cpus: cpuset.cpus.clone(),
            cpuset_mems: cpuset.memory_nodes.clone(),
            ..Default::default()
        }),
    };
    // A container may have exited since it was listed.
    if let Err(error) = runtime.call(request).await
        && error.code != Code::NotFound
        && !error.message.contains("stopped container")
    {
        tracing::warn!(container = %id, %error, "cannot set a container's cpuset");
        return (id, Update::Failed(cpuset));
    }
    (id, Update::Applied(cpuset))
}
