//! The inputs of a translation, other than the Pod itself.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::environment::Environment;
use crate::config::Config;
use crate::ids::ContainerId;
use crate::machine::Machine;
use crate::runtime::cri;

/// The properties of the node that affect a pod's CRI requests.
#[derive(Clone, Copy)]
pub(crate) struct NodeContext<'a> {
    pub(crate) config: &'a Config,
    pub(crate) machine: &'a Machine,
    pub(crate) node_ips: &'a [IpAddr],
}

/// What the caller has prepared for one sandbox.
pub(crate) struct SandboxOptions<'a> {
    pub(crate) attempt: u32,
    /// The pod's cgroup, which becomes the sandbox's `cgroup_parent`.
    pub(crate) cgroup_parent: &'a str,
    /// The contents of the file that `resolvConf` names.
    pub(crate) host_resolv_conf: &'a str,
    /// One of its containers has exclusive CPUs.
    pub(crate) lifts_cpu_quota: bool,
    /// The ID mapping of the pod's user namespace, if it has one.
    pub(crate) id_mapping: Option<cri::IdMapping>,
}

/// What the caller has prepared for one container instance. Upstream's `RunContainerOptions`.
pub(crate) struct RunContainerOptions {
    pub(crate) restart_count: u32,
    /// The back-off that applies if this instance crashes.
    pub(crate) back_off_seconds: i64,
    pub(crate) all_restarted_at: Option<jiff::Timestamp>,
    pub(crate) image: cri::Image,
    pub(crate) environment: Environment,
    pub(crate) mounts: Vec<cri::Mount>,
    pub(crate) devices: Vec<cri::Device>,
    pub(crate) device_options: DeviceRunContainerOptions,
    pub(crate) pinning: Pinning,
    /// For an ephemeral container: the ID of the container whose PID namespace it joins.
    pub(crate) target_container_id: Option<ContainerId>,
    /// The ID mapping of the pod's user namespace, if it has one.
    pub(crate) id_mapping: Option<cri::IdMapping>,
    /// The supplemental groups that the pod's persistent volumes ask for.
    pub(crate) volume_gids: Vec<i64>,
}

/// What the CPU and memory managers have given a container. An empty list restricts nothing.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Pinning {
    pub(crate) cpus: String,
    pub(crate) memory_nodes: String,
    /// On CPUs of its own, a quota could only throttle the container for no reason.
    pub(crate) lifts_cpu_quota: bool,
}

/// What device plugins add to a container. Upstream's `DeviceRunContainerOptions`.
#[derive(Default)]
pub(crate) struct DeviceRunContainerOptions {
    pub(crate) envs: BTreeMap<String, String>,
    pub(crate) mounts: Vec<cri::Mount>,
    pub(crate) devices: Vec<cri::Device>,
    pub(crate) annotations: BTreeMap<String, String>,
    pub(crate) cdi_devices: Vec<cri::CdiDevice>,
}
