//! CPU and memory changed in place.

use crate::{Node, ObjectExt, Test, Value, eventually, holds_for, lab, seconds, yaml};

const READ_MEMORY_LIMIT_SCRIPT: &str =
    "cat /sys/fs/cgroup/memory.max 2>/dev/null || cat /sys/fs/cgroup/memory/memory.limit_in_bytes";

pub(super) fn resize(test: &Test, name: &str, resources: &str) {
    let patch = yaml(&format!(
        "spec: {{containers: [{{name: main, resources: {resources}}}]}}"
    ))
    .to_string();
    test.kubectl(&["patch", "pod", name, "--subresource=resize", "-p", &patch])
        .ok();
}

fn is_resized_to(pod: &Value, bound: &str, resource: &str, amount: &str) -> bool {
    let is_settled = pod.condition("PodResizeInProgress").is_null()
        && pod.condition("PodResizePending").is_null();
    is_settled && pod.is("Ready") && pod.container("main")["resources"][bound][resource] == amount
}

pub fn check_policies(node: &Node) {
    let test = Test::new();
    for (name, policy) in [("kept", "NotRequired"), ("restarted", "RestartContainer")] {
        let resources = "resources: {requests: {memory: 16Mi}, limits: {memory: 32Mi, cpu: 200m}}";
        let policies = format!("resizePolicy: [{{resourceName: memory, restartPolicy: {policy}}}]");
        let pod = test.pod(
            name,
            node.spec(format!("containers: [{{{resources}, {policies}}}]")),
        );
        pod.until_ready();
        for (round, mebibytes) in [(1, 64), (2, 24)] {
            resize(
                &test,
                name,
                &format!("{{limits: {{memory: {mebibytes}Mi}}}}"),
            );
            let restarts = if name == "kept" { 0 } else { round };
            pod.until("the new limit", |pod| {
                is_resized_to(pod, "limits", "memory", &format!("{mebibytes}Mi"))
                    && pod.restarts("main") == restarts
            });
            assert_eq!(
                pod.sh(READ_MEMORY_LIMIT_SCRIPT),
                (mebibytes << 20).to_string()
            );
        }
    }
}

/// The node must be empty, and have whole cores to allocate.
pub fn check_deferred_resize(node: &Node) {
    let test = Test::new();
    let all: u32 = node.get()["status"]["allocatable"]["cpu"]
        .text()
        .parse::<u32>()
        .expect("whole cores")
        * 1000;
    let cpu_request = |millicores: u32| format!("{{requests: {{cpu: {millicores}m}}}}");
    let pod = |name, millicores| {
        test.pod(
            name,
            node.spec(format!(
                "containers: [{{resources: {}}}]",
                cpu_request(millicores)
            )),
        )
    };
    let growing = pod("growing", 100);
    let holder = pod("holder", all - 200);
    growing.until_ready();
    holder.until_ready();
    let weight = || {
        let text = growing
            .sh("cat /sys/fs/cgroup/cpu.weight 2>/dev/null || cat /sys/fs/cgroup/cpu/cpu.shares");
        text.parse::<u32>().expect("a number")
    };
    let first_weight = weight();

    resize(&test, "growing", &cpu_request(all + 1));
    growing.until("a refusal", |pod| {
        pod.condition("PodResizePending")["reason"] == "Infeasible"
    });
    node.sh("systemctl stop kubelet");
    resize(&test, "growing", &cpu_request(300));
    node.sh("systemctl start kubelet");
    let deferred = growing.until("a deferral", |pod| {
        pod.condition("PodResizePending")["reason"] == "Deferred"
    });
    assert_eq!(
        deferred.container("main")["allocatedResources"]["cpu"],
        "100m"
    );

    holder.delete();
    assert_eq!(
        growing
            .until("the resize", |pod| is_resized_to(
                pod, "requests", "cpu", "300m"
            ))
            .restarts("main"),
        0
    );
    assert!(weight() > first_weight);
}

pub fn check_kubelet_switch(node: &Node) {
    let test = Test::new();
    let container = "resources: {limits: {memory: 32Mi}}, resizePolicy: [{resourceName: memory, restartPolicy: RestartContainer}]";
    let pod = test.pod(
        "resized",
        node.spec(format!("containers: [{{{container}}}]")),
    );
    pod.until_ready();
    for (round, kubelet) in [(1, lab::kubelet().other()), (2, lab::kubelet())] {
        let limit = format!("{}Mi", 32 + round);
        resize(
            &test,
            "resized",
            &format!("{{limits: {{memory: {limit}}}}}"),
        );
        let resized = pod.until("the new limit", |pod| {
            is_resized_to(pod, "limits", "memory", &limit) && pod.restarts("main") == round
        });
        eventually("the checkpoint", || {
            node.sh("cat /var/lib/kubelet/actuated_pods_state")
                .contains(&limit)
        });
        node.switch_kubelet(kubelet);
        test.pod(&format!("witness{round}"), node.spec(""))
            .until_ready();
        holds_for(seconds(3), "the same container", || {
            pod.get().container_id("main") == resized.container_id("main")
                && pod.get().is_running("main")
        });
    }
}
