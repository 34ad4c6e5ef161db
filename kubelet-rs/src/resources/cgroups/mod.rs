//! Manages `kubepods`, the cgroups of the Burstable and BestEffort QoS classes below it, and a cgroup for each pod.
//! The runtime creates the containers' cgroups. With `cgroupsPerQOS: false` there are no others.

mod backend;
mod cgroupfs;
mod limits;
mod name;
mod processes;
mod qos;
mod reserved;
mod systemd;

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;

pub(crate) use self::backend::CgroupBackend;
pub(crate) use self::cgroupfs::Cgroupfs;
pub(crate) use self::limits::CgroupLimits;
use self::name::CgroupName;
pub(crate) use self::processes::ProcessPlacement;
pub(crate) use self::qos::QosRequests;
use self::reserved::Target;
pub(crate) use self::reserved::missing_reserved_cgroups;
use crate::config::{CgroupDriver, Config};
use crate::ids::PodUid;
use crate::machine::Machine;
use crate::machine::cgroup_values::MIN_CPU_SHARES;
use crate::metrics::CGROUP_MANAGER_DURATION;
use crate::spec::PodExt;
use crate::spec::resources::{self, QosClass};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("systemd refused the slice {slice}: {cause}")]
    Systemd {
        slice: String,
        cause: crate::machine::systemd::Error,
    },
    #[error("cannot change a cgroup: {0}")]
    Cgroupfs(#[from] io::Error),
}

#[derive(Clone)]
pub(crate) struct CgroupManager {
    config: Arc<Config>,
    machine: Arc<Machine>,
    driver: CgroupDriver,
    backend: Arc<dyn CgroupBackend>,
}

impl CgroupManager {
    pub(crate) async fn create_qos_cgroups(
        config: Arc<Config>,
        machine: Arc<Machine>,
        driver: CgroupDriver,
        backend: Arc<dyn CgroupBackend>,
    ) -> Result<Self, Error> {
        let cgroups = Self {
            config,
            machine,
            driver,
            backend,
        };
        cgroups
            .ensure(
                &cgroups.qos_cgroup(QosClass::Guaranteed),
                CgroupLimits::of_node_allocatable(&cgroups.config, &cgroups.machine),
            )
            .await?;
        cgroups
            .ensure(
                &cgroups.qos_cgroup(QosClass::Burstable),
                CgroupLimits::default(),
            )
            .await?;
        cgroups
            .ensure(
                &cgroups.qos_cgroup(QosClass::BestEffort),
                CgroupLimits::with_cpu_shares(MIN_CPU_SHARES),
            )
            .await?;
        cgroups.enforce_reserved().await?;
        cgroups.clear_stale_memory_controls().await?;
        Ok(cgroups)
    }

    /// The path of the cgroup that holds all pods, relative to the cgroup mount.
    pub(crate) fn kubepods_path(&self) -> Option<String> {
        let path = || self.qos_cgroup(QosClass::Guaranteed).path(self.driver);
        self.config.cgroups_per_qos.then(path)
    }

    /// Empty if pods have no cgroups, which is how CRI says so.
    pub(crate) fn pod_path(&self, pod: &Pod) -> String {
        let path = || self.cgroup_of(pod).path(self.driver);
        self.config.cgroups_per_qos.then(path).unwrap_or_default()
    }

    pub(crate) async fn ensure_pod(&self, pod: &Pod, lifts_cpu_quota: bool) -> Result<(), Error> {
        let limits = CgroupLimits::of_pod(pod, &self.config, &self.machine, lifts_cpu_quota);
        self.ensure(&self.cgroup_of(pod), limits).await
    }

    /// During a resize, sets limits that are high enough for both versions of the pod.
    pub(crate) async fn raise_limits_for_resize(
        &self,
        one: &Pod,
        other: &Pod,
        lifts_cpu_quota: bool,
    ) -> Result<(), Error> {
        let limits_of =
            |pod| CgroupLimits::of_pod(pod, &self.config, &self.machine, lifts_cpu_quota);
        let limits = limits_of(one).raised_to(&limits_of(other));
        self.ensure(&self.cgroup_of(other), limits).await
    }

