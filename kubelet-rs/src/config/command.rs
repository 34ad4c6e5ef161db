//! The command line, made from the table.

use clap::{Arg, ArgAction, Command};

use super::kind::Kind;
use super::table::{SETTINGS, Setting, Support};

const EXAMPLES: &str = "\
Examples:
  As kubeadm starts it:
    kubelet-rs --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf \\
        --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf
  Try it on a node, ask it about a pod, and go back:
    kubelet-rs check && kubelet-rs install
    kubelet-rs explain default/web
    kubelet-rs uninstall
  Static pods only, with no API server:
    kubelet-rs --pod-manifest-path=/etc/kubernetes/manifests --address=127.0.0.1 --read-only-port=0

A flag wins over the drop-in folder, which wins over the file.";

pub(crate) fn command() -> Command {
    let version = Arg::new("version")
        .long("version")
        .help("Print the version")
        .value_name("true|raw");
    Command::new("kubelet-rs")
        .about("Runs a Kubernetes node's pods. It takes the kubelet's flags and files.")
        .after_help(EXAMPLES)
        .args_override_self(true)
        .arg(switch(version))
        .args(SETTINGS.iter().filter_map(argument))
}

fn argument(setting: &Setting) -> Option<Arg> {
    let flag = setting.flag?;
    let help = match (setting.support, setting.default) {
        (Support::Honoured, Some(default)) => format!("{} [default: {default}]", setting.note),
        (Support::Honoured, None) => setting.note.to_owned(),
        (Support::Inert, _) => format!("No effect. {}", setting.note),
        (Support::Refused, _) => format!("Refused unless it is the default. {}", setting.note),
    };
    let argument = Arg::new(flag)
        .long(flag)
        .help(help)
        .help_heading(setting.section)
        .action(ArgAction::Append);
    Some(match setting.kind {
        Kind::Bool => switch(argument).value_name("BOOL"),
        _ => argument
            .short((flag == "v").then_some('v'))
            .allow_hyphen_values(true)
            .value_name("VALUE"),
    })
}

/// Go's booleans take a value only after `=`.
fn switch(argument: Arg) -> Arg {
    argument
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
}
