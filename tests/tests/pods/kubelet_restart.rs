//! A restart of the daemon, a crash, and a switch between the two kubelets.

use blackbox::*;

use crate::support::{LifecycleRecorder, requests, run_once_pod, running_containers};

/// Edits each pod and waits until the kubelet reports the new generation, which shows that it has synced the pod.
fn force_pod_sync(pods: &[&Pod]) {
    for pod in pods {
        let deadline = pod.get()["spec"]["activeDeadlineSeconds"]
            .as_u64()
            .unwrap_or(99999)
            - 1;
        let generation =
            pod.patch(&format!("spec: {{activeDeadlineSeconds: {deadline}}}"))["metadata"]["generation"].take();
        pod.until("the edit to be seen", |pod| {
            pod["status"]["observedGeneration"] == generation || pod.phase() != "Running"
        });
    }
}

/// The pod's versions from `before` on.
fn versions_since(pod: &Pod, before: &Value) -> Vec<Value> {
    pod.history()
        .into_iter()
        .skip_while(|version| version != before)
        .collect()
}

#[test]
fn no_container_restarts_through_a_restart_a_crash_and_a_switch_both_ways() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let notes = LifecycleRecorder::on(&test, &node);
    let full = notes.pod(
        "full",
        "
        initContainers: [{name: init, sh: note init}, {name: sidecar, restartPolicy: Always}]
        containers:
          - idle: note main; test $(wc -l </usr/local/bin/notes) = 3 || exit
            resources: {requests: {cpu: 10m, memory: 20Mi}, limits: {cpu: 500m, memory: 64Mi}}
            ports: [{containerPort: 80, hostPort: 8000}]
        ",
    );
    let host = test.pod("host", node.spec("hostNetwork: true"));
    let done = run_once_pod(&test, "done", node.spec("containers: [{sh: 'true'}]"));
    let static_pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "static", "namespace": test.namespace},
        "spec": {"containers": [{"name": "main", "image": BUSYBOX_IMAGE, "command": ["sh", "-c", IDLE_SCRIPT]}]}});
    let before = full.until("its second run", |pod| {
        pod.restarts("main") == 1 && pod.is("Ready")
    });
    host.until_ready();
    let finished = done.until_phase("Succeeded");
    let api_pod_containers = running_containers(&node, &test.namespace);
    node.write(
        "/etc/kubernetes/manifests/static.json",
        static_pod.to_string(),
    );
    test.pod_named(&format!("static-{}", node.name))
        .until_ready();
    let all = running_containers(&node, &test.namespace);

    let check = |step: &str, expected: &[String]| {
        force_pod_sync(&[&full, &host]);
        holds_for(seconds(3), step, || {
            let running = running_containers(&node, &test.namespace);
            expected.iter().all(|id| running.contains(id))
        });
        let now = full.until_ready();
        assert_eq!(
            (now.restarts("main"), &now["status"]["podIPs"]),
            (1, &before["status"]["podIPs"]),
            "{step}"
        );
        assert_eq!(
            now["status"]["startTime"], before["status"]["startTime"],
            "{step}"
        );
        assert_eq!(
            done.get().terminated("main"),
            finished.terminated("main"),
            "{step}"
        );
        assert_eq!(notes.read(), ["init", "main", "main"], "{step}");
    };
    node.sh("systemctl restart kubelet");
    check("after a restart", &all);
    node.sh("systemctl kill --kill-whom main --signal KILL kubelet");
    check("after a crash", &all);
    // Upstream derives a static pod's UID in a way that only Go can, so it replaces one that we started.
    for kubelet in [lab::kubelet().other(), lab::kubelet()] {
        node.switch_kubelet(kubelet);
        check(
            &format!("after a switch to {kubelet:?}"),
            if lab::kubelet() == Daemon::Upstream {
                &all
            } else {
                &api_pod_containers
            },
        );
    }
}

#[test]
fn what_happened_while_the_daemon_was_down_is_caught_up() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let [exited, deleted, forced] =
        ["exited", "deleted", "forced"].map(|name| test.pod(name, node.spec("")));
    for pod in [&exited, &deleted, &forced] {
        pod.until_ready();
    }
    let directory = format!("/var/lib/kubelet/pods/{}", forced.get().uid());
    node.sh("systemctl stop kubelet");
    exited.try_sh("main", "kill 1");
    deleted.delete();
    forced.delete_with_grace(0);
    node.sh("systemctl start kubelet");

    let restarted = exited.until("a restart", |pod| {
        pod.restarts("main") == 1 && pod.is("Ready")
    });
    deleted.until_gone();
    eventually("the orphan to go", || {
        running_containers(&node, &test.namespace) == [restarted.container_id("main")]
            && !node.exists(&directory)
    });
}

#[test]
fn a_restart_changes_neither_readiness_nor_startup_nor_admission() {
    let test = Test::new();
    let node = Throwaway::ready("");
    node.patch("metadata: {labels: {lab/pool: blue}}");
    let probed = |name: &str, kind: &str, switches: &[&str]| {
        let probe = json!({"httpGet": {"port": 8080, "path": "/check/good"}, "periodSeconds": 1, "timeoutSeconds": 20,
            "failureThreshold": 60, "successThreshold": if kind == "readinessProbe" { 3 } else { 1 }});
        test.pod(
            name,
            node.spec(json!({"containers": [{"image": "server", "args": switches, kind: probe}]})),
        )
    };
    let ready = probed("ready", "readinessProbe", &["good"]);
    let unready = probed("unready", "readinessProbe", &[]);
    let started = probed("started", "startupProbe", &["good"]);
    unready.until_event("Unhealthy", "");
    let selective = test.pod("selective", node.spec("nodeSelector: {lab/pool: blue}"));
    let before = [&ready, &started, &selective].map(Pod::until_ready);
    started.http("/off/good");
    node.patch("metadata: {labels: {lab/pool: null}}");

    node.sh("systemctl restart kubelet");
    force_pod_sync(&[&ready, &unready, &started, &selective]);
    let probes = requests(&ready, "/check/good").len();
    eventually("a few rounds of probes", || {
        requests(&ready, "/check/good").len() > probes + 6
    });
    let unchanged = |pod: &Pod, before: &Value| {
        for version in versions_since(pod, before) {
            assert_eq!(
                version["status"]["containerStatuses"],
                before["status"]["containerStatuses"]
            );
            assert_eq!(
                (
                    version.phase(),
                    version.condition("Ready")["lastTransitionTime"].text()
                ),
                (
                    "Running",
                    before.condition("Ready")["lastTransitionTime"].text()
                )
            );
        }
    };
    upstream_kubelet_fails("it forgets the results of probes", || {
        unchanged(&ready, &before[0]);
        unchanged(&started, &before[1]);
        assert!(!unready.history().iter().any(|pod| pod.is("Ready")));
    });
    upstream_kubelet_fails("it admits running pods again", || {
        unchanged(&selective, &before[2])
    });
}
