//! The messages of the device plugin API v1beta1 and of the pod resources API v1, with the fields that we use.

use std::collections::BTreeMap;

use prost::Message;

pub(super) const VERSION: &str = "v1beta1";

#[derive(Clone, Message)]
pub(super) struct Registration {
    #[prost(string, tag = "1")]
    pub(super) version: String,
    #[prost(string, tag = "2")]
    pub(super) endpoint: String,
    #[prost(string, tag = "3")]
    pub(super) resource: String,
}

#[derive(Clone, Copy, Message)]
pub(super) struct Options {
    #[prost(bool, tag = "1")]
    pub(super) needs_pre_start: bool,
    #[prost(bool, tag = "2")]
    pub(super) has_preferences: bool,
}

#[derive(Clone, Message)]
pub(super) struct DeviceList {
    #[prost(message, repeated, tag = "1")]
    pub(super) devices: Vec<Device>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Device {
    #[prost(string, tag = "1")]
    pub(super) id: String,
    #[prost(string, tag = "2")]
    pub(super) health: String,
    #[prost(message, optional, tag = "3")]
    pub(super) topology: Option<Topology>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Topology {
    #[prost(message, repeated, tag = "1")]
    pub(super) nodes: Vec<NumaNode>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct NumaNode {
    #[prost(int64, tag = "1")]
    pub(super) id: i64,
}

/// One container's part of several requests and answers.
#[derive(Clone, Message)]
pub(super) struct Ids {
    #[prost(string, repeated, tag = "1")]
    pub(super) ids: Vec<String>,
}

#[derive(Clone, Message)]
pub(super) struct IdsByContainer {
    #[prost(message, repeated, tag = "1")]
    pub(super) containers: Vec<Ids>,
}

#[derive(Clone, Message)]
pub(super) struct Choices {
    #[prost(message, repeated, tag = "1")]
    pub(super) containers: Vec<Choice>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Choice {
    #[prost(string, repeated, tag = "1")]
    pub(super) available: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub(super) required: Vec<String>,
    #[prost(int32, tag = "3")]
    pub(super) size: i32,
}

/// Each is an encoded [`Access`], which the checkpoint keeps as it came.
#[derive(Clone, Message)]
pub(super) struct Allocations {
    #[prost(bytes = "vec", repeated, tag = "1")]
    pub(super) containers: Vec<Vec<u8>>,
}

/// What a container needs to use its devices.
#[derive(Clone, Message)]
pub(super) struct Access {
    #[prost(btree_map = "string, string", tag = "1")]
    pub(super) variables: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "2")]
    pub(super) mounts: Vec<Mount>,
    #[prost(message, repeated, tag = "3")]
    pub(super) devices: Vec<crate::runtime::cri::Device>,
    #[prost(btree_map = "string, string", tag = "4")]
    pub(super) annotations: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "5")]
    pub(super) cdi_devices: Vec<crate::runtime::cri::CdiDevice>,
}

#[derive(Clone, Message)]
pub(super) struct Mount {
    #[prost(string, tag = "1")]
    pub(super) container_path: String,
    #[prost(string, tag = "2")]
    pub(super) host_path: String,
    #[prost(bool, tag = "3")]
    pub(super) read_only: bool,
}

#[derive(Clone, Message)]
pub(super) struct PodList {
    #[prost(message, repeated, tag = "1")]
    pub(super) pods: Vec<PodResources>,
}

#[derive(Clone, Message)]
pub(super) struct PodName {
    #[prost(string, tag = "1")]
    pub(super) name: String,
    #[prost(string, tag = "2")]
    pub(super) namespace: String,
}

#[derive(Clone, Message)]
pub(super) struct PodResources {
    #[prost(string, tag = "1")]
    pub(super) name: String,
    #[prost(string, tag = "2")]
    pub(super) namespace: String,
    #[prost(message, repeated, tag = "3")]
    pub(super) containers: Vec<ContainerResources>,
}

#[derive(Clone, Message)]
pub(super) struct ContainerResources {
    #[prost(string, tag = "1")]
    pub(super) name: String,
    #[prost(message, repeated, tag = "2")]
    pub(super) devices: Vec<DeviceGroup>,
}

#[derive(Clone, Message)]
pub(super) struct Allocatable {
    #[prost(message, repeated, tag = "1")]
    pub(super) devices: Vec<DeviceGroup>,
}

#[derive(Clone, Message)]
pub(super) struct DeviceGroup {
    #[prost(string, tag = "1")]
    pub(super) resource: String,
    #[prost(string, repeated, tag = "2")]
    pub(super) ids: Vec<String>,
    #[prost(message, optional, tag = "3")]
    pub(super) topology: Option<Topology>,
}
