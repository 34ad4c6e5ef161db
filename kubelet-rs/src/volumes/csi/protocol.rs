//! The messages that we use of CSI 1.x and of the kubelet's plugin registration, with the fields that we use.

use std::collections::BTreeMap;

use prost::Message;

pub(super) type Map = BTreeMap<String, String>;

#[derive(Clone, Message)]
pub(super) struct PluginInfo {
    #[prost(string, tag = "1")]
    pub(super) kind: String,
    #[prost(string, tag = "2")]
    pub(super) name: String,
    #[prost(string, tag = "3")]
    pub(super) endpoint: String,
    #[prost(string, repeated, tag = "4")]
    pub(super) supported_versions: Vec<String>,
}

#[derive(Clone, Message)]
pub(super) struct RegistrationStatus {
    #[prost(bool, tag = "1")]
    pub(super) plugin_registered: bool,
    #[prost(string, tag = "2")]
    pub(super) error: String,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct NodeInfo {
    #[prost(string, tag = "1")]
    pub(super) node_id: String,
    #[prost(int64, tag = "2")]
    pub(super) max_volumes_per_node: i64,
    #[prost(message, optional, tag = "3")]
    pub(super) accessible_topology: Option<Topology>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Topology {
    #[prost(btree_map = "string, string", tag = "1")]
    pub(super) segments: Map,
}

#[derive(Clone, Message)]
pub(super) struct NodeCapabilities {
    #[prost(message, repeated, tag = "1")]
    capabilities: Vec<NodeCapability>,
}

#[derive(Clone, Message)]
struct NodeCapability {
    #[prost(message, optional, tag = "1")]
    rpc: Option<Enumerated>,
}

/// Any message whose only field is an enumeration.
#[derive(Clone, Message)]
pub(super) struct Enumerated {
    #[prost(int32, tag = "1")]
    pub(super) value: i32,
}

#[derive(Clone, Copy)]
pub(super) enum Ability {
    Stage = 1,
    Stats = 2,
    Expand = 3,
    SingleNodeMultiWriter = 5,
    MountGroup = 6,
}

impl NodeCapabilities {
    pub(super) fn has(&self, ability: Ability) -> bool {
        self.capabilities
            .iter()
            .filter_map(|each| each.rpc.as_ref())
            .any(|rpc| rpc.value == ability as i32)
    }
}

pub(super) enum AccessMode {
    SingleNodeWriter = 1,
    MultiNodeReaderOnly = 3,
    MultiNodeMultiWriter = 5,
    SingleNodeSingleWriter = 6,
    SingleNodeMultiWriter = 7,
}

#[derive(Clone, Message)]
pub(super) struct VolumeCapability {
    #[prost(message, optional, tag = "1")]
    pub(super) block: Option<()>,
    #[prost(message, optional, tag = "2")]
    pub(super) mount: Option<MountVolume>,
    #[prost(message, optional, tag = "3")]
    pub(super) access_mode: Option<Enumerated>,
}

#[derive(Clone, Message)]
pub(super) struct MountVolume {
    #[prost(string, tag = "1")]
    pub(super) fs_type: String,
    #[prost(string, repeated, tag = "2")]
    pub(super) mount_flags: Vec<String>,
    #[prost(string, tag = "3")]
    pub(super) volume_mount_group: String,
}

#[derive(Clone, Message)]
pub(super) struct Stage {
    #[prost(string, tag = "1")]
    pub(super) volume_id: String,
    #[prost(btree_map = "string, string", tag = "2")]
    pub(super) publish_context: Map,
    #[prost(string, tag = "3")]
    pub(super) staging_target_path: String,
    #[prost(message, optional, tag = "4")]
    pub(super) volume_capability: Option<VolumeCapability>,
    #[prost(btree_map = "string, string", tag = "5")]
    pub(super) secrets: Map,
    #[prost(btree_map = "string, string", tag = "6")]
    pub(super) volume_context: Map,
}

#[derive(Clone, Message)]
pub(super) struct Publish {
    #[prost(string, tag = "1")]
    pub(super) volume_id: String,
    #[prost(btree_map = "string, string", tag = "2")]
    pub(super) publish_context: Map,
    #[prost(string, tag = "3")]
    pub(super) staging_target_path: String,
    #[prost(string, tag = "4")]
    pub(super) target_path: String,
    #[prost(message, optional, tag = "5")]
    pub(super) volume_capability: Option<VolumeCapability>,
    #[prost(bool, tag = "6")]
    pub(super) readonly: bool,
    #[prost(btree_map = "string, string", tag = "7")]
    pub(super) secrets: Map,
    #[prost(btree_map = "string, string", tag = "8")]
    pub(super) volume_context: Map,
}

/// The request of `NodeUnstageVolume`, `NodeUnpublishVolume` and `NodeGetVolumeStats`.
#[derive(Clone, Message)]
pub(super) struct VolumeAtPath {
    #[prost(string, tag = "1")]
    pub(super) volume_id: String,
    #[prost(string, tag = "2")]
    pub(super) path: String,
}

#[derive(Clone, Message)]
pub(super) struct Expand {
    #[prost(string, tag = "1")]
    pub(super) volume_id: String,
    #[prost(string, tag = "2")]
    pub(super) volume_path: String,
    #[prost(message, optional, tag = "3")]
    pub(super) capacity_range: Option<CapacityRange>,
    #[prost(string, tag = "4")]
    pub(super) staging_target_path: String,
    #[prost(message, optional, tag = "5")]
    pub(super) volume_capability: Option<VolumeCapability>,
    #[prost(btree_map = "string, string", tag = "6")]
    pub(super) secrets: Map,
}

#[derive(Clone, Message)]
pub(super) struct CapacityRange {
    #[prost(int64, tag = "1")]
    pub(super) required_bytes: i64,
}

#[derive(Clone, Message)]
pub(super) struct VolumeStats {
    #[prost(message, repeated, tag = "1")]
    pub(super) usage: Vec<VolumeUsage>,
}

#[derive(Clone, Message)]
pub(super) struct VolumeUsage {
    #[prost(uint64, tag = "1")]
    pub(super) available: u64,
    #[prost(uint64, tag = "2")]
    pub(super) total: u64,
    #[prost(uint64, tag = "3")]
    pub(super) used: u64,
    #[prost(int32, tag = "4")]
    pub(super) unit: i32,
}

pub(super) const UNIT_BYTES: i32 = 1;
pub(super) const UNIT_INODES: i32 = 2;