    /// Looks under every QoS class, because the pod's spec may no longer be known.
    pub(crate) async fn remove_pod(&self, uid: &PodUid) -> Result<(), Error> {
        for qos in [
            QosClass::Guaranteed,
            QosClass::Burstable,
            QosClass::BestEffort,
        ] {
            if !self.pod_uids_in(qos).await?.contains(uid) {
                continue;
            }
            let _timer = CGROUP_MANAGER_DURATION
                .with_label_values(&["destroy"])
                .start_timer();
            let name = self.pod_cgroup(qos, uid);
            if self.driver == CgroupDriver::Systemd {
                systemd::stop(&name.slice())
                    .await
                    .map_err(systemd_error(&name))?;
            }
            self.with_backend(&name, |backend, path| backend.remove(path))
                .await?;
        }
        Ok(())
    }

    /// The UIDs of the pods that have a cgroup.
    pub(crate) async fn pod_uids(&self) -> Result<HashSet<PodUid>, Error> {
        let mut uids = self.pod_uids_in(QosClass::Guaranteed).await?;
        uids.extend(self.pod_uids_in(QosClass::Burstable).await?);
        uids.extend(self.pod_uids_in(QosClass::BestEffort).await?);
        Ok(uids)
    }

    /// Applies `enforceNodeAllocatable` to the system-reserved and kube-reserved cgroups.
    async fn enforce_reserved(&self) -> Result<(), Error> {
        for (cgroup, limits) in reserved::enforced(&self.config, &self.machine, self.driver) {
            match cgroup {
                Target::Slice(slice) => self.ensure(&slice, limits).await?,
                Target::Existing(path) => {
                    let backend = self.backend.clone();
                    component::blocking(move || backend.set_limits(&path, &limits)).await?;
                }
            }
        }
        Ok(())
    }

    async fn pod_uids_in(&self, qos: QosClass) -> Result<HashSet<PodUid>, Error> {
        Ok(self
            .with_backend(&self.qos_cgroup(qos), |backend, path| {
                backend.children(path)
            })
            .await?
            .iter()
            .filter_map(|directory| name::pod_uid(directory))
            .collect())
    }

    async fn ensure(&self, name: &CgroupName, mut limits: CgroupLimits) -> Result<(), Error> {
        if !self.config.cgroups_per_qos {
            return Ok(());
        }
        let _timer = CGROUP_MANAGER_DURATION
            .with_label_values(&["update"])
            .start_timer();
        if self.driver == CgroupDriver::Systemd {
            limits.cpu_quota = limits.cpu_quota.map(systemd::round_up_to_whole_percent);
            systemd::ensure(&name.slice(), &limits, self.machine.cgroup_v2)
                .await
                .map_err(systemd_error(name))?;
        }
        // Write the files under systemd too: it applies limits with a delay, and does not support huge pages.
        self.with_backend(name, move |backend, path| {
            backend
                .create(path)
                .and_then(|()| backend.set_limits(path, &limits))
        })
        .await
    }

    async fn with_backend<T: Send + 'static>(
        &self,
        name: &CgroupName,
        work: impl FnOnce(&dyn CgroupBackend, &str) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let backend = self.backend.clone();
        let path = name.path(self.driver);
        Ok(component::blocking(move || work(&*backend, &path)).await?)
    }

    /// Guaranteed pods are directly under `kubepods`.
    fn qos_cgroup(&self, qos: QosClass) -> CgroupName {
        let kubepods = CgroupName::parse(&self.config.cgroup_root).child("kubepods");
        match qos {
            QosClass::Guaranteed => kubepods,
            QosClass::Burstable => kubepods.child("burstable"),
            QosClass::BestEffort => kubepods.child("besteffort"),
        }
    }

    fn cgroup_of(&self, pod: &Pod) -> CgroupName {
        self.pod_cgroup(resources::qos_class(pod), &pod.pod_uid())
    }

    fn pod_cgroup(&self, qos: QosClass, uid: &PodUid) -> CgroupName {
        self.qos_cgroup(qos).child(&format!("pod{uid}"))
    }
}

fn systemd_error(name: &CgroupName) -> impl Fn(crate::machine::systemd::Error) -> Error {
    move |cause| Error::Systemd {
        slice: name.slice(),
        cause,
    }
}
