//! The flags and API client of the kubelet that is running on this node, whether ours or upstream's.

use std::fs;

use anyhow::{Result, anyhow};
use clap::ArgMatches;
use component::{blocking, connection};

use crate::config::{self, Config};

/// The flags of the process that is named `kubelet` or `kubelet-rs`, and runs as a daemon. Blocks.
pub(super) fn flags_from_proc() -> Option<Vec<String>> {
    command_lines().find_map(|(program, arguments)| {
        let is_daemon = arguments
            .first()
            .is_some_and(|first| first.starts_with('-'));
        (is_kubelet(&program) && is_daemon).then_some(arguments)
    })
}

pub(super) fn is_kubelet(program: &str) -> bool {
    matches!(program_name(program), "kubelet" | "kubelet-rs")
}

pub(super) fn program_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Each process's program and arguments. It skips other PID namespaces, which hold nested clusters such as kind's.
pub(super) fn command_lines() -> impl Iterator<Item = (String, Vec<String>)> {
    let own_namespace = fs::read_link("/proc/self/ns/pid").ok();
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.filter_map(move |process| {
        if fs::read_link(process.path().join("ns/pid")).ok() != own_namespace {
            return None;
        }
        let cmdline = fs::read_to_string(process.path().join("cmdline")).ok()?;
        let mut words = cmdline.split_terminator('\0').map(str::to_owned);
        Some((words.next()?, words.collect()))
    })
}

/// The configuration that these flags give, even if the daemon would refuse a part of it. Blocks.
pub(super) fn config(flags: &[String]) -> Result<Config> {
    Ok(config::load_with_refusals(&parse_flags(flags)?)?.0)
}

/// An error holds only the first line of clap's message, without the usage.
pub(super) fn parse_flags(flags: &[String]) -> Result<ArgMatches> {
    let arguments = std::iter::once("kubelet".to_owned())
        .chain(flags.iter().map(|flag| component::flags::normalize(flag)));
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
        .try_get_matches_from(arguments)
        .map_err(first_line)
}

/// A client with the kubelet's credentials, or `None` on a standalone node.
pub(super) async fn client(config: &Config) -> Result<Option<kube::Client>> {
    let Some(path) = &config.kubeconfig else {
        return Ok(None);
    };
    let kubeconfig = connection::read_kubeconfig(path).await?;
    let user_agent = config.features.release.user_agent("kubelet-rs");
    let client = blocking(move || connection::client(kubeconfig, &user_agent)).await?;
    Ok(Some(client))
}
