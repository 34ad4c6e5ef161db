//! Resolves a PersistentVolumeClaim to its PersistentVolume, and mounts that with the mounter for its type.

use component::Api;
use k8s_openapi::api::core::v1::{
    EphemeralVolumeSource, Node, PersistentVolumeClaim, PersistentVolumeClaimVolumeSource,
    PersistentVolumeSpec, Pod, VolumeNodeAffinity,
};
use kube::ResourceExt;

use super::api::{get_claim, get_volume};
use super::local::Local;
use super::mount_spec::{AccessMode, MountSpec};
use super::nfs::Nfs;
use crate::spec::api_values::ClaimPhase;
use crate::spec::pod_fields::VolumeMode;
use crate::spec::{PodExt, ephemeral_claim_name, node_selector};
use crate::volumes::csi::mounter::CsiMounter;
use crate::volumes::error::{Error, failed_precondition};
use crate::volumes::host_path::HostPath;
use crate::volumes::kind::{ClaimSource, PersistentKind};
use crate::volumes::references::{is_in_volume_devices, is_in_volume_mounts, is_used};
use crate::volumes::task::{MountedVolume, Mounter, VolumeTask};
use crate::volumes::unsupported::refusal;

const GID_ANNOTATION: &str = "pv.beta.kubernetes.io/gid";
const MOUNT_OPTIONS_ANNOTATION: &str = "volume.beta.kubernetes.io/mount-options";

/// Mounts a `persistentVolumeClaim` or a generic `ephemeral` volume.
pub(crate) struct ClaimMounter {
    name: String,
    read_only: bool,
    is_ephemeral: bool,
    bound: Option<BoundVolume>,
    has_succeeded_once: bool,
    /// Outlives `bound`, which is cleared after some failures.
    is_block: bool,
}

/// The PersistentVolume that a claim is bound to.
struct BoundVolume {
    mount_spec: MountSpec,
    /// The `readOnly` of this entry in the pod's volumes. Another entry for the same claim may be writable.
    read_only: bool,
    supplemental_group: Option<i64>,
    mounter: SourceMounter,
}

enum SourceMounter {
    HostPath(HostPath),
    Nfs(Nfs),
    Local(Local),
    Csi(Box<CsiMounter>),
}

impl ClaimMounter {
    pub(in crate::volumes) fn new(task: &VolumeTask, source: ClaimSource) -> Self {
        let (name, read_only) = match source {
            ClaimSource::Named(PersistentVolumeClaimVolumeSource {
                claim_name,
                read_only,
            }) => (claim_name.clone(), *read_only == Some(true)),
            // A controller makes the claim from the template.
            ClaimSource::Ephemeral(EphemeralVolumeSource {
                volume_claim_template: _,
            }) => (
                ephemeral_claim_name(task.pod().pod_name(), &task.name),
                false,
            ),
        };
        Self {
            name,
            read_only,
            is_ephemeral: matches!(source, ClaimSource::Ephemeral(_)),
            bound: None,
            has_succeeded_once: false,
            is_block: false,
        }
    }

