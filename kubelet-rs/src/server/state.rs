//! The state that the request handlers share.

use std::sync::Arc;

use component::Tasks;

use crate::config::Config;
use crate::file_watch::FileWatcher;
use crate::pod_store::PodStore;
use crate::runtime::Runtime;
use crate::stats::StatsProvider;

pub(crate) struct ServerState {
    pub(crate) tasks: Tasks,
    pub(crate) config: Arc<Config>,
    pub(crate) pods: PodStore,
    pub(crate) runtime: Runtime,
    pub(crate) stats: StatsProvider,
    pub(crate) file_watcher: FileWatcher,
}
