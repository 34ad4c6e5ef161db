//! A pod's CRI labels, directories and cgroups on its node, which must have upstream's form.

use blackbox::*;

use crate::support::{cgroup_file, container_config, sandbox_id};

const MEMORY_LIMIT: [&str; 2] = ["memory.limit_in_bytes", "memory.max"];
const CPU_QUOTA: [&str; 2] = ["cpu.cfs_quota_us", "cpu.max"];
const CPU_SHARE: [&str; 2] = ["cpu.shares", "cpu.weight"];

fn pod_cgroup(pod: &Value) -> String {
    format!("pod{}.slice", pod.uid().replace('-', "_"))
}

#[test]
fn containers_carry_upstreams_labels_hash_and_directories() {
    let test = Test::new();
    let pod = test.pod(
        "marked",
        format!(
            "{{metadata: {{labels: {{app: shop}}}}, containers: [{{name: busybox, image: busybox, sh: \"{IDLE_SCRIPT}\"}}]}}"
        ),
    );
    let ready = pod.until_ready();
    let node = pod.node();
    let id = ready.container_id("busybox");
    let uid = ready.uid();
    let namespace = &test.namespace;

    let sandbox = container_config(&node, &sandbox_id(&node, &ready));
    let container = container_config(&node, id);
    for labels in [&sandbox["labels"], &container["labels"]] {
        for (label, value) in [("name", "marked"), ("namespace", namespace), ("uid", uid)] {
            assert_eq!(labels[format!("io.kubernetes.pod.{label}")], value);
        }
    }
    assert_eq!(
        (
            sandbox["labels"]["app"].text(),
            sandbox["annotations"]["kubernetes.io/config.source"].text()
        ),
        ("shop", "api")
    );
    assert_eq!(
        container["labels"]["io.kubernetes.container.name"],
        "busybox"
    );
    for (name, value) in [
        ("container.hash", "8f4f3c6c"),
        ("container.restartCount", "0"),
        ("pod.terminationGracePeriod", "30"),
    ] {
        assert_eq!(
            container["annotations"][format!("io.kubernetes.{name}")],
            value
        );
    }

    let link = format!("/var/log/containers/marked_{namespace}_busybox-{id}.log");
    assert_eq!(
        node.sh(&format!("readlink {link}")),
        format!("/var/log/pods/{namespace}_marked_{uid}/busybox/0.log")
    );
    node.sh(&format!(
        "cd /var/lib/kubelet/pods/{uid}; ls etc-hosts containers/busybox/* volumes/kubernetes.io~projected/*/token"
    ));
}

#[test]
fn requests_and_limits_set_the_qos_class_and_the_cgroups() {
    let test = Test::new();
    let cases = [
        ("BestEffort", "kubepods-besteffort-", "{}"),
        (
            "Burstable",
            "kubepods-burstable-",
            "{requests: {cpu: 50m, memory: 1Mi}, limits: {cpu: 500m, memory: 64Mi}}",
        ),
        (
            "Guaranteed",
            "kubepods-",
            "{limits: {cpu: 100m, memory: 64Mi}}",
        ),
    ];
    let pods = cases.map(|(class, _, resources)| {
        test.pod(
            &class.to_lowercase(),
            format!(
                "containers: [{{resources: {resources}}}, {{name: other, resources: {resources}}}]"
            ),
        )
    });
    let node = pods[0].node();
    let ready = pods.each_ref().map(Pod::until_ready);
    for (pod, (class, parent, _)) in ready.iter().zip(cases) {
        assert_eq!(pod["status"]["qosClass"], class);
        let sandbox = container_config(&node, &sandbox_id(&node, pod));
        assert!(
            sandbox["linux"]["cgroup_parent"]
                .text()
                .ends_with(&format!("{parent}{}", pod_cgroup(pod))),
            "{sandbox}"
        );
    }
    let burstable = &ready[1];
    let whole = pod_cgroup(burstable);
    let one = format!("{}.scope", burstable.container_id("main"));
    assert_eq!(
        [&one, &whole].map(|group| cgroup_file(&node, group, MEMORY_LIMIT)),
        ["67108864", "134217728"]
    );
    assert_eq!(
        [&one, &whole].map(|group| cgroup_file(&node, group, CPU_QUOTA)),
        ["50000", "100000"]
    );
    let shares = [&one, &whole].map(|group| cgroup_file(&node, group, CPU_SHARE));
    assert!(
        shares == ["51", "102"] || shares == ["2", "4"],
        "{shares:?}"
    );

    let scores = ready.each_ref().map(|pod| {
        container_config(&node, pod.container_id("main"))["linux"]["resources"]["oom_score_adj"]
            .take()
    });
    assert_eq!(scores, [1000, 999, -997]);
}

#[test]
fn a_runtime_class_picks_the_handler_and_adds_its_overhead() {
    let test = Test::new();
    let pod_of = |handler: &str| {
        let class = format!("{}-{handler}", test.namespace);
        test.apply(json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": class},
            "handler": handler, "overhead": {"podFixed": {"memory": "16Mi"}}}));
        test.pod(
            handler,
            json!({"runtimeClassName": class, "containers": [{"resources": {"limits": {"memory": "64Mi"}}}]}),
        )
    };
    let pod = pod_of("alternate");
    let unknown = pod_of("unknown");
    let ready = pod.until_ready();
    let node = pod.node();
    assert!(node.exists(&format!(
        "/run/alternate/k8s.io/{}",
        ready.container_id("main")
    )));
    assert_eq!(
        cgroup_file(&node, &pod_cgroup(&ready), MEMORY_LIMIT),
        (80 << 20).to_string()
    );
    unknown.until_event("FailedCreatePodSandBox", "unknown");
}