    async fn resolve(&self, task: &VolumeTask) -> Result<BoundVolume, Error> {
        let claim = get_claim(task, &self.name).await?;
        let mut volume = get_volume(task, self.volume_name(task, &claim)?).await?;
        let name = volume.name_any();
        let spec = volume.spec.take().unwrap_or_default();
        if spec
            .claim_ref
            .as_ref()
            .is_none_or(|bound| bound.uid != claim.metadata.uid)
        {
            failed_precondition!(
                "PersistentVolume {name:?} is not bound to PersistentVolumeClaim {:?}",
                self.name
            );
        }
        // A pod that runs keeps its volume, even if the node's labels have changed since.
        if !task.has_started() {
            check_node_affinity(task, &name, &spec).await?;
        }
        let legacy_options = volume.annotations().get(MOUNT_OPTIONS_ANNOTATION);
        let legacy_options =
            legacy_options.map(|list| list.split(',').map(|each| each.trim().to_owned()).collect());
        let mount_spec = MountSpec {
            name,
            read_only: self.is_read_only(&task.pod()),
            is_block: spec.volume_mode.as_deref().and_then(VolumeMode::parse)
                == Some(VolumeMode::Block),
            access_modes: spec
                .access_modes
                .iter()
                .flatten()
                .map(|mode| AccessMode::parse(mode))
                .collect(),
            mount_options: legacy_options
                .or_else(|| spec.mount_options.clone())
                .unwrap_or_default(),
            selinux_label: None,
        };
        // Check this before touching the volume, or a disk that holds raw data could be formatted.
        check_volume_mode(&task.pod(), &task.name, mount_spec.is_block)?;
        let supplemental_group = volume
            .annotations()
            .get(GID_ANNOTATION)
            .and_then(|supplemental_group| supplemental_group.parse().ok());
        Ok(BoundVolume {
            mounter: SourceMounter::new(task, &spec, mount_spec.clone(), &self.name)?,
            mount_spec,
            supplemental_group,
            read_only: self.read_only,
        })
    }

    /// A pod may list one claim twice. It is mounted once, read-only only if every entry says so.
    fn is_read_only(&self, pod: &Pod) -> bool {
        let used = pod
            .pod_spec()
            .volumes
            .iter()
            .flatten()
            .filter(|volume| is_used(pod, &volume.name));
        let mut sources = used.filter_map(|volume| volume.persistent_volume_claim.as_ref());
        self.read_only
            && sources
                .all(|source| source.claim_name != self.name || source.read_only == Some(true))
    }

    fn volume_name<'a>(
        &self,
        task: &VolumeTask,
        claim: &'a PersistentVolumeClaim,
    ) -> Result<&'a str, Error> {
        let is_owned_by_pod = claim
            .owner_references()
            .iter()
            .any(|owner| owner.controller == Some(true) && owner.uid == task.uid);
        let is_bound = ClaimPhase::of(claim) == Some(ClaimPhase::Bound);
        // A claim with this finalizer is not deleted while the pod exists, so waiting for its deletion would never end.
        let is_protected = claim
            .finalizers()
            .iter()
            .any(|name| name == "kubernetes.io/pvc-protection");
        let problem = match claim
            .spec
            .as_ref()
            .and_then(|spec| spec.volume_name.as_deref())
        {
            _ if self.is_ephemeral && !is_owned_by_pod => "was not created for this pod",
            _ if claim.metadata.deletion_timestamp.is_some()
                && !is_protected
                && !task.has_started() =>
            {
                "is being deleted"
            }
            Some(name) if is_bound => return Ok(name),
            _ => "is not bound",
        };
        failed_precondition!("PersistentVolumeClaim {:?} {problem}", self.name)
    }
}

impl Mounter for ClaimMounter {
    async fn set_up(&mut self, task: &VolumeTask) -> Result<MountedVolume, Error> {
        let bound = match self.bound.take() {
            Some(bound) => self.bound.insert(bound),
            None => self.bound.insert(self.resolve(task).await?),
        };
        self.is_block = bound.mount_spec.is_block;
        let mounted = match &mut bound.mounter {
            SourceMounter::HostPath(mounter) => mounter.set_up(task).await,
            SourceMounter::Nfs(mounter) => mounter.set_up(task).await,
            SourceMounter::Local(mounter) => mounter.set_up(task).await,
            SourceMounter::Csi(mounter) => Box::pin(mounter.set_up(task)).await,
        };
        match mounted {
            Ok(mounted) => {
                self.has_succeeded_once = true;
                Ok(bound.with_claim_settings(mounted))
            }
            Err(error) => {
                // Read the PersistentVolume again for the next attempt, in case someone corrects it, e.g. its mount
                // options.
                let may_be_misconfigured =
                    error.is_final() || matches!(error, Error::Command { .. });
                if may_be_misconfigured && !self.has_succeeded_once && !task.has_started() {
                    self.bound = None;
                }
                Err(error)
            }
        }
    }

