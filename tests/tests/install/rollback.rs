//! A switch that fails is undone before the node is NotReady.

use blackbox::*;

use crate::{installed_files, refusal, until_served_by, upstream_node, version_label};

/// `sabotage` runs before the unit's start while our drop-in exists, which `check` cannot detect.
fn assert_undone(sabotage: &str, install: &str, cause: &str) {
    let test = Test::new();
    let node = upstream_node();
    let pod = test.pod("plain", node.spec(""));
    let before = pod.until_ready();
    wait_for("the lease", || {
        let lease = api::get("Lease", "kube-node-lease", &node.name);
        (!lease.is_null()).then_some(())
    });
    let ready_since = || node.get().condition("Ready")["lastTransitionTime"].clone();
    let first_ready = ready_since();
    node.write(
        "/etc/systemd/system/kubelet.service.d/sabotage.conf",
        format!("[Service]\nExecStartPre=sh -c '! test -e /etc/systemd/system/kubelet.service.d/zz-kubelet-rs.conf || {sabotage}'\n"),
    );

    let message = refusal(&node, install);

    until_served_by(&node, Daemon::Upstream);
    test.pod("later", node.spec("")).until_ready();
    assert_eq!(ready_since(), first_ready);
    assert!(
        message.contains(cause) && message.contains("has gone back"),
        "{message}"
    );
    assert_eq!(pod.get().container_id("main"), before.container_id("main"));
    assert_eq!([installed_files(&node), version_label(&node)], ["", ""]);
}

#[test]
fn after_a_crash() {
    assert_undone("false", "kubelet-rs install", "kubelet.service has exited");
}

#[test]
fn after_a_hang() {
    assert_undone(
        "sleep 600",
        "kubelet-rs install",
        "lease is about to run out",
    );
}

#[test]
fn after_the_time_that_the_user_has_allowed() {
    assert_undone("sleep 600", "READY_WITHIN=2 kubelet-rs install", "after 2s");
}

#[test]
fn after_the_terminal_has_gone() {
    let hang_up = "{ pkill -HUP -x kubelet-rs; sleep 600; }";
    assert_undone(hang_up, "kubelet-rs install", "the terminal has gone");
}
