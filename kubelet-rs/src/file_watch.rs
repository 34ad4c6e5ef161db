//! Wakes tasks when files change, through one inotify instance: the kernel allows a user only a few of those.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use component::Tasks;
use futures::StreamExt;
use inotify::{EventMask, EventStream, Inotify, WatchDescriptor, WatchMask, Watches};
use tokio::sync::Notify;

const CHANGES: WatchMask = WatchMask::MODIFY
    .union(WatchMask::CLOSE_WRITE)
    .union(WatchMask::CREATE)
    .union(WatchMask::DELETE)
    .union(WatchMask::MOVE);

#[derive(Clone)]
pub(crate) struct FileWatcher(Arc<Mutex<Subscribers>>);

struct Subscribers {
    watches: Watches,
    by_folder: HashMap<WatchDescriptor, Vec<Arc<Notify>>>,
}

/// One task's interest in some folders.
pub(crate) struct Subscription {
    watcher: FileWatcher,
    wake: Arc<Notify>,
}

impl FileWatcher {
    pub(crate) fn start(tasks: &Tasks) -> io::Result<Self> {
        let events = Inotify::init()?.into_event_stream([0; 4096])?;
        let watcher = Self(Arc::new(Mutex::new(Subscribers {
            watches: events.watches(),
            by_folder: HashMap::new(),
        })));
        tasks.spawn("file-watch", watcher.clone().dispatch(events));
        Ok(watcher)
    }

    pub(crate) fn subscribe(&self) -> Subscription {
        Subscription {
            watcher: self.clone(),
            wake: Arc::default(),
        }
    }

    async fn dispatch(self, mut events: EventStream<[u8; 4096]>) {
        while let Some(Ok(event)) = events.next().await {
            let subscribers = self.lock();
            if event.mask.contains(EventMask::Q_OVERFLOW) {
                subscribers
                    .by_folder
                    .values()
                    .flatten()
                    .for_each(|wake| wake.notify_one());
            }
            subscribers
                .by_folder
                .get(&event.wd)
                .into_iter()
                .flatten()
                .for_each(|wake| wake.notify_one());
        }
    }

    fn lock(&self) -> MutexGuard<'_, Subscribers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Subscription {
    /// Watches the folder that holds `file`, so that a replacement is seen as well as a write.
    pub(crate) fn watch_beside(&self, file: &Path) -> io::Result<()> {
        let folder = file
            .parent()
            .filter(|folder| !folder.as_os_str().is_empty())
            .unwrap_or(Path::new("."));
        let mut subscribers = self.watcher.lock();
        let descriptor = subscribers.watches.add(folder, CHANGES)?;
        let wakes = subscribers.by_folder.entry(descriptor).or_default();
        if !wakes.iter().any(|wake| Arc::ptr_eq(wake, &self.wake)) {
            wakes.push(self.wake.clone());
        }
        Ok(())
    }

    /// Resolves once anything has changed since it last resolved.
    pub(crate) async fn changed(&self) {
        self.wake.notified().await;
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let Subscribers { watches, by_folder } = &mut *self.watcher.lock();
        by_folder.retain(|descriptor, wakes| {
            wakes.retain(|wake| !Arc::ptr_eq(wake, &self.wake));
            if wakes.is_empty() {
                // The kernel has already dropped the watch of a folder that is gone.
                watches.remove(descriptor.clone()).ok();
            }
            !wakes.is_empty()
        });
    }
}
