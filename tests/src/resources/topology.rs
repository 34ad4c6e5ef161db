//! The CPU, memory and topology managers.

use super::device_plugin::{self, RESOURCE_NAME};
use crate::{
    Node, ObjectExt, Pod, Test, assert_that, eventually, json, lab, upstream_kubelet_fails,
};

const STATE_FILES: &str =
    "/var/lib/kubelet/cpu_manager_state /var/lib/kubelet/memory_manager_state";

/// Both static policies and `single-numa-node`.
pub fn settings(reserved_cpus: &str) -> String {
    format!(
        "{{cpuManagerPolicy: static, reservedSystemCPUs: '{reserved_cpus}', topologyManagerPolicy: single-numa-node,
          memoryManagerPolicy: Static, evictionHard: {{memory.available: 100Mi}}, cpuManagerReconcilePeriod: 1s,
          reservedMemory: [{{numaNode: 0, limits: {{memory: 100Mi}}}}]}}"
    )
}

fn guaranteed(test: &Test, node: &Node, name: &str, limits: &str) -> Pod {
    let container = format!("{{resources: {{limits: {{memory: 64Mi, {limits}}}}}}}");
    test.pod(name, node.spec(format!("containers: [{container}]")))
}

/// `kind` is `Cpus` or `Mems`.
fn allowed(pod: &Pod, kind: &str) -> String {
    pod.sh(&format!(
        "awk '/{kind}_allowed_list/ {{print $2}}' /proc/1/status"
    ))
}

fn until_cpus(pod: &Pod, cpus: &str) {
    eventually(&format!("the CPUs {cpus}"), || allowed(pod, "Cpus") == cpus);
}

/// The CFS quotas of the pod's cgroup and of all in it, without duplicates.
fn quotas(node: &Node, pod: &Pod) -> String {
    let uid = pod.get().uid().replace('-', "_");
    node.sh(&format!(
        "find /sys/fs/cgroup -path '*pod{uid}*' '(' -name cpu.max -o -name cpu.cfs_quota_us ')' |
         xargs cut -d' ' -f1 | sed s/-1/max/ | sort -u"
    ))
}

/// Returns once the kubelet that now runs has admitted a pod, and so has taken over the older ones.
fn until_taken_over(test: &Test, node: &Node, name: &str) {
    let pod = test.pod(name, node.spec(""));
    pod.until_ready();
    pod.delete_with_grace(1);
}

