//! Runs the installer in `systemd/`, which is built in so that the binary is all that a node needs.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ArgMatches;
use component::Api;
use k8s_openapi::api::core::v1::Node;

use super::present;
use crate::config::{self, Config};

const INSTALLER: &str = include_str!("../../../systemd/installer");
const UNIT: &str = include_str!("../../../systemd/kubelet.service");

pub(super) fn run(step: &str) -> Result<ExitCode> {
    let mut bash = Command::new("bash");
    bash.args(["-c", INSTALLER, "kubelet-rs", step])
        .env("BINARY", std::env::current_exe()?)
        .env("UNIT_TEXT", UNIT);
    Err(bash.exec()).context("cannot run bash")
}

/// Waits until a kubelet-rs has posted Ready since the given second. The installer bounds the wait.
pub(super) async fn await_ready(given: &ArgMatches) -> Result<()> {
    let since = given
        .get_one::<String>("since")
        .context("no time is given")?
        .parse()?;
    let mut last_problem = String::new();
    loop {
        let flags = present::flags(given).map_err(|_| anyhow!("it has not started"));
        let config = flags.and_then(|flags| Ok(config::from_flags(&present::parse(&flags)?)?));
        let Err(problem) = async { is_ready(&config?, since).await }.await else {
            return Ok(());
        };
        let problem = component::Causes(problem.as_ref()).to_string();
        if problem != last_problem {
            eprintln!("kubelet-rs: waiting: {problem}");
            last_problem = problem;
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

async fn is_ready(config: &Config, since: i64) -> Result<()> {
    let Some(client) = present::client(config).await? else {
        // The console opens once the runtime has answered and the pods are being run.
        return std::os::unix::net::UnixStream::connect(super::CONSOLE)
            .map(drop)
            .context("it has not started");
    };
    let status = Api::<Node>::all(client)
        .get(&config.node_name)
        .await?
        .status
        .unwrap_or_default();
    let ready = status
        .conditions
        .into_iter()
        .flatten()
        .find(|condition| condition.type_ == "Ready")
        .unwrap_or_default();
    let is_ours = status
        .node_info
        .is_some_and(|info| info.kubelet_version == component::VERSION);
    if !is_ours
        || ready
            .last_heartbeat_time
            .is_none_or(|time| time.0.as_second() < since)
    {
        bail!("it has not posted the node's status yet");
    }
    ensure!(
        ready.status == "True",
        "the node is not Ready: {}",
        ready.message.unwrap_or_default()
    );
    Ok(())
}
