//! The command line: the daemon itself, and the subcommands for its operator.

mod check;
mod install;
mod present;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Arg, Command};
use component::console::{self, question};
use component::flags;
use component::report::output_flag;

use crate::explain::CONSOLE;
use crate::{config, daemon};

/// Does what the process's command line asks. With no subcommand, that is to be the node's kubelet.
pub fn run() -> Result<ExitCode> {
    let given = command().get_matches_from(flags::arguments());
    match given.subcommand() {
        None if given
            .get_one::<String>("version")
            .is_some_and(|wanted| wanted != "false") =>
        {
            println!("Kubernetes {}", component::VERSION);
        }
        None => daemon::run(config::from_flags(&given)?)?,
        Some(("check", own)) => return Ok(wait_for(check::run(own))??.print(own)),
        Some(("await-ready", own)) => wait_for(install::await_ready(own))??,
        Some((step @ ("install" | "uninstall"), _)) => return install::run(step),
        Some(("completions", own)) => flags::print_completions(command(), own),
        Some((topic, own)) => return Ok(console::ask(CONSOLE, topic, own)?.print(own)),
    }
    Ok(ExitCode::SUCCESS)
}

fn command() -> Command {
    let kubelet_flags = Arg::new("flags")
        .value_name("KUBELET_FLAGS")
        .num_args(0..)
        .last(true);
    let kubelet_flags =
        kubelet_flags.help("The flags to go by, in place of those of the kubelet that is running");
    config::command()
        .args_conflicts_with_subcommands(true)
        .disable_help_subcommand(true)
        .subcommands([
            Command::new("check")
                .about("Say whether kubelet-rs can take this node over, and change nothing")
                .args([output_flag(), kubelet_flags.clone()]),
            Command::new("install").about(
                "Check, switch this node to kubelet-rs, and go back if it does not get Ready",
            ),
            Command::new("uninstall").about("Switch this node back to the kubelet that it had"),
            Command::new("await-ready")
                .hide(true)
                .args([Arg::new("since").required(true), kubelet_flags]),
            question(
                "pods",
                "List the node's pods, and what each is waiting for",
                None,
            ),
            question(
                "explain",
                "Say why a pod is not ready, and where its time went",
                Some("NAMESPACE/POD"),
            ),
            console::log_level_question(),
            flags::completions_command(),
        ])
}

fn wait_for<T>(work: impl Future<Output = T>) -> Result<T> {
    Ok(tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(work))
}
