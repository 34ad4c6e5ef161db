//! Sets up one CSI volume for one pod: wait for attachment, stage, publish.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, select_all};
use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, CSIVolumeSource, Pod, SecretReference,
};
use k8s_openapi::api::storage::v1::{CSIDriver, CSIDriverSpec};
use tokio::sync::watch;

use super::driver::Driver;
use super::expansion::Expansion;
use super::protocol::{Ability, Expand, NodeCapabilities, Publish, Stage};
use super::record::{DevicePaths, INLINE, PERSISTENT, Record, Staged, digest, target_in};
use super::release::remove_target;
use super::secrets::DriverSecret;
use super::{attachment, options};
use crate::sources::objects::Watched;
use crate::volumes::error::Error;
use crate::volumes::host::command::is_mounted;
use crate::volumes::host::ownership::FsGroup;
use crate::volumes::host::{blocking, make_folder, may_hang, mounts, tree};
use crate::volumes::job::{Job, Mounted, Mounter, Usage, changed};
use crate::volumes::layout;
use crate::volumes::persistent::ledger::Staging;
use crate::volumes::persistent::{Terms, block};
use crate::volumes::projection::token::Token;

/// How often a volume is published again or checked for a new size. A node may not watch claims.
const REFRESH: Duration = Duration::from_secs(60);

pub(crate) struct Csi {
    source: CSIPersistentVolumeSource,
    terms: Terms,
    record: Record,
    /// Where the driver publishes.
    target: PathBuf,
    /// What containers get: the target, or a link to it.
    mounted: Mounted,
    /// `None` for an inline volume.
    expansion: Option<Expansion>,
    /// Whether containers can use the volume; unknown before the first attempt.
    is_usable: Option<bool>,
    published: Option<Published>,
    tokens: Vec<Token>,
    /// Held while the driver wants to be called again.
    secret: Option<DriverSecret>,
    driver_object: Watched<CSIDriver>,
    drivers: watch::Receiver<Vec<Arc<Driver>>>,
    pod: watch::Receiver<Arc<Pod>>,
}

/// What stays the same from one publication to the next.
#[derive(Clone)]
struct Published {
    settings: CSIDriverSpec,
    abilities: NodeCapabilities,
    request: Publish,
}

impl Csi {
    pub(crate) fn claimed(
        job: &Job,
        source: CSIPersistentVolumeSource,
        terms: Terms,
        claim: &str,
    ) -> Self {
        Self::new(job, source, terms, Some(Expansion::new(claim)))
    }

    pub(crate) fn inline(job: &Job, source: CSIVolumeSource) -> Self {
        let secret = |name| SecretReference {
            name: Some(name),
            namespace: Some(job.namespace.clone()),
        };
        let source = CSIPersistentVolumeSource {
            driver: source.driver,
            volume_handle: format!("csi-{}", digest(&[&job.uid, &job.name])),
            fs_type: source.fs_type,
            read_only: source.read_only,
            volume_attributes: source.volume_attributes,
            node_publish_secret_ref: source
                .node_publish_secret_ref
                .map(|reference| secret(reference.name)),
            ..CSIPersistentVolumeSource::default()
        };
        Self::new(job, source, Terms::inline(job), None)
    }

    fn new(
        job: &Job,
        source: CSIPersistentVolumeSource,
        mut terms: Terms,
        expansion: Option<Expansion>,
    ) -> Self {
        terms.read_only |= source.read_only == Some(true);
        let context = &job.node.context;
        let record = Record {
            driver_name: source.driver.clone(),
            volume_handle: source.volume_handle.clone(),
            name: terms.name.clone(),
            node_name: context.node_name.clone(),
            attachment: format!(
                "csi-{}",
                digest(&[&source.volume_handle, &source.driver, &context.node_name])
            ),
            volume_lifecycle_mode: if expansion.is_some() {
                PERSISTENT
            } else {
                INLINE
            }
            .to_owned(),
        };
        let (target, mounted) = if terms.is_block {
            let target = DevicePaths::new(&context.root_dir, &terms.name).target(&job.uid);
            (
                target,
                Mounted::new(
                    job,
                    job.paths.device(layout::CSI, &terms.name),
                    Usage::Device,
                ),
            )
        } else {
            let target = target_in(&job.paths.volume(layout::CSI, &terms.name));
            (target.clone(), Mounted::new(job, target, Usage::Foreign))
        };
        let mounted = Mounted {
            read_only: terms.read_only,
            ..mounted
        };
        let (drivers, pod) = (job.node.drivers.subscribe(), job.pod.clone());
        let (is_usable, published, tokens, secret) = (None, None, Vec::new(), None);
        Self {
            driver_object: context.objects.csi_driver(&source.driver),
            source,
            terms,
            record,
            target,
            mounted,
            expansion,
            is_usable,
            published,
            tokens,
            secret,
            drivers,
            pod,
        }
    }

