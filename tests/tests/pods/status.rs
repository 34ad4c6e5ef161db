//! `PodStatus` and events.

use blackbox::*;

use crate::support::{LifecycleRecorder, requests, run_once_pod};

#[test]
fn a_running_pod_reports_its_conditions_addresses_and_containers() {
    let test = Test::new();
    let pod = test.pod("plain", "");
    let ready = pod.until_ready();
    let status = &ready["status"];
    let node = pod.node();
    for kind in [
        "PodScheduled",
        "PodReadyToStartContainers",
        "Initialized",
        "ContainersReady",
        "Ready",
    ] {
        assert!(ready.is(kind), "{kind}");
        assert!(
            ready.condition(kind)["lastTransitionTime"].time()
                >= ready["metadata"]["creationTimestamp"].time()
        );
        assert_eq!(ready.condition(kind)["observedGeneration"], 1, "{kind}");
    }
    assert_eq!(
        (ready.phase(), &status["observedGeneration"]),
        ("Running", &json!(1))
    );

    let families = if lab::dual_stack() { 2 } else { 1 };
    assert_eq!(status["hostIP"], json!(node.ip()));
    assert_eq!(
        status["hostIPs"].items(),
        &[json!({"ip": node.ip()}), json!({"ip": node.ip6()})][..families]
    );
    assert_eq!(
        (status["podIPs"].items().len(), &status["podIPs"][0]["ip"]),
        (families, &status["podIP"])
    );
    let interfaces = pod.sh("ip addr");
    assert!(
        status["podIPs"]
            .items()
            .iter()
            .all(|entry| interfaces.contains(&format!(" {}/", entry["ip"].text())))
    );

    let main = ready.container("main");
    assert!(
        main["image"]
            .text()
            .starts_with("docker.io/library/busybox:")
    );
    assert!(
        main["imageID"]
            .text()
            .starts_with("docker.io/library/busybox@sha256:")
    );
    assert_eq!(
        (&main["ready"], &main["started"], &main["restartCount"]),
        (&json!(true), &json!(true), &json!(0))
    );
    assert!(main["state"]["running"]["startedAt"].time() >= status["startTime"].time());
    assert_eq!(main["volumeMounts"][0]["readOnly"], true);

    for (reason, text) in [
        ("Pulled", "busybox"),
        ("Created", "main"),
        ("Started", "main"),
    ] {
        let event = pod.until_event(reason, text);
        assert_eq!(
            (event["type"].text(), &event["source"]),
            ("Normal", &json!({"component": "kubelet", "host": "node1"}))
        );
        assert_eq!(
            event["involvedObject"]["fieldPath"],
            "spec.containers{main}"
        );
    }
}

#[test]
fn transition_times_move_only_with_their_condition() {
    let test = Test::new();
    let spec = "containers: [{image: server, args: [ready], readinessProbe: {httpGet: {port: 8080, path: /check/ready}, periodSeconds: 1, timeoutSeconds: 20}}]";
    let pod = test.pod("changing", spec);
    let before = pod.until_ready();
    pod.http("/off/ready");
    let after = pod.until("unready", |pod| !pod.is("Ready"));
    let since = |pod: &Value, kind: &str| pod.condition(kind)["lastTransitionTime"].time();
    assert!(since(&after, "Ready") > since(&before, "Ready"));
    assert_eq!(after.condition("Ready")["reason"], "ContainersNotReady");
    assert_eq!(since(&after, "Initialized"), since(&before, "Initialized"));
    assert_eq!(after["status"]["startTime"], before["status"]["startTime"]);
}

#[test]
fn a_readiness_gate_holds_readiness_and_its_condition_is_left_alone() {
    let test = Test::new();
    let pod = test.pod("gated", "readinessGates: [{conditionType: lab/gate}]");
    let held = pod.until("its containers to be ready", |pod| {
        pod.is("ContainersReady")
    });
    assert_eq!(held.condition("Ready")["reason"], "ReadinessGatesNotReady");
    for open in [true, false] {
        let gate = json!({"type": "lab/gate", "status": if open { "True" } else { "False" }, "message": "mine"});
        test.patch(
            "Pod",
            "gated/status",
            json!({"status": {"conditions": [gate, {"type": "lab/other", "status": "Unknown"}]}}),
        );
        let now = pod.until("readiness to follow", |pod| pod.is("Ready") == open);
        assert_eq!(
            (
                now.condition("lab/gate")["message"].text(),
                now.condition("lab/other")["status"].text()
            ),
            ("mine", "Unknown")
        );
    }
}

#[test]
fn the_address_is_published_before_any_container_starts() {
    let test = Test::new();
    // Each container fails right after its sandbox is up, so even a brief delay in reporting would merge the two
    // statuses.
    let spec = "containers: [{image: 'absent:1', imagePullPolicy: Never}]";
    let spec = storage::with_volume("configMap: {name: gate}", spec);
    let pods = ["a", "b", "c", "d"].map(|name| test.pod(name, &spec));
    // The missing volume holds the sandboxes back until the earlier statuses have been sent.
    for pod in &pods {
        pod.until("a status", |pod| {
            pod.waiting_reason("main") == "ContainerCreating"
        });
        pod.until_event("FailedMount", "gate");
    }
    test.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: gate}}");

    let addressed = pods
        .each_ref()
        .map(|pod| pod.until_seen("an address", |pod| pod["status"]["podIP"].is_string()));
    upstream_kubelet_fails("it reports a sandbox together with its containers", || {
        // The kubelet sends only its latest status, so a busy machine may skip this one. One pod of the four is enough.
        let came_alone = |pod: &Value| {
            pod.waiting_reason("main") == "ContainerCreating" && pod.is("PodReadyToStartContainers")
        };
        assert_that(addressed.iter().any(came_alone), &addressed[0]["status"]);
    });
    for pod in &pods {
        pod.until_seen("its failure", |pod| {
            pod.waiting_reason("main") == "ErrImageNeverPull"
        });
    }
}

