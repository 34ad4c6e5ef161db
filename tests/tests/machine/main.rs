//! What needs a kernel of the node's own. `make test-vm` runs it, and CI does not.
//!
//! A machine is emulated and takes minutes to boot, so several checks share each, in turn.

mod kernel;
mod volumes;

use blackbox::*;

#[test]
fn the_node_protects_itself_and_balances_in_the_socket_on_cgroup_v2() {
    let node = Throwaway::boot_machine();
    assert_eq!(node.sh("stat -fc %T /sys/fs/cgroup"), "cgroup2fs");
    hogs::join_capped(&node);
    a_service_is_balanced_with_no_nat(&node);
    a_pod_is_resized_in_place(&node);
    hogs::keep_forking(&node);
    hogs::eat_memory(&node);
    hogs::fill_the_disk(&node);
    hogs::use_up_inodes(&node);
    hogs::use_up_process_ids(&node);
    hogs::break_storage_limits(&node);
    until_empty(&node);
    cgroup_tree::compare_with_upstream(&node, 256);
}

#[test]
fn the_node_uses_what_its_kernel_has_and_outlives_a_power_cut() {
    let node = Throwaway::boot_machine();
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
    widgets::check_allocation(&node);
    hogs::hold_all_cores(&node);
    volumes::check_all(&node);
    shutdown::power_off(&Test::new(), &node, "system-node-critical");
}

#[test]
fn pods_are_resized_keep_their_devices_and_leave_nothing_on_cgroup_v2() {
    let checks = [
        resize::check_policies,
        resize::check_deferral,
        resize::check_switch_of_kubelet,
        widgets::check_kept_through_restarts,
        |node: &Node| clean_up::check_turnover(node, 12),
    ];
    capped_machine_after(&checks);
}

#[test]
fn settings_for_images_reservations_thresholds_and_shutdown_hold_on_cgroup_v2() {
    let checks = [
        clean_up::check_maximum_image_age,
        cgroup_tree::check_enforced_reservations,
        hogs::cross_a_soft_threshold,
        clean_up::check_images_on_a_full_disk,
    ];
    let node = capped_machine_after(&checks);
    node.reconfigure_kubelet(&shutdown::periods_by_priority(60));
    shutdown::power_off_by_priority(&node);
}

#[test]
fn the_cgroupfs_driver_cleans_up_and_builds_upstreams_tree_on_cgroup_v2() {
    let node = Throwaway::boot_machine();
    cgroup_tree::join_with_cgroupfs(&node);
    clean_up::check_stray_process(&node);
    cgroup_tree::compare_with_upstream(&node, 64);
}

fn capped_machine_after(checks: &[fn(&Node)]) -> Throwaway {
    let node = Throwaway::boot_machine();
    hogs::join_capped(&node);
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
    assert_eq!(node.ask("kube-proxy verify").0, 0);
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
