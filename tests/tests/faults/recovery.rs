//! Recovery from single faults: truncated files, a deleted Node, exhausted pod IPs and a panic.

use std::path::Path;

use blackbox::*;

#[test]
fn truncated_checkpoints_restart_no_pod() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    let pod = test.pod(
        "survivor",
        node.spec("containers: [{resources: {requests: {cpu: 10m}}}]"),
    );
    let before = pod.until_ready();
    node.sh("systemctl stop kubelet; cd /var/lib/kubelet
        truncate --no-create --size 20 allocated_pods_state actuated_pods_state; systemctl start kubelet");
    test.pod("later", node.spec("")).until_ready();
    assert_eq!(
        test.kubectl(&["exec", "survivor", "--", "echo", "alive"])
            .ok(),
        "alive"
    );
    assert_eq!(pod.get().container("main"), before.container("main"));
}

#[test]
fn a_deleted_node_comes_back_at_a_restart() {
    let test = Test::new();
    let node = Throwaway::ready("");
    api::delete("Node", "", &node.name, None);
    node.sh("systemctl restart kubelet");
    node.until_ready();
    test.pod("later", node.spec("")).until_ready();
}

#[test]
fn truncated_certificates_are_logged_and_restart_no_pod() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    let pod = test.pod("survivor", node.spec(""));
    let before = pod.until_ready();
    for (number, name) in ["kubelet-client-current.pem", "kubelet.crt"]
        .into_iter()
        .enumerate()
    {
        let file = format!("/var/lib/kubelet/pki/{name}");
        let complaints = || node.journal("kubelet").matches(name).count();
        node.sh(&format!(
            "cp {file} /root/whole; truncate --size 200 {file}"
        ));
        test.pod(&format!("meanwhile-{number}"), node.spec(""))
            .until_ready();
        node.sh("systemctl stop kubelet");
        let so_far = complaints();
        node.try_sh("systemctl start kubelet");
        eventually("the file to be named", || complaints() > so_far);
        node.sh(&format!("cat /root/whole >{file}"));
        test.pod(&format!("after-{number}"), node.spec(""))
            .until_ready();
    }
    assert_eq!(pod.get().container("main"), before.container("main"));
}

#[test]
fn a_pod_waits_for_an_address_and_gets_one_that_is_freed() {
    let test = Test::new();
    let node = Throwaway::boot();
    node.sh(r#"sed -i 's|.0/24"|.0/30"|' /etc/cni/net.d/10-lab.conflist"#);
    node.join("");
    let first = test.pod("first", node.spec(""));
    let only_address = first.ip();
    let second = test.pod("second", node.spec(""));
    second.until_event("FailedCreatePodSandBox", "no IP addresses available");
    first.delete();
    assert_eq!(second.ip(), only_address);
    assert_eq!(node.sh("ls /run/netns | wc -l"), "1");
}

#[test]
fn a_panic_in_a_pods_task_is_logged_and_counted_and_restarts_nothing() {
    let test = Test::new();
    let node = Throwaway::with_debug_build("");
    let probed = "containers: [{image: server, readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1, timeoutSeconds: 20}}]";
    let pod = test.pod("unlucky", node.spec(probed));
    let before = pod.until_ready();
    let panics = || metric_sum(&node.metrics(), "kubelet_rs_pod_task_panics_total");
    assert_eq!(panics(), 0.0);

    pod.patch("metadata: {annotations: {debug.kubelet-rs/panic: now}}");
    eventually("a second panic", || panics() >= 2.0);
    eventually("a log line", || {
        node.journal("kubelet")
            .lines()
            .any(|line| line.contains("panicked") && line.contains(before.uid()))
    });
    test.pod("bystander", node.spec("")).until_ready();
    pod.patch("metadata: {annotations: {debug.kubelet-rs/panic: null}}");
    holds_for(seconds(3), "the same run, and ready", || {
        pod.get().container("main") == before.container("main")
    });

    pod.delete();
    pod.until_gone();
    node.until_pods_cleaned_up(&[before.uid()]);
}

/// A test may end just while runc has frozen a container that it is starting.
#[test]
fn the_lab_removes_a_node_that_has_a_frozen_process() {
    let node = Throwaway::boot();
    node.sh("cd /sys/fs/cgroup; [ ! -d freezer ] || cd freezer; mkdir cold
        systemd-run --unit cold --service-type exec sleep 600; systemctl show -P MainPID cold >cold/cgroup.procs
        if [ -e cold/freezer.state ]; then echo FROZEN >cold/freezer.state; else echo 1 >cold/cgroup.freeze; fi");
    let list = format!("{}/{}/cgroups", lab::env_value("STATE"), node.name);
    let cgroups = std::fs::read_to_string(list).unwrap();
    let left = || cgroups.lines().filter(|path| Path::new(path).exists());
    assert_ne!(left().count(), 0);
    drop(node);
    assert_eq!(left().count(), 0);
}
