//! How the use of each volume of a pod can be measured.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::path::PathBuf;

use k8s_openapi::api::core::v1::{Pod, Volume};

use super::job::Mounted;
use super::layout::{self, PodPaths};
use super::tear_down::Found;
use super::{Volumes, csi, may_hang, persistent};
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
        let total = device_size(found.path).await?;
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

/// Opening a device hangs if its disk does. A pod has one measurement at a time, which bounds the threads.
async fn device_size(path: PathBuf) -> Option<u64> {
    let size = move || File::open(path)?.seek(SeekFrom::End(0));
    may_hang(move || Ok(size().ok())).await.ok()?
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_device_that_hangs_holds_no_thread_of_the_shared_pool() {
        let folder = tempfile::tempdir().unwrap();
        let device = folder.path().join("device");
        // Opening a FIFO hangs until its other end is opened.
        nix::unistd::mkfifo(&device, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .max_blocking_threads(1)
            .build()
            .unwrap();
        let other_work = runtime.block_on(async {
            let mut size = Box::pin(device_size(device.clone()));
            assert!(futures::poll!(&mut size).is_pending());
            let other_work = tokio::task::spawn_blocking(|| ());
            tokio::time::timeout(Duration::from_secs(30), other_work).await
        });
        File::create(&device).unwrap();
        assert!(other_work.is_ok());
    }
}
