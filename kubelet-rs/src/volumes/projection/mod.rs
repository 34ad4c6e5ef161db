//! `configMap`, `secret`, `downwardAPI` and `projected`: files made from API objects, and kept current.

mod atomic;
mod pace;
mod sources;
pub(super) mod token;

use k8s_openapi::api::core::v1::{
    ConfigMapProjection, DownwardAPIProjection, Pod, SecretProjection, Volume, VolumeProjection,
};

use self::atomic::Files;
use self::pace::Pace;
use self::sources::Source;
use super::container::points_inside;
use super::empty_dir::{Folder, Medium};
use super::error::Error;
use super::host::blocking;
use super::host::ownership::FsGroup;
use super::job::{Job, Mounted, Mounter, Usage};
use super::{layout, sub_path};
use crate::spec::PodExt;

const DEFAULT_MODE: i32 = 0o644;

pub(super) struct Projection {
    plugin: &'static str,
    sources: Box<[Source]>,
    default_mode: i32,
    mounted: Mounted,
    pace: Pace,
    /// A source has changed since the files were last worked out.
    is_outdated: bool,
}

impl Projection {
    /// `None` for a volume of another kind.
    pub(super) fn new(job: &Job, volume: &Volume) -> Option<Self> {
        let (plugin, default_mode, sources) = as_projected(volume.clone())?;
        let path = job.paths.volume(plugin, &job.name);
        Some(Self {
            plugin,
            sources: sources
                .into_iter()
                .filter_map(|source| Source::new(job, source))
                .collect(),
            default_mode: default_mode.unwrap_or(DEFAULT_MODE),
            mounted: Mounted::new(job, path, Usage::Projection),
            pace: Pace::new(),
            is_outdated: false,
        })
    }
}

impl Mounter for Projection {
    async fn set_up(&mut self, job: &Job) -> Result<Mounted, Error> {
        self.is_outdated = false;
        let parts = self
            .sources
            .iter_mut()
            .map(|source| source.files(job, self.default_mode));
        // Of two sources that give the same path, the later wins.
        let mut files = Files::new();
        for part in job.unless_stopped(futures::future::join_all(parts)).await? {
            files.extend(part?);
        }
        let folder = Folder {
            path: self.mounted.path.clone(),
            marker: job.paths.ready_marker(&format!("wrapped_{}", job.name)),
            medium: if self.plugin == layout::CONFIG_MAP {
                Medium::Disk
            } else {
                Medium::memory(job, None)
            },
            group: FsGroup::of(&job.pod()).map(FsGroup::read_only),
        };
        let nested_points = points_inside(&job.pod(), &job.name);
        let has_replaced = blocking(move || {
            folder.make()?;
            // Before the files, or a point could lie behind one of their links, in a version that an edit removes.
            for point in nested_points
                .iter()
                .filter(|_| !atomic::is_written(&folder.path))
            {
                sub_path::open_or_create(&folder.path, point)?;
            }
            atomic::write(&folder.path, &files, folder.group)
        })
        .await?;
        if has_replaced {
            self.pace.note_update();
        }
        Ok(self.mounted.clone())
    }

    async fn stale(&mut self) {
        if self.sources.is_empty() {
            return std::future::pending().await;
        }
        if !self.is_outdated {
            let sources = self.sources.iter_mut();
            futures::future::select_all(sources.map(|source| Box::pin(source.changed()))).await;
            self.is_outdated = true;
        }
        self.pace.until_next_update().await;
    }

    fn left_over(&self) -> Option<Mounted> {
        atomic::is_written(&self.mounted.path).then(|| self.mounted.clone())
    }
}

/// The three simple kinds are projections with one source.
fn as_projected(volume: Volume) -> Option<(&'static str, Option<i32>, Vec<VolumeProjection>)> {
    let mut only = VolumeProjection::default();
    let (plugin, default_mode) = if let Some(source) = volume.config_map {
        only.config_map = Some(ConfigMapProjection {
            name: source.name,
            items: source.items,
            optional: source.optional,
        });
        (layout::CONFIG_MAP, source.default_mode)
    } else if let Some(source) = volume.secret {
        let name = source.secret_name.unwrap_or_default();
        only.secret = Some(SecretProjection {
            name,
            items: source.items,
            optional: source.optional,
        });
        (layout::SECRET, source.default_mode)
    } else if let Some(source) = volume.downward_api {
        only.downward_api = Some(DownwardAPIProjection {
            items: source.items,
        });
        (layout::DOWNWARD_API, source.default_mode)
    } else {
        let source = volume.projected?;
        return Some((
            layout::PROJECTED,
            source.default_mode,
            source.sources.unwrap_or_default(),
        ));
    };
    Some((plugin, default_mode, vec![only]))
}

/// The user that all of the pod's containers run as, if the spec says so.
fn sole_user(pod: &Pod) -> Option<u32> {
    let default = pod
        .pod_spec()
        .security_context
        .as_ref()
        .and_then(|context| context.run_as_user);
    let containers = pod.declared_containers();
    let mut users = containers.map(|each| {
        each.security_context
            .as_ref()
            .and_then(|own| own.run_as_user)
            .or(default)
    });
    let first = users.next()??;
    users
        .all(|user| user == Some(first))
        .then_some(first)?
        .try_into()
        .ok()
}
