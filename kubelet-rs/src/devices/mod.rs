//! Device plugins, and the devices that containers get from them.

mod checkpoint;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod ledger;
mod plugin;
mod pod_resources;
mod protocol;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::{fs, io};

use anyhow::Context;
use component::Tasks;
use k8s_openapi::api::core::v1::{Container, Pod};
use prost::Message;
use tokio::sync::watch;

pub(crate) use self::ledger::Ledger;
use self::ledger::{Holder, Holding};
use self::plugin::Plugin;
use self::protocol::{Access, Allocations, Choices, Ids, IdsByContainer};
use crate::registry::Registry;
use crate::runtime::cri;
use crate::runtime::translate::Equipment;
use crate::spec::{PodExt, demand};
use crate::whole_file;

/// Plugins look here whatever the kubelet's root folder is.
const FOLDER: &str = "/var/lib/kubelet/device-plugins";
const CHECKPOINT: &str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";

#[derive(Clone)]
pub(crate) struct Devices {
    ledger: watch::Sender<Ledger>,
    /// By resource.
    plugins: watch::Sender<BTreeMap<String, Arc<Plugin>>>,
    /// Keeps an older checkpoint from overtaking a newer one.
    saving: Arc<Mutex<()>>,
    tasks: Tasks,
}

impl Devices {
    pub(crate) fn new(tasks: Tasks, ledger: Ledger) -> Self {
        Self {
            ledger: watch::Sender::new(ledger),
            plugins: watch::Sender::default(),
            saving: Arc::default(),
            tasks,
        }
    }

