//! What a kubelet does while its API server is away or overloaded.

use std::thread::sleep;
use std::time::Instant;

use blackbox::*;

use crate::fault::Fault;

#[test]
fn pods_are_probed_and_restarted_during_an_outage_and_retries_slow_down() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    let spec = "{terminationGracePeriodSeconds: 1, containers: [{image: server, args: [good],
        startupProbe: {httpGet: {port: 8080}, periodSeconds: 1, failureThreshold: 600, timeoutSeconds: 20},
        livenessProbe: {httpGet: {port: 8080, path: /check/good}, periodSeconds: 1, failureThreshold: 1, timeoutSeconds: 20}}]}";
    let pod = test.pod("sick", node.spec(spec));
    let uid = pod.until_ready().uid().to_owned();
    Fault::ApiRefuses.begin(&test, &node);
    pod.http("/off/good");
    eventually("a second run", || {
        node.exists(&format!(
            "/var/log/pods/{}_sick_{uid}/main/1.log",
            test.namespace
        ))
    });

    node.sh("nft insert rule inet fault out tcp dport 6443 tcp flags syn counter");
    let begun = Instant::now();
    let attempts = || {
        node.sh("nft list table inet fault | grep -oP 'packets \\K[0-9]+'")
            .parse::<u64>()
            .unwrap()
    };
    eventually("retries", || attempts() >= 15);
    // The back-off starts at 0.1 s, and about six requests and watches are retrying.
    holds_for(seconds(5), "few retries", || {
        attempts() <= 40 + 3 * begun.elapsed().as_secs()
    });
    Fault::ApiRefuses.end(&test, &node);
    pod.until("the restart to be reported", |pod| {
        pod.restarts("main") == 1
    });
}

#[test]
fn a_throttled_request_honours_retry_after() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    let rejected = || {
        // The series appears with the first rejection.
        let name = "apiserver_flowcontrol_rejected_requests_total";
        let page = api::get_raw("/metrics");
        page.lines()
            .filter(|line| line.starts_with(name) && line.contains(&test.namespace))
            .map(|line| metric_sum(line, name))
            .sum::<f64>()
    };
    Fault::ApiThrottles.begin(&test, &node);
    let begun = Instant::now();
    let before = rejected();
    let rejected = || rejected() - before;
    let pods = ["one", "two", "three"]
        .map(|name| test.pod(name, node.spec("automountServiceAccountToken: false")));
    eventually("a rejection", || rejected() > 0.0);
    // `Retry-After` is a second at least. Three statuses, an event, the lease and the node's status may be waiting.
    // The count only grows and its page is large, so it is read once.
    sleep(seconds(5));
    let count = rejected();
    let elapsed = begun.elapsed().as_secs_f64();
    assert!(
        count <= 6.0 * (elapsed + 1.0),
        "{count} tries in {elapsed} s"
    );
    assert!(
        pods.iter()
            .all(|pod| pod.get()["status"]["startTime"].is_null()),
        "a status got through"
    );
    Fault::ApiThrottles.end(&test, &node);
    for pod in &pods {
        pod.until_ready();
    }
}
