//! `--offline-autonomy`: keeps the Services on disk, and serves them after a start without the API server.

use std::path::Path;
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};
use std::{fs, io};

use component::Tasks;
use component::offline::{self, API_SERVER_TIMEOUT, POD_ADDRESSES_FILE};

use crate::model::Store;

/// Its parent is a mount point in a pod, and so cannot be removed.
const DIRECTORY: &str = "/var/lib/proxy-rs/offline";
const FILE: &str = "/var/lib/proxy-rs/offline/services";
/// The whole store is written each time, so this bounds the wear on an SD card.
const WRITE_INTERVAL: Duration = Duration::from_secs(5);
const POD_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Blocks.
pub(crate) fn wipe() {
    if let Err(error) = offline::wipe(Path::new(DIRECTORY)) {
        tracing::warn!(%error, "cannot remove {DIRECTORY}");
    }
}

/// The reconciler calls [`Self::advance`] whenever it wakes, and wakes by [`Self::due_at`].
pub(crate) struct OfflineStore {
    phase: Phase,
    due_at: Instant,
    writer: SyncSender<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    AwaitingApiServer,
    /// The disk had nothing to go by.
    Empty,
    Offline,
    Online {
        has_changes: bool,
    },
}

impl OfflineStore {
    pub fn start(tasks: &Tasks) -> io::Result<Self> {
        let (writer, snapshots) = mpsc::sync_channel(1);
        tasks.spawn_thread("offline-store", move || {
            write_each(&snapshots);
            Ok(())
        })?;
        Ok(Self {
            phase: Phase::AwaitingApiServer,
            due_at: Instant::now() + API_SERVER_TIMEOUT,
            writer,
        })
    }

    pub fn is_offline(&self) -> bool {
        self.phase == Phase::Offline
    }

    pub fn due_at(&self) -> Option<Instant> {
        let is_idle = matches!(
            self.phase,
            Phase::Empty | Phase::Online { has_changes: false }
        );
        (!is_idle).then_some(self.due_at)
    }

    pub fn record_change(&mut self) {
        if let Phase::Online { has_changes } = &mut self.phase {
            *has_changes = true;
        }
    }

    pub fn advance(&mut self, store: &mut Store) {
        let now = Instant::now();
        if store.has_synced() && !matches!(self.phase, Phase::Online { .. }) {
            self.phase = Phase::Online { has_changes: true };
            // The rules come first.
            self.due_at = now + POD_POLL_INTERVAL;
        }
        if self.due_at().is_none_or(|due| due > now) {
            return;
        }
        if self.phase == Phase::AwaitingApiServer {
            self.phase = restore(store);
        }
        if self.is_offline() {
            follow_local_pods(store);
            self.due_at = now + POD_POLL_INTERVAL;
        } else if store.has_synced() {
            let sent = store
                .to_json()
                .is_ok_and(|json| self.writer.try_send(json).is_ok());
            self.phase = Phase::Online { has_changes: !sent };
            self.due_at = now + WRITE_INTERVAL;
        }
    }
}

fn restore(store: &mut Store) -> Phase {
    match offline::read(Path::new(FILE)).and_then(|json| Ok(store.restore(&json)?)) {
        Ok(()) => {
            tracing::warn!("the API server is out of reach; going by the Services on disk");
            Phase::Offline
        }
        Err(error) => {
            tracing::warn!(%error, "the API server is out of reach, and {FILE} cannot be used");
            Phase::Empty
        }
    }
}

/// Without the kubelet's file, the endpoints stay as they were stored.
fn follow_local_pods(store: &mut Store) {
    let text = fs::read(POD_ADDRESSES_FILE).unwrap_or_default();
    if let Ok(pods) = serde_json::from_slice(&text) {
        store.follow_local_pods(&pods);
    }
}

/// A write that fails is tried again, unless a newer snapshot comes first.
fn write_each(snapshots: &mpsc::Receiver<String>) {
    let mut written = String::new();
    while let Ok(mut json) = snapshots.recv() {
        while written != offline::checksum(&json) {
            match offline::write(Path::new(FILE), &json) {
                Ok(()) => written = offline::checksum(&json),
                Err(error) => {
                    tracing::warn!(%error, "cannot write {FILE}");
                    std::thread::sleep(WRITE_INTERVAL);
                    json = snapshots.try_recv().unwrap_or(json);
                }
            }
        }
    }
}
