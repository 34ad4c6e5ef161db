//! Pod admission. The pods are bound to the node directly, so that the scheduler does not refuse them first.

use std::thread::sleep;

use blackbox::*;

use crate::support::{LifecycleRecorder, assert_refused};

#[test]
fn pods_that_do_not_fit_are_refused_with_upstreams_reasons() {
    let test = Test::new();
    let affinity = |operator: &str| {
        format!(
            "affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms:
            [{{matchExpressions: [{{key: kubernetes.io/hostname, operator: {operator}, values: [node1]}}]}}]}}}}}}"
        )
    };
    let cases = [
        (
            "OutOfcpu",
            "containers: [{resources: {requests: {cpu: '9999'}}}]",
        ),
        (
            "OutOfcpu",
            "initContainers: [{name: init, resources: {requests: {cpu: '9999'}}}]",
        ),
        (
            "OutOfmemory",
            "containers: [{resources: {requests: {memory: 999Ti}}}]",
        ),
        (
            "OutOfephemeral-storage",
            "containers: [{resources: {requests: {ephemeral-storage: 999Ti}}}]",
        ),
        ("NodeAffinity", "nodeSelector: {lab/absent: label}"),
        ("NodeAffinity", &affinity("NotIn")),
        ("PodOSNotSupported", "os: {name: windows}"),
    ];
    let pods: Vec<_> = cases
        .iter()
        .enumerate()
        .map(|(number, (_, spec))| test.pod(&format!("case{number}"), spec))
        .collect();
    let fitting = test.pod(
        "fitting",
        format!(
            "{{os: {{name: linux}}, nodeSelector: {{kubernetes.io/os: linux}}, {}}}",
            affinity("In")
        ),
    );
    for (pod, (reason, _)) in pods.iter().zip(cases) {
        assert_refused(pod, reason);
    }
    fitting.until_ready();
}

#[test]
fn a_host_port_is_given_to_one_pod_for_each_protocol_and_address() {
    let test = Test::new();
    let pod = |name: &str, more: &str| {
        test.pod(
            name,
            format!("containers: [{{ports: [{{containerPort: 80, hostPort: 20080, {more}}}]}}]"),
        )
    };
    let holder = pod("holder", "hostIP: 172.30.0.11");
    holder.until_ready();
    assert_refused(&pod("everywhere", ""), "NodePorts");
    let others = [
        pod("udp", "protocol: UDP"),
        pod("elsewhere", "hostIP: 127.0.0.2"),
    ];
    holder.delete();
    holder.until_gone();
    for pod in others.iter().chain([&pod("heir", "hostIP: 172.30.0.11")]) {
        pod.until_ready();
    }
}

#[test]
fn a_no_execute_taint_must_be_tolerated() {
    let test = Test::new();
    let node = Throwaway::ready("");
    node.patch("spec: {taints: [{key: lab/throwaway, effect: NoSchedule}, {key: lab/closed, effect: NoExecute}]}");
    test.pod(
        "tolerant",
        node.spec("tolerations: [{key: lab/closed, operator: Exists}]"),
    )
    .until_ready();
    // Forbid deletions, since the taint controller could delete the next pod before the kubelet has rejected it.
    test.apply(
        "
        apiVersion: admissionregistration.k8s.io/v1
        kind: ValidatingAdmissionPolicy
        metadata: {name: $NAMESPACE}
        spec:
          validations: [{expression: 'false'}]
          matchConstraints:
            namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: $NAMESPACE}}
            resourceRules: [{apiGroups: [''], apiVersions: [v1], operations: [DELETE], resources: [pods]}]
        ---
        apiVersion: admissionregistration.k8s.io/v1
        kind: ValidatingAdmissionPolicyBinding
        metadata: {name: $NAMESPACE}
        spec: {policyName: $NAMESPACE, validationActions: [Deny]}",
    );
    eventually("the policy to hold", || {
        test.kubectl(&["delete", "pod", "tolerant", "--dry-run=server"])
            .stderr
            .contains("denied request")
    });
    let pod = test.pod("intolerant", node.spec(""));
    pod.until_event("TaintToleration", "");
    assert!(!pod.history().iter().any(|pod| pod.was_created("main")));
    test.kubectl(&[
        "delete",
        "validatingadmissionpolicybinding",
        &test.namespace,
    ])
    .ok();
}

