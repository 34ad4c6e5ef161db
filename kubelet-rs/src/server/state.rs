//! The state that the request handlers share.

use std::sync::Arc;

use component::Tasks;

use crate::config::Config;
use crate::file_watch::FileWatcher;
use crate::registry::Registry;
use crate::runtime::Runtime;
use crate::stats::Stats;

pub(crate) struct Node {
    pub(crate) tasks: Tasks,
    pub(crate) config: Arc<Config>,
    pub(crate) pods: Registry,
    pub(crate) runtime: Runtime,
    pub(crate) stats: Stats,
    pub(crate) watcher: FileWatcher,
}
