//! Sets up one CSI volume for one pod: wait for attachment, stage, publish.

mod new;
mod pod_entry;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use component::blocking;
use futures::FutureExt;
use futures::future::{BoxFuture, select_all};
use k8s_openapi::api::core::v1::{CSIPersistentVolumeSource, Pod};
use k8s_openapi::api::storage::v1::{CSIDriver, CSIDriverSpec};
use tokio::sync::watch;

use super::driver::Driver;
use super::expansion::Expansion;
use super::paths::{BlockVolumePaths, to_proto_string};
use super::protocol::{
    NodeCapability, NodeExpandVolumeRequest, NodeGetCapabilitiesResponse, NodePublishVolumeRequest,
    NodeStageVolumeRequest,
};
use super::secrets::DriverSecret;
use super::selinux::{self, FileLabel};
use super::staged::StagedVolume;
use super::volume_data::{LifecycleMode, VolumeData};
use super::{attachment, requests};
use crate::sources::objects::WatchedObject;
use crate::volumes::error::Error;
use crate::volumes::host::command::is_mounted;
use crate::volumes::host::files::create_dir_all;
use crate::volumes::host::hanging::blocking_on_own_thread;
use crate::volumes::host::mounts;
use crate::volumes::host::ownership::FsGroup;
use crate::volumes::persistent::block;
use crate::volumes::persistent::mount_spec::MountSpec;
use crate::volumes::persistent::shared::StagingMount;
use crate::volumes::projection::token::Token;
use crate::volumes::task::{MountKind, MountedVolume, Mounter, VolumeTask, changed};

/// How often a volume is republished, and its claim polled for a new size. A node is not authorized to watch claims.
const REFRESH_PERIOD: Duration = Duration::from_secs(60);

pub(crate) struct CsiMounter {
    source: CSIPersistentVolumeSource,
    mount_spec: MountSpec,
    volume_data: VolumeData,
    /// The `target_path`, at which the driver publishes the volume.
    target: PathBuf,
    /// What containers mount: the target path or, for a block volume, a symlink to it.
    mounted: MountedVolume,
    /// `None` for a volume that has no claim.
    expansion: Option<Expansion>,
    /// Whether containers can use the volume; unknown before the first attempt.
    is_mounted_for_pod: Option<bool>,
    published: Option<Published>,
    tokens: Vec<Token>,
    /// The `nodePublishSecretRef`. It stays watched only if the driver has `requiresRepublish`.
    secret: Option<DriverSecret>,
    driver_object: WatchedObject<CSIDriver>,
    drivers: watch::Receiver<Vec<Arc<Driver>>>,
    pod: watch::Receiver<Arc<Pod>>,
}

/// What is kept after the first `NodePublishVolume`, for republishing and expansion.
#[derive(Clone)]
struct Published {
    driver_spec: CSIDriverSpec,
    capabilities: NodeGetCapabilitiesResponse,
    request: NodePublishVolumeRequest,
}

impl CsiMounter {
    /// Does what must precede the first `NodePublishVolume`, including attachment and staging, and builds its request.
    async fn prepare(
        &mut self,
        task: &VolumeTask,
        driver: &Arc<Driver>,
    ) -> Result<Published, Error> {
        let driver_spec = self.driver_spec(task).await?;
        requests::check_lifecycle(&driver_spec, &self.volume_data)?;
        self.tokens = requests::tokens(&driver_spec);
        self.mount_spec.selinux_label = self.selinux_label(task, &driver_spec).await?;
        self.volume_data.selinux_label = self.mount_spec.selinux_label.clone();
        let capabilities = task.unless_stopped(driver.capabilities()).await??;
        let mut request = NodePublishVolumeRequest {
            volume_id: self.volume_data.volume_handle.clone(),
            target_path: to_proto_string(&self.target),
            volume_capability: Some(requests::capability(
                &self.source,
                &self.mount_spec,
                &capabilities,
                &task.pod(),
            )),
            readonly: self.mount_spec.read_only,
            volume_context: self.source.volume_attributes.clone().unwrap_or_default(),
            ..NodePublishVolumeRequest::default()
        };
        if self.volume_data.volume_lifecycle_mode == LifecycleMode::Persistent {
            let name = self.volume_data.unique_name();
            task.unless_stopped(task.shared.add_pod(&name, &task.uid, &self.mount_spec))
                .await??;
            if driver_spec.attach_required != Some(false) {
                // A volume that is mounted was attached before the setting was changed.
                let is_mounted = self.is_mounted_for_pod == Some(true);
                if !task.context.enable_controller_attach_detach && !is_mounted {
                    return Err(Error::NoAttachController);
                }
                request.publish_context =
                    attachment::wait(task, &self.volume_data, driver, &driver_spec).await?;
            }
            request.staging_target_path = self.stage(task, driver, &capabilities, &request).await?;
        }
        if driver_spec.pod_info_on_mount == Some(true) {
            request
                .volume_context
                .extend(requests::pod_info(&task.pod(), &self.volume_data));
        }
        Ok(Published {
            driver_spec,
            capabilities,
            request,
        })
    }

