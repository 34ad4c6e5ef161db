//! Upstream's gauges of the pods that have a task, and of the mirror pods.

use std::collections::HashMap;
use std::sync::LazyLock;

use component::metrics::{gauge_by, register};
use prometheus::{IntGauge, IntGaugeVec};

use super::task_handle::{TaskHandle, TaskStage};
use crate::pod::task::SourceState;
use crate::sources::PodSet;
use crate::spec::PodExt;

static WORKING_PODS: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help = "Pods that the kubelet works on, by their stage and by whether a source lists them.";
    gauge_by(
        "kubelet_working_pods",
        help,
        &["lifecycle", "config", "static"],
    )
});

static MIRROR_PODS: LazyLock<IntGauge> = LazyLock::new(|| {
    register(IntGauge::new(
        "kubelet_mirror_pods",
        "The node's mirror pods.",
    ))
});

const LIFECYCLES: [&str; 3] = ["sync", "terminating", "terminated"];
/// The values of the labels `config` and `static`.
const ORIGINS: [(&str, &str); 5] = [
    ("desired", ""),
    ("desired", "true"),
    ("orphan", ""),
    ("orphan", "true"),
    ("runtime_only", "unknown"),
];

pub(super) fn update<'a>(handles: impl Iterator<Item = &'a TaskHandle>, api_pods: &PodSet) {
    let mut counts = HashMap::<_, i64>::new();
    for labels in handles.map(labels_of) {
        *counts.entry(labels).or_default() += 1;
    }
    for lifecycle in LIFECYCLES {
        for (config, is_static) in ORIGINS {
            let labels = [lifecycle, config, is_static];
            let count = counts.get(&labels).copied().unwrap_or(0);
            WORKING_PODS.with_label_values(&labels).set(count);
        }
    }
    let mirrors = api_pods.pods.values().filter(|pod| pod.is_mirror());
    MIRROR_PODS.set(mirrors.count() as i64);
}

fn labels_of(handle: &TaskHandle) -> [&'static str; 3] {
    let update = handle.updates.borrow();
    let lifecycle = match handle.stage {
        TaskStage::Active if update.pod.metadata.deletion_timestamp.is_none() => "sync",
        TaskStage::Active | TaskStage::Terminating { .. } | TaskStage::Overdue => "terminating",
        TaskStage::Terminated => "terminated",
    };
    let is_static = if update.pod.is_static() { "true" } else { "" };
    match update.source_state {
        SourceState::Listed => [lifecycle, "desired", is_static],
        SourceState::Removed | SourceState::ForceDeleted => [lifecycle, "orphan", is_static],
        SourceState::Orphaned => [lifecycle, "runtime_only", "unknown"],
    }
}
