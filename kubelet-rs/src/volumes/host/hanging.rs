//! Runs calls on file systems that are not the kubelet's own. They can hang in the kernel indefinitely, for example
//! when an NFS server is down, so they get their own threads instead of tokio's blocking pool.

use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use component::blocking;
use tokio::sync::oneshot;
use tracing::Span;

use super::mounts;
use crate::volumes::error::Error;
use crate::volumes::limiter::KeyedSemaphore;

const MAX_THREADS_PER_MOUNT: usize = 4;
/// How many symlinks and mount points are followed in one path. The kernel follows at most 40 symlinks.
const MAX_RESOLUTION_STEPS: usize = 128;

/// Runs `work` on a new thread. The removal of its pod must wait for it, so that the number of threads is bounded
/// by the node's volumes and containers.
pub(crate) async fn blocking_on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (sender, outcome) = oneshot::channel();
    let span = Span::current();
    std::thread::Builder::new()
        .name("volume-io".to_owned())
        .spawn(move || sender.send(span.in_scope(work)))
        .map_err(|cause| Error::SpawnThread { cause })?;
    outcome.await.map_err(|_| Error::ThreadPanicked)?
}

/// For work that the caller may abandon. Limits the threads on the mount that contains `path`; further callers wait.
pub(crate) async fn blocking_on_mount_thread<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let table = blocking(mounts::table).await?;
    let mount_points: Arc<[_]> = table.into_iter().map(|mount| mount.mount_point).collect();
    let mut resolution = PartlyResolvedPath::at_root(path);
    // Resolving the path can hang too, so each step runs on a thread that counts against the mount it reads.
    for _ in 0..MAX_RESOLUTION_STEPS {
        let current = resolution.clone();
        let mount_points = mount_points.clone();
        match on_mount(&resolution.mount, move || Ok(current.next(&mount_points))).await? {
            Some(next) => resolution = next,
            None => break,
        }
    }
    on_mount(&resolution.mount, work).await
}

async fn on_mount<T: Send + 'static>(
    mount: &Path,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    static THREADS: KeyedSemaphore<PathBuf, MAX_THREADS_PER_MOUNT> = KeyedSemaphore::new();
    let permit = THREADS.acquire(mount.to_owned()).await;
    blocking_on_own_thread(move || {
        let _permit = permit;
        work()
    })
    .await
}

/// A path that is being resolved, and the mount that the resolution has reached.
#[derive(Clone)]
struct PartlyResolvedPath {
    path: PathBuf,
    mount: PathBuf,
}

impl PartlyResolvedPath {
    fn at_root(path: &Path) -> Self {
        Self {
            path: normalize(&Path::new("/").join(path)),
            mount: "/".into(),
        }
    }

    /// Follows the path to the next symlink or mount point, if there is one. Reads only the current mount.
    fn next(self, mount_points: &[PathBuf]) -> Option<Self> {
        let below: Vec<_> = self
            .path
            .ancestors()
            .take_while(|part| *part != self.mount)
            .collect();
        below.into_iter().rev().find_map(|part| {
            if mount_points.iter().any(|point| point == part) {
                return Some(Self {
                    path: self.path.clone(),
                    mount: part.to_owned(),
                });
            }
            let target = part.parent()?.join(fs::read_link(part).ok()?);
            Some(Self::at_root(
                &target.join(self.path.strip_prefix(part).ok()?),
            ))
        })
    }
}

fn normalize(path: &Path) -> PathBuf {
    let mut normalized = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => {
                normalized.pop();
            }
            _ => normalized.push(part),
        }
    }
    normalized
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_path_belongs_to_the_mount_that_its_links_lead_to() {
        let directory = tempfile::tempdir().unwrap();
        let at = |name: &str| directory.path().join(name);
        fs::create_dir(at("links")).unwrap();
        fs::create_dir(at("var")).unwrap();
        symlink("../nfs/share", at("links/data")).unwrap();
        symlink(at("links/data"), at("var/data")).unwrap();
        let points = ["/".into(), at("var"), at("nfs"), at("nfs/share/inner")];
        for (path, mount) in [
            ("nfs/a/b", at("nfs")),
            ("links/data/file", at("nfs")),
            ("links/data/inner/file", at("nfs/share/inner")),
            ("links/other", "/".into()),
            ("var/data/file", at("nfs")),
            ("var/other", at("var")),
        ] {
            let steps =
                std::iter::successors(Some(PartlyResolvedPath::at_root(&at(path))), |resolution| {
                    resolution.clone().next(&points)
                });
            assert_eq!(steps.last().unwrap().mount, mount, "{path}");
        }
    }
}
