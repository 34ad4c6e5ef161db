//! The kubelet that a node has now, ours or upstream's: its flags, and its way to the API server.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use clap::ArgMatches;
use component::connection;

use crate::config::{self, Config};

/// Those after `--`, or else those of the running kubelet.
pub(super) fn flags(given: &ArgMatches) -> Result<Vec<String>> {
    let given = given
        .get_many::<String>("flags")
        .map(|flags| flags.cloned().collect());
    given
        .or_else(of_running_kubelet)
        .context("no kubelet is running here: give its flags after --")
}

/// A kubelet in another PID namespace belongs to a nested cluster.
fn of_running_kubelet() -> Option<Vec<String>> {
    let own_namespace = fs::read_link("/proc/self/ns/pid").ok()?;
    fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
        let line = fs::read_to_string(process.path().join("cmdline")).ok()?;
        let mut words = line.split_terminator('\0').map(str::to_owned).peekable();
        let program = words.next()?;
        let is_kubelet = matches!(
            Path::new(&program).file_name()?.to_str()?,
            "kubelet" | "kubelet-rs"
        );
        let is_daemon = is_kubelet && words.peek().is_some_and(|word| word.starts_with('-'));
        (is_daemon && fs::read_link(process.path().join("ns/pid")).ok()? == own_namespace)
            .then(|| words.collect())
    })
}

pub(super) fn parse(flags: &[String]) -> Result<ArgMatches> {
    let words = std::iter::once("kubelet".to_owned())
        .chain(flags.iter().map(|flag| component::flags::hyphenate(flag)));
    let first_line = |error: clap::Error| {
        anyhow!(
            "{}",
            error
                .to_string()
                .lines()
                .next()
                .unwrap_or_default()
                .trim_start_matches("error: ")
        )
    };
    config::command()
        .try_get_matches_from(words)
        .map_err(first_line)
}

/// None on a standalone node.
pub(super) async fn client(config: &Config) -> Result<Option<kube::Client>> {
    let Some(path) = &config.kubeconfig else {
        return Ok(None);
    };
    Ok(Some(connection::client(
        connection::read_kubeconfig(path).await?,
        "kubelet-rs",
    )?))
}
