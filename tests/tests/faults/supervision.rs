//! No task of either daemon can end or stall unseen.

use std::collections::BTreeSet;

use blackbox::csi_driver::CsiDriver;
use blackbox::storage::{create_bound_claim, local_volume_spec, with_volume};
use blackbox::*;

/// The kubelet's tasks on a node with a claim, a CSI driver, a device plugin, and the settings of the test below.
const KUBELET_TASKS: &str = "checkpoints client-authorities client-certificate console csi-node device-registration
    disk-eviction dra-slices events file-watch healthz-server https-server image-gc image-list iptables-chains lease log-rotation
    memory-eviction mirror-pods node-addresses node-status node-watch object-watch oom-kills pid-eviction plugin-watch pod-resources pod-status
    pod-watch qos-cgroups read-only-server runtime-events runtime-listing runtime-status service-watch serving-addresses
    serving-certificate shutdown static-pods storage-limits syncloop volume
    device-plugin persistent-volume plugin-registration";
const PROXY_TASKS: &str =
    "conntrack console firewall health-check-node-port reconciler socket-maps watches";

/// Restarts the daemon with `DEBUG_TASK_FAULT` set to `fault`, which may be empty, and with these unit settings.
fn restart_with_fault(node: &Node, unit: &str, fault: &str, settings: &str) {
    node.write(
        &format!("/run/systemd/system/{unit}.service.d/fault.conf"),
        format!(
            "[Service]\nEnvironment=DEBUG_TASK_FAULT={fault}\nWatchdogSignal=SIGKILL\n{settings}\n"
        ),
    );
    node.sh(&format!(
        "systemctl daemon-reload; systemctl restart --no-block {unit}"
    ));
}

fn status_of(node: &Node, url: &str) -> String {
    node.try_sh(&format!(
        "curl -s -m 20 -o /dev/null -w '%{{http_code}}' {url}"
    ))
    .stdout
}

fn assert_each_panic_ends_the_daemon(node: &Node, unit: &str, metrics_port: u16, tasks: &str) {
    let tasks: BTreeSet<_> = tasks.split_whitespace().collect();
    eventually("just these tasks to run", || {
        let page = node
            .try_sh(&format!("curl -s 127.0.0.1:{metrics_port}/metrics"))
            .stdout;
        let counts = page.lines().filter_map(|line| {
            line.strip_prefix("daemon_tasks{task=\"")?
                .split_once("\"} ")
        });
        let running: BTreeSet<_> = counts
            .filter(|(_, count)| *count != "0")
            .map(|(task, _)| task)
            .collect();
        println!("differences: {:?}", running.symmetric_difference(&tasks));
        running == tasks
    });
    let panic_exits = |task: &str| {
        node.journal(unit)
            .matches(&format!("-rs: the task {task} has panicked"))
            .count()
    };
    for task in &tasks {
        restart_with_fault(node, unit, &format!("panic:{task}"), "");
        eventually(&format!("an exit over {task}"), || panic_exits(task) >= 1);
    }
    eventually("systemd to start it again", || {
        panic_exits(tasks.last().expect("a task")) >= 2
    });
    restart_with_fault(node, unit, "", "");
}

#[test]
fn a_panic_in_any_task_restarts_the_kubelet_and_no_pod() {
    let config = "{readOnlyPort: 10255, serverTLSBootstrap: true, imageMaximumGCAge: 1h,
        shutdownGracePeriodByPodPriority: [{priority: 0, shutdownGracePeriodSeconds: 1}]}";
    let test = Test::new();
    let node = Throwaway::with_debug_build(config);
    CsiDriver::deploy(&test, &node, "", &[]);
    device_plugin::deploy(&test, &node);
    node.sh("mkdir /srv/data");
    let volume = create_bound_claim(&test, "data", local_volume_spec(&node.name, "/srv/data"));
    let pod = test.pod("steady", node.spec(with_volume(volume, "")));
    let before = pod.until_ready();
    assert_each_panic_ends_the_daemon(&node, "kubelet", 10255, KUBELET_TASKS);
    test.pod("later", node.spec("")).until_ready();
    assert_eq!(pod.get().container("main"), before.container("main"));
}

#[test]
fn a_kubelet_with_a_stalled_task_is_not_ready_not_healthy_and_restarted() {
    let node = Throwaway::with_debug_build("");
    let health = |path| status_of(&node, &format!("127.0.0.1:10248/healthz{path}"));
    assert_eq!(
        ["", "/syncloop", "/lease", "/nothing"].map(health),
        ["200", "200", "200", "404"]
    );
    restart_with_fault(&node, "kubelet", "stall:syncloop", "WatchdogSec=1h");
    node.until("the cause", |node| {
        !node.is("Ready")
            && node.condition("Ready")["message"]
                .text()
                .contains("stalled in syncloop")
    });
    let paths = ["", "/syncloop", "/lease", "?exclude=syncloop"];
    assert_eq!(paths.map(health), ["500", "500", "200", "200"]);
    restart_with_fault(&node, "kubelet", "stall:syncloop", "WatchdogSec=2");
    eventually("the watchdog", || {
        node.journal("kubelet").contains("Watchdog timeout")
    });
    restart_with_fault(&node, "kubelet", "", "");
    node.until_ready();
}

#[test]
fn a_proxy_whose_task_panics_or_stalls_is_restarted() {
    let test = Test::new();
    let node = Throwaway::with_debug_build("");
    test.apply(
        "{apiVersion: v1, kind: Service, metadata: {name: checked},
          spec: {type: LoadBalancer, externalTrafficPolicy: Local, ports: [{port: 80}]}}",
    );
    let mut start = lab::command();
    start.args(["proxy", &node.name, "ours", "ebpf"]);
    run(start.env("LAB_PROFILE", "debug"), b"").ok();
    assert_each_panic_ends_the_daemon(&node, "kube-proxy", 10249, PROXY_TASKS);
    let liveness = || status_of(&node, "127.0.0.1:10256/livez");
    eventually("a live proxy", || liveness() == "200");
    restart_with_fault(&node, "kube-proxy", "stall:conntrack", "");
    eventually("the stall to show", || liveness() == "503");
    restart_with_fault(
        &node,
        "kube-proxy",
        "stall:conntrack",
        "Type=notify\nWatchdogSec=2",
    );
    eventually("the watchdog", || {
        node.journal("kube-proxy").contains("Watchdog timeout")
    });
}

#[test]
fn the_first_answer_of_healthz_waits_for_the_start_but_not_for_long() {
    let _test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    // The time is taken on the node from before the start, so a busy machine can only lengthen it.
    let waited = node.sh(
        "systemctl stop kubelet containerd; began=$(date +%s); systemctl start --job-mode=ignore-dependencies kubelet
        until curl -fso /dev/null 127.0.0.1:10248/healthz; do sleep 0.1; done; echo $(($(date +%s) - began))",
    );
    assert!(waited.parse::<u32>().unwrap() >= 5, "{waited}");
}
