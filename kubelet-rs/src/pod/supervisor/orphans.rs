//! Finds orphaned pods, like upstream's `HandlePodCleanups`. A pod is an orphan only once its source has been listed
//! in full.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;

use super::Supervisor;
use crate::ids::PodUid;
use crate::runtime::RuntimePod;
use crate::sources::PodSet;
use crate::spec::{PodDirectory, PodExt, PodLogDirectory};

impl Supervisor {
    /// Gives a task to each pod that the runtime has, but that no source lists.
    pub(super) fn remove_runtime_orphans(
        &mut self,
        desired: &BTreeMap<&PodUid, &Arc<Pod>>,
        api_pods: &PodSet,
        static_pods: &PodSet,
    ) {
        let is_known_gone = |uid: &PodUid, runtime_pod: &RuntimePod| {
            let has_same_name = |pod: &Arc<Pod>| {
                pod.pod_name() == runtime_pod.name && pod.pod_namespace() == runtime_pod.namespace
            };
            if runtime_pod.is_static {
                (static_pods.is_synced && !static_pods.contains(uid))
                    || static_pods.pods.values().any(has_same_name)
            } else {
                api_pods.is_synced
            }
        };
        let unmanaged = self.inputs.runtime_pods.iter().filter(|(uid, _)| {
            !desired.contains_key(uid)
                && !api_pods.unreadable.contains(*uid)
                && !self.handles.contains_key(*uid)
        });
        let orphans: Vec<_> = unmanaged
            .filter(|(uid, runtime_pod)| is_known_gone(uid, runtime_pod))
            .map(|(uid, runtime_pod)| (uid.clone(), runtime_pod.clone()))
            .collect();
        for (uid, runtime_pod) in orphans {
            self.spawn_orphan(&uid, &runtime_pod.namespace, &runtime_pod.name);
        }
    }

    /// Frees the CPUs and memory that a checkpoint gives to pods which are gone, before new pods are refused for them.
    pub(super) fn release_vanished_pods(&self, api_pods: &PodSet, static_pods: &PodSet) {
        if api_pods.is_synced && static_pods.is_synced {
            self.context.allocator.retain(|uid| {
                api_pods.contains(uid)
                    || static_pods.contains(uid)
                    || self.handles.contains_key(uid)
                    || self.inputs.runtime_pods.contains_key(uid)
            });
        }
    }

    /// Gives a task to each pod that has a directory, cgroup, device or claim, but is in no source and not in the runtime.
    pub(super) async fn remove_orphaned_resources(&mut self) {
        let config = self.context.config.clone();
        let uids_with_directories = move || {
            let with_pod_dir = uids_in(&PodDirectory::pods_dir(&config.root_dir), |dir| {
                dir.file_name()?.to_str()
            });
            let with_log_dir = uids_in(&config.pod_logs_dir, PodLogDirectory::parse_pod_uid);
            with_pod_dir.chain(with_log_dir).collect::<HashSet<_>>()
        };
        let mut uids = component::blocking(uids_with_directories).await;
        uids.extend(self.context.cgroups.pod_uids().await.unwrap_or_default());
        uids.extend(self.context.devices.pods_with_devices());
        uids.extend(self.context.dra.pods_with_claims());
        let api_pods = self.inputs.api_pods.borrow().clone();
        let static_pods = self.inputs.static_pods.borrow().clone();
        for uid in uids {
            let is_managed = api_pods.contains(&uid)
                || static_pods.contains(&uid)
                || self.handles.contains_key(&uid);
            if !is_managed && !uid.is_empty() && !self.inputs.runtime_pods.contains_key(&uid) {
                self.spawn_orphan(&uid, "", "");
            }
        }
    }
}

fn uids_in(
    parent: &Path,
    uid_of: fn(&Path) -> Option<&str>,
) -> impl Iterator<Item = PodUid> + use<> {
    let entries = std::fs::read_dir(parent).into_iter().flatten().flatten();
    let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    directories.filter_map(move |entry| uid_of(&entry.path()).map(PodUid::from))
}
