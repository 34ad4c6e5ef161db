//! Prepares a pod's claims before its sandbox, and unprepares each after its last user.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use component::atomic_file;
use component::features::{Features, Gate};
use component::{ClientHandle, Tasks, blocking};
use futures::future::{join_all, try_join_all};
use k8s_openapi::api::core::v1::{Container, Pod, PodStatus};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::drivers::{Drivers, Registry};
use super::error::Error;
use super::protocol::DriverClient;
use super::state::{ClaimInfo, ClaimKey, ClaimState, Progress};
use super::{checkpoint, claim, health, metrics, slices};
use crate::config::Config;
use crate::ids::PodUid;
use crate::plugins::PluginHandler;
use crate::spec::{PodExt, claims};

#[derive(Clone)]
pub(crate) struct DraManager {
    state: watch::Sender<ClaimState>,
    /// The claims that are being prepared or unprepared. Pods that share one take turns.
    busy: watch::Sender<BTreeSet<ClaimKey>>,
    drivers: Drivers,
    connection: ClientHandle,
    features: Features,
    checkpoint_path: PathBuf,
    /// Keeps an older checkpoint from overwriting a newer one.
    checkpoint_lock: Arc<Mutex<()>>,
}

/// One pod's turn with a claim, which lasts until this is dropped.
struct Turn<'a> {
    busy: &'a watch::Sender<BTreeSet<ClaimKey>>,
    key: &'a ClaimKey,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.busy.send_if_modified(|busy| busy.remove(self.key));
    }
}

impl DraManager {
    pub(crate) fn new(
        tasks: Tasks,
        config: &Config,
        connection: ClientHandle,
        state: ClaimState,
    ) -> Self {
        let features = config.features;
        metrics::record_claims_in_use(&state);
        Self {
            state: watch::Sender::new(state),
            busy: watch::Sender::default(),
            drivers: Drivers::new(tasks, features.enabled(Gate::ResourceHealthStatus)),
            connection,
            features,
            checkpoint_path: checkpoint::path(&config.root_dir),
            checkpoint_lock: Arc::default(),
        }
    }

    pub(crate) fn plugin_handler(&self) -> Box<dyn PluginHandler> {
        Box::new(self.drivers.clone())
    }

    pub(crate) fn spawn_slice_cleanup(&self, tasks: &Tasks, node_name: String) {
        let connection = self.connection.clone();
        let cleanup = slices::wipe_unserved(tasks.clone(), connection, node_name, self.subscribe());
        tasks.spawn("dra-slices", cleanup);
    }

    /// The receiver is notified when a driver comes or goes, or the health of a device changes.
    pub(crate) fn subscribe(&self) -> watch::Receiver<Registry> {
        self.drivers.registry.subscribe()
    }

    /// Whether a driver may have prepared anything for the pod.
    pub(crate) fn has_claims(&self, uid: &PodUid) -> bool {
        self.state.borrow().of_pod(uid).next().is_some()
    }

    pub(crate) fn pods_with_claims(&self) -> Vec<PodUid> {
        let state = self.state.borrow();
        let claims = state.claims.values();
        claims.flat_map(|info| info.pods.clone()).collect()
    }

    /// Names the driver that one of the pod's claims waits for, with its last error.
    pub(crate) fn pending_message(&self, uid: &PodUid) -> Option<String> {
        let state = self.state.borrow();
        state.of_pod(uid).find_map(|info| match &info.progress {
            Progress::Pending(message) => Some(message.clone()),
            Progress::Unknown | Progress::Prepared => None,
        })
    }

    pub(crate) fn cdi_devices(
        &self,
        pod: &Pod,
        container: &Container,
    ) -> Result<Vec<String>, Error> {
        self.state.borrow().cdi_devices(pod, container)
    }

    /// The claims of which the container uses any part.
    pub(crate) fn container_claims(&self, pod: &Pod, container: &Container) -> Vec<ClaimInfo> {
        let used = claims::of_container(pod, container).unwrap_or_default();
        let names: BTreeSet<_> = used.iter().map(|used| used.claim_name).collect();
        let state = self.state.borrow();
        let known = names.into_iter().filter_map(|name| state.get(pod, name));
        known.cloned().collect()
    }

