//! `configMap`, `secret`, `downwardAPI` and `projected`: files made from API objects, and kept current.

mod access;
mod atomic_writer;
mod pod_certificate;
mod sources;
mod throttle;
pub(super) mod token;
mod trust_bundle;
mod wall_clock;

use component::blocking;
use k8s_openapi::api::core::v1::{
    ConfigMapProjection, ConfigMapVolumeSource, DownwardAPIProjection, DownwardAPIVolumeSource,
    ProjectedVolumeSource, SecretProjection, SecretVolumeSource, VolumeProjection,
};

use self::access::FileAccess;
use self::atomic_writer::Files;
use self::sources::Source;
use self::throttle::UpdateThrottle;
use super::empty_dir::{Medium, VolumeDirectory};
use super::error::Error;
use super::host::ownership::FsGroup;
use super::kind::ProjectionSource;
use super::references::mount_points_inside;
use super::task::{MountKind, MountedVolume, Mounter, VolumeTask};
use super::{layout, sub_path};

#[derive(Clone, Copy, PartialEq)]
enum ProjectionKind {
    ConfigMap,
    Secret,
    DownwardApi,
    Projected,
}

impl ProjectionKind {
    fn plugin(self) -> &'static str {
        match self {
            Self::ConfigMap => layout::CONFIG_MAP,
            Self::Secret => layout::SECRET,
            Self::DownwardApi => layout::DOWNWARD_API,
            Self::Projected => layout::PROJECTED,
        }
    }
}

pub(super) struct Projection {
    kind: ProjectionKind,
    sources: Box<[Source]>,
    defaults: FileAccess,
    mounted: MountedVolume,
    throttle: UpdateThrottle,
    /// Whether a source has changed since the files were last built.
    is_outdated: bool,
}

impl Projection {
    pub(super) fn new(task: &VolumeTask, source: ProjectionSource) -> Self {
        let (kind, defaults, sources) = as_projected(source);
        let path = task.paths.volume(kind.plugin(), &task.name);
        Self {
            kind,
            sources: sources
                .into_iter()
                .enumerate()
                .flat_map(|(index, source)| Source::all_in(task, index, source))
                .collect(),
            defaults,
            mounted: MountedVolume::new(task, path, MountKind::Projection),
            throttle: UpdateThrottle::new(),
            is_outdated: false,
        }
    }
}

impl Mounter for Projection {
    async fn set_up(&mut self, task: &VolumeTask) -> Result<MountedVolume, Error> {
        self.is_outdated = false;
        let parts = self
            .sources
            .iter_mut()
            .map(|source| source.files(task, self.defaults));
        // If two sources have the same path, the later one wins.
        let mut files = Files::new();
        for part in task
            .unless_stopped(futures::future::join_all(parts))
            .await?
        {
            files.extend(part?);
        }
        let directory = VolumeDirectory {
            path: self.mounted.path.clone(),
            ready_marker: task.paths.wrapped_ready_marker(&task.name),
            medium: if self.kind == ProjectionKind::ConfigMap {
                Medium::Disk
            } else {
                Medium::memory(task, None)
            },
            mode: None,
            group: FsGroup::of(&task.pod()).map(FsGroup::read_only),
        };
        let nested_mount_points = mount_points_inside(&task.pod(), &task.name);
        let has_replaced = blocking(move || {
            directory.set_up()?;
            // Create mount points before the first files. Later, one could resolve through a symlink into a version
            // directory, which the next update removes.
            if !atomic_writer::is_written(&directory.path) {
                for point in &nested_mount_points {
                    sub_path::open_or_create(&directory.path, point)?;
                }
            }
            atomic_writer::write(&directory.path, &files, directory.group)
        })
        .await?;
        if has_replaced {
            self.throttle.record_update();
        }
        Ok(self.mounted.clone())
    }

    async fn needs_update(&mut self) {
        if self.sources.is_empty() {
            return std::future::pending().await;
        }
        if !self.is_outdated {
            let sources = self.sources.iter_mut();
            futures::future::select_all(sources.map(|source| Box::pin(source.changed()))).await;
            self.is_outdated = true;
        }
        self.throttle.until_next_update().await;
    }

    async fn existing_mount(&mut self) -> Option<MountedVolume> {
        let path = self.mounted.path.clone();
        let is_written = blocking(move || atomic_writer::is_written(&path)).await;
        is_written.then(|| self.mounted.clone())
    }
}

/// Treats a `configMap`, `secret` or `downwardAPI` volume as a `projected` volume with one source.
fn as_projected(source: ProjectionSource) -> (ProjectionKind, FileAccess, Vec<VolumeProjection>) {
    let mut projection = VolumeProjection::default();
    let (kind, defaults) = match source {
        ProjectionSource::ConfigMap(source) => {
            let ConfigMapVolumeSource {
                name,
                items,
                optional,
                default_mode,
                default_user,
            } = source.clone();
            projection.config_map = Some(ConfigMapProjection {
                name,
                items,
                optional,
            });
            (
                ProjectionKind::ConfigMap,
                FileAccess::new(default_mode, default_user),
            )
        }
        ProjectionSource::Secret(source) => {
            let SecretVolumeSource {
                secret_name,
                items,
                optional,
                default_mode,
                default_user,
            } = source.clone();
            let name = secret_name.unwrap_or_default();
            projection.secret = Some(SecretProjection {
                name,
                items,
                optional,
            });
            (
                ProjectionKind::Secret,
                FileAccess::new(default_mode, default_user),
            )
        }
        ProjectionSource::DownwardApi(source) => {
            let DownwardAPIVolumeSource {
                items,
                default_mode,
                default_user,
            } = source.clone();
            projection.downward_api = Some(DownwardAPIProjection { items });
            (
                ProjectionKind::DownwardApi,
                FileAccess::new(default_mode, default_user),
            )
        }
        ProjectionSource::Projected(source) => {
            let ProjectedVolumeSource {
                sources,
                default_mode,
                default_user,
            } = source.clone();
            let defaults = FileAccess::new(default_mode, default_user);
            return (
                ProjectionKind::Projected,
                defaults,
                sources.unwrap_or_default(),
            );
        }
    };
    (kind, defaults, vec![projection])
}
