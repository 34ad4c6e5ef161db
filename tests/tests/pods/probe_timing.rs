//! Probes run, and waiting containers start, as soon as they can and not at the next periodic tick.

use blackbox::*;

use crate::support::{requests, run_duration_seconds};

#[test]
fn the_first_probe_runs_when_the_initial_delay_ends() {
    let test = Test::new();
    let spec = "containers: [{image: server, readinessProbe: {httpGet: {port: 8080, path: '/?ready'}, initialDelaySeconds: 8, periodSeconds: 600, timeoutSeconds: 20}}]";
    let pod = test.pod("delayed", spec);
    pod.until("running", |pod| pod.is_running("main"));
    upstream_kubelet_fails("it probes only at multiples of the period", || {
        let ready = pod.until_ready();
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
            startupProbe: {httpGet: {port: 8080, path: /check/up}, periodSeconds: 600, timeoutSeconds: 20}
            readinessProbe: {httpGet: {port: 8080, path: /check/ready}, periodSeconds: 600, timeoutSeconds: 20}
        ",
    );
    pod.http("/");
    upstream_kubelet_fails("each probe waits for its next period", || {
        eventually("a startup probe", || {
            !requests(&pod, "/check/up").is_empty()
        });
        pod.http("/on/up");
        eventually("a readiness probe", || {
            !requests(&pod, "/check/ready").is_empty()
        });
        pod.http("/on/ready");
        pod.until_ready();
    });
}

#[test]
fn early_retries_do_not_count_towards_the_failure_threshold() {
    let test = Test::new();
    let delay = 2;
    let threshold = 3;
    let period = 3;
    let probe = json!({"tcpSocket": {"port": 1}, "initialDelaySeconds": delay, "failureThreshold": threshold, "periodSeconds": period});
    let pods = ["startup", "liveness"].map(|kind| {
        test.pod(
            kind,
            json!({"containers": [{format!("{kind}Probe"): probe}]}),
        )
    });
    // Upstream's first probe comes at a random time in the first period, so it may kill the container up to a period
    // earlier.
    let periods = if lab::kubelet() == Daemon::Ours {
        threshold
    } else {
        threshold - 1
    };
    for pod in pods {
        let again = pod.until_seen("a restart", |pod| pod.restarts("main") > 0);
        let lived = run_duration_seconds(&again.container("main")["lastState"]["terminated"]);
        assert!(
            lived >= delay + periods * period,
            "{} lived for {lived} s",
            pod.name
        );
        pod.until_event("Killing", &format!("failed {} probe", pod.name));
    }
}

#[test]
fn a_container_starts_once_the_object_that_it_waits_for_appears() {
    let test = Test::new();
    let pod = test.pod(
        "waiter",
        "
        initContainers: [{name: init, sh: 'true', envFrom: [{configMapRef: {name: init}}]}]
        containers: [{envFrom: [{secretRef: {name: main}}]}]
        ",
    );
    for (name, kind) in [("init", "ConfigMap"), ("main", "Secret")] {
        pod.until(&format!("{name} to wait"), |pod| {
            pod.waiting_reason(name) == "CreateContainerConfigError"
        });
        test.apply(json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}}));
        pod.until(&format!("{name} to start"), |pod| pod.was_created(name));
    }
    pod.until_ready();
}