    async fn needs_update(&mut self) {
        match &mut self.bound {
            Some(BoundVolume {
                mounter: SourceMounter::Csi(csi),
                ..
            }) => csi.needs_update().await,
            _ => std::future::pending().await,
        }
    }

    async fn existing_mount(&mut self) -> Option<MountedVolume> {
        let bound = self.bound.as_mut()?;
        let SourceMounter::Csi(csi) = &mut bound.mounter else {
            return None;
        };
        let mounted = csi.existing_mount().await?;
        Some(bound.with_claim_settings(mounted))
    }

    fn is_block(&self) -> bool {
        self.is_block
    }
}

impl BoundVolume {
    fn with_claim_settings(&self, mounted: MountedVolume) -> MountedVolume {
        let read_only = mounted.read_only || self.read_only;
        MountedVolume {
            name: self.mount_spec.name.clone(),
            read_only,
            supplemental_group: self.supplemental_group,
            ..mounted
        }
    }
}

impl SourceMounter {
    fn new(
        task: &VolumeTask,
        spec: &PersistentVolumeSpec,
        mount_spec: MountSpec,
        claim: &str,
    ) -> Result<Self, Error> {
        let volume = format!("PersistentVolume {:?}", mount_spec.name);
        let kind = PersistentKind::of(spec)
            .map_err(|kind| Error::FailedPrecondition(refusal(&format!("{volume}: spec"), kind)))?;
        Ok(match kind {
            PersistentKind::Csi(source) => {
                Self::Csi(CsiMounter::persistent(task, source.clone(), mount_spec, claim).into())
            }
            PersistentKind::InTree(_) => failed_precondition!("{volume} was not translated to CSI"),
            PersistentKind::Local(source) => Self::Local(Local::new(source.clone(), mount_spec)),
            PersistentKind::Nfs(_) | PersistentKind::HostPath(_) if mount_spec.is_block => {
                failed_precondition!(
                    "{volume} has volumeMode Block, which needs spec.local or spec.csi"
                )
            }
            PersistentKind::Nfs(source) => Self::Nfs(Nfs::new(source.clone(), mount_spec)),
            PersistentKind::HostPath(_) if !mount_spec.mount_options.is_empty() => {
                failed_precondition!("{volume} has mountOptions, which hostPath cannot honour")
            }
            PersistentKind::HostPath(source) => Self::HostPath(HostPath(source.clone())),
        })
    }
}

fn check_volume_mode(pod: &Pod, volume: &str, is_block: bool) -> Result<(), Error> {
    if is_block && is_in_volume_mounts(pod, volume) {
        failed_precondition!(
            "volume {volume} has volumeMode Block, but is specified in volumeMounts"
        );
    }
    if !is_block && is_in_volume_devices(pod, volume) {
        failed_precondition!(
            "volume {volume} has volumeMode Filesystem, but is specified in volumeDevices"
        );
    }
    Ok(())
}

/// The scheduler checks this too, but a pod with `nodeName` bypasses it, and would get an empty directory on the
/// wrong node.
async fn check_node_affinity(
    task: &VolumeTask,
    name: &str,
    spec: &PersistentVolumeSpec,
) -> Result<(), Error> {
    let Some(required) = spec
        .node_affinity
        .as_ref()
        .and_then(|VolumeNodeAffinity { required }| required.as_ref())
    else {
        return Ok(());
    };
    let node_name = &task.context.node_name;
    let get = |client| async { Api::<Node>::all(client).get(node_name).await };
    let node = task.request("read this Node".to_owned(), get).await?;
    if !node_selector::matches(required, node_name, node.labels()) {
        failed_precondition!(
            "the nodeAffinity of PersistentVolume {name:?} does not match this node"
        );
    }
    Ok(())
}
