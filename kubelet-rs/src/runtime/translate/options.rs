//! The inputs of a translation, other than the Pod itself.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::environment::Environment;
use crate::config::Config;
use crate::machine::Machine;
use crate::runtime::cri;

/// The properties of the node that affect a pod's CRI requests.
#[derive(Clone, Copy)]
pub(crate) struct Host<'a> {
    pub(crate) config: &'a Config,
    pub(crate) machine: &'a Machine,
    pub(crate) ips: &'a [IpAddr],
}

/// What the caller has prepared for one sandbox.
pub(crate) struct Placement<'a> {
    pub(crate) attempt: u32,
    /// The pod's cgroup, which becomes the sandbox's `cgroup_parent`.
    pub(crate) cgroup: &'a str,
    /// The contents of the file that `resolvConf` names.
    pub(crate) host_resolv_conf: &'a str,
    /// The ID mapping of the pod's user namespace, if it has one.
    pub(crate) user_ids: Option<cri::IdMapping>,
}

/// What the caller has prepared for one container instance. Upstream's `RunContainerOptions`.
pub(crate) struct Run {
    pub(crate) restart_count: u32,
    /// The back-off that applies if this instance crashes.
    pub(crate) back_off_seconds: i64,
    pub(crate) image: cri::Image,
    pub(crate) environment: Environment,
    pub(crate) mounts: Vec<cri::Mount>,
    pub(crate) devices: Vec<cri::Device>,
    pub(crate) equipment: Equipment,
    /// For an ephemeral container: the ID of the container whose PID namespace it joins.
    pub(crate) target_id: Option<String>,
    /// The ID mapping of the pod's user namespace, if it has one.
    pub(crate) user_ids: Option<cri::IdMapping>,
    /// The supplemental groups that the pod's persistent volumes ask for.
    pub(crate) volume_groups: Vec<i64>,
}

/// What device plugins add to a container. Upstream's `DeviceRunContainerOptions`.
#[derive(Default)]
pub(crate) struct Equipment {
    pub(crate) variables: BTreeMap<String, String>,
    pub(crate) mounts: Vec<cri::Mount>,
    pub(crate) devices: Vec<cri::Device>,
    pub(crate) annotations: BTreeMap<String, String>,
    pub(crate) cdi_devices: Vec<cri::CdiDevice>,
}
