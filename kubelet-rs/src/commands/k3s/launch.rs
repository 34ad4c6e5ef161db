//! What `kubelet-rs.service` runs: it becomes the daemon, with the flags and variables of k3s's present run.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ArgMatches;

use super::{K3s, has_our_lock, logged_flags, without_our_lock};
use crate::commands::installed_release::with_flag;
use crate::commands::unit::Unit;

pub(in crate::commands) const LAUNCH_COMMAND: &str = "run-beside-k3s";
/// `EX_CONFIG`. The unit is not restarted after it, since the embedded kubelet runs until k3s restarts.
pub(in crate::commands) const EXIT_NOT_LOCKED: u8 = 78;
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// For a k3s that is stopped, or cannot reach its server.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(2);
const POLL_INTERVAL_STEP: Duration = Duration::from_millis(25);

pub(in crate::commands) fn launch(matches: &ArgMatches) -> Result<ExitCode> {
    let unit = matches
        .get_one::<String>("unit")
        .context("no unit is given")?;
    eprintln!("kubelet-rs: waiting for {unit} to log its kubelet's flags");
    let (k3s, flags) = wait_for_flags(unit)?;
    if !has_our_lock(&flags) {
        let cause = k3s.missing_lock_message();
        eprintln!("kubelet-rs: {cause}. Mend that and run `kubelet-rs install` again");
        return Ok(ExitCode::from(EXIT_NOT_LOCKED));
    }
    logged_flags::save(&k3s, &flags).context("cannot save the flags")?;
    // Credential providers and web proxies are configured there. k3s's own variables include its join token.
    let mut variables = k3s.unit.environment();
    variables.retain(|name, _| !name.starts_with("K3S_"));
    let path = variables.remove("PATH").or(env::var("PATH").ok());
    let path = path.unwrap_or_default() + &bundled_programs(&flags).unwrap_or_default();
    let mut daemon = Command::new(env::current_exe()?);
    let flags = with_flag(k3s.installed_release().as_ref(), without_our_lock(flags));
    daemon.args(flags).envs(variables);
    Err(daemon.env("PATH", path).exec()).context("cannot run the daemon")
}

fn wait_for_flags(unit: &str) -> Result<(K3s, Vec<String>)> {
    let mut interval = POLL_INTERVAL;
    loop {
        let k3s = K3s {
            unit: Unit::show(unit)?,
        };
        if let Some(flags) = logged_flags::read(&k3s)? {
            return Ok((k3s, flags));
        }
        std::thread::sleep(interval);
        interval = (interval + POLL_INTERVAL_STEP).min(MAX_POLL_INTERVAL);
    }
}

/// The end of a `PATH` with the programs that k3s brings, such as iptables, for a host that lacks them.
fn bundled_programs(flags: &[String]) -> Option<String> {
    let config_dir = flags
        .iter()
        .find_map(|flag| flag.strip_prefix("--config-dir="))?;
    let data_dir = config_dir.strip_suffix("agent/etc/kubelet.conf.d")?;
    let bin = Path::new(data_dir).join("data/current/bin");
    Some(format!(":{0}:{0}/aux", bin.display()))
}
