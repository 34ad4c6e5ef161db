//! Finds what belongs to no pod. Nothing counts as such before its source has been listed in full.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;

use super::Supervisor;
use crate::runtime::Resident;
use crate::sources::PodSet;
use crate::spec::{LogFolder, PodExt, PodFolder};

impl Supervisor {
    pub(super) fn adopt_orphans(
        &mut self,
        wanted: &BTreeMap<&String, &Arc<Pod>>,
        api: &PodSet,
        manifests: &PodSet,
    ) {
        let is_known_gone = |uid: &str, resident: &Resident| {
            let has_successor = |pod: &Arc<Pod>| {
                pod.pod_name() == resident.name && pod.pod_namespace() == resident.namespace
            };
            if resident.is_static {
                (manifests.is_complete && !manifests.has(uid))
                    || manifests.pods.values().any(has_successor)
            } else {
                api.is_complete
            }
        };
        let unclaimed = self.inputs.inventory.iter().filter(|(uid, _)| {
            !wanted.contains_key(uid)
                && !api.unreadable.contains(*uid)
                && !self.entries.contains_key(*uid)
        });
        let orphans: Vec<_> = unclaimed
            .filter(|(uid, resident)| is_known_gone(uid, resident))
            .map(|(uid, r)| (uid.clone(), r.clone()))
            .collect();
        for (uid, resident) in orphans {
            self.spawn_orphan(&uid, &resident.namespace, &resident.name);
        }
    }

    /// Folders, cgroups and devices whose pod has no sandbox either.
    pub(super) async fn sweep(&mut self) {
        let config = self.context.config.clone();
        let folders = tokio::task::spawn_blocking(move || {
            let own = uids_in(&PodFolder::parent(&config.root_dir), |folder| {
                folder.file_name()?.to_str()
            });
            own.chain(uids_in(&config.pod_logs_dir, LogFolder::uid_of))
                .collect::<HashSet<_>>()
        });
        let mut uids = folders.await.unwrap_or_default();
        uids.extend(self.context.cgroups.pods().await.unwrap_or_default());
        uids.extend(self.context.devices.holders());
        let (api, manifests) = (
            self.inputs.api_pods.borrow().clone(),
            self.inputs.static_pods.borrow().clone(),
        );
        for uid in uids {
            let is_claimed =
                api.has(&uid) || manifests.has(&uid) || self.entries.contains_key(&uid);
            if !is_claimed && !uid.is_empty() && !self.inputs.inventory.contains_key(&uid) {
                self.spawn_orphan(&uid, "", "");
            }
        }
    }
}

fn uids_in(
    parent: &Path,
    uid_of: fn(&Path) -> Option<&str>,
) -> impl Iterator<Item = String> + use<> {
    let folders = std::fs::read_dir(parent)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    folders.filter_map(move |entry| uid_of(&entry.path()).map(str::to_owned))
}
