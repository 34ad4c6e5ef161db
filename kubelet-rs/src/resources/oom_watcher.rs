//! Records an event when the kernel kills for want of memory in a container, which may well go on running.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, Pod};

use super::kernel_log::KernelLog;
use crate::events::{EventRecorder, EventType};
use crate::pod_store::PodStore;
use crate::quantity;
use crate::runtime::{ContainerInstance, SIGKILL_EXIT_CODE};
use crate::spec::api_values::{EventReason, TerminatedReason};
use crate::spec::{PodExt, resources};
use crate::stats::StatsProvider;

const POLL_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub(crate) enum Victim {
    Container,
    /// One that the container outlived.
    Process,
}

/// Reads one counter of the machine at rest, and the containers' own only when that has moved.
pub(crate) async fn watch_oom_kills(stats: StatsProvider, pods: PodStore, recorder: EventRecorder) {
    let began = Timestamp::now();
    let mut on_machine = stats.oom_kills_on_machine();
    let mut known = HashMap::new();
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let before = std::mem::replace(&mut on_machine, stats.oom_kills_on_machine());
        let running = pods.running_containers();
        // What such a container has counted so far may have been reported by the previous kubelet.
        let is_adopted = |instance: &ContainerInstance| {
            instance.started_at < began && !known.contains_key(&instance.id)
        };
        if before == on_machine && !running.iter().any(|(_, instance)| is_adopted(instance)) {
            continue;
        }
        let counts = stats.oom_kills_by_container().await;
        let mut current = HashMap::new();
        for (pod, instance) in running {
            let count = counts.get(&instance.id).copied().unwrap_or(0);
            if !is_adopted(&instance) && count > known.get(&instance.id).copied().unwrap_or(0) {
                record_oom_kill(&recorder, &pod, &instance.name, Victim::Process);
            }
            current.insert(instance.id.clone(), count);
        }
        known = current;
    }
}

/// What a run that has ended lost for want of memory, by the runtime's word or the kernel's.
pub(crate) fn oom_victim(run: &ContainerStateTerminated, kernel_log: &KernelLog) -> Option<Victim> {
    let (_, id) = run.container_id.as_deref()?.split_once("://")?;
    let had_kill = run.reason.as_deref() == Some(TerminatedReason::OOMKilled.as_str())
        || kernel_log.shows_oom_kill_in(id);
    had_kill.then_some(match run.exit_code {
        SIGKILL_EXIT_CODE => Victim::Container,
        _ => Victim::Process,
    })
}

pub(crate) fn record_oom_kill(
    recorder: &EventRecorder,
    pod: &Pod,
    container: &str,
    victim: Victim,
) {
    let mut containers = pod.init_and_regular_containers();
    let own = containers.find(|spec| spec.name == container);
    let own = own.and_then(|spec| resources::limit(spec.resources.as_ref(), "memory"));
    let shown = |bytes| quantity::from_amount("memory", bytes).0;
    let limit = match (own, resources::pod_limit(pod, "memory")) {
        (Some(bytes), _) => format!("Its memory limit is {}", shown(bytes)),
        (None, Some(bytes)) => format!("Its pod's memory limit is {}", shown(bytes)),
        (None, None) => "It has no memory limit".to_owned(),
    };
    let victim = match victim {
        Victim::Container => "Container",
        Victim::Process => "A process of container",
    };
    let message = format!("{victim} {container} was killed for want of memory. {limit}");
    let reason = EventReason::OOMKilled;
    recorder.container_event(pod, container, EventType::Warning, reason, message);
}