    /// Opens the sockets for device plugins, and for those who ask which pod has which device.
    pub(crate) fn serve(&self, root_dir: &Path, pods: Registry) -> anyhow::Result<()> {
        self.accept_registrations()
            .with_context(|| format!("cannot serve device plugins in {FOLDER}"))?;
        self.serve_pod_resources(root_dir, pods)
            .context("cannot serve the pod resources API")
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Ledger> {
        self.ledger.subscribe()
    }

    /// The UIDs of the pods that hold devices.
    pub(crate) fn holders(&self) -> Vec<String> {
        self.ledger
            .borrow()
            .holdings
            .keys()
            .map(|holder| holder.pod_uid.clone())
            .collect()
    }

    /// Readies a container's devices for one run. It gets the same ones for as long as its pod lasts.
    pub(crate) async fn equip(
        &self,
        pod: &Pod,
        container: &Container,
    ) -> Result<Equipment, String> {
        let mut equipment = Equipment::default();
        for (resource, size) in demand::amounts(
            container
                .resources
                .as_ref()
                .and_then(|own| own.limits.as_ref()),
        ) {
            if size <= 0 || !self.ledger.borrow().devices.contains_key(&resource) {
                continue;
            }
            let holder = Holder {
                pod_uid: pod.pod_uid().to_owned(),
                container: container.name.clone(),
                resource,
            };
            let access = Box::pin(self.access(pod, holder, size.unsigned_abs() as usize)).await?;
            equipment.variables.extend(access.variables);
            equipment.annotations.extend(access.annotations);
            equipment.devices.extend(access.devices);
            equipment.cdi_devices.extend(access.cdi_devices);
            equipment
                .mounts
                .extend(access.mounts.into_iter().map(|mount| cri::Mount {
                    container_path: mount.container_path,
                    host_path: mount.host_path,
                    readonly: mount.read_only,
                    ..Default::default()
                }));
        }
        Ok(equipment)
    }

    /// Call it once nothing of the pod runs.
    pub(crate) async fn release(&self, uid: &str) {
        let held_any = self.ledger.send_if_modified(|ledger| {
            ledger
                .holdings
                .extract_if(.., |holder, _| holder.pod_uid == uid)
                .count()
                > 0
        });
        if held_any && let Err(problem) = self.save().await {
            tracing::warn!("{problem}");
        }
    }

    async fn access(&self, pod: &Pod, holder: Holder, size: usize) -> Result<Access, String> {
        let resource = &holder.resource;
        let plugin = self.plugins.borrow().get(resource).cloned();
        let plugin =
            plugin.ok_or_else(|| format!("the device plugin for {resource} has not registered"))?;
        let options = plugin.options().await?;
        let held = self.ledger.borrow().holdings.get(&holder).cloned();
        let mut holding = match held {
            Some(holding) => holding,
            None => {
                self.reserve(
                    pod,
                    &holder,
                    size,
                    options.has_preferences.then_some(&plugin),
                )
                .await?
            }
        };
        let ids = Ids {
            ids: holding.ids().into_iter().cloned().collect(),
        };
        let is_healthy = |id: &&String| {
            self.ledger
                .borrow()
                .healthy(resource)
                .any(|device| device.id == **id)
        };
        if let Some(sick) = ids.ids.iter().find(|id| !is_healthy(id)) {
            return Err(format!("its device {sick} of {resource} is not healthy"));
        }
        if holding.access.is_none() {
            let answer: Allocations = plugin
                .call(
                    "Allocate",
                    IdsByContainer {
                        containers: vec![ids.clone()],
                    },
                )
                .await?;
            holding.access = answer.containers.into_iter().next();
            self.ledger.send_if_modified(|ledger| {
                ledger.holdings.insert(holder.clone(), holding.clone());
                false
            });
        }
        self.save().await?;
        if options.needs_pre_start {
            plugin.call::<()>("PreStartContainer", ids).await?;
        }
        let access = holding
            .access
            .and_then(|access| Access::decode(&access[..]).ok());
        access.ok_or_else(|| format!("the plugin for {resource} gave no usable answer to Allocate"))
    }

    async fn reserve(
        &self,
        pod: &Pod,
        holder: &Holder,
        size: usize,
        adviser: Option<&Arc<Plugin>>,
    ) -> Result<Holding, String> {
        loop {
            let choice = self.ledger.borrow().choice(pod, &holder.resource, size)?;
            let mut preferred = Vec::new();
            if let Some(plugin) = adviser.filter(|_| choice.required.len() < size) {
                let question = Choices {
                    containers: vec![choice.clone()],
                };
                let answer: IdsByContainer =
                    plugin.call("GetPreferredAllocation", question).await?;
                preferred.extend(
                    answer
                        .containers
                        .into_iter()
                        .flat_map(|container| container.ids),
                );
            }
            // Another container may have chosen while the plugin was being asked.
            let mut reserved = None;
            self.ledger.send_if_modified(|ledger| {
                if ledger
                    .choice(pod, &holder.resource, size)
                    .is_ok_and(|now| now == choice)
                {
                    reserved = Some(ledger.reserve(holder.clone(), &choice, &preferred));
                }
                false
            });
            if let Some(holding) = reserved {
                return Ok(holding);
            }
        }
    }

    async fn save(&self) -> Result<(), String> {
        let Self { ledger, saving, .. } = self.clone();
        let saved = tokio::task::spawn_blocking(move || {
            let _turn = saving.lock();
            let content = checkpoint::encode(&ledger.borrow())?;
            whole_file::write(Path::new(CHECKPOINT), &content, 0o600)
        });
        saved
            .await
            .unwrap_or_else(|error| Err(error.into()))
            .map_err(|error| format!("cannot write {CHECKPOINT}: {error}"))
    }
}

/// Starting without a damaged checkpoint could give one device to two pods.
pub(crate) fn load() -> anyhow::Result<Ledger> {
    match fs::read(CHECKPOINT) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Ledger::default()),
        file => {
            let advice = || {
                format!("cannot read {CHECKPOINT}; drain the pods that hold devices, and remove it")
            };
            checkpoint::decode(&file.with_context(advice)?).with_context(advice)
        }
    }
}
