//! The command line: the daemon itself, and the subcommands for its operator.

mod check;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{ArgMatches, Command};
use component::report::output_flag;
use component::{Causes, console, flags};

use crate::config::{self, Action, Invocation, ProxyMode};
use crate::writer_lock::WriterLock;
use crate::{daemon, dataplane, offline, sysctls};

const EXAMPLES: &str = "\
Examples:
  See which modes this node can run, and run one:
    proxy-rs check
    proxy-rs --config=/etc/kubernetes/proxy-rs.yaml
  Ask the running proxy where a Service goes, and whether the kernel agrees:
    proxy-rs explain default/web
    proxy-rs explain 10.96.0.10:53
    proxy-rs verify
  Remove its rules, once kube-proxy is back:
    proxy-rs --cleanup";

/// Does what the process's command line asks. With no subcommand, it runs the proxy.
pub fn run() -> Result<ExitCode> {
    let matches = command().get_matches_from(flags::arguments());
    match matches.subcommand() {
        None => run_without_subcommand(matches)?,
        Some(("check", arguments)) => return Ok(check::run(arguments)?.print(arguments)),
        Some(("completions", arguments)) => flags::print_completions(command(), arguments),
        Some((name, arguments)) => {
            return Ok(console::query(daemon::CONSOLE_SOCKET, name, arguments)?.print(arguments));
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn command() -> Command {
    let check = config::command()
        .name("check")
        .about("Say which modes this node can run with these flags");
    config::command()
        .after_help(EXAMPLES)
        .args_conflicts_with_subcommands(true)
        .disable_help_subcommand(true)
        .subcommands([
            check.arg(output_flag()),
            console::subcommand(
                "services",
                "List the addresses that this node balances",
                None,
            ),
            console::subcommand(
                "explain",
                "Say where a Service goes, and why not elsewhere",
                Some("NAMESPACE/SERVICE|ADDRESS:PORT"),
            ),
            console::subcommand(
                "verify",
                "Compare the kernel's rules and maps with what should be there",
                None,
            ),
            console::log_level_subcommand(),
            flags::completions_command(),
        ])
}

fn run_without_subcommand(matches: ArgMatches) -> Result<()> {
    let invocation = Invocation::from_matches(matches)?;
    component::logging::init(invocation.verbosity, invocation.log_format);
    for warning in &invocation.warnings {
        tracing::warn!("{warning}");
    }
    match invocation.action {
        Action::PrintVersion(release) => println!("Kubernetes {}", release.version()),
        Action::CleanUp { bpffs } => {
            let _lock = WriterLock::try_acquire().context("cannot remove the rules")?;
            offline::wipe();
            dataplane::clean_up(&bpffs)?;
        }
        Action::InitOnly(config) => {
            sysctls::apply_node_settings(&config);
            if config.mode == ProxyMode::Ebpf
                && let Err(error) = ebpf::mount_bpffs(&config.ebpf.bpffs)
            {
                tracing::warn!(error = %Causes(&error), "cannot mount bpffs, so nftables will serve alone");
            }
        }
        Action::Run(config) => {
            component::memory::use_one_arena();
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?
                .block_on(daemon::run(config))?;
        }
    }
    Ok(())
}
