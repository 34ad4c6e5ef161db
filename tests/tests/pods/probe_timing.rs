//! When probes run, and when waiting pods start: at the moment it makes sense, not at the next tick.

use std::time::{Duration, Instant};

use blackbox::*;

use crate::support::{requests, run_seconds};

#[test]
fn the_first_probe_runs_when_the_initial_delay_ends() {
    let test = Test::new();
    let spec = "containers: [{image: server, readinessProbe: {httpGet: {port: 8080, path: '/?ready'}, initialDelaySeconds: 8, periodSeconds: 600}}]";
    let pod = test.pod("delayed", spec);
    pod.until("running", |pod| pod.running("main"));
    upstream_kubelet_fails("it probes only at multiples of the period", || {
        let ready = pod.within(seconds(25), "ready", |pod| pod.is("Ready"));
        let started = ready.container("main")["state"]["running"]["startedAt"].time();
        assert!(
            ready.condition("Ready")["lastTransitionTime"]
                .time()
                .as_second()
                - started.as_second()
                >= 8
        );
    });
}

#[test]
fn readiness_is_probed_as_soon_as_startup_passes_and_both_are_retried_early() {
    let test = Test::new();
    let pod = test.pod(
        "slow",
        "
        containers:
          - image: server
            startupProbe: {httpGet: {port: 8080, path: /check/up}, periodSeconds: 600}
            readinessProbe: {httpGet: {port: 8080, path: /check/ready}, periodSeconds: 600}
        ",
    );
    pod.http("/");
    upstream_kubelet_fails("each probe waits for its next period", || {
        within(seconds(20), "a startup probe", || {
            !requests(&pod, "/check/up").is_empty()
        });
        pod.http("/on/up");
        within(seconds(20), "a readiness probe", || {
            !requests(&pod, "/check/ready").is_empty()
        });
        pod.http("/on/ready");
        pod.within(seconds(20), "ready", |pod| pod.is("Ready"));
    });
}

#[test]
fn early_retries_do_not_shorten_a_containers_time() {
    let test = Test::new();
    let (delay, threshold, period) = (2, 3, 3);
    let probe = json!({"tcpSocket": {"port": 1}, "initialDelaySeconds": delay, "failureThreshold": threshold, "periodSeconds": period});
    let pods = ["startup", "liveness"].map(|kind| {
        test.pod(
            kind,
            json!({"containers": [{format!("{kind}Probe"): probe}]}),
        )
    });
    // Upstream's first probe falls anywhere in the first period, so only we can promise all of it.
    let periods = if lab::kubelet() == Daemon::Ours {
        threshold
    } else {
        threshold - 1
    };
    for pod in pods {
        let again = pod.seen("a restart", |pod| pod.restarts("main") == 1);
        let lived = run_seconds(&again.container("main")["lastState"]["terminated"]);
        assert!(
            lived >= delay + periods * period,
            "{} lived for {lived} s",
            pod.name
        );
        pod.until_event("Killing", &format!("failed {} probe", pod.name));
    }
}

#[test]
fn a_pod_starts_as_soon_as_the_object_that_it_waits_for_appears() {
    let test = Test::new();
    let pod = test.pod(
        "waiter",
        "
        initContainers:
          - {name: first, sh: 'true', envFrom: [{configMapRef: {name: first}}]}
          - {name: second, sh: 'true', envFrom: [{secretRef: {name: second}}]}
          - {name: third, sh: 'true', envFrom: [{configMapRef: {name: third}}]}
        containers: [{envFrom: [{secretRef: {name: main}}]}]
        ",
    );
    let mut waited = Duration::ZERO;
    for (name, kind) in [
        ("first", "ConfigMap"),
        ("second", "Secret"),
        ("third", "ConfigMap"),
        ("main", "Secret"),
    ] {
        pod.until(&format!("{name} to wait"), |pod| {
            pod.waiting(name) == "CreateContainerConfigError"
        });
        test.apply(json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}}));
        let appeared = Instant::now();
        pod.until(&format!("{name} to start"), |pod| {
            !pod.container_id(name).is_empty()
        });
        waited += appeared.elapsed();
    }
    upstream_kubelet_fails("it tries again every ten to fifteen seconds", || {
        assert!(waited < seconds(20), "{waited:?}")
    });
}
