//! `proxy-rs check`: whether the flags can be used, and which modes the node can run. It changes nothing.

use anyhow::{Result, bail, ensure};
use clap::ArgMatches;
use component::Causes;
use component::report::{Outcome, Report};

use crate::config::{Action, Invocation, ProxyMode};
use crate::dataplane;

pub(super) fn run(matches: &ArgMatches) -> Result<Report> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "the check has to run as root"
    );
    let (config, warnings) = match Invocation::from_matches(matches.clone()) {
        Ok(Invocation {
            action: Action::Run(config) | Action::InitOnly(config),
            warnings,
            ..
        }) => (config, warnings),
        Ok(_) => bail!("--cleanup and --version leave nothing to check"),
        Err(error) => {
            let findings = vec![Outcome::Blocks.finding("configuration", Causes(&error))];
            return Ok(Report::from_findings(
                findings,
                "",
                "proxy-rs cannot use this configuration.",
            ));
        }
    };
    let mut findings: Vec<_> = warnings
        .iter()
        .map(|warning| Outcome::Note.finding("configuration", warning))
        .collect();
    let needed_mode = match config.mode {
        ProxyMode::Iptables => ProxyMode::Iptables,
        ProxyMode::Ebpf | ProxyMode::Nftables | ProxyMode::Ipvs => ProxyMode::Nftables,
    };
    findings.extend(
        [ProxyMode::Ebpf, ProxyMode::Nftables, ProxyMode::Iptables].map(|mode| {
            let subject = format!("mode {}", mode.name());
            match dataplane::probe(mode, &config) {
                Ok(()) => Outcome::Ok.finding(subject, "the node has all that it needs"),
                Err(error) if mode == needed_mode => {
                    Outcome::Blocks.finding(subject, Causes(&error))
                }
                Err(error) if mode == config.mode => Outcome::Note.finding(
                    subject,
                    format!("nftables will serve alone: {}", Causes(&error)),
                ),
                Err(error) => Outcome::Note.finding(subject, Causes(&error)),
            }
        }),
    );
    let summary = |can| format!("proxy-rs {can} run here in mode {}.", config.mode.name());
    Ok(Report::from_findings(
        findings,
        &summary("can"),
        &summary("cannot"),
    ))
}
