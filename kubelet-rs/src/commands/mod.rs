//! The command line: the daemon itself, and the subcommands for its operator.

mod check;
mod install;
mod installed_release;
mod k3s;
mod layout;
mod running_kubelet;
mod unit;
mod unit_file;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Arg, ArgAction, Command};
use component::report::output_flag;
use component::{console, flags};

use crate::explain::SOCKET_PATH;
use crate::{config, daemon};

/// Does what the process's command line asks. With no subcommand, it runs the kubelet.
pub fn run() -> Result<ExitCode> {
    let matches = command().get_matches_from(flags::arguments());
    match matches.subcommand() {
        None if matches
            .get_one::<String>("version")
            .is_some_and(|value| value != "false") =>
        {
            println!(
                "Kubernetes {}",
                config::emulated_release(&matches)?.version()
            );
        }
        None => daemon::run(config::load(&matches)?)?,
        Some(("check", arguments)) => return Ok(block_on(check::run(arguments))??.print(arguments)),
        Some(("install", arguments)) => return block_on(install::install(arguments))?,
        Some(("uninstall", arguments)) => return block_on(install::uninstall(arguments))?,
        Some((install::REFRESH_COMMAND, _)) => install::refresh_drop_in()?,
        Some((k3s::LAUNCH_COMMAND, arguments)) => return k3s::launch(arguments),
        Some(("completions", arguments)) => flags::print_completions(command(), arguments),
        Some((name, arguments)) => {
            return Ok(console::query(SOCKET_PATH, name, arguments)?.print(arguments));
        }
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
    let switch = |name: &'static str| Arg::new(name).long(name).action(ArgAction::SetTrue);
    let dry_run = switch(install::DRY_RUN_FLAG).help("Print the steps, and change nothing");
    let delete_data = switch(install::DELETE_DATA_FLAG)
        .help("Go on even if static pods will lose their emptyDir volumes");
    config::command()
        .args_conflicts_with_subcommands(true)
        .disable_help_subcommand(true)
        .subcommands([
            Command::new("check")
                .about("Say whether kubelet-rs can take this node over, and change nothing")
                .args([output_flag(), kubelet_flags]),
            Command::new("install")
                .about(
                    "Check, switch this node to kubelet-rs, and go back if it does not get Ready",
                )
                .arg(dry_run.clone()),
            Command::new("uninstall")
                .about("Switch this node back to the kubelet that it had")
                .args([dry_run, delete_data]),
            // The installed units run these two.
            Command::new(install::REFRESH_COMMAND).hide(true),
            Command::new(k3s::LAUNCH_COMMAND)
                .hide(true)
                .arg(Arg::new("unit").required(true)),
            console::subcommand(
                "pods",
                "List the node's pods, and what each is waiting for",
                None,
            ),
            console::subcommand(
                "explain",
                "Say why a pod is not ready, and where its time went",
                Some("NAMESPACE/POD"),
            ),
            console::subcommand(
                "topology",
                "Show which containers have which CPUs, memory and devices",
                None,
            ),
            console::log_level_subcommand(),
            flags::completions_command(),
        ])
}

fn block_on<T>(work: impl Future<Output = T>) -> Result<T> {
    Ok(tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(work))
}
