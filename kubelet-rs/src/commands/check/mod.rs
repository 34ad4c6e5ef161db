//! `kubelet-rs check`: reports whatever would prevent a switch to kubelet-rs. It changes nothing.

mod machine;
mod pods;
mod release;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ArgMatches;
use component::Causes;
use component::report::{Finding, Outcome, Report};

pub(super) use self::release::check_installed;
use super::layout::Layout;
use super::running_kubelet;
use crate::config::{self, Config};
use crate::runtime::Runtime;

const RUNTIME_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The `check` subcommand. It goes by the flags after `--`, or else by those of the node's kubelet.
pub(super) async fn run(matches: &ArgMatches) -> Result<Report> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "the check has to run as root"
    );
    if let Some(flags) = matches.get_many::<String>("flags") {
        return Ok(report(findings(&flags.cloned().collect::<Vec<_>>()).await));
    }
    match Layout::detect() {
        Ok(layout) => Ok(report(
            layout_findings(&layout, &layout.kubelet_flags()?).await,
        )),
        Err(error) => {
            let mut all = vec![Outcome::Blocks.finding("layout", Causes(error.as_ref()))];
            if let Some(flags) = running_kubelet::flags_from_proc() {
                all.extend(findings(&flags).await);
            }
            Ok(report(all))
        }
    }
}

/// All that there is to say about taking over this layout's kubelet, which has these flags.
pub(super) async fn layout_findings(layout: &Layout, flags: &[String]) -> Vec<Finding> {
    let mut all = Vec::from_iter(layout.installed_release().as_ref().map(check_installed));
    all.extend(findings(flags).await);
    all
}

pub(super) fn report(findings: Vec<Finding>) -> Report {
    Report::from_findings(
        findings,
        "kubelet-rs can take this node over.",
        "kubelet-rs cannot take this node over.",
    )
}

/// All that there is to say about a start with these flags.
async fn findings(flags: &[String]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let Some(config) = check_configuration(flags, &mut findings) else {
        return findings;
    };
    findings.push(release::check_skew(&config).await);
    let runtime = Runtime::from_config(&config, RUNTIME_REQUEST_TIMEOUT);
    let (host_findings, machine) = machine::check_host(&config);
    findings.extend(host_findings);
    findings.extend(machine::check_runtime(&config, &runtime).await);
    if let Some(machine) = &machine {
        findings.extend(machine::check_reserved_cgroups(&config, machine, &runtime).await);
    }
    findings.extend(pods::check_pods(&config, &runtime).await);
    findings
}

fn check_configuration(flags: &[String], findings: &mut Vec<Finding>) -> Option<Config> {
    const SUBJECT: &str = "configuration";
    let loaded = running_kubelet::parse_flags(flags)
        .and_then(|flags| Ok(config::load_with_refusals(&flags)?));
    let (config, refusals) = match loaded {
        Ok(loaded) => loaded,
        Err(error) => {
            findings.push(Outcome::Blocks.finding(SUBJECT, Causes(error.as_ref())));
            return None;
        }
    };
    if refusals.is_empty() {
        findings.push(Outcome::Ok.finding(
            SUBJECT,
            format!("the flags and files of {} can be used", config.node_name),
        ));
    }
    findings.extend(
        refusals
            .iter()
            .map(|refusal| Outcome::Blocks.finding(SUBJECT, refusal)),
    );
    findings.extend(
        config
            .warnings
            .iter()
            .map(|warning| Outcome::Note.finding(SUBJECT, warning)),
    );
    Some(config)
}
