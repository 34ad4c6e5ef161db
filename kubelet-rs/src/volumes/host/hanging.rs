//! Work on file systems that are not the kubelet's own. It can hang in the kernel for ever, as when an NFS server is
//! gone, so it has threads of its own.

use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use tokio::sync::oneshot;

use super::{blocking, mounts};
use crate::volumes::error::Error;
use crate::volumes::limiter::Limiter;

const THREADS_PER_MOUNT: usize = 4;
/// Enough for the 40 links that the kernel follows.
const MOST_STEPS: usize = 128;

/// For work that its pod is not removed without. The node's volumes and containers then bound the threads.
pub(crate) async fn may_hang<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (sender, outcome) = oneshot::channel();
    std::thread::Builder::new()
        .name("volume-io".to_owned())
        .spawn(move || drop(sender.send(work())))
        .map_err(|error| Error::Unmet(format!("cannot start a thread: {error}")))?;
    let panicked = |_| Err(Error::Unmet("the work on the volume panicked".to_owned()));
    outcome.await.unwrap_or_else(panicked)
}

/// For work that its caller may give up on. Few threads work on the mount that holds `path`, and the rest wait here.
pub(crate) async fn may_hang_on<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let table = blocking(mounts::table).await?;
    let mount_points: Arc<[_]> = table.into_iter().map(|mount| mount.point).collect();
    let mut place = Place::at_root(path);
    // A look at a mount can hang too, so each is searched by one of its own threads.
    for _ in 0..MOST_STEPS {
        let (here, mount_points) = (place.clone(), mount_points.clone());
        match on_mount(&place.mount, move || Ok(here.next(&mount_points))).await? {
            Some(next) => place = next,
            None => break,
        }
    }
    on_mount(&place.mount, work).await
}

async fn on_mount<T: Send + 'static>(
    mount: &Path,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    static THREADS: Limiter<PathBuf, THREADS_PER_MOUNT> = Limiter::new();
    let permit = THREADS.acquire(mount.to_owned()).await;
    may_hang(move || {
        let _permit = permit;
        work()
    })
    .await
}

/// A path, and the mount that it has been followed to.
#[derive(Clone)]
struct Place {
    path: PathBuf,
    mount: PathBuf,
}

impl Place {
    fn at_root(path: &Path) -> Self {
        Self {
            path: without_dots(&Path::new("/").join(path)),
            mount: "/".into(),
        }
    }

    /// Where the path leaves this mount, by a link or into another mount. It touches no other.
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

fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => _ = plain.pop(),
            _ => plain.push(part),
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_path_belongs_to_the_mount_that_its_links_lead_to() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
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
            let steps = std::iter::successors(Some(Place::at_root(&at(path))), |place| {
                place.clone().next(&points)
            });
            assert_eq!(steps.last().unwrap().mount, mount, "{path}");
        }
    }
}