    /// All that comes before the first publication.
    async fn prepare(&mut self, job: &Job, driver: &Arc<Driver>) -> Result<Published, Error> {
        let settings = self.settings(job).await?;
        options::check_lifecycle(&settings, &self.record)?;
        self.tokens = options::tokens(&settings);
        let abilities = job.unless_stopped(driver.abilities()).await??;
        let mut request = Publish {
            volume_id: self.record.volume_handle.clone(),
            target_path: text(&self.target),
            volume_capability: Some(options::capability(
                &self.source,
                &self.terms,
                &abilities,
                &job.pod(),
            )),
            readonly: self.terms.read_only,
            volume_context: self.source.volume_attributes.clone().unwrap_or_default(),
            ..Publish::default()
        };
        if self.expansion.is_some() {
            job.unless_stopped(job.node.ledger.join(
                &self.record.ledger_name(),
                &job.uid,
                &self.terms,
            ))
            .await??;
            if settings.attach_required != Some(false) {
                request.publish_context = attachment::wait(job, &self.record).await?;
            }
            request.staging_target_path = self.stage(job, driver, &abilities, &request).await?;
        }
        if settings.pod_info_on_mount == Some(true) {
            request
                .volume_context
                .extend(options::pod_info(&job.pod(), &self.record));
        }
        Ok(Published {
            settings,
            abilities,
            request,
        })
    }

    /// Returns the staging path, which is empty if the driver does not stage.
    async fn stage(
        &self,
        job: &Job,
        driver: &Arc<Driver>,
        abilities: &NodeCapabilities,
        publish: &Publish,
    ) -> Result<String, Error> {
        let staged = Staged::new(
            &job.node.context.root_dir,
            self.record.clone(),
            self.terms.is_block,
        );
        let does_stage = abilities.has(Ability::Stage);
        let request = Stage {
            volume_id: publish.volume_id.clone(),
            publish_context: publish.publish_context.clone(),
            staging_target_path: if does_stage {
                text(&staged.path)
            } else {
                String::new()
            },
            volume_capability: publish.volume_capability.clone(),
            secrets: DriverSecret::read(
                job,
                self.source
                    .node_stage_secret_ref
                    .as_ref()
                    .filter(|_| does_stage),
            )
            .await?,
            volume_context: publish.volume_context.clone(),
        };
        let (path, driver, on_disk) = (
            request.staging_target_path.clone(),
            driver.clone(),
            staged.clone(),
        );
        let drivers = job.node.drivers.clone();
        let stage = async move {
            let _lock = drivers.lock(&on_disk.volume).await;
            may_hang(move || {
                on_disk
                    .volume
                    .write(&on_disk.record_folder)
                    .and_then(|()| make_folder(&on_disk.path))
            })
            .await?;
            if does_stage {
                driver.call("NodeStageVolume", request).await
            } else {
                Ok(())
            }
        };
        job.node
            .ledger
            .stage(&self.record.ledger_name(), Staging::Csi(staged), stage)
            .await?;
        Ok(path)
    }

    async fn publish(
        &mut self,
        job: &Job,
        driver: &Driver,
        published: &Published,
    ) -> Result<(), Error> {
        let mut request = published.request.clone();
        if let Some(reference) = &self.source.node_publish_secret_ref {
            let secret = self
                .secret
                .get_or_insert_with(|| DriverSecret::watch(job, reference));
            request.secrets = secret.values(job).await?;
        }
        request
            .volume_context
            .extend(options::token_attribute(job, &mut self.tokens).await?);
        let _lock = job
            .unless_stopped(job.node.drivers.lock(&self.record))
            .await?;
        if job.stop.is_cancelled() {
            return Err(Error::Stopped);
        }
        let is_first_trace = self.record_publication().await?;
        if let Err(error) = driver.call::<()>("NodePublishVolume", request).await {
            // Some drivers, such as cert-manager's, fail for good to unpublish what they have refused.
            if is_first_trace && error.is_final() {
                self.remove_record().await.ok();
            }
            return Err(error);
        }
        if published.settings.requires_republish != Some(true) {
            (self.secret, self.tokens) = (None, Vec::new());
        }
        Ok(())
    }

    /// The volume's entry in the pod's folder, from which it is later unpublished: a link, or a folder with the record.
    fn entry(&self) -> PathBuf {
        let folder = self.target.parent().filter(|_| !self.terms.is_block);
        folder.unwrap_or(&self.mounted.path).to_owned()
    }

    /// Returns whether the entry is new, and so no earlier call can have had an effect.
    async fn record_publication(&self) -> Result<bool, Error> {
        let entry = self.entry();
        let is_new = blocking(move || Ok(entry.symlink_metadata().is_err())).await?;
        if self.terms.is_block {
            block::link(&self.target, &self.mounted.path).await?;
        }
        let folder = self.target.parent().map(Path::to_owned).unwrap_or_default();
        let record = (!self.terms.is_block).then(|| self.record.clone());
        may_hang(move || {
            record.map_or_else(|| make_folder(&folder), |record| record.write(&folder))
        })
        .await?;
        Ok(is_new)
    }

