//! Keeps each running container's log within its size and its number of files.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::Compression;
use flate2::write::GzEncoder;
use futures::StreamExt;
use jiff::Zoned;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::blocking;
use super::files::{self, COMPRESSED, UNFINISHED, has_extension, unless_missing};
use crate::config::Config;
use crate::runtime::{Instance, Runtime, cri};

pub(crate) async fn rotate_logs(
    config: Arc<Config>,
    runtime: Runtime,
    running: impl Fn() -> Vec<Arc<Instance>>,
) {
    loop {
        tokio::time::sleep(config.container_log_monitor_interval).await;
        let (mut due, limit) = (running(), config.container_log_max_size);
        // All in one trip to another thread, which costs more than a look at a file.
        let select = move || {
            let is_small =
                |log: &str| fs::metadata(log).is_ok_and(|metadata| metadata.len() < limit);
            due.retain(|run| !run.log_path.is_empty() && !is_small(&run.log_path));
            Ok(due)
        };
        let due = blocking(select).await.unwrap_or_default();
        let check = async |instance: Arc<Instance>| {
            if let Err(error) = rotate(&config, &runtime, &instance).await {
                tracing::warn!(log = instance.log_path, %error, "cannot rotate a container's log");
            }
        };
        futures::stream::iter(due)
            .for_each_concurrent(config.container_log_max_workers, check)
            .await;
    }
}

async fn rotate(config: &Config, runtime: &Runtime, instance: &Instance) -> io::Result<()> {
    let reopen = async || {
        let request = cri::ReopenContainerLogRequest {
            container_id: instance.id.clone(),
        };
        let reply = runtime.call(request).await;
        reply.map(drop).map_err(io::Error::other)
    };
    let log = PathBuf::from(&instance.log_path);
    // Someone removed the file, or a kubelet died in the middle of a rotation.
    let Some(metadata) = unless_missing(tokio::fs::metadata(&log).await)? else {
        return reopen().await;
    };
    if metadata.len() < config.container_log_max_size {
        return Ok(());
    }
    // In local time, as upstream: after a switch, the names of both must sort by age.
    let aside = log.with_added_extension(Zoned::now().strftime("%Y%m%d-%H%M%S").to_string());
    let (from, to, most_files) = (log.clone(), aside.clone(), config.container_log_max_files);
    blocking(move || set_aside(&from, &to, most_files)).await?;
    if let Err(error) = reopen().await {
        // The container may have just ended, and its last lines must stay where readers look.
        blocking(move || rename_unless_taken(&aside, &log)).await?;
        return Err(error);
    }
    Ok(())
}

/// Makes room and renames the log. That file stays uncompressed until the next time, as log shippers still read it.
pub(super) fn set_aside(log: &Path, aside: &Path, most_files: usize) -> io::Result<()> {
    let is_leftover = |path: &PathBuf| {
        has_extension(path, UNFINISHED) || path.with_added_extension(COMPRESSED).exists()
    };
    let (leftovers, earlier): (Vec<_>, Vec<_>) =
        files::rotated(log)?.into_iter().partition(is_leftover);
    let (excess, kept) = earlier.split_at(earlier.len().saturating_sub(most_files - 2));
    leftovers
        .iter()
        .chain(excess)
        .try_for_each(fs::remove_file)?;
    for path in kept.iter().filter(|path| !has_extension(path, COMPRESSED)) {
        // On a full disk it is rotation that frees space, so that goes on.
        if let Err(error) = compress(path) {
            tracing::warn!(log = %path.display(), %error, "cannot compress a container's log");
            fs::remove_file(path.with_added_extension(UNFINISHED)).ok();
        }
    }
    rename_unless_taken(log, aside)
}

fn compress(path: &Path) -> io::Result<()> {
    let mut plain = File::open(path)?;
    let metadata = plain.metadata()?;
    let unfinished = path.with_added_extension(UNFINISHED);
    let file = File::create(&unfinished)?;
    file.set_permissions(metadata.permissions())?;
    let mut encoder = GzEncoder::new(file, Compression::fast());
    io::copy(&mut plain, &mut encoder)?;
    let file = encoder.finish()?;
    file.set_modified(metadata.modified()?)?;
    file.sync_all()?;
    fs::rename(unfinished, path.with_added_extension(COMPRESSED))?;
    fs::remove_file(path)
}

fn rename_unless_taken(from: &Path, to: &Path) -> io::Result<()> {
    Ok(renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leftovers_and_the_oldest_go_and_other_runs_stay() {
        let folder = tempfile::tempdir().unwrap();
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
            fs::write(folder.path().join(name), name).unwrap();
        }
        set_aside(
            &folder.path().join("1.log"),
            &folder.path().join("1.log.4"),
            4,
        )
        .unwrap();
        let mut names: Vec<_> = fs::read_dir(folder.path())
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
