//! Wakes tasks when files change. All share one inotify instance, because the kernel allows each user only a few.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use component::Tasks;
use futures::StreamExt;
use inotify::{EventMask, EventStream, Inotify, WatchDescriptor, WatchMask, Watches};
use tokio::sync::Notify;

const WATCHED_EVENTS: WatchMask = WatchMask::MODIFY
    .union(WatchMask::CLOSE_WRITE)
    .union(WatchMask::CREATE)
    .union(WatchMask::DELETE)
    .union(WatchMask::MOVE);

const EVENT_BUFFER_BYTES: usize = 4096;

#[derive(Clone)]
pub(crate) struct FileWatcher(Arc<Mutex<Subscribers>>);

struct Subscribers {
    watches: Watches,
    by_directory: HashMap<WatchDescriptor, Vec<Arc<Inbox>>>,
}

/// The directories that one task watches.
pub(crate) struct Subscription {
    watcher: FileWatcher,
    inbox: Arc<Inbox>,
}

#[derive(Default)]
struct Inbox {
    notify: Notify,
    /// The names of the files that were deleted or moved away. `None` unless the subscriber asks for them.
    removed: Mutex<Option<HashSet<OsString>>>,
}

impl Inbox {
    fn removed(&self) -> MutexGuard<'_, Option<HashSet<OsString>>> {
        self.removed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl FileWatcher {
    pub(crate) fn start(tasks: &Tasks) -> io::Result<Self> {
        let events = Inotify::init()?.into_event_stream([0; EVENT_BUFFER_BYTES])?;
        let watcher = Self(Arc::new(Mutex::new(Subscribers {
            watches: events.watches(),
            by_directory: HashMap::new(),
        })));
        tasks.spawn("file-watch", watcher.clone().dispatch(events));
        Ok(watcher)
    }

    pub(crate) fn subscribe(&self) -> Subscription {
        Subscription {
            watcher: self.clone(),
            inbox: Arc::default(),
        }
    }

    async fn dispatch(self, mut events: EventStream<[u8; EVENT_BUFFER_BYTES]>) {
        while let Some(Ok(event)) = events.next().await {
            let subscribers = self.lock();
            // After an overflow events were lost, so any directory may have changed.
            if event.mask.contains(EventMask::Q_OVERFLOW) {
                subscribers
                    .by_directory
                    .values()
                    .flatten()
                    .for_each(|inbox| inbox.notify.notify_one());
            }
            let is_removal = event
                .mask
                .intersects(EventMask::DELETE | EventMask::MOVED_FROM);
            for inbox in subscribers
                .by_directory
                .get(&event.wd)
                .into_iter()
                .flatten()
            {
                if is_removal && let Some(names) = &mut *inbox.removed() {
                    names.extend(event.name.clone());
                }
                inbox.notify.notify_one();
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Subscribers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Subscription {
    /// Watches the parent directory of `file`, so that replacing the file is noticed as well as writing to it. Blocks.
    pub(crate) fn watch_parent(&self, file: &Path) -> io::Result<()> {
        let directory = file
            .parent()
            .filter(|directory| !directory.as_os_str().is_empty())
            .unwrap_or(Path::new("."));
        self.watch_directory(directory)
    }

    /// Blocks while the kernel looks up the path.
    pub(crate) fn watch_directory(&self, directory: &Path) -> io::Result<()> {
        let mut subscribers = self.watcher.lock();
        let descriptor = subscribers.watches.add(directory, WATCHED_EVENTS)?;
        let inboxes = subscribers.by_directory.entry(descriptor).or_default();
        if !inboxes.iter().any(|inbox| Arc::ptr_eq(inbox, &self.inbox)) {
            inboxes.push(self.inbox.clone());
        }
        Ok(())
    }

    /// Resolves once anything has changed since it last resolved.
    pub(crate) async fn changed(&self) {
        self.inbox.notify.notified().await;
    }

    /// The names of the files that were deleted or moved away since the last call. The first call has none.
    pub(crate) fn take_removed(&self) -> HashSet<OsString> {
        self.inbox
            .removed()
            .replace(HashSet::new())
            .unwrap_or_default()
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let Subscribers {
            watches,
            by_directory,
        } = &mut *self.watcher.lock();
        by_directory.retain(|descriptor, inboxes| {
            inboxes.retain(|inbox| !Arc::ptr_eq(inbox, &self.inbox));
            if inboxes.is_empty() {
                // This fails if the directory was deleted, because the kernel has then removed the watch itself.
                watches.remove(descriptor.clone()).ok();
            }
            !inboxes.is_empty()
        });
    }
}
