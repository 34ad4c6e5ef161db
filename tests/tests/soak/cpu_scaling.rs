//! Ten times the input costs the kubelet no more than ten times the CPU time.

use blackbox::storage::with_volume;
use blackbox::*;

/// Makes the node handle an input of this size, in a pod of this name.
type Workload = fn(&Test, &Node, &str, usize);

/// Each size is a tenth of what a limit allows, or of what a large user brings.
const INPUTS: [(&str, usize, Workload); 6] = [
    ("chained-variables", 500, chained_variables),
    ("log-line-bytes", 900_000, log_line),
    ("probe-output-bytes", 1000, probe_output),
    ("termination-message-bytes", 400, termination_message),
    ("config-map-keys", 500, config_map_keys),
    ("manifest-entries", 1000, manifest_entries),
];

#[test]
fn cost_grows_no_faster_than_the_input() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    job(&test, &node, "warm", json!({"sh": "true"}));
    let cpu_seconds = || node.cpu_seconds("kubelet");
    for (input, usual, work) in INPUTS {
        let [small, large] = [usual, usual * 10].map(|size| {
            let before = cpu_seconds();
            work(&test, &node, &format!("{input}-{size}"), size);
            cpu_seconds() - before
        });
        println!("{input}: {usual} take {small:.2} s, and ten times as many {large:.2} s");
        assert!(large <= 10.0 * small, "{input}");
    }
}

fn job(test: &Test, node: &Node, name: &str, container: Value) -> Value {
    test.pod(
        name,
        node.spec(json!({"restartPolicy": "Never", "containers": [container]})),
    )
    .until_phase("Succeeded")
}

fn chained_variables(test: &Test, node: &Node, name: &str, size: usize) {
    let link =
        |number| json!({"name": format!("V{number}"), "value": format!("$(V{})", number - 1)});
    job(
        test,
        node,
        name,
        json!({"sh": "true", "env": (1..=size).map(link).collect::<Vec<_>>()}),
    );
}

fn log_line(test: &Test, node: &Node, name: &str, size: usize) {
    job(
        test,
        node,
        name,
        json!({"sh": format!("head -c {size} /dev/zero | tr '\\0' x")}),
    );
    assert_eq!(test.pod_named(name).logs("main").trim_end().len(), size);
}

fn probe_output(test: &Test, node: &Node, name: &str, size: usize) {
    let probe = json!({"exec": {"command": ["sh", "-c", format!("yes | head -c {size}; false")]}, "timeoutSeconds": 20});
    let pod = test.pod(
        name,
        node.spec(json!({"containers": [{"readinessProbe": probe}]})),
    );
    pod.until_event("Unhealthy", "y");
    pod.delete();
    pod.until_gone();
}

fn termination_message(test: &Test, node: &Node, name: &str, size: usize) {
    let ended = job(
        test,
        node,
        name,
        json!({"sh": format!("yes | head -c {size} >/dev/termination-log")}),
    );
    assert_eq!(ended.terminated("main")["message"].text().len(), size);
}

fn config_map_keys(test: &Test, node: &Node, name: &str, size: usize) {
    let data: Value = (0..size)
        .map(|number| (format!("key{number}"), "value"))
        .collect();
    test.apply(
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}),
    );
    let reader = json!({"restartPolicy": "Never", "containers": [{"sh": format!("[ $(ls /v | wc -l) = {size} ]")}]});
    test.pod(
        name,
        node.spec(with_volume(json!({"configMap": {"name": name}}), reader)),
    )
    .until_phase("Succeeded");
}

fn manifest_entries(test: &Test, node: &Node, name: &str, size: usize) {
    let arguments = "    - word\n".repeat(size);
    let manifest = format!(
        "apiVersion: v1\nkind: Pod\nmetadata: {{name: {name}, namespace: {}}}\nspec:\n  restartPolicy: Never\n  containers:
  - name: main\n    image: {BUSYBOX_IMAGE}\n    command:\n    - 'true'\n{arguments}",
        test.namespace
    );
    node.write(&format!("/etc/kubernetes/manifests/{name}.yaml"), manifest);
    test.pod_named(&format!("{name}-{}", node.name))
        .until_phase("Succeeded");
}
