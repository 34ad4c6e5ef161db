//! Many pods at once: the limit on concurrent sandbox creation, and shared API connections.

use std::time::Instant;

use blackbox::storage::with_volume;
use blackbox::*;

/// A node whose CNI plugin records each pod that it is asked to set up, and then hangs.
fn node_with_a_stuck_network() -> Throwaway {
    let node = Throwaway::with_kubelet(Daemon::Ours, "maxPods: 250");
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
fn sandboxes_are_made_a_few_at_a_time_and_stuck_ones_block_no_others() {
    const ROUNDS: u64 = 4;
    let test = Test::new();
    let node = node_with_a_stuck_network();
    let cores: u64 = node.get()["status"]["capacity"]["cpu"]
        .text()
        .parse()
        .unwrap();
    let at_once = cores.max(2) * 2;
    let count = (at_once * ROUNDS).min(240);
    let spec = node.spec("automountServiceAccountToken: false");
    let start = Instant::now();
    let pods: Vec<_> = (0..count)
        .map(|number| test.pod(&format!("pod-{number}"), &spec))
        .collect();

    eventually("every sandbox to be begun", || {
        let networked = node.sh("cat /run/networked");
        pods.iter().all(|pod| {
            networked
                .split([';', '\n'])
                .any(|argument| argument == format!("K8S_POD_NAME={}", pod.name))
        })
    });
    // A stuck sandbox counts against the limit for one second.
    let elapsed = start.elapsed();
    assert!(
        elapsed >= seconds(count.div_ceil(at_once) - 1),
        "{count} sandboxes were begun in {elapsed:?}"
    );
}

#[test]
fn a_pod_with_more_config_maps_than_a_connection_has_streams_follows_them_all() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let write = |text: &str| {
        for number in 0..120 {
            let metadata = json!({"name": format!("c{number}")});
            let data = json!({format!("k{number}"): text});
            test.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}));
        }
    };
    write("old\n");
    let sources: Vec<_> = (0..120)
        .map(|number| json!({"configMap": {"name": format!("c{number}")}}))
        .collect();
    let pod = test.pod(
        "reader",
        node.spec(with_volume(json!({"projected": {"sources": sources}}), "")),
    );
    pod.until_ready();
    write("new\n");
    within(
        default_timeout() + seconds(30),
        "every edit to arrive",
        || pod.sh("cat /v/* | grep -c new || true") == "120",
    );
    eventually("a few connections to carry it all", || {
        node.sh("ss -Htnp state established dport 6443 | grep kubelet")
            .lines()
            .count()
            <= 3
    });
}
