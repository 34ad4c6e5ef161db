//! The response of `/stats/summary`, with the types of upstream's `stats/v1alpha1`.

use jiff::Timestamp;
use serde::{Serialize, Serializer};

use crate::ids::PodUid;

#[derive(Debug, Serialize)]
pub(crate) struct Summary {
    pub(crate) node: NodeStats,
    /// Only pods with a ready sandbox.
    pub(crate) pods: Vec<PodStats>,
}

impl Summary {
    pub(crate) fn pod(&self, uid: &PodUid) -> Option<&PodStats> {
        self.pods.iter().find(|stats| stats.pod_ref.uid == *uid)
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NodeStats {
    pub(crate) node_name: String,
    pub(crate) system_containers: Vec<ContainerStats>,
    #[serde(flatten)]
    pub(crate) usage: ResourceStats,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) network: Option<NetworkStats>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) fs: Option<FsStats>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) runtime: Option<RuntimeStats>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) rlimit: Option<RlimitStats>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PodStats {
    pub(crate) pod_ref: PodReference,
    pub(crate) containers: Vec<ContainerStats>,
    #[serde(flatten)]
    pub(crate) usage: ResourceStats,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) network: Option<NetworkStats>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) volume: Vec<VolumeStats>,
    #[serde(rename = "ephemeral-storage", skip_serializing_if = "Option::is_none")]
    pub(crate) ephemeral_storage: Option<FsStats>,
    #[serde(rename = "process_stats")]
    pub(crate) process_stats: ProcessStats,
}

#[derive(Debug, Serialize)]
pub(crate) struct PodReference {
    pub(crate) name: String,
    pub(crate) namespace: String,
    pub(crate) uid: PodUid,
}

#[derive(Debug, Serialize)]
pub(crate) struct ContainerStats {
    pub(crate) name: String,
    #[serde(flatten)]
    pub(crate) usage: ResourceStats,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) rootfs: Option<FsStats>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) logs: Option<FsStats>,
}

/// The fields that the stats of the node, a pod and a container have in common.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ResourceStats {
    #[serde(serialize_with = "whole_seconds")]
    pub(crate) start_time: Timestamp,
    pub(crate) cpu: CpuStats,
    pub(crate) memory: MemoryStats,
    pub(crate) io: IoStats,
    pub(crate) swap: SwapStats,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CpuStats {
    #[serde(serialize_with = "whole_seconds")]
    pub(crate) time: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) usage_nano_cores: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) usage_core_nano_seconds: Option<u64>,
    pub(crate) psi: PsiStats,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct MemoryStats {
    #[serde(serialize_with = "whole_seconds")]
    pub(crate) time: Timestamp,
    /// Set only if there is a memory limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) available_bytes: Option<u64>,
    pub(crate) usage_bytes: u64,
    pub(crate) working_set_bytes: u64,
    pub(crate) rss_bytes: u64,
    pub(crate) page_faults: u64,
    pub(crate) major_page_faults: u64,
    pub(crate) psi: PsiStats,
}

#[derive(Debug, Serialize)]
pub(crate) struct IoStats {
    #[serde(serialize_with = "whole_seconds")]
    pub(crate) time: Timestamp,
    pub(crate) psi: PsiStats,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SwapStats {
    #[serde(serialize_with = "whole_seconds")]
    pub(crate) time: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) swap_available_bytes: Option<u64>,
    pub(crate) swap_usage_bytes: u64,
}

/// Pressure stall information.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(crate) struct PsiStats {
    /// Time in which all tasks were stalled.
    pub(super) full: PsiData,
    /// Time in which at least one task was stalled.
    pub(super) some: PsiData,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(super) struct PsiData {
    /// In microseconds.
    pub(super) total: u64,
    pub(super) avg10: f64,
    pub(super) avg60: f64,
    pub(super) avg300: f64,
}

impl PsiData {
    pub(super) fn seconds(&self) -> f64 {
        const MICROSECONDS_PER_SECOND: f64 = 1e6;
        self.total as f64 / MICROSECONDS_PER_SECOND
    }
}

/// The capacity and free space of a filesystem. The `used` fields may count only one container, pod or volume.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct FsStats {
    #[serde(serialize_with = "whole_seconds")]
    pub(crate) time: Timestamp,
    pub(crate) available_bytes: u64,
    pub(crate) capacity_bytes: u64,
    pub(crate) used_bytes: u64,
    pub(crate) inodes_free: u64,
    pub(crate) inodes: u64,
    pub(crate) inodes_used: u64,
}

#[derive(Debug, Serialize)]
pub(crate) struct NetworkStats {
    #[serde(serialize_with = "whole_seconds")]
    pub(crate) time: Timestamp,
    /// The stats of `eth0`.
    #[serde(flatten)]
    pub(crate) default_interface: Option<InterfaceStats>,
    pub(crate) interfaces: Vec<InterfaceStats>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct InterfaceStats {
    pub(crate) name: String,
    pub(crate) rx_bytes: u64,
    pub(crate) rx_errors: u64,
    pub(crate) tx_bytes: u64,
    pub(crate) tx_errors: u64,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct VolumeStats {
    #[serde(flatten)]
    pub(crate) fs: FsStats,
    pub(crate) name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) pvc_ref: Option<PvcReference>,
    #[serde(skip)]
    pub(crate) is_ephemeral_storage: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct PvcReference {
    pub(crate) name: String,
    pub(crate) namespace: String,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RuntimeStats {
    pub(crate) image_fs: FsStats,
    pub(crate) container_fs: FsStats,
}

#[derive(Debug, Serialize)]
pub(crate) struct RlimitStats {
    #[serde(serialize_with = "whole_seconds")]
    pub(crate) time: Timestamp,
    pub(crate) maxpid: u64,
    pub(crate) curproc: u64,
}

#[derive(Debug, Serialize)]
pub(crate) struct ProcessStats {
    pub(crate) process_count: usize,
}

fn whole_seconds<S: Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.0}"))
}
