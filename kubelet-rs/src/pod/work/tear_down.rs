//! Removes what a pod or a container leaves behind.

use std::error::Error;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use component::Backoff;

use super::{Worker, blocking};
use crate::resources::user_namespaces;
use crate::runtime::Observed;
use crate::spec::{LogFolder, PodExt};

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

const RETRIES: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(60));
/// A cgroup is busy for a moment after its last process has gone, which is not worth a log line.
const QUIET_ATTEMPTS: u32 = 5;

impl Worker {
    /// Gives back the volumes, the cgroup and the user IDs of a pod that has stopped. Its containers and their logs stay.
    pub(in crate::pod) async fn release(&self) {
        let (context, uid) = (&self.context, self.pod.pod_uid());
        let cgroup = self.insist("its cgroup", || async {
            Ok(context.cgroups.remove_pod(uid).await?)
        });
        tokio::join!(self.unmount_volumes(), cgroup);
        let user_range = || async {
            let root_dir = context.config.root_dir.clone();
            let uid = uid.to_owned();
            Ok(blocking(move || unless_absent(user_namespaces::release(&root_dir, &uid))).await?)
        };
        self.insist("its range of user IDs", user_range).await;
    }

    pub(in crate::pod) async fn unmount_volumes(&self) {
        let volumes = &self.context.volumes;
        volumes.tear_down(self.pod.pod_uid(), Some(&self.pod)).await;
    }

    /// Removes all that is left of a pod that is gone from its source.
    pub(in crate::pod) async fn purge(&self) {
        let (context, uid) = (&self.context, self.pod.pod_uid());
        let sandboxes = || async {
            let observed = context.runtime.observe(uid, &Observed::default()).await?;
            Ok(context.runtime.remove_all(&observed).await?)
        };
        self.insist("its sandboxes", sandboxes).await;
        let logs = || async {
            let context = context.clone();
            let uid = uid.to_owned();
            let remove =
                move || remove_pod_logs(&context.config.pod_logs_dir, &context.log_links_dir, &uid);
            Ok(blocking(remove).await?)
        };
        self.insist("its logs", logs).await;
        self.insist("its folder", || async {
            Ok(context.volumes.remove_pod_folder(uid).await?)
        })
        .await;
    }

    pub(super) async fn remove_container(&self, id: &str, observed: &Observed) -> Outcome {
        self.context.runtime.remove_container(id).await?;
        let Some(run) = observed.instances.iter().find(|run| run.id == id).cloned() else {
            return Ok(());
        };
        let (link, logs) = (
            LogFolder::link(&self.context.log_links_dir, &self.pod, &run.name, id),
            self.log_folder().path().join(&run.name),
        );
        let remove = move || {
            let own = format!("{}.log", run.restart_count);
            let logs = fs::read_dir(logs).into_iter().flatten().flatten();
            let logs = logs
                .filter(|entry| entry.file_name().to_string_lossy().starts_with(&own))
                .map(|entry| entry.path());
            logs.chain([link])
                .chain(run.termination_log.clone())
                .try_for_each(|file| unless_absent(fs::remove_file(file)))
        };
        Ok(blocking(remove).await?)
    }

    async fn insist<F: Future<Output = Outcome>>(&self, what: &str, attempt: impl Fn() -> F) {
        let (mut backoff, mut failures) = (RETRIES, 0);
        while let Err(error) = attempt().await {
            failures += 1;
            if failures == QUIET_ATTEMPTS {
                self.log(what, &error);
            }
            backoff.wait().await;
        }
    }
}

/// Goes by the UID alone, since the name of a pod that went while we were down is not known.
fn remove_pod_logs(parent: &Path, links_dir: &Path, uid: &str) -> io::Result<()> {
    let is_own = |folder: &Path| LogFolder::uid_of(folder) == Some(uid);
    let entries = |folder: &Path| {
        fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
    };
    for link in entries(links_dir) {
        if fs::read_link(&link).is_ok_and(|log| log.ancestors().nth(2).is_some_and(is_own)) {
            unless_absent(fs::remove_file(link))?;
        }
    }
    entries(parent)
        .filter(|folder| is_own(folder))
        .try_for_each(|folder| unless_absent(fs::remove_dir_all(folder)))
}

fn unless_absent(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| {
        if error.kind() == ErrorKind::NotFound {
            Ok(())
        } else {
            Err(error)
        }
    })
}
