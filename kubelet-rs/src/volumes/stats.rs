//! Says how to measure the usage of each of a pod's volumes, and asks CSI drivers for theirs.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::path::PathBuf;

use k8s_openapi::api::core::v1::{Pod, Volume};
use tracing::Instrument;

use super::csi::protocol::volume_usage::Unit;
use super::csi::stats::volume_stats;
use super::host::hanging::blocking_on_own_thread;
use super::layout::{self, PodPaths};
use super::manager::VolumeManager;
use super::on_disk::VolumeOnDisk;
use super::task::{MountedVolume, volume_span};
use crate::ids::PodUid;
use crate::spec::PodExt;
use crate::spec::claim_name;

pub(crate) struct VolumeStatsSource {
    /// The name in the pod's spec.
    pub(crate) name: String,
    pub(crate) claim: Option<String>,
    pub(crate) method: StatsMethod,
}

pub(crate) enum StatsMethod {
    /// A directory on a shared file system, so the sizes of its files must be added up.
    DiskUsage(PathBuf),
    /// A file system of its own, for `statfs`. That call can hang, for example when an NFS server is down.
    Statfs(PathBuf),
    /// Already measured: reported by a CSI driver, or the size of a block device.
    Reported {
        bytes: Option<VolumeUsage>,
        inodes: Option<VolumeUsage>,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct VolumeUsage {
    pub(crate) total: u64,
    pub(crate) used: u64,
    pub(crate) available: u64,
}

impl VolumeManager {
    /// Omits hostPath volumes, volumes that are not mounted, and those whose CSI driver reports no stats.
    pub(crate) async fn stats_sources(&self, pod: &Pod) -> Vec<VolumeStatsSource> {
        let Some(volumes) = self.pods.get(&pod.pod_uid()) else {
            return Vec::new();
        };
        let measurements = pod.pod_spec().volumes.iter().flatten().map(async |volume| {
            let method = self
                .measure(&pod.pod_uid(), volume, volumes.get_mounted(&volume.name)?)
                .instrument(volume_span(&volume.name))
                .await?;
            let claim = claim_name(pod.pod_name(), volume);
            Some(VolumeStatsSource {
                name: volume.name.clone(),
                claim,
                method,
            })
        });
        futures::future::join_all(measurements.collect::<Vec<_>>())
            .await
            .into_iter()
            .flatten()
            .collect()
    }

    /// The plugin of each volume that the pod needs, and whether it is mounted.
    pub(crate) fn mount_states_by_plugin(&self, uid: &PodUid) -> Vec<(String, bool)> {
        let Some(volumes) = self.pods.get(uid) else {
            return Vec::new();
        };
        volumes
            .mount_paths()
            .map(|path| (layout::plugin_name(path.as_deref()), path.is_some()))
            .collect()
    }

    async fn measure(
        &self,
        uid: &PodUid,
        volume: &Volume,
        MountedVolume { path, name, .. }: MountedVolume,
    ) -> Option<StatsMethod> {
        let paths = PodPaths::new(&self.context.root_dir, uid);
        if let Ok(device) = path.strip_prefix(paths.devices()) {
            let plugin = device.iter().next()?.to_str()?.to_owned();
            let name = device.file_name()?.to_str()?.to_owned();
            let on_disk = VolumeOnDisk {
                plugin,
                path,
                name,
                is_block: true,
            };
            return self.measure_device(uid, on_disk).await;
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
            layout::CONFIG_MAP => Some(StatsMethod::DiskUsage(path)),
            layout::EMPTY_DIR if medium.is_empty() => Some(StatsMethod::DiskUsage(path)),
            plugin @ layout::CSI => {
                let on_disk = VolumeOnDisk {
                    plugin: plugin.to_owned(),
                    path: paths.volume(plugin, &name),
                    name,
                    is_block: false,
                };
                self.measure_csi(uid, &on_disk).await
            }
            _ => Some(StatsMethod::Statfs(path)),
        }
    }

    /// For a local block device, only the size is known.
    async fn measure_device(&self, uid: &PodUid, on_disk: VolumeOnDisk) -> Option<StatsMethod> {
        if on_disk.plugin == layout::CSI {
            return self.measure_csi(uid, &on_disk).await;
        }
        let total = device_size(on_disk.path).await?;
        Some(StatsMethod::Reported {
            bytes: Some(VolumeUsage {
                total,
                used: 0,
                available: 0,
            }),
            inodes: None,
        })
    }

    async fn measure_csi(&self, uid: &PodUid, on_disk: &VolumeOnDisk) -> Option<StatsMethod> {
        let stats = volume_stats(&self.context.root_dir, &self.drivers, uid, on_disk)
            .await
            .inspect_err(|error| tracing::debug!("no figures: {error}"))
            .ok()??;
        let amounts = |unit: Unit| {
            let usage = stats.usage.iter().find(|usage| usage.unit() == unit)?;
            Some(VolumeUsage {
                total: usage.total.cast_unsigned(),
                used: usage.used.cast_unsigned(),
                available: usage.available.cast_unsigned(),
            })
        };
        Some(StatsMethod::Reported {
            bytes: amounts(Unit::Bytes),
            inodes: amounts(Unit::Inodes),
        })
    }
}

/// Opening a device hangs if its disk does. The threads are bounded because each pod has one measurement at a time.
async fn device_size(path: PathBuf) -> Option<u64> {
    let size = move || File::open(path)?.seek(SeekFrom::End(0));
    blocking_on_own_thread(move || Ok(size().ok())).await.ok()?
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_device_that_hangs_holds_no_thread_of_the_shared_pool() {
        let directory = tempfile::tempdir().unwrap();
        let device = directory.path().join("device");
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
