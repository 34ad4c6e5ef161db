//! `nfs`: mounted for each pod by the node's `mount.nfs`.

use k8s_openapi::api::core::v1::NFSVolumeSource;

use super::Terms;
use crate::volumes::error::Error;
use crate::volumes::host::command;
use crate::volumes::job::{Job, Mounted, Mounter, Usage};
use crate::volumes::layout;

pub(crate) struct Nfs {
    export: String,
    terms: Terms,
}

impl Nfs {
    pub(crate) fn new(source: NFSVolumeSource, mut terms: Terms) -> Self {
        terms.read_only |= source.read_only == Some(true);
        let NFSVolumeSource { server, path, .. } = source;
        let is_ipv6 = server.parse::<std::net::Ipv6Addr>().is_ok();
        Self {
            export: if is_ipv6 {
                format!("[{server}]:{path}")
            } else {
                format!("{server}:{path}")
            },
            terms,
        }
    }
}

impl Mounter for Nfs {
    async fn set_up(&mut self, job: &Job) -> Result<Mounted, Error> {
        let path = job.paths.volume(layout::NFS, &self.terms.name);
        command::mount("nfs", &self.export, &path, &self.terms.options(), &job.stop).await?;
        Ok(Mounted {
            read_only: self.terms.read_only,
            ..Mounted::new(job, path, Usage::Foreign)
        })
    }
}
