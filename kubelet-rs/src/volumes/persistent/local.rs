//! `local`: a folder or a disk of this node.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::LocalVolumeSource;
use tokio_util::sync::CancellationToken;

use super::ledger::Staging;
use super::{Terms, block};
use crate::volumes::error::{Error, FileResult, unmet};
use crate::volumes::host::command::{self, Tool, WHOLE_DISK_TIMEOUT};
use crate::volumes::host::ownership::FsGroup;
use crate::volumes::host::{may_hang, may_hang_on, mounts};
use crate::volumes::job::{Job, Mounted, Mounter, Usage};
use crate::volumes::layout;
use crate::volumes::limiter::Limiter;

const BLKID_FOUND_NOTHING: i32 = 2;
/// All that `fsck` can say short of "errors remain": it repaired, or it has no checker for this file system.
const FSCK_MAY_MOUNT: [i32; 4] = [1, 2, 3, 8];

/// By a volume's name in the ledger. A second pod must not start while the first is giving the files to their group.
static SET_UPS: Limiter<String, 1> = Limiter::new();

pub(crate) struct Local {
    path: PathBuf,
    file_system: String,
    terms: Terms,
    /// Decided before the first attempt, which changes the evidence.
    needs_group: Option<bool>,
}

/// The name under which pods share the volume.
pub(crate) fn ledger_name(volume: &str) -> String {
    format!("kubernetes.io/local-volume/{volume}")
}

impl Local {
    pub(super) fn new(source: LocalVolumeSource, terms: Terms) -> Self {
        let file_system = source
            .fs_type
            .filter(|name| !name.is_empty())
            .unwrap_or_else(|| "ext4".to_owned());
        Self {
            path: source.path.into(),
            file_system,
            terms,
            needs_group: None,
        }
    }

    /// The folder to show to the pod. A disk is mounted once for all pods.
    async fn folder(&self, job: &Job, is_disk: bool) -> Result<PathBuf, Error> {
        if !is_disk {
            return Ok(self.path.clone());
        }
        let target = layout::local_disks(&job.node.context.root_dir).join(&self.terms.name);
        let stage = mount_disk(
            self.path.clone(),
            self.file_system.clone(),
            target.clone(),
            self.terms.clone(),
        );
        job.node
            .ledger
            .stage(
                &ledger_name(&self.terms.name),
                Staging::Disk(target.clone()),
                stage,
            )
            .await?;
        Ok(target)
    }
}

impl Mounter for Local {
    async fn set_up(&mut self, job: &Job) -> Result<Mounted, Error> {
        let source = self.path.clone();
        let kind = job
            .unless_stopped(may_hang_on(&self.path, move || {
                std::fs::metadata(&source).at("use", &source)
            }))
            .await??
            .file_type();
        if !kind.is_block_device() && (self.terms.is_block || !kind.is_dir()) {
            let expected = if self.terms.is_block {
                "a block device"
            } else {
                "a folder or a block device"
            };
            unmet!("{} is not {expected}", self.path.display());
        }
        let name = ledger_name(&self.terms.name);
        let is_alone = job
            .unless_stopped(job.node.ledger.join(&name, &job.uid, &self.terms))
            .await??;
        if self.terms.is_block {
            let link = job.paths.device(layout::LOCAL, &self.terms.name);
            block::link(&self.path, &link).await?;
            block::hold(
                &self.path,
                &layout::local_hold(&job.node.context.root_dir, &self.terms.name, &job.uid),
            )
            .await?;
            return Ok(Mounted::new(job, link, Usage::Device));
        }
        let path = job.paths.volume(layout::LOCAL, &self.terms.name);
        // Files are not given to another group under a pod that runs, whether it is this one or another.
        let _one_at_a_time = job.unless_stopped(SET_UPS.acquire(name)).await?;
        let is_adopted = job.has_started() && command::is_mounted(&path).await?;
        let is_first = is_alone || !is_mounted_for_another_pod(&path).await?;
        let needs_group = *self
            .needs_group
            .get_or_insert(is_first && !is_adopted && !self.terms.read_only);
        let options = [vec!["bind".to_owned()], self.terms.options()].concat();
        command::mount(
            "none",
            self.folder(job, kind.is_block_device()).await?,
            &path,
            &options,
            &job.stop,
        )
        .await?;
        if let Some(group) = FsGroup::of(&job.pod()).filter(|_| needs_group) {
            let path = path.clone();
            may_hang(move || group.apply(&path)).await?;
        }
        Ok(Mounted::new(job, path, Usage::Managed))
    }
}

async fn is_mounted_for_another_pod(own: &Path) -> Result<bool, Error> {
    /// The pod's UID, `volumes`, the plugin and the volume.
    fn last_parts(path: &Path) -> Vec<&OsStr> {
        path.iter().rev().take(4).collect()
    }
    let table = may_hang(mounts::table).await?;
    let own = last_parts(own);
    let mut points = table.iter().map(|mount| last_parts(&mount.point));
    Ok(points.any(|other| other != own && other.get(..3) == own.get(..3)))
}

/// Formats the disk only if it bears no signature of any kind.
async fn mount_disk(
    disk: PathBuf,
    file_system: String,
    target: PathBuf,
    terms: Terms,
) -> Result<(), Error> {
    if command::is_mounted(&target).await? {
        return Ok(());
    }
    // `blkid` says the same of a disk that it cannot read as of a blank one.
    let readable = disk.clone();
    may_hang(move || {
        std::fs::File::open(&readable)
            .and_then(|mut file| file.read_exact(&mut [0; 4096]))
            .at("read", &readable)
    })
    .await?;
    let probe = Tool::new(
        "blkid",
        ["-p", "-s", "TYPE", "-s", "PTTYPE", "-o", "export"],
    )
    .arg(&disk);
    let signatures = probe.run(&[BLKID_FOUND_NOTHING]).await?;
    let signature = |key| signatures.lines().find_map(|line| line.strip_prefix(key));
    match signature("TYPE=") {
        Some(found)
            if found != file_system
                && !(found.starts_with("ext") && file_system.starts_with("ext")) =>
        {
            unmet!(
                "{} holds {found}, not {file_system}; it is left as it is",
                disk.display()
            )
        }
        Some(_) if terms.forbids_writing() => {}
        Some(_) => drop(
            Tool::new("fsck", ["-a"])
                .limited_to(WHOLE_DISK_TIMEOUT)
                .arg(&disk)
                .run(&FSCK_MAY_MOUNT)
                .await?,
        ),
        None if signature("PTTYPE=").is_some() => {
            unmet!("{} has partitions; it is left as it is", disk.display())
        }
        None if terms.forbids_writing() => unmet!("{} is blank and read-only", disk.display()),
        None => format(&disk, &file_system).await?,
    }
    command::mount(
        &file_system,
        &disk,
        &target,
        &terms.options(),
        &CancellationToken::new(),
    )
    .await
}

async fn format(disk: &Path, file_system: &str) -> Result<(), Error> {
    // The name becomes part of a program's.
    if !file_system.chars().all(|c| c.is_ascii_alphanumeric()) {
        unmet!("fsType {file_system:?} is not the name of a file system");
    }
    tracing::info!(disk = %disk.display(), file_system, "formatting a blank disk");
    // Nothing is reserved for root, which has no special need of the volume.
    let options: &[&str] = if file_system.starts_with("ext") {
        &["-m0"]
    } else {
        &[]
    };
    Tool::new(&format!("mkfs.{file_system}"), options)
        .limited_to(WHOLE_DISK_TIMEOUT)
        .arg(disk)
        .run(&[])
        .await
        .map(drop)
}