/// The node must have `settings`, with every CPU reserved but CPU 1.
pub fn check_exclusive_cpu(node: &Node) {
    let test = Test::new();
    let shared = test.pod("shared", node.spec(""));
    let all_cpus = node.sh("cat /sys/devices/system/cpu/online");
    assert_eq!(allowed(&shared, "Cpus"), all_cpus);
    let container = "{resources: {limits: {cpu: 1, memory: 64Mi}}}";
    let init = "{name: init, command: [grep, Cpus_allowed_list, /proc/self/status], resources: {limits: {cpu: 1, memory: 32Mi}}}";
    let spec = format!("{{initContainers: [{init}], containers: [{container}]}}");
    let pinned = test.pod("pinned", node.spec(spec));
    assert_eq!(allowed(&pinned, "Cpus"), "1");
    assert_eq!(pinned.logs("init"), "Cpus_allowed_list:\t1\n");
    assert_eq!(quotas(node, &pinned), "max");
    eventually("the shared pool to shrink", || {
        allowed(&shared, "Cpus") != all_cpus
    });
    let pool = allowed(&shared, "Cpus");
    let metrics = node.metrics();
    let assert_served = |sample: &str| {
        assert_that(metrics.contains(&format!("\nkubelet_{sample}\n")), sample);
    };
    for sample in [
        "cpu_manager_pinning_requests_total 2",
        "cpu_manager_pinning_errors_total 0",
        "container_aligned_compute_resources_count{boundary=\"physical_cpu\",scope=\"container\"} 0",
        "container_aligned_compute_resources_count{boundary=\"uncore_cache\",scope=\"container\"} 2",
        "memory_manager_pinning_requests_total 2",
        "cpu_manager_allocation_per_numa{numa_node=\"0\"} 1",
    ] {
        assert_served(sample);
    }
    upstream_kubelet_fails("it lacks this series until its first count", || {
        assert_served(
            "container_aligned_compute_resources_failure_count{boundary=\"numa_node\",scope=\"pod\"} 0",
        )
    });

    let lister = device_plugin::plugin_pod(&test, node, "lister", "[pinned]", "Never");
    lister.until_phase("Succeeded");
    let page = node.metrics();
    let calls = ["total", "list", "get_allocatable"].map(|suffix| {
        crate::prometheus::metric_sum(
            &page,
            &format!("kubelet_pod_resources_endpoint_requests_{suffix}"),
        )
    });
    assert_eq!(calls, [2.0, 1.0, 1.0]);
    assert_eq!(
        lister.logs("main"),
        "allocatable [1] memory on 0\npinned main [1] memory 67108864 on 0\n"
    );
    upstream_kubelet_fails("it has no such command", || {
        let output = node.try_sh("kubelet topology | grep /pinned | tail -n 1 | xargs");
        let expected = format!("{}/pinned main 1 memory=64Mi 0", test.namespace);
        assert_eq!(output.stdout.trim(), expected);
    });

    let limits = json!({"cpu": "1", "memory": "96Mi"});
    let resized = json!({"name": "main", "resources": {"limits": limits, "requests": limits}});
    test.patch(
        "Pod",
        "pinned/resize",
        json!({"spec": {"containers": [resized]}}),
    );
    pinned.until("an infeasible resize", |pod| {
        let conditions = pod["status"]["conditions"].to_string();
        conditions.contains("Resize is infeasible for Guaranteed Pods alongside Memory Manager")
    });

    let holders = || node.sh("grep -o '\"defaultCpuSet.*}}' /var/lib/kubelet/cpu_manager_state");
    let before = holders();
    for kubelet in [lab::kubelet().other(), lab::kubelet()] {
        node.switch_kubelet(kubelet);
        until_taken_over(&test, node, kubelet.as_str());
        assert_eq!(holders(), before);
        assert_eq!(allowed(&pinned, "Cpus"), "1");
        assert_eq!(allowed(&shared, "Cpus"), pool);
    }
    assert_eq!(pinned.get().restarts("main"), 0);

    let uid = pinned.get().uid().to_owned();
    pinned.delete();
    pinned.until_gone();
    if node.has_crun() && node.exists("/sys/fs/cgroup/cpuset") {
        // On cgroup v1, crun widens its child cgroup before the parent, which the kernel refuses.
        eventually("the runtime to be asked for the whole pool", || {
            let journal = node.journal("kubelet");
            journal.contains("write file `cpuset.cpus`: Permission denied")
        });
    } else {
        until_cpus(&shared, &all_cpus);
    }
    // Upstream's memory manager frees a pod's memory only when it admits the next.
    until_taken_over(&test, node, "last");
    eventually("the checkpoints to forget the pod", || {
        !node.sh(&format!("cat {STATE_FILES}")).contains(&uid)
    });
}

/// The node must have `settings`, with every CPU reserved but CPU 1. On upstream, it is left with no kubelet.
pub fn check_damage_and_changes_of_policy(node: &Node, settings: &str) {
    let test = Test::new();
    let pinned = guaranteed(&test, node, "pinned", "cpu: 1");
    let uid = pinned.until_ready().uid().to_owned();
    let files_with_pod = || node.sh(&format!("grep -ls {uid} {STATE_FILES} | wc -l"));
    upstream_kubelet_fails("it does not start until the files are deleted", || {
        node.sh(&format!(
            "systemctl kill --signal=STOP --kill-whom=main kubelet; truncate -s 20 {STATE_FILES}
             systemctl kill --signal=KILL --kill-whom=main kubelet; systemctl restart kubelet"
        ));
        eventually("new checkpoints", || files_with_pod() == "2");
        assert_eq!(allowed(&pinned, "Cpus"), "1");

        node.reconfigure_kubelet("{cpuManagerPolicy: none, memoryManagerPolicy: None}");
        eventually("the checkpoints to go", || files_with_pod() == "0");
        let shared = test.pod("shared", node.spec(""));
        let all_cpus = node.sh("cat /sys/devices/system/cpu/online");
        assert_eq!(allowed(&shared, "Cpus"), all_cpus);

        node.reconfigure_kubelet(settings);
        eventually("the shared pool to shrink", || {
            allowed(&shared, "Cpus") != all_cpus
        });
        assert_eq!(allowed(&pinned, "Cpus"), "1");
        assert_eq!(pinned.get().restarts("main"), 0);
    });
}

