//! `kubelet-rs check`: reports whatever would prevent a switch to kubelet-rs. It changes nothing.

mod machine;
mod pods;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ArgMatches;
use component::Causes;
use component::report::{Finding, Outcome, Report};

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
    let (flags, unknown_layout) = match Layout::detect() {
        Ok(layout) => (Some(layout.kubelet_flags()?), None),
        Err(error) => {
            let finding = Outcome::Blocks.finding("layout", Causes(error.as_ref()));
            (running_kubelet::flags_from_proc(), Some(finding))
        }
    };
    let mut all = Vec::from_iter(unknown_layout);
    if let Some(flags) = flags {
        all.extend(findings(&flags).await);
    }
    Ok(report(all))
}

pub(super) fn report(findings: Vec<Finding>) -> Report {
    Report::from_findings(
        findings,
        "kubelet-rs can take this node over.",
        "kubelet-rs cannot take this node over.",
    )
}

/// All that there is to say about a start with these flags.
pub(super) async fn findings(flags: &[String]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let Some(config) = check_configuration(flags, &mut findings) else {
        return findings;
    };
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
