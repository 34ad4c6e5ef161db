//! `proxy-rs check`: whether the flags can be used, and which modes the node can run. It leaves nothing behind.

use anyhow::{Result, bail, ensure};
use clap::ArgMatches;
use component::Causes;
use component::report::Outcome::{Blocks, Note, Ok as Fine};
use component::report::Report;

use crate::config::{Action, Invocation, Mode};
use crate::dataplane;

pub(super) fn run(given: &ArgMatches) -> Result<Report> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "the check has to run as root"
    );
    let (config, notices) = match Invocation::of(given.clone()) {
        Ok(Invocation {
            action: Action::Run(config) | Action::Tune(config),
            notices,
            ..
        }) => (config, notices),
        Ok(_) => bail!("--cleanup and --version leave nothing to check"),
        Err(error) => {
            let findings = vec![Blocks.of("configuration", Causes(&error))];
            return Ok(Report::of_findings(
                findings,
                "",
                "proxy-rs cannot use this configuration.",
            ));
        }
    };
    let mut findings: Vec<_> = notices
        .iter()
        .map(|notice| Note.of("configuration", notice))
        .collect();
    findings.extend([Mode::Ebpf, Mode::Nftables, Mode::Iptables].map(|mode| {
        let subject = format!("mode {}", mode.name());
        match dataplane::probe(mode, &config) {
            Ok(()) => Fine.of(subject, "the node has all that it needs"),
            Err(error) => {
                if mode == config.mode { Blocks } else { Note }.of(subject, Causes(&error))
            }
        }
    }));
    let verdict = |can| format!("proxy-rs {can} run here in mode {}.", config.mode.name());
    Ok(Report::of_findings(
        findings,
        &verdict("can"),
        &verdict("cannot"),
    ))
}
