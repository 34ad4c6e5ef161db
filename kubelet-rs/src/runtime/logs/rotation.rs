//! Rotates the logs of running containers, according to `containerLogMaxSize` and `containerLogMaxFiles`.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use component::blocking;
use flate2::Compression;
use flate2::write::GzEncoder;
use futures::StreamExt;
use jiff::Zoned;
use k8s_openapi::api::core::v1::Pod;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use tracing::Instrument;

use super::files::{self, GZIP_EXTENSION, TEMPORARY_EXTENSION, has_extension, ignore_not_found};
use crate::config::Config;
use crate::panic_recovery::catch_panic;
use crate::runtime::client::Runtime;
use crate::runtime::cri;
use crate::runtime::pod_status::ContainerInstance;
use crate::spec::PodExt;

/// The file that is being rotated and the new current file, which both count towards `containerLogMaxFiles`.
const NEWEST_FILES: usize = 2;

pub(crate) async fn rotate_logs(
    config: Arc<Config>,
    runtime: Runtime,
    running_containers: impl Fn() -> Vec<(Arc<Pod>, Arc<ContainerInstance>)>,
) {
    loop {
        tokio::time::sleep(config.container_log_monitor_interval).await;
        let mut containers = running_containers();
        let max_size = config.container_log_max_size;
        // Check all sizes in one blocking call, since a switch of threads costs more than a `stat`.
        let due = blocking(move || {
            let is_small =
                |log: &str| fs::metadata(log).is_ok_and(|metadata| metadata.len() < max_size);
            containers.retain(|(_, instance)| {
                !instance.log_path.is_empty() && !is_small(&instance.log_path)
            });
            containers
        })
        .await;
        let check = async |(pod, instance): (Arc<Pod>, Arc<ContainerInstance>)| {
            let span = pod.span();
            let rotation = async {
                catch_panic(rotate(&config, &runtime, &instance))
                    .await
                    .map_err(io::Error::other)?
            };
            if let Err(error) = rotation.instrument(span.clone()).await {
                span.in_scope(|| {
                    tracing::warn!(log = instance.log_path, %error, "cannot rotate a container's log");
                });
            }
        };
        futures::stream::iter(due)
            .for_each_concurrent(config.container_log_max_workers, check)
            .await;
    }
}

async fn reopen(runtime: &Runtime, instance: &ContainerInstance) -> io::Result<()> {
    let request = cri::ReopenContainerLogRequest {
        container_id: instance.id.to_string(),
    };
    runtime.call(request).await.map_err(io::Error::other)?;
    Ok(())
}

async fn rotate(
    config: &Config,
    runtime: &Runtime,
    instance: &ContainerInstance,
) -> io::Result<()> {
    let log = PathBuf::from(&instance.log_path);
    // The file is missing if someone removed it, or if a kubelet died in the middle of a rotation.
    let Some(metadata) = ignore_not_found(tokio::fs::metadata(&log).await)? else {
        return reopen(runtime, instance).await;
    };
    if metadata.len() < config.container_log_max_size {
        return Ok(());
    }
    // Use local time as upstream does, so that the files of both kubelets sort by age after a takeover.
    let rotated = log.with_added_extension(Zoned::now().strftime("%Y%m%d-%H%M%S").to_string());
    blocking({
        let log = log.clone();
        let rotated = rotated.clone();
        let max_files = config.container_log_max_files;
        move || rotate_file(&log, &rotated, max_files)
    })
    .await?;
    if let Err(error) = reopen(runtime, instance).await {
        // The container may have just exited. Undo the rename, so that readers still find its last lines.
        blocking(move || rename_no_replace(&rotated, &log)).await?;
        return Err(error);
    }
    Ok(())
}

/// Removes the oldest rotated files, compresses the others, and renames `log` to `rotated`. That file stays
/// uncompressed until the next rotation, because log shippers may still be reading it.
pub(super) fn rotate_file(log: &Path, rotated: &Path, max_files: usize) -> io::Result<()> {
    let is_leftover = |path: &PathBuf| {
        has_extension(path, TEMPORARY_EXTENSION)
            || path.with_added_extension(GZIP_EXTENSION).exists()
    };
    let (leftovers, earlier): (Vec<_>, Vec<_>) =
        files::rotated(log)?.into_iter().partition(is_leftover);
    let (excess, kept) = earlier.split_at(earlier.len().saturating_sub(max_files - NEWEST_FILES));
    leftovers
        .iter()
        .chain(excess)
        .try_for_each(fs::remove_file)?;
    for path in kept
        .iter()
        .filter(|path| !has_extension(path, GZIP_EXTENSION))
    {
        // Continue after an error: on a full disk compression fails, and only rotation frees space.
        if let Err(error) = compress(path) {
            tracing::warn!(log = %path.display(), %error, "cannot compress a container's log");
            fs::remove_file(path.with_added_extension(TEMPORARY_EXTENSION)).ok();
        }
    }
    rename_no_replace(log, rotated)
}

fn compress(path: &Path) -> io::Result<()> {
    let mut plain = File::open(path)?;
    let metadata = plain.metadata()?;
    let temporary = path.with_added_extension(TEMPORARY_EXTENSION);
    let file = File::create(&temporary)?;
    file.set_permissions(metadata.permissions())?;
    let mut encoder = GzEncoder::new(file, Compression::fast());
    io::copy(&mut plain, &mut encoder)?;
    let file = encoder.finish()?;
    file.set_modified(metadata.modified()?)?;
    file.sync_all()?;
    fs::rename(temporary, path.with_added_extension(GZIP_EXTENSION))?;
    fs::remove_file(path)
}

fn rename_no_replace(from: &Path, to: &Path) -> io::Result<()> {
    Ok(renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rotation_removes_only_leftovers_and_the_oldest_files_of_the_same_log() {
        let directory = tempfile::tempdir().unwrap();
        for name in [
            "1.log",
            "1.log.1.gz",
            "1.log.2",
            "1.log.2.gz",
            "1.log.3",
            "1.log.3.tmp",
            "0.log.1",
            "11.log",
        ] {
            fs::write(directory.path().join(name), name).unwrap();
        }
        rotate_file(
            &directory.path().join("1.log"),
            &directory.path().join("1.log.4"),
            4,
        )
        .unwrap();
        let mut names: Vec<_> = fs::read_dir(directory.path())
            .unwrap()
            .map(|entry| entry.unwrap().file_name())
            .collect();
        names.sort();
        assert_eq!(
            names,
            ["0.log.1", "1.log.2.gz", "1.log.3.gz", "1.log.4", "11.log"]
        );
    }
}
