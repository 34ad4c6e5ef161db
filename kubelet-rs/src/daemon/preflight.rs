//! Loads all that a start needs, and changes nothing. The daemon and `kubelet-rs check` both run it, so they agree.

use anyhow::{Error, Result, anyhow};

use crate::allocation::Policy;
use crate::config::Config;
use crate::machine::{Machine, host};
use crate::runtime::ImageManager;
use crate::{devices, dra, identity, server, traces};

/// Something that stops the daemon's start.
pub(crate) struct Obstacle {
    pub(crate) subject: &'static str,
    pub(crate) error: Error,
}

/// Blocks.
pub(crate) fn obstacles(config: &Config, machine: &Machine) -> Vec<Obstacle> {
    let conflicts = host::config_conflicts(config, machine).into_iter();
    let conflicts = conflicts.map(|message| ("machine", Err(anyhow!(message))));
    let loads: [(_, Result<()>); _] = [
        (
            "credential providers",
            ImageManager::try_load(config).map_err(Error::from),
        ),
        (
            "kubeconfig",
            identity::require_kubeconfig(config).map_err(Error::from),
        ),
        ("server", server::try_load(config).map_err(Error::from)),
        (
            "topology",
            Policy::load(config, machine).map(drop).map_err(Error::from),
        ),
        ("tracing", traces::try_load(config).map_err(Error::from)),
        ("devices", devices::read_checkpoint().map(drop)),
        (
            "resource claims",
            dra::read_checkpoint(&config.root_dir).map(drop),
        ),
    ];
    let failures = conflicts.chain(loads).filter_map(|(subject, outcome)| {
        let error = outcome.err()?;
        Some(Obstacle { subject, error })
    });
    failures.collect()
}
