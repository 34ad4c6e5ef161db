//! Volumes whose data outlives the pod: claims, and what can stand behind them.

pub(super) mod block;
pub(super) mod ledger;
pub(super) mod local;
pub(super) mod nfs;

use component::Api;
use k8s_openapi::api::core::v1::{
    Node, PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec, Pod, Volume,
};
use kube::ResourceExt;

use self::local::Local;
use self::nfs::Nfs;
use super::container::{is_used, is_used_as};
use super::csi::Csi;
use super::error::{Error, unmet};
use super::host_path::HostPath;
use super::job::{Job, Mounted, Mounter};
use super::kind;
use crate::spec::{PodExt, selector};

const GROUP_ANNOTATION: &str = "pv.beta.kubernetes.io/gid";
const OPTIONS_ANNOTATION: &str = "volume.beta.kubernetes.io/mount-options";

/// How a pod uses a PersistentVolume, of whatever kind.
#[derive(Clone, Default)]
pub(super) struct Terms {
    /// The volume's name on disk.
    pub(super) name: String,
    pub(super) read_only: bool,
    pub(super) is_block: bool,
    pub(super) access_modes: Vec<String>,
    pub(super) mount_options: Vec<String>,
}

impl Terms {
    /// For a volume that is written into the pod's spec.
    pub(super) fn inline(job: &Job) -> Self {
        Self {
            name: job.name.clone(),
            access_modes: vec!["ReadWriteOnce".to_owned()],
            ..Self::default()
        }
    }

    pub(super) fn allows(&self, access_mode: &str) -> bool {
        self.access_modes.iter().any(|mode| mode == access_mode)
    }

    fn forbids_writing(&self) -> bool {
        self.options().iter().any(|option| option == "ro")
    }

    /// The options for `mount`.
    fn options(&self) -> Vec<String> {
        self.mount_options
            .iter()
            .cloned()
            .chain(self.read_only.then(|| "ro".to_owned()))
            .collect()
    }
}

/// A `persistentVolumeClaim` or a generic `ephemeral` volume.
pub(super) struct Claim {
    name: String,
    read_only: bool,
    is_ephemeral: bool,
    bound: Option<Bound>,
    has_worked: bool,
    /// Kept when a failure has the volume read again.
    is_block: bool,
}

struct Bound {
    terms: Terms,
    /// For the containers that mount it by this name.
    read_only: bool,
    group: Option<i64>,
    backing: Backing,
}

enum Backing {
    HostPath(HostPath),
    Nfs(Nfs),
    Local(Local),
    Csi(Box<Csi>),
}

/// The claim that a volume of the pod `pod_name` stands for.
pub(super) fn claim_name(pod_name: &str, volume: &Volume) -> Option<String> {
    let named = volume
        .persistent_volume_claim
        .as_ref()
        .map(|source| source.claim_name.clone());
    named.or_else(|| {
        volume
            .ephemeral
            .as_ref()
            .map(|_| format!("{pod_name}-{}", volume.name))
    })
}

pub(super) async fn get_claim(job: &Job, name: &str) -> Result<PersistentVolumeClaim, Error> {
    let get = |client| async move { Api::namespaced(client, &job.namespace).get(name).await };
    job.request(format!("read PersistentVolumeClaim {name:?}"), get)
        .await
}

pub(super) async fn get_volume(job: &Job, name: &str) -> Result<PersistentVolume, Error> {
    job.request(format!("read PersistentVolume {name:?}"), |client| async {
        Api::all(client).get(name).await
    })
    .await
}

impl Claim {
    /// `None` for a volume of another kind.
    pub(super) fn new(job: &Job, volume: &Volume) -> Option<Self> {
        Some(Self {
            name: claim_name(&job.pod().name_any(), volume)?,
            read_only: volume
                .persistent_volume_claim
                .as_ref()
                .is_some_and(|source| source.read_only == Some(true)),
            is_ephemeral: volume.ephemeral.is_some(),
            bound: None,
            has_worked: false,
            is_block: false,
        })
    }

    async fn resolve(&self, job: &Job) -> Result<Bound, Error> {
        let claim = get_claim(job, &self.name).await?;
        let mut volume = get_volume(job, self.volume_name(job, &claim)?).await?;
        let (name, spec) = (volume.name_any(), volume.spec.take().unwrap_or_default());
        if spec
            .claim_ref
            .as_ref()
            .is_none_or(|bound| bound.uid != claim.metadata.uid)
        {
            unmet!(
                "PersistentVolume {name:?} is not bound to PersistentVolumeClaim {:?}",
                self.name
            );
        }
        // A pod that runs keeps its volume, even if the node's labels have changed since.
        if !job.has_started() {
            check_affinity(job, &name, &spec).await?;
        }
        let legacy_options = volume.annotations().get(OPTIONS_ANNOTATION);
        let legacy_options =
            legacy_options.map(|list| list.split(',').map(|each| each.trim().to_owned()).collect());
        let terms = Terms {
            name,
            read_only: self.is_only_read(&job.pod()),
            is_block: spec.volume_mode.as_deref() == Some("Block"),
            access_modes: spec.access_modes.clone().unwrap_or_default(),
            mount_options: legacy_options
                .or_else(|| spec.mount_options.clone())
                .unwrap_or_default(),
        };
        // Before anything is done to the volume: a file system would be made on a disk that holds raw data.
        let (mode, other_list) = if terms.is_block {
            ("Block", "volumeMounts")
        } else {
            ("Filesystem", "volumeDevices")
        };
        if is_used_as(&job.pod(), &job.name, !terms.is_block) {
            unmet!(
                "volume {} has volumeMode {mode}, but is specified in {other_list}",
                job.name
            );
        }
        let group = volume
            .annotations()
            .get(GROUP_ANNOTATION)
            .and_then(|group| group.parse().ok());
        Ok(Bound {
            backing: Backing::new(job, spec, terms.clone(), &self.name)?,
            terms,
            group,
            read_only: self.read_only,
        })
    }

