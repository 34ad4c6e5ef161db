//! Manages `kubepods`, the cgroups of the Burstable and BestEffort QoS classes below it, and a cgroup for each pod.
//! The runtime creates the containers' cgroups.

mod cgroupfs;
mod limits;
mod name;
mod systemd;
mod tree;

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;

pub(crate) use self::cgroupfs::Cgroupfs;
pub(crate) use self::limits::Limits;
use self::name::CgroupName;
pub(crate) use self::tree::Tree;
use crate::config::{CgroupDriver, Config};
use crate::machine::Machine;
use crate::machine::units::{FEWEST_SHARES, cpu_shares};
use crate::metrics::CGROUP_MANAGER_DURATION;
use crate::spec::PodExt;
use crate::spec::demand::{self, Qos};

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
pub(crate) struct Cgroups {
    config: Arc<Config>,
    machine: Arc<Machine>,
    driver: CgroupDriver,
    tree: Arc<dyn Tree>,
}

impl Cgroups {
    pub(crate) async fn create_tiers(
        config: Arc<Config>,
        machine: Arc<Machine>,
        driver: CgroupDriver,
        tree: Arc<dyn Tree>,
    ) -> Result<Self, Error> {
        let cgroups = Self {
            config,
            machine,
            driver,
            tree,
        };
        cgroups
            .ensure(
                &cgroups.qos_cgroup(Qos::Guaranteed),
                Limits::of_node_allocatable(&cgroups.config, &cgroups.machine),
            )
            .await?;
        cgroups
            .ensure(&cgroups.qos_cgroup(Qos::Burstable), Limits::default())
            .await?;
        cgroups
            .ensure(
                &cgroups.qos_cgroup(Qos::BestEffort),
                Limits::with_cpu_shares(FEWEST_SHARES),
            )
            .await?;
        cgroups.enforce_reserved().await?;
        Ok(cgroups)
    }

    /// Keeps the CPU weight of the Burstable cgroup at the sum of its pods' CPU requests.
    pub(crate) async fn follow_burstable_requests(self, mut millicores: watch::Receiver<i64>) {
        while millicores.changed().await.is_ok() {
            let limits = Limits::with_cpu_shares(cpu_shares(*millicores.borrow_and_update()));
            if let Err(error) = self.ensure(&self.qos_cgroup(Qos::Burstable), limits).await {
                tracing::warn!(%error, "cannot update the burstable tier's CPU weight");
            }
        }
    }

    /// The path of the cgroup that holds all pods, relative to the cgroup mount.
    pub(crate) fn all_pods_path(&self) -> String {
        self.qos_cgroup(Qos::Guaranteed).path(self.driver)
    }

    pub(crate) fn pod_path(&self, pod: &Pod) -> String {
        self.cgroup_of(pod).path(self.driver)
    }

    pub(crate) async fn ensure_pod(&self, pod: &Pod) -> Result<(), Error> {
        let limits = Limits::of_pod(pod, &self.config, &self.machine);
        self.ensure(&self.cgroup_of(pod), limits).await
    }

    /// During a resize, sets limits that are high enough for both versions of the pod.
    pub(crate) async fn ensure_room_for_both(&self, one: &Pod, other: &Pod) -> Result<(), Error> {
        let limits_of = |pod| Limits::of_pod(pod, &self.config, &self.machine);
        let limits = limits_of(one).raised_to(&limits_of(other));
        self.ensure(&self.cgroup_of(other), limits).await
    }

    /// Looks under every QoS class, because the pod's spec may no longer be known.
    pub(crate) async fn remove_pod(&self, uid: &str) -> Result<(), Error> {
        for qos in [Qos::Guaranteed, Qos::Burstable, Qos::BestEffort] {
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
            self.with_tree(&name, |tree, path| tree.remove(path))
                .await?;
        }
        Ok(())
    }

    /// The UIDs of the pods that have a cgroup.
    pub(crate) async fn pods(&self) -> Result<HashSet<String>, Error> {
        let mut uids = self.pod_uids_in(Qos::Guaranteed).await?;
        uids.extend(self.pod_uids_in(Qos::Burstable).await?);
        uids.extend(self.pod_uids_in(Qos::BestEffort).await?);
        Ok(uids)
    }

    /// Applies `enforceNodeAllocatable` to the system-reserved and kube-reserved cgroups, which the operator creates.
    async fn enforce_reserved(&self) -> Result<(), Error> {
        let Config {
            system_reserved,
            system_reserved_cgroup,
            kube_reserved,
            kube_reserved_cgroup,
            ..
        } = &*self.config;
        for (key, reserved, path) in [
            ("system-reserved", system_reserved, system_reserved_cgroup),
            ("kube-reserved", kube_reserved, kube_reserved_cgroup),
        ] {
            let suffix = self
                .config
                .enforce_node_allocatable
                .iter()
                .find_map(|enforced| enforced.strip_prefix(key));
            let Some((suffix, path)) = suffix.zip(path.clone()) else {
                continue;
            };
            let is_compressible_only = suffix == "-compressible";
            let limits = Limits::of_reserved(reserved, is_compressible_only);
            match CgroupName::of_slice(&path).filter(|_| self.driver == CgroupDriver::Systemd) {
                Some(slice) => self.ensure(&slice, limits).await?,
                None => {
                    let tree = self.tree.clone();
                    component::blocking(move || tree.write(&path, &limits)).await?;
                }
            }
        }
        Ok(())
    }

    async fn pod_uids_in(&self, qos: Qos) -> Result<HashSet<String>, Error> {
        Ok(self
            .with_tree(&self.qos_cgroup(qos), |tree, path| tree.children(path))
            .await?
            .iter()
            .filter_map(|directory| name::pod_uid(directory))
            .collect())
    }

    async fn ensure(&self, name: &CgroupName, mut limits: Limits) -> Result<(), Error> {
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
        self.with_tree(name, move |tree, path| {
            tree.create(path).and_then(|()| tree.write(path, &limits))
        })
        .await
    }

    async fn with_tree<T: Send + 'static>(
        &self,
        name: &CgroupName,
        work: impl FnOnce(&dyn Tree, &str) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let tree = self.tree.clone();
        let path = name.path(self.driver);
        Ok(component::blocking(move || work(&*tree, &path)).await?)
    }

    /// Guaranteed pods are directly under `kubepods`.
    fn qos_cgroup(&self, qos: Qos) -> CgroupName {
        let kubepods = CgroupName::parse(&self.config.cgroup_root).child("kubepods");
        match qos {
            Qos::Guaranteed => kubepods,
            Qos::Burstable => kubepods.child("burstable"),
            Qos::BestEffort => kubepods.child("besteffort"),
        }
    }

    fn cgroup_of(&self, pod: &Pod) -> CgroupName {
        self.pod_cgroup(demand::qos(pod), pod.pod_uid())
    }

    fn pod_cgroup(&self, qos: Qos, uid: &str) -> CgroupName {
        self.qos_cgroup(qos).child(&format!("pod{uid}"))
    }
}

fn systemd_error(name: &CgroupName) -> impl Fn(crate::machine::systemd::Error) -> Error {
    move |cause| Error::Systemd {
        slice: name.slice(),
        cause,
    }
}
