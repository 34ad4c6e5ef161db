//! Removes what a terminated pod or a dead container leaves on the node.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use component::{Backoff, blocking};

use super::error::RemoveError;
use super::{Executor, log_failed_removal};
use crate::ids::{ContainerId, PodUid};
use crate::resources::user_namespaces;
use crate::runtime::RuntimePodStatus;
use crate::spec::{PodExt, PodLogDirectory};

const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(60));
/// A cgroup is busy for a moment after its last process has exited, so the first failures are not worth a log line.
const FAILURES_BEFORE_LOGGING: u32 = 5;

impl Executor {
    /// Releases the volumes, the cgroup and the user namespace of a terminated pod. Its containers and their logs stay.
    pub(in crate::pod) async fn release_resources(&self) {
        let context = &self.context;
        let uid = &self.pod.pod_uid();
        let remove_cgroup = || async { Ok(context.cgroups.remove_pod(uid).await?) };
        tokio::join!(
            self.unmount_volumes(),
            retry_removal("its cgroup", remove_cgroup)
        );
        let release_user_namespace = || async {
            let root_dir = context.config.root_dir.clone();
            let uid = uid.clone();
            let released = blocking(move || user_namespaces::release(&root_dir, &uid)).await;
            Ok(ignore_not_found(released)?)
        };
        retry_removal("its range of user IDs", release_user_namespace).await;
    }

    pub(in crate::pod) async fn unmount_volumes(&self) {
        let volumes = &self.context.volumes;
        volumes
            .unmount_pod_volumes(&self.pod.pod_uid(), Some(&self.pod))
            .await;
    }

    /// Removes the sandboxes, containers, logs and directory of a pod that is gone from its source. If the logs stay,
    /// the restart counts of the pod's next run go on from them.
    pub(in crate::pod) async fn remove_pod(&self, keeps_logs: bool) {
        let context = &self.context;
        let uid = &self.pod.pod_uid();
        let remove_sandboxes = || async {
            let runtime_status = context
                .runtime
                .pod_status(uid, &RuntimePodStatus::default())
                .await?;
            Ok(context.runtime.remove_pod(&runtime_status).await?)
        };
        retry_removal("its sandboxes", remove_sandboxes).await;
        let remove_logs = || async {
            let context = context.clone();
            let uid = uid.clone();
            let remove =
                move || remove_pod_logs(&context.config.pod_logs_dir, &context.log_links_dir, &uid);
            Ok(blocking(remove).await?)
        };
        if !keeps_logs {
            retry_removal("its logs", remove_logs).await;
        }
        let remove_directory = || async { Ok(context.volumes.remove_pod_directory(uid).await?) };
        retry_removal("its directory", remove_directory).await;
    }

    /// Removes a container instance with its logs, their link and its termination log.
    pub(super) async fn remove_container(
        &self,
        id: &ContainerId,
        runtime_status: &RuntimePodStatus,
    ) -> Result<(), RemoveError> {
        self.context.runtime.remove_container(id).await?;
        let mut instances = runtime_status.containers.iter();
        let Some(instance) = instances.find(|instance| instance.id == *id).cloned() else {
            return Ok(());
        };
        let link = PodLogDirectory::symlink_path(
            &self.context.log_links_dir,
            &self.pod,
            &instance.name,
            id,
        );
        let log_dir = self.log_dir().path().join(&instance.name);
        let remove = move || {
            // Rotated logs have the same prefix.
            let prefix = format!("{}.log", instance.restart_count);
            let has_prefix = |path: &PathBuf| {
                path.file_name()
                    .is_some_and(|name| name.to_string_lossy().starts_with(&prefix))
            };
            entries(&log_dir)
                .filter(has_prefix)
                .chain([link])
                .chain(instance.termination_log_path.clone())
                .try_for_each(|file| ignore_not_found(fs::remove_file(file)))
        };
        Ok(blocking(remove).await?)
    }
}

/// Calls `remove` until it succeeds, and logs once if it keeps failing.
async fn retry_removal<F: Future<Output = Result<(), RemoveError>>>(
    what: &str,
    remove: impl Fn() -> F,
) {
    let mut backoff = RETRY_BACKOFF;
    let mut failures = 0;
    while let Err(error) = remove().await {
        failures += 1;
        if failures == FAILURES_BEFORE_LOGGING {
            log_failed_removal(what, &error);
        }
        backoff.wait().await;
    }
}

/// Finds the logs by the UID alone, since the name of an orphan may be unknown.
fn remove_pod_logs(pod_logs_dir: &Path, links_dir: &Path, uid: &PodUid) -> io::Result<()> {
    let is_own = |dir: &Path| PodLogDirectory::parse_pod_uid(dir) == Some(uid);
    // A link points to POD_LOG_DIRECTORY/CONTAINER/N.log.
    let is_own_log = |log: PathBuf| log.parent().and_then(Path::parent).is_some_and(is_own);
    for link in entries(links_dir) {
        if fs::read_link(&link).is_ok_and(is_own_log) {
            ignore_not_found(fs::remove_file(link))?;
        }
    }
    entries(pod_logs_dir)
        .filter(|dir| is_own(dir))
        .try_for_each(|dir| ignore_not_found(fs::remove_dir_all(dir)))
}

/// The paths in a directory, or none if it cannot be read.
fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

fn ignore_not_found(outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