    /// A volume that the pod has already keeps its label, even if the CSIDriver or a gate has changed since.
    async fn selinux_label(
        &self,
        task: &VolumeTask,
        driver_spec: &CSIDriverSpec,
    ) -> Result<Option<String>, Error> {
        let pod_entry = self.pod_entry();
        if self.mount_spec.is_block
            || self.volume_data.volume_lifecycle_mode == LifecycleMode::Ephemeral
        {
            return Ok(None);
        }
        match blocking(move || (VolumeData::read(&pod_entry), FileLabel::of_host())).await {
            (Some(recorded), _) => Ok(recorded.selinux_label),
            (None, Some(file_label)) if driver_spec.se_linux_mount == Some(true) => {
                let features = task.context.features;
                selinux::mount_label(
                    features,
                    &file_label,
                    &task.pod(),
                    &task.name,
                    &self.mount_spec,
                )
            }
            (None, _) => Ok(None),
        }
    }

    /// Returns the staging path, which is empty if the driver does not stage.
    async fn stage(
        &self,
        task: &VolumeTask,
        driver: &Arc<Driver>,
        capabilities: &NodeGetCapabilitiesResponse,
        publish: &NodePublishVolumeRequest,
    ) -> Result<String, Error> {
        let staged = StagedVolume::new(
            &task.context.root_dir,
            self.volume_data.clone(),
            self.mount_spec.is_block,
        );
        let supports_staging = capabilities.has(NodeCapability::StageUnstageVolume);
        let request = NodeStageVolumeRequest {
            volume_id: publish.volume_id.clone(),
            publish_context: publish.publish_context.clone(),
            staging_target_path: if supports_staging {
                to_proto_string(&staged.path)
            } else {
                String::new()
            },
            volume_capability: publish.volume_capability.clone(),
            secrets: DriverSecret::read(
                task,
                self.source
                    .node_stage_secret_ref
                    .as_ref()
                    .filter(|_| supports_staging),
            )
            .await?,
            volume_context: publish.volume_context.clone(),
        };
        let path = request.staging_target_path.clone();
        let stage = {
            let drivers = task.drivers.clone();
            let driver = driver.clone();
            let staged = staged.clone();
            async move {
                let _lock = drivers.lock(&staged.data).await;
                blocking_on_own_thread(move || {
                    staged.data.write(&staged.data_dir)?;
                    create_dir_all(&staged.path)
                })
                .await?;
                if supports_staging {
                    driver.stage_volume(request).await?;
                }
                Ok(())
            }
        };
        task.shared
            .stage(
                &self.volume_data.unique_name(),
                StagingMount::Csi(staged),
                stage,
            )
            .await?;
        Ok(path)
    }

    async fn publish(
        &mut self,
        task: &VolumeTask,
        driver: &Driver,
        published: &Published,
    ) -> Result<(), Error> {
        let mut request = published.request.clone();
        if let Some(reference) = &self.source.node_publish_secret_ref {
            let secret = self
                .secret
                .get_or_insert_with(|| DriverSecret::watch(task, reference));
            request.secrets = secret.values(task).await?;
        }
        let tokens = requests::token_attribute(task, &mut self.tokens).await?;
        requests::token_destination(&published.driver_spec, &mut request).extend(tokens);
        let _lock = task
            .unless_stopped(task.drivers.lock(&self.volume_data))
            .await?;
        if task.stop.is_cancelled() {
            return Err(Error::Stopped);
        }
        let is_first_attempt = self.create_pod_entry().await?;
        if let Err(error) = driver.publish_volume(request).await {
            // Avoid a later `NodeUnpublishVolume`. Some drivers, such as cert-manager's, always fail that call
            // for a volume that they rejected.
            if is_first_attempt && error.is_final() {
                self.remove_pod_entry().await.ok();
            }
            return Err(error);
        }
        if published.driver_spec.requires_republish != Some(true) {
            self.secret = None;
            self.tokens = Vec::new();
        }
        Ok(())
    }

    /// Rereads the CSIDriver and the capabilities, which an upgrade may have changed, and republishes if that is
    /// required.
    async fn refresh(
        &mut self,
        task: &VolumeTask,
        driver: &Driver,
        mut published: Published,
    ) -> Result<Published, Error> {
        let driver_spec = self.driver_spec(task).await?;
        if driver_spec != published.driver_spec {
            self.tokens = requests::tokens(&driver_spec);
            published.driver_spec = driver_spec;
        }
        if let Ok(capabilities) = task.unless_stopped(driver.capabilities()).await? {
            published.capabilities = capabilities;
        }
        self.published = Some(published.clone());
        if published.driver_spec.requires_republish == Some(true) {
            self.publish(task, driver, &published).await?;
        }
        Ok(published)
    }

