//! Keeps the cgroups of the QoS classes in step with their pods' requests.

use std::sync::LazyLock;
use std::time::Duration;

use component::features::Gate;
use component::metrics::register;
use prometheus::IntGauge;
use tokio::sync::watch;
use tokio::time::sleep;

use super::limits::CgroupLimits;
use super::name::CgroupName;
use super::{CgroupManager, Error};
use crate::config::Config;
use crate::machine::Machine;
use crate::machine::cgroup_values::cpu_shares;
use crate::machine::memory_qos::{MemoryControls, MemoryQos};
use crate::spec::resources::{QosClass, ResourceAmounts};

const RETRY_DELAY: Duration = Duration::from_secs(10);

static MEMORY_MIN: LazyLock<IntGauge> = LazyLock::new(|| {
    register(IntGauge::new(
        "kubelet_memory_qos_node_memory_min_bytes",
        "The total memory.min of Guaranteed pods.",
    ))
});

static MEMORY_LOW: LazyLock<IntGauge> = LazyLock::new(|| {
    register(IntGauge::new(
        "kubelet_memory_qos_node_memory_low_bytes",
        "The total memory.low of Burstable pods.",
    ))
});

/// The total requests of the admitted pods.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct QosRequests {
    burstable_millicores: i64,
    burstable_memory: i64,
    guaranteed_memory: i64,
}

impl QosRequests {
    pub(crate) fn add(&mut self, qos: QosClass, requests: &ResourceAmounts) {
        let add = |total: &mut i64, resource: &str| {
            *total = total.saturating_add(requests.get(resource).copied().unwrap_or(0));
        };
        match qos {
            QosClass::Guaranteed => add(&mut self.guaranteed_memory, "memory"),
            QosClass::Burstable => {
                add(&mut self.burstable_millicores, "cpu");
                add(&mut self.burstable_memory, "memory");
            }
            QosClass::BestEffort => {}
        }
    }

    /// The limits of each class's cgroup that follow from the requests. Guaranteed stands for `kubepods`.
    fn limits(self, config: &Config, machine: &Machine) -> [(QosClass, CgroupLimits); 3] {
        let memory_qos = MemoryQos::new(config, machine);
        let reserved_share = config.qos_reserved.memory;
        let reserved_share = reserved_share.filter(|_| config.features.enabled(Gate::QOSReserved));
        let memory_left_by = |higher_requests| {
            let reserved = reserved_share?.of(higher_requests);
            Some((machine.unreserved_memory(config) - reserved).max(0))
        };
        let kubepods = CgroupLimits::with_memory_controls(
            memory_qos.of_kubepods(self.guaranteed_memory, self.burstable_memory),
        );
        let burstable = CgroupLimits {
            memory: memory_left_by(self.guaranteed_memory),
            memory_controls: memory_qos.of_burstable(self.burstable_memory),
            ..CgroupLimits::with_cpu_shares(cpu_shares(self.burstable_millicores))
        };
        let best_effort = CgroupLimits {
            memory: memory_left_by(self.guaranteed_memory.saturating_add(self.burstable_memory)),
            ..CgroupLimits::default()
        };
        [
            (QosClass::Guaranteed, kubepods),
            (QosClass::Burstable, burstable),
            (QosClass::BestEffort, best_effort),
        ]
    }
}

impl CgroupManager {
    /// `totals` is None until a pod has been admitted or the sources are listed. Until then the cgroups keep what the last kubelet gave them.
    pub(crate) async fn sync_qos_cgroups(self, mut totals: watch::Receiver<Option<QosRequests>>) {
        loop {
            let requests = *totals.borrow_and_update();
            self.record_protection(requests.unwrap_or_default());
            let is_in_sync = match requests {
                Some(requests) => self.update_qos_cgroups(requests).await,
                None => true,
            };
            tokio::select! {
                changed = totals.changed() => if changed.is_err() { return },
                () = sleep(RETRY_DELAY), if !is_in_sync => {}
            }
        }
    }

    /// Returns whether all limits are in force.
    async fn update_qos_cgroups(&self, requests: QosRequests) -> bool {
        let mut is_in_sync = true;
        for (qos, limits) in requests.limits(&self.config, &self.machine) {
            if limits == CgroupLimits::default() {
                continue;
            }
            let name = self.qos_cgroup(qos);
            if let Err(error) = self.ensure(&name, limits.clone()).await {
                tracing::warn!(?qos, %error, "cannot update the cgroup of a QoS class");
                is_in_sync = false;
                // The retry reports a failure of this too.
                self.limit_to_usage(&name, limits).await.ok();
            }
        }
        is_in_sync
    }

    /// cgroup v1 refuses a limit below what it cannot reclaim. A limit at the present usage at least stops growth.
    async fn limit_to_usage(&self, name: &CgroupName, limits: CgroupLimits) -> Result<(), Error> {
        let Some(limit) = limits.memory else {
            return Ok(());
        };
        let usage = self.with_backend(name, |backend, path| backend.memory_usage(path));
        let memory = Some(usage.await?.max(limit));
        self.ensure(name, CgroupLimits { memory, ..limits }).await
    }

    fn record_protection(&self, requests: QosRequests) {
        let memory_qos = MemoryQos::new(&self.config, &self.machine);
        if memory_qos.is_enabled() {
            let protected = |bytes| if memory_qos.is_tiered() { bytes } else { 0 };
            MEMORY_MIN.set(protected(requests.guaranteed_memory));
            MEMORY_LOW.set(protected(requests.burstable_memory));
        }
    }

    /// Resets what MemoryQoS has set under an earlier configuration, and no longer maintains.
    pub(super) async fn clear_stale_memory_controls(&self) -> Result<(), Error> {
        let memory_qos = MemoryQos::new(&self.config, &self.machine);
        if !memory_qos.owns_files() || !self.config.cgroups_per_qos {
            return Ok(());
        }
        let unprotected = (!memory_qos.protects_requests()).then_some(0);
        // No kubelet sets `memory.high` on a parent, so a value there is the operator's.
        let of_parents = MemoryControls {
            min: unprotected,
            low: unprotected,
            high: None,
        };
        let of_pods = MemoryControls {
            high: (!memory_qos.throttles_pods()).then_some(MemoryControls::UNTHROTTLED),
            ..of_parents
        };
        for qos in [QosClass::Guaranteed, QosClass::Burstable] {
            self.reset(&self.qos_cgroup(qos), of_parents).await;
            for uid in self.pod_uids_in(qos).await? {
                self.reset(&self.pod_cgroup(qos, &uid), of_pods).await;
            }
        }
        Ok(())
    }

    /// Reads first, so that an ordinary start makes no call to systemd for each pod.
    async fn reset(&self, name: &CgroupName, wanted: MemoryControls) {
        let reset = async {
            let read = self.with_backend(name, |backend, path| backend.memory_controls(path));
            let actual = read.await?;
            if wanted.or(actual) == actual {
                return Ok(());
            }
            self.ensure(name, CgroupLimits::with_memory_controls(wanted))
                .await
        };
        if let Err(error) = reset.await {
            let cgroup = name.path(self.driver);
            tracing::warn!(cgroup, %error, "cannot clear the values of MemoryQoS");
        }
    }
}
