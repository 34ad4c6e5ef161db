//! The daemon's command line, without its subcommands.

use clap::{Arg, Command};
use component::config::boolean_flag;

use super::table::TABLE;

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

A flag wins over the drop-in directory, which wins over the file.";

pub(crate) fn command() -> Command {
    let version = Arg::new("version")
        .long("version")
        .help("Print the version")
        .value_name("true|raw");
    Command::new("kubelet-rs")
        .about("Runs a Kubernetes node's pods. It takes the kubelet's flags and files.")
        .after_help(EXAMPLES)
        .args_override_self(true)
        .arg(boolean_flag(version))
        .args(TABLE.arguments())
}
