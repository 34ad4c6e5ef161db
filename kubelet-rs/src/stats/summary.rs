//! The document of `/stats/summary`, in the shape of upstream's `stats/v1alpha1`.

use jiff::Timestamp;
use serde::{Serialize, Serializer};

use super::disk::FsStats;
use super::reading::Pressure;

#[derive(Debug, Serialize)]
pub(crate) struct Summary {
    pub(crate) node: NodeStats,
    /// Those with a running sandbox.
    pub(crate) pods: Vec<PodStats>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NodeStats {
    pub(crate) node_name: String,
    pub(crate) system_containers: Vec<ContainerStats>,
    #[serde(flatten)]
    pub(crate) usage: CgroupStats,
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
    pub(crate) usage: CgroupStats,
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
    pub(crate) uid: String,
}

#[derive(Debug, Serialize)]
pub(crate) struct ContainerStats {
    pub(crate) name: String,
    #[serde(flatten)]
    pub(crate) usage: CgroupStats,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) rootfs: Option<FsStats>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) logs: Option<FsStats>,
}

/// What the node, a pod and a container all have.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CgroupStats {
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
    pub(crate) usage_core_nano_seconds: u64,
    pub(crate) psi: Pressure,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct MemoryStats {
    #[serde(serialize_with = "whole_seconds")]
    pub(crate) time: Timestamp,
    /// Only where there is a limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) available_bytes: Option<u64>,
    pub(crate) usage_bytes: u64,
    pub(crate) working_set_bytes: u64,
    pub(crate) rss_bytes: u64,
    pub(crate) page_faults: u64,
    pub(crate) major_page_faults: u64,
    pub(crate) psi: Pressure,
}

#[derive(Debug, Serialize)]
pub(crate) struct IoStats {
    #[serde(serialize_with = "whole_seconds")]
    pub(crate) time: Timestamp,
    pub(crate) psi: Pressure,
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

#[derive(Debug, Serialize)]
pub(crate) struct NetworkStats {
    #[serde(serialize_with = "whole_seconds")]
    pub(crate) time: Timestamp,
    /// That of `eth0`.
    #[serde(flatten)]
    pub(crate) default: Option<InterfaceStats>,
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
    pub(crate) pvc_ref: Option<ClaimReference>,
    #[serde(skip)]
    pub(crate) is_ephemeral_storage: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct ClaimReference {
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

pub(super) fn whole_seconds<S: Serializer>(
    time: &Timestamp,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.0}"))
}