/// The node must have CPUs 0 and 1 on NUMA node 0, 2 and 3 on node 1, and `settings` with CPU 0 reserved.
pub fn check_alignment_on_two_nodes(node: &Node) {
    let test = Test::new();
    // The plugin prefers c, and the CPU manager alone would choose CPU 1.
    node.sh("cd /var/lib/kubelet/device-plugins; mkdir -p numa; echo 1 | tee numa/a >numa/b; echo 0 >numa/c");
    device_plugin::deploy(&test, node);
    let describe = |pod: &Pod| {
        let devices = pod.sh("echo $WIDGETS");
        [allowed(pod, "Cpus"), allowed(pod, "Mems"), devices]
    };
    let mut survivor: Option<Pod> = None;
    for kubelet in [lab::kubelet(), lab::kubelet().other(), lab::kubelet()] {
        if let Some(survivor) = survivor.take() {
            node.switch_kubelet(kubelet);
            device_plugin::until_registered(node);
            until_taken_over(&test, node, &format!("after-{}", survivor.name));
            assert_eq!(describe(&survivor), ["2-3", "1", "b"]);
            assert_eq!(survivor.get().restarts("main"), 0);
            survivor.delete();
            survivor.until_gone();
        }
        let name = |role| format!("{role}-{}", fastrand::u32(..));
        let limits = format!("cpu: 1, {RESOURCE_NAME}: 3");
        let refused = guaranteed(&test, node, &name("refused"), &limits).until_phase("Failed");
        assert_eq!(refused["status"]["reason"], "TopologyAffinityError");
        let limits = format!("cpu: 2, {RESOURCE_NAME}: 1");
        let aligned = guaranteed(&test, node, &name("aligned"), &limits);
        assert_eq!(describe(&aligned), ["2-3", "1", "b"]);
        assert_eq!(quotas(node, &aligned), "max");
        survivor = Some(aligned);
    }
}

/// The node must have the policy `single-numa-node`.
pub fn check_device_hints(node: &Node) {
    let test = Test::new();
    // The plugin prefers c, which is on no NUMA node.
    node.sh("cd /var/lib/kubelet/device-plugins; mkdir -p numa; echo 0 | tee numa/a >numa/b");
    device_plugin::deploy(&test, node);
    let refused = device_plugin::pod_with_devices(&test, node, "refused", 3).until_phase("Failed");
    assert_eq!(refused["status"]["reason"], "TopologyAffinityError");
    let message = refused["status"]["message"].to_string();
    assert!(
        message.contains("Resources cannot be allocated with Topology locality"),
        "{message}"
    );
    upstream_kubelet_fails("it says no more", || {
        let details =
            format!("needs {RESOURCE_NAME}=3. Free by NUMA node: 0 has {RESOURCE_NAME}=2");
        assert!(message.contains(&details));
    });
    // With one NUMA node, this policy leaves the choice to the plugin. `restricted` does not.
    node.reconfigure_kubelet("{topologyManagerPolicy: restricted}");
    until_taken_over(&test, node, "after");
    device_plugin::until_device_count(node, "3", "3");
    let aligned = device_plugin::pod_with_devices(&test, node, "aligned", 1);
    assert_eq!(aligned.sh("echo $WIDGETS"), "b");
}
