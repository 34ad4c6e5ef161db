//! The tree of pod cgroups: `kubepods`, a tier for each lesser quality of service, and a cgroup per pod.
//! The runtime makes the containers' own below those.

mod files;
mod limits;
mod name;
mod systemd;

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;

pub(crate) use self::files::Cgroupfs;
pub(crate) use self::limits::Limits;
use self::name::Name;
use crate::config::{CgroupDriver, Config};
use crate::machine::Machine;
use crate::machine::units::{FEWEST_SHARES, cpu_shares};
use crate::metrics::CGROUP_WORK;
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
    Files(#[from] io::Error),
}

/// Where cgroups are kept, by their paths below a hierarchy's mount point. Each call blocks.
pub(crate) trait Tree: Send + Sync {
    fn create(&self, path: &str) -> io::Result<()>;
    fn write(&self, path: &str, limits: &Limits) -> io::Result<()>;
    fn remove(&self, path: &str) -> io::Result<()>;
    /// The names of the cgroups directly below, in any hierarchy.
    fn children(&self, path: &str) -> io::Result<Vec<String>>;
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
                &cgroups.tier(Qos::Guaranteed),
                Limits::of_all_pods(&cgroups.config, &cgroups.machine),
            )
            .await?;
        cgroups
            .ensure(&cgroups.tier(Qos::Burstable), Limits::default())
            .await?;
        cgroups
            .ensure(
                &cgroups.tier(Qos::BestEffort),
                Limits::shares(FEWEST_SHARES),
            )
            .await?;
        cgroups.limit_daemons().await?;
        Ok(cgroups)
    }

    /// Keeps the burstable tier's weight at the sum of its pods' CPU requests.
    pub(crate) async fn follow_burstable_requests(self, mut millicores: watch::Receiver<i64>) {
        while millicores.changed().await.is_ok() {
            let limits = Limits::shares(cpu_shares(*millicores.borrow_and_update()));
            if let Err(error) = self.ensure(&self.tier(Qos::Burstable), limits).await {
                tracing::warn!(%error, "cannot update the burstable tier's CPU weight");
            }
        }
    }

    /// The cgroup that holds all pods, below a hierarchy's mount point.
    pub(crate) fn all_pods_path(&self) -> String {
        self.tier(Qos::Guaranteed).path(self.driver)
    }

    pub(crate) fn pod_path(&self, pod: &Pod) -> String {
        self.pod(demand::qos(pod), pod.pod_uid()).path(self.driver)
    }

    pub(crate) async fn ensure_pod(&self, pod: &Pod) -> Result<(), Error> {
        self.ensure(
            &self.pod(demand::qos(pod), pod.pod_uid()),
            Limits::of_pod(pod, &self.config, &self.machine),
        )
        .await
    }

    pub(crate) async fn ensure_room_for_both(&self, one: &Pod, other: &Pod) -> Result<(), Error> {
        let [limits, others] =
            [one, other].map(|pod| Limits::of_pod(pod, &self.config, &self.machine));
        self.ensure(
            &self.pod(demand::qos(other), other.pod_uid()),
            limits.widened_by(&others),
        )
        .await
    }

    /// Looks in every tier, since the pod's spec may be gone.
    pub(crate) async fn remove_pod(&self, uid: &str) -> Result<(), Error> {
        for qos in [Qos::Guaranteed, Qos::Burstable, Qos::BestEffort] {
            if !self.pods_in(qos).await?.contains(uid) {
                continue;
            }
            let _timer = CGROUP_WORK.with_label_values(&["destroy"]).start_timer();
            let name = self.pod(qos, uid);
            if self.driver == CgroupDriver::Systemd {
                systemd::stop(&name.slice()).await.map_err(refused(&name))?;
            }
            self.with_tree(&name, |tree, path| tree.remove(path))
                .await?;
        }
        Ok(())
    }

    /// The UIDs of the pods that have a cgroup.
    pub(crate) async fn pods(&self) -> Result<HashSet<String>, Error> {
        let mut uids = self.pods_in(Qos::Guaranteed).await?;
        uids.extend(self.pods_in(Qos::Burstable).await?);
        uids.extend(self.pods_in(Qos::BestEffort).await?);
        Ok(uids)
    }

    /// The operator makes these cgroups, and `enforceNodeAllocatable` holds them to what is reserved for them.
    async fn limit_daemons(&self) -> Result<(), Error> {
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
            let mut levels = self
                .config
                .enforce_node_allocatable
                .iter()
                .filter_map(|what| what.strip_prefix(key));
            if let Some((level, path)) = levels.next().zip(path.as_ref()) {
                let limits = Limits::of_daemons(reserved, level == "-compressible");
                match Name::of_slice(path).filter(|_| self.driver == CgroupDriver::Systemd) {
                    Some(slice) => self.ensure(&slice, limits).await?,
                    None => self.tree.write(path, &limits)?,
                }
            }
        }
        Ok(())
    }

    async fn pods_in(&self, qos: Qos) -> Result<HashSet<String>, Error> {
        Ok(self
            .with_tree(&self.tier(qos), |tree, path| tree.children(path))
            .await?
            .iter()
            .filter_map(|folder| name::pod_uid(folder))
            .collect())
    }

    async fn ensure(&self, name: &Name, mut limits: Limits) -> Result<(), Error> {
        let _timer = CGROUP_WORK.with_label_values(&["update"]).start_timer();
        if self.driver == CgroupDriver::Systemd {
            limits.cpu_quota = limits.cpu_quota.map(systemd::in_whole_percent);
            systemd::ensure(&name.slice(), &limits, self.machine.cgroup_v2)
                .await
                .map_err(refused(name))?;
        }
        // systemd applies its values a moment later, and knows nothing of huge pages.
        self.with_tree(name, move |tree, path| {
            tree.create(path).and_then(|()| tree.write(path, &limits))
        })
        .await
    }

    async fn with_tree<T: Send + 'static>(
        &self,
        name: &Name,
        work: impl FnOnce(&dyn Tree, &str) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let (tree, path) = (self.tree.clone(), name.path(self.driver));
        Ok(tokio::task::spawn_blocking(move || work(&*tree, &path))
            .await
            .map_err(io::Error::from)??)
    }

    fn tier(&self, qos: Qos) -> Name {
        let all = Name::parse(&self.config.cgroup_root).child("kubepods");
        match qos {
            Qos::Guaranteed => all,
            Qos::Burstable => all.child("burstable"),
            Qos::BestEffort => all.child("besteffort"),
        }
    }

    fn pod(&self, qos: Qos, uid: &str) -> Name {
        self.tier(qos).child(&format!("pod{uid}"))
    }
}

fn refused(name: &Name) -> impl Fn(crate::machine::systemd::Error) -> Error {
    move |cause| Error::Systemd {
        slice: name.slice(),
        cause,
    }
}
