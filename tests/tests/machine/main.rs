//! What needs a kernel of the node's own. `make test-vm` runs it, and CI does not.
//!
//! A machine is emulated and takes minutes to boot, so several checks share each, in turn.

mod ipvs;
mod kernel;
mod volumes;

use blackbox::*;

#[test]
fn eviction_and_socket_balancing_work_on_cgroup_v2() {
    let node = Throwaway::boot_vm();
    assert_eq!(node.sh("stat -fc %T /sys/fs/cgroup"), "cgroup2fs");
    eviction::join_with_small_limits(&node);
    a_service_is_balanced_with_no_nat(&node);
    a_pod_is_resized_in_place(&node);
    eviction::check_pod_pids_limit(&node);
    eviction::check_memory_eviction(&node);
    eviction::check_disk_eviction(&node);
    eviction::check_inode_eviction(&node);
    eviction::check_pid_eviction(&node);
    eviction::check_ephemeral_storage_limits(&node);
    until_empty(&node);
    cgroup_tree::compare_with_upstream(&node, 256);
}

#[test]
fn the_node_uses_apparmor_swap_and_nfs_and_survives_a_power_cut() {
    let node = Throwaway::boot_vm();
    volumes::prepare(&node);
    kernel::prepare(&node);
    node.join(
        "{memorySwap: {swapBehavior: LimitedSwap}, shutdownGracePeriod: 120s, shutdownGracePeriodCriticalPods: 60s}",
    );
    eventually("the node to be ready", || node.get().is("Ready"));
    for kubelet in [lab::kubelet().other(), lab::kubelet()] {
        node.switch_kubelet(kubelet);
        kernel::profiles_confine_and_only_burstable_pods_swap(&node);
    }
    kernel::a_jump_of_the_clock_disturbs_no_pod(&node);
    device_plugin::check_allocation(&node);
    eviction::check_critical_pod_preemption(&node);
    volumes::check_all(&node);
    shutdown::power_off(&Test::new(), &node, "system-node-critical");
}

#[test]
fn pods_are_resized_keep_their_devices_and_leave_nothing_on_cgroup_v2() {
    let checks = [
        resize::check_policies,
        resize::check_deferred_resize,
        resize::check_kubelet_switch,
        device_plugin::check_kept_through_restarts,
        |node: &Node| garbage_collection::check_job_pod_cleanup(node, 12),
    ];
    run_on_small_vm(&checks);
}

#[test]
fn settings_for_images_reservations_thresholds_and_shutdown_hold_on_cgroup_v2() {
    let checks = [
        garbage_collection::check_maximum_image_age,
        cgroup_tree::check_enforced_reservations,
        eviction::check_soft_threshold,
        garbage_collection::check_images_on_a_full_disk,
    ];
    let node = run_on_small_vm(&checks);
    node.reconfigure_kubelet(&shutdown::periods_by_priority(60));
    shutdown::power_off_by_priority(&node);
}

#[test]
fn the_cgroupfs_driver_cleans_up_and_builds_upstreams_tree_on_cgroup_v2() {
    let node = Throwaway::boot_vm();
    cgroup_tree::join_with_cgroupfs(&node);
    garbage_collection::check_stray_process(&node);
    cgroup_tree::compare_with_upstream(&node, 64);
}

#[test]
fn memory_qos_qos_reserved_and_huge_pages_in_eviction_hold_on_cgroup_v2() {
    let node = Throwaway::boot_vm();
    node.join("{podPidsLimit: 64}");
    node.until_ready();
    for check in [
        memory::check_tiered_memory_qos,
        memory::check_qos_reserved,
        memory::check_pressure_stall_information,
    ] {
        check(&node);
        until_empty(&node);
    }
    memory::check_huge_pages_in_eviction(&node);
    node.sh("echo 0 >/proc/sys/vm/nr_hugepages");
    node.reconfigure_kubelet("{featureGates: {MemoryQoS: true}}");
    node.until_pressure_ends("MemoryPressure");
    cgroup_tree::compare_with_upstream(&node, 64);
}