    /// Adds the health of the devices of the regular containers' claims, or replaces what `status` has of it.
    pub(crate) fn add_health(&self, pod: &Pod, status: &mut PodStatus) {
        let shows_messages = self.features.enabled(Gate::ResourceHealthStatusMessage);
        let state = self.state.borrow();
        let registry = self.drivers.registry.borrow();
        for container_status in status.container_statuses.iter_mut().flatten() {
            let mut containers = pod.pod_spec().containers.iter();
            let Some(container) = containers.find(|spec| spec.name == container_status.name) else {
                continue;
            };
            let current = health::allocated_resources_status(
                &state,
                pod,
                container,
                shows_messages,
                |driver, device| registry.health(driver, device),
            );
            for entry in current {
                let entries = container_status
                    .allocated_resources_status
                    .get_or_insert_default();
                match entries.iter_mut().find(|known| known.name == entry.name) {
                    Some(known) => *known = entry,
                    None => entries.push(entry),
                }
            }
        }
    }

    /// Do not cancel this: a driver could then get the call to unprepare a claim while it still prepares it.
    /// Once `terminating` is cancelled, it leaves out the claims that other pods are busy with.
    pub(crate) async fn prepare(
        &self,
        pod: &Pod,
        terminating: &CancellationToken,
    ) -> Result<(), Error> {
        let wanted = claims::of_pod(pod)?;
        if wanted.is_empty() {
            return Ok(());
        }
        let start = Instant::now();
        let outcome = Box::pin(self.prepare_all(pod, wanted, terminating)).await;
        metrics::record_operation("PrepareResources", outcome.is_err(), start.elapsed());
        outcome
    }

    async fn prepare_all(
        &self,
        pod: &Pod,
        wanted: Vec<claims::PodClaim<'_>>,
        terminating: &CancellationToken,
    ) -> Result<(), Error> {
        let mut fetches = Vec::new();
        for wanted in wanted {
            fetches.push(claim::fetch(&self.connection, pod, wanted));
        }
        let claims = try_join_all(fetches).await?;
        // Nothing is recorded while a driver is missing, so that the pod can be deleted without it.
        for claim in claims.iter().filter(|claim| !self.is_prepared(claim)) {
            self.clients(claim)?;
        }
        let uid = pod.pod_uid();
        let prepare = async |claim: &ClaimInfo| match terminating
            .run_until_cancelled(self.take_turn(&claim.key))
            .await
        {
            Some(_turn) => self.prepare_claim(claim, &uid).await,
            None => Ok(()),
        };
        let outcomes = join_all(claims.iter().map(&prepare)).await;
        outcomes.into_iter().collect()
    }

    async fn prepare_claim(&self, claim: &ClaimInfo, pod: &PodUid) -> Result<(), Error> {
        let mut added = Ok(());
        self.update(|state| added = state.add_user(claim, pod.clone()));
        added?;
        self.write_checkpoint().await?;
        if self.is_prepared(claim) {
            return Ok(());
        }
        let calls = async {
            for client in self.clients(claim)? {
                self.set_waiting(claim, &client, "prepare");
                let devices = client.prepare(claim).await?;
                self.update_claim(claim, |info| {
                    info.devices.insert(client.driver, devices);
                });
            }
            // A container may restart after the kubelet has, and then gets its devices from the checkpoint.
            self.write_checkpoint().await
        };
        let outcome = calls.await;
        self.update_claim(claim, |info| {
            info.progress = match &outcome {
                Ok(()) => Progress::Prepared,
                Err(error) => Progress::Pending(error.to_string()),
            };
        });
        outcome
    }

