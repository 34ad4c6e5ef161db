//! Init containers with `restartPolicy: Always`.

use blackbox::*;

use crate::support::{LifecycleRecorder, until_final_status};

#[test]
fn each_sidecar_starts_after_the_one_before_it_has_started() {
    let test = Test::new();
    let notes = LifecycleRecorder::new(&test);
    let pod = notes.pod(
        "ordered",
        "
        initContainers:
          - name: first
            restartPolicy: Always
            idle: note first; gate go; note first-is-up; touch /tmp/up
            startupProbe: {exec: {command: [cat, /tmp/up]}, periodSeconds: 1, timeoutSeconds: 20, failureThreshold: 600}
          - {name: init, sh: note init}
          - {name: second, restartPolicy: Always}
        containers: [{idle: note main}]
        ",
    );
    let early = pod.until("the first to run", |pod| pod.is_running("first"));
    assert_eq!(
        (early.phase(), &early.container("first")["started"]),
        ("Pending", &json!(false))
    );
    pod.until_event("Unhealthy", "Startup probe failed");
    notes.open_gate("go");
    let ready = pod.until_ready();
    notes.until(&["first", "first-is-up", "init", "main"]);
    assert!(ready.is_running("first") && ready.is_running("second") && ready.is("Initialized"));
}

#[test]
fn a_sidecar_is_probed_and_restarted_even_in_a_pod_that_never_restarts() {
    let test = Test::new();
    let pod = test.pod(
        "probed",
        "
        restartPolicy: Never
        initContainers:
          - name: sidecar
            restartPolicy: Always
            image: server
            args: [ready, live]
            startupProbe: {httpGet: {port: 8080}, periodSeconds: 1, timeoutSeconds: 20, failureThreshold: 600}
            readinessProbe: {httpGet: {port: 8080, path: /check/ready}, periodSeconds: 1, timeoutSeconds: 20}
            livenessProbe: {httpGet: {port: 8080, path: /check/live}, periodSeconds: 1, timeoutSeconds: 20, failureThreshold: 5}
        ",
    );
    pod.until_ready();
    pod.http("/off/ready");
    assert_eq!(
        pod.until("unready", |pod| !pod.is("Ready"))
            .container("main")["ready"],
        true
    );
    pod.http("/off/live");
    let restarted = pod.until("a restart", |pod| {
        pod.restarts("sidecar") == 1 && pod.is("Ready")
    });
    assert_eq!(restarted.restarts("main"), 0);
}

/// Containers that must stop earlier take longer to stop, so stopping all at once would record the reverse order.
const SIDECARS: &str = r#"
    initContainers:
      - {name: first, restartPolicy: Always, sh: 'trap "note first; exit" TERM; touch /tmp/up; sleep 9999 & wait',
         startupProbe: &up {exec: {command: [cat, /tmp/up]}, periodSeconds: 1, timeoutSeconds: 20, failureThreshold: 60}}
      - {name: second, restartPolicy: Always, sh: 'trap "sleep 1; note second; exit" TERM; touch /tmp/up; sleep 9999 & wait',
         startupProbe: *up}
"#;

#[test]
fn sidecars_stop_last_and_in_reverse() {
    let test = Test::new();
    let notes = LifecycleRecorder::new(&test);
    let main = r#"    containers: [{sh: 'trap "sleep 2; note main; exit" TERM; note up; sleep 9999 & wait'}]"#;
    let pod = notes.pod("stopping", format!("{SIDECARS}{main}"));
    notes.until(&["up"]);
    pod.delete();
    until_final_status(&pod);
    assert_eq!(notes.read(), ["up", "main", "second", "first"]);
}

#[test]
fn sidecars_do_not_keep_a_job_from_finishing() {
    let test = Test::new();
    let notes = LifecycleRecorder::new(&test);
    let pod = notes.pod(
        "job",
        format!("{SIDECARS}    restartPolicy: Never\n    containers: [{{sh: note main}}]"),
    );
    let done = pod.until_phase("Succeeded");
    assert!(done.terminated("first").is_object() && done.terminated("second").is_object());
    assert_eq!(notes.read(), ["main", "second", "first"]);
}

#[test]
fn a_sidecars_host_port_answers() {
    let test = Test::new();
    let sidecar = "{name: front, image: server, restartPolicy: Always, ports: [{containerPort: 8080, hostPort: 18431}]}";
    let pod = test.pod("web", format!("initContainers: [{sidecar}]"));
    pod.http("/");
    let address = (pod.node().ip(), 18431).into();
    upstream_kubelet_fails("it reserves the port, and does not map it", || {
        eventually("an answer", || http_get(address, "/").is_ok());
    });
}
