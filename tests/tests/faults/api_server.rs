//! What a kubelet does while its API server is away or overloaded.

use std::time::Instant;

use blackbox::*;

use crate::catalogue::Fault;

#[test]
fn pods_are_probed_and_restarted_during_an_outage_and_retries_slow_down() {
    let (test, node) = (Test::new(), Throwaway::running(Daemon::Ours, ""));
    let spec = "{terminationGracePeriodSeconds: 1, containers: [{image: server, args: [good],
        livenessProbe: {httpGet: {port: 8080, path: /check/good}, periodSeconds: 1, failureThreshold: 1, timeoutSeconds: 20}}]}";
    let pod = test.pod("sick", node.spec(spec));
    let uid = pod.until_ready().uid().to_owned();
    Fault::ApiRefuses.begin(&test, &node);
    pod.http("/off/good");
    eventually("a second run", || {
        node.try_sh(&format!("ls /var/log/pods/*{uid}/main/1.log"))
            .success
    });

    node.sh("nft insert rule inet fault out tcp dport 6443 tcp flags syn counter");
    let begun = Instant::now();
    let attempts = || {
        node.sh("nft list table inet fault | grep -oP 'packets \\K[0-9]+'")
            .parse::<u64>()
            .unwrap()
    };
    eventually("retries", || attempts() >= 15);
    // The first pause is 0.1 s, and half a dozen things are waiting to be sent or watched.
    holds_for(seconds(10), "few retries", || {
        attempts() <= 40 + 3 * begun.elapsed().as_secs()
    });
    Fault::ApiRefuses.end(&test, &node);
    pod.within(seconds(10), "the restart to be reported", |pod| {
        pod.restarts("main") == 1
    });
}

#[test]
fn a_throttled_request_waits_as_long_as_it_is_told() {
    let (test, node) = (Test::new(), Throwaway::running(Daemon::Ours, ""));
    let rejected = || {
        let metrics = test.kubectl(&["get", "--raw", "/metrics"]).ok();
        let own: Vec<_> = metrics
            .lines()
            .filter(|line| line.contains(&test.namespace))
            .collect();
        metric_sum(
            &own.join("\n"),
            "apiserver_flowcontrol_rejected_requests_total",
        )
    };
    Fault::ApiThrottles.begin(&test, &node);
    let (begun, before) = (Instant::now(), rejected());
    let rejected = || rejected() - before;
    let pods = ["one", "two", "three"]
        .map(|name| test.pod(name, node.spec("automountServiceAccountToken: false")));
    eventually("a rejection", || rejected() > 0.0);
    // `Retry-After` is a second at least. Three statuses, an event, the lease and the node's status may be waiting.
    holds_for(seconds(8), "a second between tries", || {
        rejected() <= 6.0 * (begun.elapsed().as_secs_f64() + 1.0)
    });
    assert!(
        pods.iter()
            .all(|pod| pod.get()["status"]["startTime"].is_null()),
        "a status got through"
    );
    Fault::ApiThrottles.end(&test, &node);
    pods.iter().for_each(|pod| drop(pod.until_ready()));
}