    async fn driver_spec(&mut self, task: &VolumeTask) -> Result<CSIDriverSpec, Error> {
        let object = task.unless_stopped(self.driver_object.get()).await??;
        Ok(object.map(|object| object.spec.clone()).unwrap_or_default())
    }

    /// After the driver has published: maps a block device, or applies `fsGroup` and checks for SELinux support.
    async fn finish_mount(
        &mut self,
        task: &VolumeTask,
        published: &Published,
    ) -> Result<(), Error> {
        if self.mount_spec.is_block {
            let paths = BlockVolumePaths::new(&task.context.root_dir, &self.mount_spec.name);
            return block::map(&self.target, &paths.map_path(&task.uid)).await;
        }
        // Do not apply `fsGroup` again under running containers: a database may refuse its data directory once the
        // mode changes.
        let applies_fs_group = requests::should_apply_fs_group(
            &published.driver_spec,
            &published.capabilities,
            &self.source,
            &self.mount_spec,
        );
        let group = FsGroup::of(&task.pod())
            .filter(|_| applies_fs_group && self.is_mounted_for_pod != Some(true));
        let target = self.target.clone();
        let has_context = self.mount_spec.selinux_label.is_some();
        self.mounted.kind = blocking_on_own_thread(move || {
            if let Some(group) = group {
                group.apply(&target)?;
            }
            let point = mounts::canonical_mount_point(&target)?;
            let has_labels = mounts::table()?.iter().any(|mount| {
                mount.has_selinux_labels && Some(&mount.mount_point) == point.as_ref()
            });
            Ok(if has_labels && !has_context {
                MountKind::Managed
            } else {
                MountKind::Unmanaged
            })
        })
        .await?;
        Ok(())
    }
}

impl Mounter for CsiMounter {
    async fn set_up(&mut self, task: &VolumeTask) -> Result<MountedVolume, Error> {
        if self.is_mounted_for_pod.is_none() {
            self.is_mounted_for_pod = Some(task.has_started() && is_mounted(&self.target).await?);
        }
        self.drivers.mark_unchanged();
        self.pod.mark_unchanged();
        // A published volume keeps working while its driver restarts. `needs_update` resolves when the driver is back.
        if self.published.is_some() && task.drivers.find(&self.volume_data.driver_name).is_none() {
            return Ok(self.mounted.clone());
        }
        let driver = task
            .unless_stopped(task.drivers.get(&self.volume_data.driver_name))
            .await??;
        // After a restart of the kubelet every call is repeated, because any of them may have been interrupted.
        let published = match self.published.clone() {
            Some(published) => self.refresh(task, &driver, published).await?,
            None => {
                let published = self.prepare(task, &driver).await?;
                self.publish(task, &driver, &published).await?;
                self.finish_mount(task, &published).await?;
                self.is_mounted_for_pod = Some(true);
                self.published.insert(published).clone()
            }
        };
        if let Some(expansion) = self.expansion.as_mut().filter(|_| published.can_expand()) {
            let NodePublishVolumeRequest {
                volume_id,
                target_path,
                staging_target_path,
                volume_capability,
                ..
            } = published.request;
            let request = NodeExpandVolumeRequest {
                volume_id,
                volume_path: target_path,
                staging_target_path,
                volume_capability,
                ..NodeExpandVolumeRequest::default()
            };
            expansion
                .expand_if_needed(task, &driver, &self.volume_data, request)
                .await;
        }
        Ok(self.mounted.clone())
    }

    async fn needs_update(&mut self) {
        // Without the driver a renewed token cannot be delivered, so do not wake up for one.
        let has_driver = self
            .drivers
            .borrow()
            .iter()
            .any(|driver| driver.name == self.volume_data.driver_name);
        let mut triggers: Vec<BoxFuture<()>> = vec![
            changed(&mut self.drivers).boxed(),
            self.driver_object.changed().boxed(),
        ];
        triggers.extend(
            self.secret
                .as_mut()
                .map(|secret| secret.watched.changed().boxed()),
        );
        triggers.extend(
            self.tokens
                .iter()
                .filter(|_| has_driver)
                .map(|token| token.due().boxed()),
        );
        let is_periodic = |published: &Published| {
            published.can_expand() || published.driver_spec.requires_republish == Some(true)
        };
        if self.published.as_ref().is_some_and(is_periodic) {
            triggers.extend([
                tokio::time::sleep(REFRESH_PERIOD).boxed(),
                changed(&mut self.pod).boxed(),
            ]);
        }
        select_all(triggers).await;
    }

    async fn existing_mount(&mut self) -> Option<MountedVolume> {
        (self.is_mounted_for_pod == Some(true)).then(|| self.mounted.clone())
    }
}

impl Published {
    fn can_expand(&self) -> bool {
        self.capabilities.has(NodeCapability::ExpandVolume) && !self.request.readonly
    }
}