    /// It stays if the driver has left a mount or a file behind.
    async fn remove_record(&self) -> Result<(), Error> {
        let target = self.target.clone();
        let entry = self.entry();
        may_hang(move || remove_target(&target).and_then(|()| tree::remove(&entry))).await
    }

    /// An upgrade of the driver may have changed its `CSIDriver` or its abilities.
    async fn refresh(
        &mut self,
        job: &Job,
        driver: &Driver,
        mut published: Published,
    ) -> Result<Published, Error> {
        let settings = self.settings(job).await?;
        if settings != published.settings {
            self.tokens = options::tokens(&settings);
            published.settings = settings;
        }
        if let Ok(abilities) = job.unless_stopped(driver.abilities()).await? {
            published.abilities = abilities;
        }
        self.published = Some(published.clone());
        if published.settings.requires_republish == Some(true) {
            self.publish(job, driver, &published).await?;
        }
        Ok(published)
    }

    async fn settings(&mut self, job: &Job) -> Result<CSIDriverSpec, Error> {
        let object = job.unless_stopped(self.driver_object.get()).await??;
        Ok(object.map(|object| object.spec.clone()).unwrap_or_default())
    }

    /// What is left for us to do once the driver has published.
    async fn finish(&mut self, job: &Job, published: &Published) -> Result<(), Error> {
        if self.terms.is_block {
            return block::hold(
                &self.target,
                &DevicePaths::new(&job.node.context.root_dir, &self.terms.name).hold(&job.uid),
            )
            .await;
        }
        // Files are not given to the group again under containers that run: a database would refuse its own folder.
        let is_ours = options::we_apply_group(
            &published.settings,
            &published.abilities,
            &self.source,
            &self.terms,
        );
        let group = FsGroup::of(&job.pod()).filter(|_| is_ours && self.is_usable != Some(true));
        let target = self.target.clone();
        self.mounted.usage = may_hang(move || {
            group.map(|group| group.apply(&target)).transpose()?;
            let point = mounts::spelled_as_in_table(&target)?;
            let has_labels = mounts::table()?
                .iter()
                .any(|mount| mount.has_selinux_labels && Some(&mount.point) == point.as_ref());
            Ok(if has_labels {
                Usage::Managed
            } else {
                Usage::Foreign
            })
        })
        .await?;
        Ok(())
    }
}

impl Mounter for Csi {
    async fn set_up(&mut self, job: &Job) -> Result<Mounted, Error> {
        if self.is_usable.is_none() {
            self.is_usable = Some(job.has_started() && is_mounted(&self.target).await?);
        }
        self.drivers.mark_unchanged();
        self.pod.mark_unchanged();
        // A volume works on while its driver restarts, and the driver's return prompts the next look.
        if self.published.is_some() && job.node.drivers.find(&self.record.driver_name).is_none() {
            return Ok(self.mounted.clone());
        }
        let driver = job
            .unless_stopped(job.node.drivers.get(&self.record.driver_name))
            .await??;
        // After a restart every call is made once more, since any of them may have been cut short.
        let published = match self.published.clone() {
            Some(published) => self.refresh(job, &driver, published).await?,
            None => {
                let published = self.prepare(job, &driver).await?;
                self.publish(job, &driver, &published).await?;
                self.finish(job, &published).await?;
                self.is_usable = Some(true);
                self.published.insert(published).clone()
            }
        };
        if let Some(expansion) = self.expansion.as_mut().filter(|_| published.can_expand()) {
            let Publish {
                volume_id,
                target_path,
                staging_target_path,
                volume_capability,
                ..
            } = published.request;
            let request = Expand {
                volume_id,
                volume_path: target_path,
                staging_target_path,
                volume_capability,
                ..Expand::default()
            };
            expansion.check(job, &driver, &self.record, request).await;
        }
        Ok(self.mounted.clone())
    }

    async fn stale(&mut self) {
        // A token that is due cannot be used until the driver is back.
        let has_driver = self
            .drivers
            .borrow()
            .iter()
            .any(|driver| driver.name == self.record.driver_name);
        let mut reasons: Vec<BoxFuture<()>> = vec![
            changed(&mut self.drivers).boxed(),
            self.driver_object.changed().boxed(),
        ];
        reasons.extend(
            self.secret
                .as_mut()
                .map(|secret| secret.watched.changed().boxed()),
        );
        reasons.extend(
            self.tokens
                .iter()
                .filter(|_| has_driver)
                .map(|token| token.due().boxed()),
        );
        let is_periodic = |published: &Published| {
            published.can_expand() || published.settings.requires_republish == Some(true)
        };
        if self.published.as_ref().is_some_and(is_periodic) {
            reasons.extend([
                tokio::time::sleep(REFRESH).boxed(),
                changed(&mut self.pod).boxed(),
            ]);
        }
        select_all(reasons).await;
    }

    fn left_over(&self) -> Option<Mounted> {
        (self.is_usable == Some(true)).then(|| self.mounted.clone())
    }
}

impl Published {
    fn can_expand(&self) -> bool {
        self.abilities.has(Ability::Expand) && !self.request.readonly
    }
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
