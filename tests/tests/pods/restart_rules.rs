//! A container's own restart policy and rules, and `RestartAllContainers`.

use blackbox::*;

use crate::support::LifecycleRecorder;

fn rule(action: &str) -> String {
    format!(
        "restartPolicy: Never, restartPolicyRules: [{{action: {action}, exitCodes: {{operator: In, values: [42]}}}}]"
    )
}

#[test]
fn a_rule_beats_the_containers_policy_which_beats_the_pods() {
    let test = Test::new();
    let node = Throwaway::ready("featureGates: {ContainerRestartRules: true}");
    let pod = |name: &str, policy: &str, container: String| {
        test.pod(
            name,
            node.spec(format!(
                "{{restartPolicy: {policy}, containers: [{{{container}}}]}}"
            )),
        )
    };
    let matched = pod(
        "matched",
        "Never",
        format!("sh: exit 42, {}", rule("Restart")),
    );
    let unmatched = pod(
        "unmatched",
        "Always",
        format!("sh: exit 1, {}", rule("Restart")),
    );
    let always = pod(
        "always",
        "Never",
        "sh: exit 0, restartPolicy: Always".to_owned(),
    );

    for pod in [matched, always] {
        let restarted = pod.until("a restart", |pod| pod.restarts("main") > 0);
        assert_eq!(restarted.phase(), "Running");
    }
    assert_eq!(unmatched.until_phase("Failed").restarts("main"), 0);
}

/// It is a static pod, since the API server of 1.34 refuses the rule.
#[test]
fn all_containers_restart_in_order_in_their_sandbox_and_stay_through_a_kubelet_restart() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let notes = LifecycleRecorder::on(&test, &node);
    let spec = format!(
        "{{restartPolicy: Never, initContainers: [{{name: init, sh: 'hostname -i >>/usr/local/bin/addresses; note init'}}], containers: [
          {{name: source, idle: 'gate go; [ -e /usr/local/bin/asked ] || {{ touch /usr/local/bin/asked; exit 42; }}', {}}},
          {{idle: note main, lifecycle: {{preStop: {{exec: {{command: [note, hook]}}}}}}}}]}}",
        rule("RestartAllContainers")
    );
    let mut manifest = pod_manifest("group", &notes.spec(spec).to_string());
    manifest["metadata"]["namespace"] = test.namespace.as_str().into();
    node.write("/etc/kubernetes/manifests/group.json", manifest.to_string());

    let check = || {
        notes.until(&["init", "main"]);
        notes.open_gate("go");
        notes.until(&["init", "main", "init", "main"]);
        node.sh("systemctl restart kubelet");
        test.pod(
            "witness",
            node.spec("{restartPolicy: Never, containers: [{sh: exit 0}]}"),
        )
        .until_phase("Succeeded");
        assert_eq!(notes.read(), ["init", "main", "init", "main"]);
        let addresses = node.sh("cat /var/lib/notes/*/addresses | uniq | wc -l");
        assert_eq!(addresses, "1");
    };
    upstream_kubelet_fails_before("1.36", "it has no such rule", check);
}
