//! `kubelet-rs check`: all that would stand in the way of a switch. It only reads.

mod machine;
mod pods;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ArgMatches;
use component::Causes;
use component::report::Outcome::{Blocks, Note, Ok as Fine};
use component::report::{Finding, Report};

use super::present;
use crate::config::{self, Config};
use crate::runtime::Runtime;

pub(super) async fn run(given: &ArgMatches) -> Result<Report> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "the check has to run as root"
    );
    let mut findings = Vec::new();
    if let Some(config) = configuration(&present::flags(given)?, &mut findings) {
        let runtime = Runtime::remote(&config, Duration::from_secs(10));
        findings.extend(machine::kernel_and_files(&config));
        findings.extend(machine::runtime(&config, &runtime).await);
        findings.extend(pods::all(&config, &runtime).await);
    }
    Ok(Report::of_findings(
        findings,
        "kubelet-rs can take this node over.",
        "kubelet-rs cannot take this node over.",
    ))
}

fn configuration(flags: &[String], findings: &mut Vec<Finding>) -> Option<Config> {
    const SUBJECT: &str = "configuration";
    let loaded = present::parse(flags).and_then(|flags| Ok(config::with_refusals(&flags)?));
    let (config, refusals) = loaded
        .map_err(|error| findings.push(Blocks.of(SUBJECT, Causes(error.as_ref()))))
        .ok()?;
    if refusals.is_empty() {
        findings.push(Fine.of(
            SUBJECT,
            format!("the flags and files of {} can be used", config.node_name),
        ));
    }
    findings.extend(refusals.iter().map(|refusal| Blocks.of(SUBJECT, refusal)));
    findings.extend(config.notices.iter().map(|notice| Note.of(SUBJECT, notice)));
    Some(config)
}
