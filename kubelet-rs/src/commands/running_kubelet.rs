//! The flags and API client of the kubelet that is running on this node, whether ours or upstream's.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use clap::ArgMatches;
use component::{blocking, connection};

use crate::config::{self, Config};

/// The flags after `--`, or else those of the running kubelet. Blocks.
pub(super) fn flags(matches: &ArgMatches) -> Result<Vec<String>> {
    let explicit = matches
        .get_many::<String>("flags")
        .map(|flags| flags.cloned().collect());
    explicit
        .or_else(flags_from_proc)
        .context("no kubelet is running here: give its flags after --")
}

/// Skips kubelets in other PID namespaces, which belong to nested clusters such as kind.
fn flags_from_proc() -> Option<Vec<String>> {
    let own_namespace = fs::read_link("/proc/self/ns/pid").ok()?;
    fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
        let cmdline = fs::read_to_string(process.path().join("cmdline")).ok()?;
        let mut arguments = cmdline.split_terminator('\0').map(str::to_owned).peekable();
        let program = arguments.next()?;
        let is_kubelet = matches!(
            Path::new(&program).file_name()?.to_str()?,
            "kubelet" | "kubelet-rs"
        );
        let is_daemon = is_kubelet
            && arguments
                .peek()
                .is_some_and(|argument| argument.starts_with('-'));
        (is_daemon && fs::read_link(process.path().join("ns/pid")).ok()? == own_namespace)
            .then(|| arguments.collect())
    })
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
    let client = blocking(move || connection::client(kubeconfig, "kubelet-rs")).await?;
    Ok(Some(client))
}
