//! Plugin registration, as upstream's `pluginmanager`: watches the sockets in `plugins_registry`, and passes each
//! plugin to the handler for its type.

mod handler;
mod registration;
mod watcher;

pub(crate) use self::handler::{Plugin, PluginHandler, PluginType, RegistrationGuard};
pub(crate) use self::watcher::spawn_watcher;
