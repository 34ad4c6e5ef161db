//! `kubelet-rs check`: reports whatever would prevent a switch to kubelet-rs. It changes nothing.

mod machine;
mod pods;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ArgMatches;
use component::Causes;
use component::report::{Finding, Outcome, Report};

use super::running_kubelet;
use crate::config::{self, Config};
use crate::runtime::Runtime;

const RUNTIME_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn run(matches: &ArgMatches) -> Result<Report> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "the check has to run as root"
    );
    let mut findings = Vec::new();
    if let Some(config) = check_configuration(&running_kubelet::flags(matches)?, &mut findings) {
        let runtime = Runtime::from_config(&config, RUNTIME_REQUEST_TIMEOUT);
        findings.extend(machine::check_host(&config));
        findings.extend(machine::check_runtime(&config, &runtime).await);
        findings.extend(pods::check_pods(&config, &runtime).await);
    }
    Ok(Report::from_findings(
        findings,
        "kubelet-rs can take this node over.",
        "kubelet-rs cannot take this node over.",
    ))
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