#[test]
fn cpus_memory_and_a_device_share_a_numa_node_under_either_kubelet() {
    let node = Throwaway::boot_numa_vm();
    node.join(&topology::settings("0"));
    node.until_ready();
    topology::check_alignment_on_two_nodes(&node);
}

#[test]
fn pods_and_services_come_back_after_a_power_cut_without_the_api_server() {
    let node = Throwaway::boot_vm();
    offline::join(&node);
    // The command fails, since its connection dies with the machine.
    offline::check_return(&node, || drop(node.try_sh("echo b >/proc/sysrq-trigger")));
}

/// CRIU raises its own limits, which a node that shares the host's kernel may not.
#[test]
fn a_container_is_checkpointed_with_its_memory_and_goes_on() {
    let test = Test::new();
    let node = Throwaway::boot_vm();
    node.switch_containerd("2");
    node.join("{authentication: {anonymous: {enabled: true}}, authorization: {mode: AlwaysAllow}}");
    let pod = test.pod("a", node.spec(""));
    pod.until_ready();
    let url = format!(
        "https://127.0.0.1:10250/checkpoint/{}/a/main",
        test.namespace
    );
    let answer = node.sh(&format!("curl -sk -X POST {url}?timeout=600"));
    assert!(answer.contains("/var/lib/kubelet/checkpoints/"), "{answer}");
    let files = node.sh(&format!("tar -tf {}", yaml(&answer)["items"][0].text()));
    assert!(files.contains("checkpoint/pages-1.img"), "{files}");
    assert_eq!(pod.sh("echo alive"), "alive");
}

fn run_on_small_vm(checks: &[fn(&Node)]) -> Throwaway {
    let node = Throwaway::boot_vm();
    eviction::join_with_small_limits(&node);
    for check in checks {
        check(&node);
        until_empty(&node);
    }
    node
}

fn until_empty(node: &Node) {
    eventually("the node to be empty", || {
        node.sh("ls /var/lib/kubelet/pods").is_empty()
    });
}

fn a_service_is_balanced_with_no_nat(node: &Node) {
    node.switch_proxy(Daemon::Ours, "ebpf");
    let test = Test::new();
    test.pod(
        "web",
        node.spec("{metadata: {labels: {app: web}}, containers: [{image: server}]}"),
    )
    .until_ready();
    let client = test.pod("client", node.spec(""));
    let service = test.expose("web", 8080);
    let fetch = format!("timeout 20 wget -qO- http://{service}");
    eventually("an answer", || client.try_sh("main", &fetch).success);
    node.sh("conntrack --flush");
    assert!(client.sh(&fetch).starts_with("web "));
    assert_eq!(
        node.sh(&format!("curl -sw '%{{remote_ip}}' -o /dev/null {service}")),
        service.ip().to_string()
    );
    assert_eq!(
        node.sh(&format!("conntrack --dump --orig-dst {}", service.ip())),
        ""
    );
    assert_eq!(node.run_json("kube-proxy verify").0, 0);
}

fn a_pod_is_resized_in_place(node: &Node) {
    let test = Test::new();
    let pod = test.pod(
        "resized",
        node.spec("containers: [{resources: {limits: {cpu: 500m, memory: 32Mi}}}]"),
    );
    pod.until_ready();
    let limits = json!({"cpu": "750m", "memory": "64Mi"});
    let change = json!({"spec": {"containers": [{"name": "main", "resources": {"limits": limits, "requests": limits}}]}});
    test.patch("Pod", "resized/resize", change);
    let resized = pod.until("its new size", |pod| {
        pod.container("main")["resources"]["limits"] == limits
    });
    let expected = "75000 100000\n67108864";
    assert_eq!(
        (
            pod.sh("cd /sys/fs/cgroup; cat cpu.max memory.max").as_str(),
            resized.restarts("main")
        ),
        (expected, 0)
    );
    let pods_own = format!(
        "cd $(find /sys/fs/cgroup -name '*pod{}.slice'); cat cpu.max memory.max",
        resized.uid().replace('-', "_")
    );
    assert_eq!(node.sh(&pods_own), expected);
}