#[test]
fn capacity_is_held_until_containers_stop_and_freed_before_the_final_status() {
    let test = Test::new();
    let node = Throwaway::ready("maxPods: 1");
    let notes = LifecycleRecorder::on(&test, &node);
    let holder = notes.pod("holder", "{terminationGracePeriodSeconds: 600, containers: [{sh: 'trap \"note signal; gate go; exit\" TERM; note up; sleep 9999 & wait'}]}");
    notes.until(&["up"]);
    holder.delete();
    notes.until(&["up", "signal"]);
    assert_refused(&test.pod("early", node.spec("")), "OutOfpods");

    // The scheduler binds each of these the moment that the one before it has ended.
    let queued = json!({"nodeName": null, "nodeSelector": {"kubernetes.io/hostname": node.name}, "restartPolicy": "Never",
        "tolerations": [{"key": "lab/throwaway", "operator": "Exists"}], "containers": [{"sh": "true"}]});
    let queue: Vec<_> = (0..5)
        .map(|number| test.pod(&format!("queued{number}"), &queued))
        .collect();
    notes.open_gate("go");
    for pod in queue {
        pod.until_phase("Succeeded");
    }
}

fn with_host_port(port: u16, node: Option<&str>) -> Value {
    json!({"nodeName": node, "schedulerName": "none", "containers": [{"ports": [{"containerPort": 80, "hostPort": port}]}]})
}

/// Creation times count whole seconds.
fn let_a_second_pass() {
    sleep(seconds(1));
}

#[test]
fn after_a_restart_running_pods_are_admitted_first_and_then_the_oldest() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let unbound = test.pod("unbound", with_host_port(1000, None));
    let_a_second_pass();
    let running = test.pod("running", with_host_port(1000, Some(&node.name)));
    running.until_ready();

    node.sh("systemctl stop kubelet");
    let older = test.pod("z-older", with_host_port(2000, Some(&node.name)));
    let_a_second_pass();
    let younger = test.pod("a-younger", with_host_port(2000, Some(&node.name)));
    let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": "unbound"}, "target": {"name": node.name}});
    run(
        test.kubectl_command()
            .args(["create", "--validate=false", "-f-"]),
        binding.to_string().as_bytes(),
    )
    .ok();
    node.sh("systemctl start kubelet");

    assert_refused(&younger, "NodePorts");
    older.until_ready();
    upstream_kubelet_fails(
        "it goes by age alone, and so evicts the running pod",
        || {
            assert_refused(&unbound, "NodePorts");
            assert!(running.get().is("Ready"));
        },
    );
}

#[test]
fn a_pod_that_needs_an_unsupported_feature_is_refused_with_the_field_name() {
    let test = Test::new();
    let pod = test.pod(
        "flexible",
        "{volumes: [{name: v, flexVolume: {driver: example.com/absent}}],
          containers: [{volumeMounts: [{name: v, mountPath: /v}]}]}",
    );
    let warning = wait_for("a warning", || {
        pod.events()
            .into_iter()
            .find(|event| event["type"] == "Warning")
    });
    upstream_kubelet_fails("it has FlexVolume, and waits for the driver", || {
        assert_that(
            warning["message"]
                .text()
                .contains("spec.volumes[v].flexVolume"),
            &warning,
        );
        let refused = pod.until("the reason", |pod| {
            pod["status"]["reason"] == "UnsupportedField"
        });
        assert_eq!(refused.phase(), "Pending");
        assert!(
            refused["status"]["message"]
                .text()
                .contains("spec.volumes[v].flexVolume")
        );
    });
    assert!(!pod.get().was_created("main"));
}