#[test]
fn the_address_is_published_while_a_post_start_hook_runs() {
    let test = Test::new();
    let notes = LifecycleRecorder::new(&test);
    let pod = notes.pod(
        "hung",
        "containers: [{lifecycle: {postStart: {exec: {command: [sh, -c, note hook; gate go]}}}}]",
    );
    notes.until(&["hook"]);
    upstream_kubelet_fails("it reports nothing until the hook returns", || {
        let early = pod.until("an address", |pod| pod["status"]["podIP"].is_string());
        assert!(early.is("PodReadyToStartContainers") && !early.is("Ready"));
    });
    notes.open_gate("go");
    pod.until_ready();
}

#[test]
fn the_phase_never_goes_backwards_and_ends_only_when_nothing_runs() {
    let test = Test::new();
    let notes = LifecycleRecorder::new(&test);
    let spec = "
        restartPolicy: OnFailure
        initContainers: [{name: sidecar, restartPolicy: Always, sh: 'trap \"sleep 2; exit\" TERM; sleep 9999 & wait'}]
        containers: [{sh: note run; sleep 1; test $(wc -l </usr/local/bin/notes) = 2}]
        ";
    let pod = notes.pod("retried", spec);
    let done = pod.until_phase("Succeeded");
    assert!(done.terminated("sidecar").is_object());
    assert_eq!(
        (done.is("Ready"), done.condition("Ready")["reason"].text()),
        (false, "PodCompleted")
    );
    pod.until("its sandbox to stop", |pod| {
        !pod.is("PodReadyToStartContainers")
    });
    let mut phases: Vec<_> = pod
        .history()
        .iter()
        .map(|pod| pod.phase().to_owned())
        .collect();
    phases.dedup();
    assert_eq!(phases, ["Pending", "Running", "Succeeded"]);
}

#[test]
fn a_container_over_its_memory_limit_is_oom_killed() {
    let test = Test::new();
    let failed = run_once_pod(&test, "greedy", eviction::OOM_POD_SPEC).until_phase("Failed");
    assert_eq!(
        (
            failed.terminated("main")["reason"].text(),
            &failed.terminated("main")["exitCode"]
        ),
        ("OOMKilled", &json!(137))
    );
}

#[test]
fn termination_messages_come_from_the_file_or_else_the_log() {
    let test = Test::new();
    let spec = "
        containers:
          - {name: usual, sh: printf bye >/dev/termination-log}
          - {name: moved, sh: printf moved >/tmp/why, terminationMessagePath: /tmp/why, securityContext: {runAsUser: 1000}}
          - {name: silent, sh: echo logged; exit 1}
          - {name: fallback, sh: seq 100; exit 1, terminationMessagePolicy: FallbackToLogsOnError}
          - {name: succeeded, sh: echo logged, terminationMessagePolicy: FallbackToLogsOnError}
          - {name: both, sh: echo logged; printf file >/dev/termination-log; exit 1, terminationMessagePolicy: FallbackToLogsOnError}
        ";
    let pod = run_once_pod(&test, "talkers", spec);
    let long = run_once_pod(
        &test,
        "long",
        "containers: [{sh: seq 9999 >/dev/termination-log}]",
    );
    let failed = pod.until_phase("Failed");
    let last_lines: String = (21..=100).map(|number| format!("{number}\n")).collect();
    let expected = [
        ("usual", "bye"),
        ("moved", "moved"),
        ("silent", ""),
        ("fallback", &last_lines),
        ("succeeded", ""),
        ("both", "file"),
    ];
    for (name, message) in expected {
        assert_eq!(failed.terminated(name)["message"].text(), message, "{name}");
    }
    let cut = long.until_phase("Succeeded").terminated("main")["message"]
        .text()
        .to_owned();
    assert!(
        cut.len() == 4096 && cut.ends_with("9999\n"),
        "{} bytes",
        cut.len()
    );
}

#[test]
fn repeated_events_are_counted_and_then_limited() {
    let test = Test::new();
    let server = test.pod("server", "containers: [{image: server}]");
    server.http("/");
    let probe = json!({"httpGet": {"host": server.ip(), "port": 8080, "path": "/status/500"}, "periodSeconds": 1, "timeoutSeconds": 20});
    let containers = ["a", "b", "c"].map(|name| json!({"name": name, "readinessProbe": probe}));
    let pod = test.pod("noisy", json!({"containers": containers}));
    let warnings = || {
        pod.events()
            .into_iter()
            .filter(|event| event["reason"] == "Unhealthy")
            .collect::<Vec<_>>()
    };
    eventually("an event that counts", || {
        warnings()
            .iter()
            .any(|event| event["count"].as_u64() > Some(1))
    });
    eventually("fifty failures", || {
        requests(&server, "/status/500").len() >= 50
    });
    let warnings = warnings();
    assert!(warnings.len() <= 3, "{warnings:?}");
    let told: u64 = warnings
        .iter()
        .filter_map(|event| event["count"].as_u64())
        .sum();
    assert!((2..=25).contains(&told), "{told} failures were reported");
}
