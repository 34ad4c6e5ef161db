//! How the use of each volume of a pod can be measured.

use std::io::SeekFrom;
use std::path::PathBuf;

use k8s_openapi::api::core::v1::{Pod, Volume};
use tokio::io::AsyncSeekExt;

use super::job::Mounted;
use super::layout::{self, PodPaths};
use super::tear_down::Found;
use super::{Volumes, csi, persistent};
use crate::spec::PodExt;

pub(crate) struct VolumeFigures {
    /// The name in the pod's spec.
    pub(crate) name: String,
    pub(crate) claim: Option<String>,
    pub(crate) measure: Measure,
}

pub(crate) enum Measure {
    /// Shares a file system with others, so its files have to be added up.
    Folder(PathBuf),
    /// Has a file system of its own to ask. That call can hang, as NFS does when its server is gone.
    FileSystem(PathBuf),
    Reported {
        bytes: Option<Amounts>,
        inodes: Option<Amounts>,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Amounts {
    pub(crate) total: u64,
    pub(crate) used: u64,
    pub(crate) available: u64,
}

impl Volumes {
    /// Leaves out host paths, and volumes that are not mounted or whose driver gives no figures.
    pub(crate) async fn figures(&self, pod: &Pod) -> Vec<VolumeFigures> {
        let Some(volumes) = self.pods.get(pod.pod_uid()) else {
            return Vec::new();
        };
        let figures = pod.pod_spec().volumes.iter().flatten().map(async |volume| {
            let measure = self
                .measure(pod.pod_uid(), volume, volumes.if_mounted(&volume.name)?)
                .await?;
            let claim = persistent::claim_name(pod.pod_name(), volume);
            Some(VolumeFigures {
                name: volume.name.clone(),
                claim,
                measure,
            })
        });
        futures::future::join_all(figures.collect::<Vec<_>>())
            .await
            .into_iter()
            .flatten()
            .collect()
    }

    /// The plugin of each volume that the pod needs, and whether it is mounted.
    pub(crate) fn census(&self, uid: &str) -> Vec<(String, bool)> {
        let Some(volumes) = self.pods.get(uid) else {
            return Vec::new();
        };
        volumes
            .places()
            .map(|path| (layout::plugin_name(path.as_deref()), path.is_some()))
            .collect()
    }

    async fn measure(
        &self,
        uid: &str,
        volume: &Volume,
        Mounted { path, name, .. }: Mounted,
    ) -> Option<Measure> {
        let paths = PodPaths::new(&self.context.root_dir, uid);
        if let Ok(device) = path.strip_prefix(paths.devices()) {
            let plugin = device.iter().next()?.to_str()?.to_owned();
            let name = device.file_name()?.to_str()?.to_owned();
            return self
                .measure_device(
                    uid,
                    Found {
                        plugin,
                        path,
                        name,
                        is_device: true,
                    },
                )
                .await;
        }
        let medium = volume
            .empty_dir
            .as_ref()
            .and_then(|source| source.medium.as_deref())
            .unwrap_or_default();
        match path
            .strip_prefix(paths.volumes())
            .ok()?
            .iter()
            .next()?
            .to_str()?
        {
            layout::CONFIG_MAP => Some(Measure::Folder(path)),
            layout::EMPTY_DIR if medium.is_empty() => Some(Measure::Folder(path)),
            plugin @ layout::CSI => {
                let found = Found {
                    plugin: plugin.to_owned(),
                    path: paths.volume(plugin, &name),
                    name,
                    is_device: false,
                };
                self.ask_driver(uid, &found).await
            }
            _ => Some(Measure::FileSystem(path)),
        }
    }

    /// Of a local device, only the size is known.
    async fn measure_device(&self, uid: &str, found: Found) -> Option<Measure> {
        if found.plugin == layout::CSI {
            return self.ask_driver(uid, &found).await;
        }
        let mut device = tokio::fs::File::open(&found.path).await.ok()?;
        let total = device.seek(SeekFrom::End(0)).await.ok()?;
        Some(Measure::Reported {
            bytes: Some(Amounts {
                total,
                used: 0,
                available: 0,
            }),
            inodes: None,
        })
    }

    async fn ask_driver(&self, uid: &str, found: &Found) -> Option<Measure> {
        csi::figures(self, uid, found)
            .await
            .inspect_err(|error| tracing::debug!(volume = found.name, "no figures: {error}"))
            .ok()?
    }
}