    /// A pod may name one claim twice. It is mounted once, and so writable if either asks for that.
    fn is_only_read(&self, pod: &Pod) -> bool {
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
        job: &Job,
        claim: &'a PersistentVolumeClaim,
    ) -> Result<&'a str, Error> {
        let is_ours = claim
            .owner_references()
            .iter()
            .any(|owner| owner.controller == Some(true) && owner.uid == job.uid);
        let is_bound = claim
            .status
            .as_ref()
            .is_some_and(|status| status.phase.as_deref() == Some("Bound"));
        // Such a claim stays for as long as this pod does, so to wait for it to go would be endless.
        let is_protected = claim
            .finalizers()
            .iter()
            .any(|name| name == "kubernetes.io/pvc-protection");
        let problem = match claim
            .spec
            .as_ref()
            .and_then(|spec| spec.volume_name.as_deref())
        {
            _ if self.is_ephemeral && !is_ours => "was not created for this pod",
            _ if claim.metadata.deletion_timestamp.is_some()
                && !is_protected
                && !job.has_started() =>
            {
                "is being deleted"
            }
            Some(name) if is_bound => return Ok(name),
            _ => "is not bound",
        };
        unmet!("PersistentVolumeClaim {:?} {problem}", self.name)
    }
}

impl Mounter for Claim {
    async fn set_up(&mut self, job: &Job) -> Result<Mounted, Error> {
        let bound = match self.bound.take() {
            Some(bound) => self.bound.insert(bound),
            None => self.bound.insert(self.resolve(job).await?),
        };
        self.is_block = bound.terms.is_block;
        let mounted = match &mut bound.backing {
            Backing::HostPath(mounter) => mounter.set_up(job).await,
            Backing::Nfs(mounter) => mounter.set_up(job).await,
            Backing::Local(mounter) => mounter.set_up(job).await,
            Backing::Csi(mounter) => Box::pin(mounter.set_up(job)).await,
        };
        match mounted {
            Ok(mounted) => {
                self.has_worked = true;
                Ok(bound.complete(mounted))
            }
            Err(error) => {
                // Someone may mend the PersistentVolume, such as its mount options.
                let may_be_its_fault = error.is_final() || matches!(error, Error::Command { .. });
                if may_be_its_fault && !self.has_worked && !job.has_started() {
                    self.bound = None;
                }
                Err(error)
            }
        }
    }

    async fn stale(&mut self) {
        match &mut self.bound {
            Some(Bound {
                backing: Backing::Csi(csi),
                ..
            }) => csi.stale().await,
            _ => std::future::pending().await,
        }
    }

    fn left_over(&self) -> Option<Mounted> {
        let bound @ Bound {
            backing: Backing::Csi(csi),
            ..
        } = self.bound.as_ref()?
        else {
            return None;
        };
        Some(bound.complete(csi.left_over()?))
    }

    fn is_block(&self) -> bool {
        self.is_block
    }
}

impl Bound {
    fn complete(&self, mounted: Mounted) -> Mounted {
        let read_only = mounted.read_only || self.read_only;
        Mounted {
            name: self.terms.name.clone(),
            read_only,
            group: self.group,
            ..mounted
        }
    }
}

impl Backing {
    fn new(
        job: &Job,
        spec: PersistentVolumeSpec,
        terms: Terms,
        claim: &str,
    ) -> Result<Self, Error> {
        let volume = format!("PersistentVolume {:?}", terms.name);
        if let Some(refusal) = kind::unsupported(&format!("{volume}: spec"), &spec) {
            return Err(Error::Unmet(refusal));
        }
        Ok(match spec {
            PersistentVolumeSpec {
                csi: Some(source), ..
            } => Self::Csi(Csi::claimed(job, source, terms, claim).into()),
            PersistentVolumeSpec {
                local: Some(source),
                ..
            } => Self::Local(Local::new(source, terms)),
            _ if terms.is_block => {
                unmet!("{volume} has volumeMode Block, which needs spec.local or spec.csi")
            }
            PersistentVolumeSpec {
                nfs: Some(source), ..
            } => Self::Nfs(Nfs::new(source, terms)),
            _ if !terms.mount_options.is_empty() => {
                unmet!("{volume} has mountOptions, which hostPath cannot honour")
            }
            PersistentVolumeSpec {
                host_path: Some(source),
                ..
            } => Self::HostPath(HostPath(source)),
            _ => unmet!("{volume} is of no known kind"),
        })
    }
}

/// The scheduler checks this too, but a pod can name its node. It would then get another node's empty folder.
async fn check_affinity(job: &Job, name: &str, spec: &PersistentVolumeSpec) -> Result<(), Error> {
    let Some(required) = spec
        .node_affinity
        .as_ref()
        .and_then(|affinity| affinity.required.as_ref())
    else {
        return Ok(());
    };
    let node_name = &job.node.context.node_name;
    let get = |client| async { Api::<Node>::all(client).get(node_name).await };
    let node = job.request("read this Node".to_owned(), get).await?;
    if !selector::matches(required, node_name, node.labels()) {
        unmet!("the nodeAffinity of PersistentVolume {name:?} does not match this node");
    }
    Ok(())
}
