//! `nfs`: mounted for each pod by the node's `mount.nfs`.

use k8s_openapi::api::core::v1::NFSVolumeSource;

use super::mount_spec::MountSpec;
use crate::volumes::error::Error;
use crate::volumes::host::command;
use crate::volumes::layout;
use crate::volumes::task::{MountKind, MountedVolume, Mounter, VolumeTask};

pub(crate) struct Nfs {
    export: String,
    mount_spec: MountSpec,
}

impl Nfs {
    pub(crate) fn new(source: NFSVolumeSource, mut mount_spec: MountSpec) -> Self {
        let NFSVolumeSource {
            server,
            path,
            read_only,
        } = source;
        mount_spec.read_only |= read_only == Some(true);
        let is_ipv6 = server.parse::<std::net::Ipv6Addr>().is_ok();
        Self {
            export: if is_ipv6 {
                format!("[{server}]:{path}")
            } else {
                format!("{server}:{path}")
            },
            mount_spec,
        }
    }
}

impl Mounter for Nfs {
    async fn set_up(&mut self, task: &VolumeTask) -> Result<MountedVolume, Error> {
        let path = task.paths.volume(layout::NFS, &self.mount_spec.name);
        command::mount(
            task.context.mounter_path.as_deref(),
            "nfs",
            &self.export,
            &path,
            &self.mount_spec.options(),
            &task.stop,
        )
        .await?;
        Ok(MountedVolume {
            read_only: self.mount_spec.read_only,
            ..MountedVolume::new(task, path, MountKind::Unmanaged)
        })
    }
}
