//! Trying kubelet-rs on a node, and going back. These tests choose their kubelets themselves.

mod add_ons;
mod check;
mod k3s;
mod kubeadm;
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