    /// Call this only once none of the pod's containers runs. It needs neither the pod's spec nor the API server.
    pub(crate) async fn unprepare(&self, pod: &PodUid) -> Result<(), Error> {
        let start = Instant::now();
        let claims: Vec<_> = self.state.borrow().of_pod(pod).cloned().collect();
        let outcomes = join_all(claims.iter().map(|claim| self.unprepare_claim(claim, pod))).await;
        let outcome: Result<(), Error> = outcomes.into_iter().collect();
        metrics::record_operation("UnprepareResources", outcome.is_err(), start.elapsed());
        outcome
    }

    async fn unprepare_claim(&self, claim: &ClaimInfo, pod: &PodUid) -> Result<(), Error> {
        // Only the last user needs a turn, and another pod may have joined by the time it gets it.
        let turn = if self.leave_to_others(claim, pod) {
            None
        } else {
            Some(self.take_turn(&claim.key).await)
        };
        if turn.is_some() && !self.leave_to_others(claim, pod) {
            let calls = async {
                for client in self.clients(claim)? {
                    self.set_waiting(claim, &client, "unprepare");
                    client.unprepare(claim).await?;
                }
                Ok(())
            };
            calls.await.inspect_err(|error: &Error| {
                let progress = Progress::Pending(error.to_string());
                self.update_claim(claim, |info| info.progress = progress);
            })?;
            self.update(|state| {
                state.claims.remove(&claim.key);
            });
        }
        // A full disk must not keep a pod from being deleted. A stale entry is only unprepared once more.
        if let Err(error) = self.write_checkpoint().await {
            tracing::warn!("{error}");
        }
        Ok(())
    }

    /// Removes the pod from the claim's users, unless it is the last. Returns whether it has.
    fn leave_to_others(&self, claim: &ClaimInfo, pod: &PodUid) -> bool {
        let mut has_left = false;
        self.update_claim(claim, |info| {
            has_left = info.pods.len() > 1 && info.pods.remove(pod);
        });
        has_left
    }

    async fn take_turn<'a>(&'a self, key: &'a ClaimKey) -> Turn<'a> {
        let mut changes = self.busy.subscribe();
        while !self.busy.send_if_modified(|busy| busy.insert(key.clone())) {
            changes.changed().await.ok();
        }
        Turn {
            busy: &self.busy,
            key,
        }
    }

    fn is_prepared(&self, claim: &ClaimInfo) -> bool {
        let state = self.state.borrow();
        let known = state.claims.get(&claim.key);
        known.is_some_and(|known| known.uid == claim.uid && known.progress == Progress::Prepared)
    }

    fn clients(&self, claim: &ClaimInfo) -> Result<Vec<DriverClient>, Error> {
        let registry = self.drivers.registry.borrow();
        let drivers = claim.devices.keys();
        drivers.map(|driver| registry.client(driver)).collect()
    }

    fn set_waiting(&self, claim: &ClaimInfo, client: &DriverClient, verb: &str) {
        let message = format!(
            "DRA driver {} has been asked to {verb} ResourceClaim {}, and has not answered yet",
            client.driver, claim.key.name
        );
        self.update_claim(claim, |info| info.progress = Progress::Pending(message));
    }

    fn update_claim(&self, claim: &ClaimInfo, change: impl FnOnce(&mut ClaimInfo)) {
        self.update(|state| {
            if let Some(info) = state.claims.get_mut(&claim.key) {
                change(info);
            }
        });
    }

    fn update(&self, change: impl FnOnce(&mut ClaimState)) {
        self.state.send_modify(|state| {
            change(state);
            metrics::record_claims_in_use(state);
        });
    }

    async fn write_checkpoint(&self) -> Result<(), Error> {
        let state = self.state.clone();
        let lock = self.checkpoint_lock.clone();
        let path = self.checkpoint_path.clone();
        let release = self.features.release;
        blocking(move || {
            let _guard = lock.lock();
            let content = checkpoint::encode(&state.borrow(), release);
            content
                .and_then(|content| atomic_file::write(&path, &content, checkpoint::FILE_MODE))
                .map_err(|cause| Error::WriteCheckpoint { path, cause })
        })
        .await
    }
}
