//! What keeps a crowd of pods cheap: turns, statuses that wait for more news, and shared connections.

use blackbox::storage::mounting;
use blackbox::*;

use crate::support::SlowRegistry;

/// Its network plugin notes each pod that it is asked to set up, and never finishes.
fn node_with_a_stuck_network() -> Throwaway {
    let node = Throwaway::ready("maxPods: 250");
    node.sh("rm /opt/cni/bin/tuning; touch /run/networked");
    node.write(
        "/opt/cni/bin/tuning",
        "#!/bin/sh
        if [ $CNI_COMMAND = ADD ]; then echo $CNI_ARGS >>/run/networked; exec sleep 600; fi
        exec /opt/lab/lib/cni/tuning",
    );
    node.sh("chmod +x /opt/cni/bin/tuning");
    node
}

#[test]
fn a_pod_that_is_deleted_while_it_waits_for_its_turn_never_gets_a_sandbox() {
    let (test, node) = (Test::new(), node_with_a_stuck_network());
    // With no volume to wait for, a pod is in the queue by the time that it has a status.
    let spec = node.spec("automountServiceAccountToken: false");
    let cores: usize = node.get()["status"]["capacity"]["cpu"]
        .text()
        .parse()
        .unwrap();
    // They keep all turns for fifteen seconds, from when the kubelet learns of them.
    let ahead = (cores.max(2) * 30).min(240);
    node.sh("systemctl stop kubelet");
    (0..ahead).for_each(|number| drop(test.pod(&format!("ahead-{number}"), &spec)));
    node.sh("systemctl start kubelet");
    let networked = || node.sh("cat /run/networked");
    eventually("the first turn", || !networked().is_empty());

    let last = test.pod("last", &spec);
    last.until("a status", |pod| {
        !pod["status"]["containerStatuses"].is_null()
    });
    last.delete();
    eventually("all the others' turns", || {
        networked().matches("K8S_POD_NAME=ahead").count() >= ahead
    });
    upstream_kubelet_fails("it makes all sandboxes at once", || {
        assert!(!networked().contains("K8S_POD_NAME=last"))
    });
    node.sh("pkill -fx 'sleep 600'");
    last.until_gone();
}

#[test]
fn a_status_that_is_held_for_more_news_is_sent_when_none_comes() {
    let (test, node) = (Test::new(), Throwaway::ready(""));
    let registry = SlowRegistry::for_node(&node);
    let container =
        json!({"image": registry.image("held"), "readinessProbe": {"tcpSocket": {"port": 1}}});
    let pod = test.pod("held", node.spec(json!({"containers": [container]})));
    upstream_kubelet_fails("it tells of a sandbox only after the pull", || {
        pod.until("its address, during the pull", |pod| {
            !pod["status"]["podIP"].is_null()
        });
    });
    registry.release();
    assert!(!pod.until_phase("Running").is("Ready"));
}

#[test]
fn a_pod_with_more_config_maps_than_a_connection_has_streams_follows_them_all() {
    let (test, node) = (Test::new(), Throwaway::ready(""));
    let write = |text: &str| {
        for number in 0..120 {
            let (metadata, data) = (
                json!({"name": format!("c{number}")}),
                json!({format!("k{number}"): text}),
            );
            test.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}));
        }
    };
    write("old\n");
    let sources: Vec<_> = (0..120)
        .map(|number| json!({"configMap": {"name": format!("c{number}")}}))
        .collect();
    let pod = test.pod(
        "reader",
        node.spec(mounting(json!({"projected": {"sources": sources}}), "")),
    );
    pod.until_ready();
    write("new\n");
    within(seconds(150), "every edit to arrive", || {
        pod.sh("cat /v/* | grep -c new || true") == "120"
    });
    eventually("a few connections to carry it all", || {
        node.sh("ss -Htnp state established dport 6443 | grep kubelet")
            .lines()
            .count()
            <= 3
    });
}
