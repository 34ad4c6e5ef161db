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
use self::protocol::{Access, Allocations, Choices, IdsByContainer};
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
        self.forget_absent_plugins();
        self.accept_registrations()
            .with_context(|| format!("cannot serve device plugins in {FOLDER}"))?;
        self.serve_pod_resources(root_dir, pods)
            .context("cannot serve the pod resources API")
    }

    /// The checkpoint names resources whose plugins may never come back.
    fn forget_absent_plugins(&self) {
        let resources: Vec<_> = self.ledger.borrow().devices.keys().cloned().collect();
        for resource in resources {
            let (devices, mut plugins) = (self.clone(), self.plugins.subscribe());
            self.tasks.spawn_finite("device-plugin", async move {
                let is_back = async {
                    plugins
                        .wait_for(|all| all.contains_key(&resource))
                        .await
                        .is_ok()
                };
                tokio::select! {
                    _ = is_back => {}
                    () = devices.forget(&resource) => {}
                }
            });
        }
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

    /// Chooses the devices of all of a pod's containers. A CNI plugin such as Multus asks for them during its ADD.
    pub(crate) async fn allocate(&self, pod: &Pod) -> Result<(), String> {
        for container in pod.declared_containers() {
            for (holder, size) in self.needs(pod, container) {
                self.holding(pod, &holder, size).await?;
            }
        }
        Ok(())
    }

    /// Readies a container's devices for one run. It gets the same ones for as long as its pod lasts, healthy or not.
    pub(crate) async fn equip(
        &self,
        pod: &Pod,
        container: &Container,
    ) -> Result<Equipment, String> {
        let mut equipment = Equipment::default();
        for (holder, size) in self.needs(pod, container) {
            let access = Box::pin(self.access(pod, holder, size)).await?;
            equipment.variables.extend(access.variables);
            equipment.annotations.extend(access.annotations);
            extend_unique(&mut equipment.devices, access.devices, |device| {
                &device.container_path
            });
            extend_unique(&mut equipment.cdi_devices, access.cdi_devices, |device| {
                &device.name
            });
            let mounts = access.mounts.into_iter().map(|mount| cri::Mount {
                container_path: mount.container_path,
                host_path: mount.host_path,
                readonly: mount.read_only,
                ..Default::default()
            });
            extend_unique(&mut equipment.mounts, mounts, |mount| &mount.container_path);
        }
        Ok(equipment)
    }

    /// How many the container asks for, of each resource that a plugin offers.
    fn needs(&self, pod: &Pod, container: &Container) -> Vec<(Holder, usize)> {
        let limits = demand::amounts(
            container
                .resources
                .as_ref()
                .and_then(|own| own.limits.as_ref()),
        );
        let ledger = self.ledger.borrow();
        let of_plugins = limits
            .into_iter()
            .filter(|(resource, size)| *size > 0 && ledger.devices.contains_key(resource));
        let need = |(resource, size): (String, i64)| {
            let holder = Holder {
                pod_uid: pod.pod_uid().to_owned(),
                container: container.name.clone(),
                resource,
            };
            (holder, size.unsigned_abs() as usize)
        };
        of_plugins.map(need).collect()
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

    fn plugin(&self, resource: &str) -> Result<Arc<Plugin>, String> {
        let plugin = self.plugins.borrow().get(resource).cloned();
        plugin.ok_or_else(|| format!("the device plugin for {resource} has not registered"))
    }

    async fn access(&self, pod: &Pod, holder: Holder, size: usize) -> Result<Access, String> {
        let resource = &holder.resource;
        let plugin = self.plugin(resource)?;
        let holding = self.holding(pod, &holder, size).await?;
        if plugin.options.needs_pre_start {
            plugin
                .call::<()>("PreStartContainer", holding.id_list())
                .await?;
        }
        let access = holding
            .access
            .and_then(|access| Access::decode(&access[..]).ok());
        access.ok_or_else(|| format!("the plugin for {resource} gave no usable answer to Allocate"))
    }

    /// The container's devices, which are allocated now if it has none. They are in the checkpoint by then.
    async fn holding(&self, pod: &Pod, holder: &Holder, size: usize) -> Result<Holding, String> {
        let held = self.ledger.borrow().holdings.get(holder).cloned();
        if let Some(holding) = held.filter(|holding| holding.access.is_some()) {
            return self.save().await.map(|()| holding);
        }
        // Those of an attempt that was cut short.
        self.set_holding(holder, None);
        let plugin = self.plugin(&holder.resource)?;
        let adviser = plugin.options.has_preferences.then_some(&plugin);
        let mut holding = self.reserve(pod, holder, size, adviser).await?;
        let request = IdsByContainer {
            containers: vec![holding.id_list()],
        };
        let answer = plugin.call::<Allocations>("Allocate", request).await;
        let answer = answer.inspect_err(|_| self.set_holding(holder, None))?;
        holding.access = answer.containers.into_iter().next();
        self.set_holding(holder, Some(holding.clone()));
        self.save().await.map(|()| holding)
    }

    /// The Node's status does not follow holdings, so nobody is woken.
    fn set_holding(&self, holder: &Holder, holding: Option<Holding>) {
        self.ledger.send_if_modified(|ledger| {
            ledger.holdings.remove(holder);
            ledger
                .holdings
                .extend(holding.map(|holding| (holder.clone(), holding)));
            false
        });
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

/// Two plugins may both name something that they share, such as `/dev/vfio/vfio`. The first stands.
fn extend_unique<T>(list: &mut Vec<T>, more: impl IntoIterator<Item = T>, key: fn(&T) -> &String) {
    for item in more {
        if list.iter().all(|known| key(known) != key(&item)) {
            list.push(item);
        }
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
