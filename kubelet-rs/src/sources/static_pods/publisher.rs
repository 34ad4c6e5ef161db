//! Joins the static pods from files and those from the URL into one set.

use std::sync::{Mutex, PoisonError};

use tokio::sync::watch;

use crate::sources::PodSet;
use crate::spec::PodExt;

#[derive(Clone, Copy)]
pub(super) enum Source {
    File,
    Url,
}

pub(super) struct Publisher {
    sender: watch::Sender<PodSet>,
    /// The latest of each [`Source`].
    sets: Mutex<[PodSet; 2]>,
}

impl Publisher {
    pub(super) fn new(sender: watch::Sender<PodSet>) -> Self {
        Self {
            sender,
            sets: Mutex::default(),
        }
    }

    /// If both sources have a pod of one name, the file's counts.
    pub(super) fn publish(&self, source: Source, pods: PodSet) {
        let mut sets = self.sets.lock().unwrap_or_else(PoisonError::into_inner);
        sets[source as usize] = pods;
        let [from_files, from_url] = &*sets;
        let mut all = from_files.clone();
        all.is_synced &= from_url.is_synced;
        for (uid, pod) in &from_url.pods {
            let mut others = from_files.pods.values();
            if !others.any(|other| other.full_name() == pod.full_name()) {
                all.pods.insert(uid.clone(), pod.clone());
            }
        }
        self.sender
            .send_if_modified(|known| std::mem::replace(known, all) != *known);
    }
}
