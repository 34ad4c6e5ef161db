//! Trying kubelet-rs on a node, and going back. These tests choose their kubelets themselves.

mod add_ons;
mod check;
mod distributions;
mod k3s;
mod k3s_proxy;
mod kubeadm;
mod kubelet_unit;
mod release;
mod rollback;
mod runtimes;
mod switch;

use blackbox::{Daemon, Node, ObjectExt, Throwaway};

/// A node that runs upstream's kubelet, and has our program on its path.
fn upstream_node() -> Throwaway {
    let node = Throwaway::with_kubelet(Daemon::Upstream, "");
    node.install("kubelet-rs");
    node
}

/// Waits until the Node is Ready and reports this kubelet's version.
#[track_caller]
fn until_served_by(node: &Node, kubelet: Daemon) {
    node.until(&format!("Ready on {kubelet:?}"), |node| {
        node.is("Ready")
            && node["status"]["nodeInfo"]["kubeletVersion"]
                .text()
                .contains('+')
                == (kubelet == Daemon::Ours)
    });
}

/// The Node's label with our version, or nothing.
fn version_label(node: &Node) -> String {
    let labels = &node.get()["metadata"]["labels"];
    let label = labels["kubelet-rs/version"].as_str();
    label.unwrap_or_default().to_owned()
}

/// The files that `install` has left on the node.
fn installed_files(node: &Node) -> String {
    node.sh("find /etc /usr/local/lib -name '*kubelet-rs*' -o -name '*.before'")
}

/// The error output of a script that must fail.
#[track_caller]
fn refusal(node: &Node, script: &str) -> String {
    let attempt = node.try_sh(script);
    assert!(!attempt.success, "{attempt:?}");
    attempt.stderr
}
