//! Work on file systems that are not the kubelet's own. It can hang in the kernel for ever, as when an NFS server is
//! gone, so it has threads of its own.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{Semaphore, oneshot};

use super::{blocking, mounts};
use crate::volumes::error::Error;

const THREADS_PER_MOUNT: usize = 4;
/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

/// For work that is always awaited to its end. Each volume then has one thread at most, which bounds them.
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
    let path = path.to_owned();
    let mount = blocking(move || {
        let points: Vec<_> = mounts::table()?
            .into_iter()
            .map(|mount| mount.point)
            .collect();
        Ok(mount_holding(path, &points))
    });
    let permit = permits_of(mount.await?).acquire_owned().await;
    may_hang(move || {
        let _permit = permit;
        work()
    })
    .await
}

fn permits_of(mount: PathBuf) -> Arc<Semaphore> {
    static BY_MOUNT: Mutex<BTreeMap<PathBuf, Weak<Semaphore>>> = Mutex::new(BTreeMap::new());
    let mut by_mount = BY_MOUNT.lock().unwrap_or_else(PoisonError::into_inner);
    by_mount.retain(|_, permits| permits.strong_count() > 0);
    let entry = by_mount.entry(mount).or_default();
    entry.upgrade().unwrap_or_else(|| {
        let permits = Arc::new(Semaphore::new(THREADS_PER_MOUNT));
        *entry = Arc::downgrade(&permits);
        permits
    })
}

/// It follows only the links on the root file system, since a look at any other could hang too.
fn mount_holding(mut path: PathBuf, mount_points: &[PathBuf]) -> PathBuf {
    let is_other_mount = |folder: &Path| {
        folder.parent().is_some() && mount_points.iter().any(|point| point == folder)
    };
    for _ in 0..MOST_LINKS {
        path = without_dots(&path);
        let downwards: Vec<_> = path.ancestors().collect();
        let mut on_root = downwards
            .into_iter()
            .rev()
            .take_while(|part| !is_other_mount(part));
        let resolved = on_root.find_map(|link| {
            let target = link.parent()?.join(fs::read_link(link).ok()?);
            Some(target.join(path.strip_prefix(link).ok()?))
        });
        let Some(resolved) = resolved else { break };
        path = resolved;
    }
    let holder = path.ancestors().find(|folder| is_other_mount(folder));
    holder.unwrap_or(Path::new("/")).to_owned()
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
        symlink("../nfs/share", at("links/data")).unwrap();
        symlink("loop", at("loop")).unwrap();
        let points = ["/".into(), at("nfs"), at("nfs/share/inner")];
        for (path, mount) in [
            ("nfs/a/b", at("nfs")),
            ("links/data/file", at("nfs")),
            ("links/data/inner/file", at("nfs/share/inner")),
            ("links/other", "/".into()),
            ("loop/file", "/".into()),
        ] {
            assert_eq!(mount_holding(at(path), &points), mount, "{path}");
        }
    }
}
