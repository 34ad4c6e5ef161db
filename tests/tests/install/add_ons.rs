//! What add-ons rely on, on a node that never ran another kubelet. The network's late start is in `pods/node.rs`, the
//! device plugins' socket in `resources/devices.rs`, and the log links in `pods/runtime_state.rs`.

use blackbox::*;

#[test]
fn the_iptables_chains_are_made_and_come_back_after_a_flush() {
    let node = Throwaway::ready("");
    let are_there = || {
        let rules = node.sh("iptables-save");
        [
            ":KUBE-IPTABLES-HINT",
            "-A INPUT -j KUBE-FIREWALL",
            "-A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8",
        ]
        .iter()
        .all(|rule| rules.contains(rule))
    };
    eventually("the chains", are_there);
    node.sh("nft flush ruleset");
    eventually("the chains to come back", are_there);
}

#[test]
fn the_process_has_upstreams_name_and_a_restart_never_shows_not_ready() {
    let node = Throwaway::boot();
    node.add_kubelet_flags("--root-dir=/var/lib/elsewhere");
    node.join("");
    let before = node.until_ready();
    let line = node.sh("tr '\\0' ' ' </proc/$(systemctl show -P MainPID kubelet)/cmdline");
    assert!(
        line.starts_with("/usr/bin/kubelet ") && line.contains("--root-dir=/var/lib/elsewhere"),
        "{line}"
    );

    let heartbeat = |node: &Value| node.condition("Ready")["lastHeartbeatTime"].time();
    eventually("the next second", || {
        jiff::Timestamp::now().as_second() > heartbeat(&before).as_second() + 1
    });
    node.sh("systemctl restart kubelet");
    let after = node.until("a new heartbeat", |node| {
        heartbeat(node) > heartbeat(&before)
    });
    upstream_kubelet_fails("it posts nothing when the runtime is back", || {
        assert_eq!(
            after.condition("Ready")["lastTransitionTime"],
            before.condition("Ready")["lastTransitionTime"]
        );
        // k3s's network policy controller waits for a new heartbeat after the runtime has restarted.
        eventually("the next second", || {
            jiff::Timestamp::now().as_second() > heartbeat(&after).as_second() + 1
        });
        node.sh("systemctl restart containerd");
        eventually("a heartbeat after the runtime is back", || {
            Some(node.get())
                .is_some_and(|node| node.is("Ready") && heartbeat(&node) > heartbeat(&after))
        });
    });
}
