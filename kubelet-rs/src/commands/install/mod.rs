//! `kubelet-rs install` and `uninstall`. Each makes a plan of steps for the node's layout, and prints it or runs it.

mod files;
mod k3s_units;
mod kubelet_unit;
mod label;
mod plan;
mod ready;
mod static_pods;
mod step;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use clap::ArgMatches;
use component::report::Outcome;

pub(super) use self::kubelet_unit::{REFRESH_COMMAND, refresh_drop_in};
use self::step::Step;
use super::layout::Layout;
use super::{check, k3s, running_kubelet};
use crate::config::Config;
use crate::node::VERSION_LABEL_VALUE;
use crate::sources::offline;

pub(super) const DRY_RUN_FLAG: &str = "dry-run";
pub(super) const DELETE_DATA_FLAG: &str = "delete-emptydir-data";
/// Held while a plan is made and run.
const LOCK_FILE: &str = "/run/kubelet-rs.install";
const UNCHANGED: &str = "nothing was changed";

pub(super) async fn install(matches: &ArgMatches) -> Result<ExitCode> {
    let _lock = lock()?;
    let planned = plan_install(matches).await;
    let (steps, is_running) = match planned {
        Ok(plan) => plan,
        Err(error) => return Ok(fail(&error, UNCHANGED)),
    };
    let success = if is_running {
        "the node is Ready on kubelet-rs; 'kubelet-rs uninstall' goes back"
    } else {
        "installed; it runs at the kubelet's next start, such as in 'kubeadm join'"
    };
    print_or_run(matches, steps, success).await
}

pub(super) async fn uninstall(matches: &ArgMatches) -> Result<ExitCode> {
    let _lock = lock()?;
    match plan_uninstall(matches).await {
        Ok(steps) if steps.is_empty() => {
            say("it is not installed");
            Ok(ExitCode::SUCCESS)
        }
        Ok(steps) => print_or_run(matches, steps, "uninstalled").await,
        Err(error) => Ok(fail(&error, UNCHANGED)),
    }
}

/// Also says whether a kubelet is running.
async fn plan_install(matches: &ArgMatches) -> Result<(Vec<Step>, bool)> {
    ready::timeout()?;
    let layout = Layout::detect()?;
    let is_installed_otherwise = match &layout {
        Layout::KubeletUnit(_) => k3s_units::is_installed(),
        Layout::K3s(_) => kubelet_unit::is_installed(),
    };
    ensure!(
        !is_installed_otherwise,
        "it is still installed for the k3s or the kubelet that this node once had: run `kubelet-rs uninstall` first"
    );
    let steps = match &layout {
        Layout::KubeletUnit(unit) => kubelet_unit::install(unit)?,
        Layout::K3s(k3s) => k3s_units::install(k3s)?,
    };
    // Before kubeadm has run, a kubelet has no configuration, and there is only its release to check.
    if matches!(&layout, Layout::KubeletUnit(unit) if !unit.is_active()) {
        let release = layout
            .installed_release()
            .as_ref()
            .map(check::check_installed);
        if let Some(finding) = release.filter(|finding| finding.outcome == Outcome::Blocks) {
            bail!("{}", finding.detail);
        }
        return Ok((steps, false));
    }
    let flags = layout.kubelet_flags()?;
    let report = check::report(check::layout_findings(&layout, &flags).await);
    report.print(matches);
    ensure!(report.is_ok, "the check has failed");
    let config = running_kubelet::config(&flags)?;
    Ok((with_label(config, Some(VERSION_LABEL_VALUE), steps), true))
}

async fn plan_uninstall(matches: &ArgMatches) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    if k3s_units::is_installed() {
        steps.extend(k3s_units::uninstall()?);
    }
    if kubelet_unit::is_installed() || (steps.is_empty() && Path::new(files::PROGRAM).exists()) {
        steps.extend(kubelet_unit::uninstall()?);
    }
    if steps.is_empty() {
        return Ok(steps);
    }
    steps.push(Step::Remove(files::PROGRAM.into()));
    let config = last_known_config()?;
    if !matches.get_flag(DELETE_DATA_FLAG) {
        static_pods::require_no_data_loss(&config).await?;
    }
    let offline_store = offline::directory(&config.root_dir);
    steps.extend(offline_store.exists().then_some(Step::Wipe(offline_store)));
    Ok(with_label(config, None, steps))
}

/// The way back must stay open when k3s is stopped or gone, or the configuration is broken. What cannot be known then
/// has its default.
fn last_known_config() -> Result<Config> {
    let flags = Layout::detect().and_then(|layout| layout.kubelet_flags());
    let flags = flags.ok().or_else(running_kubelet::flags_from_proc);
    let flags = flags.or_else(k3s::last_kubelet_flags);
    if let Some(Ok(config)) = flags.as_deref().map(running_kubelet::config) {
        return Ok(config);
    }
    let parsed = running_kubelet::parse_flags(&flags.unwrap_or_default()).ok();
    let root_dir =
        parsed.and_then(|flags| flags.get_many::<String>("root-dir")?.next_back().cloned());
    let mut config = running_kubelet::config(&[])?;
    config.root_dir = root_dir.map_or(config.root_dir, Into::into);
    label::explain_removal("NODE", "its kubelet's configuration cannot be read");
    say(format!(
        "static pods' data is looked for only in {}",
        config.root_dir.display()
    ));
    Ok(config)
}

/// The label comes first, while the API server is sure to be in reach. Undoing it then comes last.
fn with_label(config: Config, version: Option<&str>, mut steps: Vec<Step>) -> Vec<Step> {
    if config.kubeconfig.as_deref().is_some_and(Path::exists) {
        let config = Rc::new(config);
        let version = version.map(str::to_owned);
        steps.insert(0, Step::Label { config, version });
    }
    steps
}

async fn print_or_run(matches: &ArgMatches, steps: Vec<Step>, success: &str) -> Result<ExitCode> {
    if matches.get_flag(DRY_RUN_FLAG) {
        plan::print(&steps);
        return Ok(ExitCode::SUCCESS);
    }
    Ok(match plan::run(steps).await? {
        plan::Outcome::Done => {
            say(success);
            ExitCode::SUCCESS
        }
        plan::Outcome::Undone(error) => {
            fail(&error, "the node has gone back to the kubelet that it had")
        }
        plan::Outcome::Stuck(error) => fail(&error, "not all steps could be undone: see above"),
    })
}

fn lock() -> Result<std::fs::File> {
    ensure!(nix::unistd::geteuid().is_root(), "this has to run as root");
    let file = std::fs::File::create(LOCK_FILE).context(LOCK_FILE)?;
    file.try_lock()
        .context("another install or uninstall is running")?;
    Ok(file)
}

fn fail(error: &anyhow::Error, consequence: &str) -> ExitCode {
    say(component::Causes(error.as_ref()));
    say(consequence);
    ExitCode::FAILURE
}

/// `eprintln!` would panic in the middle of a plan if the terminal has gone.
fn say(message: impl std::fmt::Display) {
    writeln!(std::io::stderr(), "kubelet-rs: {message}").ok();
}
