//! Variables that come from a file in an `emptyDir`.

use blackbox::*;

use crate::support::{output_lines, run_once_pod, until_waiting};

/// A pod whose init container runs `script` in the volume, and whose container prints `A` from the file `env`.
fn reading(script: &str) -> Value {
    let from_file = |key: &str, optional: bool| json!({"name": key, "valueFrom": {"fileKeyRef": {"volumeName": "shared", "path": "env", "key": key, "optional": optional}}});
    json!({
        "volumes": [{"name": "shared", "emptyDir": {}}],
        "initContainers": [{"name": "write", "sh": format!("cd /shared; {script}"),
            "volumeMounts": [{"name": "shared", "mountPath": "/shared"}]}],
        "containers": [{"sh": r#"echo "$A"; echo "$COPY"; echo "${MISSING-unset}""#,
            "env": [from_file("A", false), from_file("MISSING", true), {"name": "COPY", "value": "$(A)"}]}],
    })
}

#[test]
fn variables_come_from_a_regular_file_inside_the_volume() {
    let test = Test::new();
    let node = Throwaway::ready("featureGates: {EnvFiles: true}");
    let pod = |name: &str, script: &str| run_once_pod(&test, name, node.spec(reading(script)));
    let write = r#"printf "\n # note\nA='first'\nA='second'\n""#;
    // The quotes are syntax only from 1.35.
    let value = match lab::env_value("MINOR_VERSION") {
        "1.34" => "'first'",
        _ => "first",
    };
    node.write("/etc/host.env", "A='host'\n");
    let linked = pod("linked", &format!("{write} >real; ln -s /real env"));
    let refused = [
        (
            pod("no-key", r#"echo "B='b'" >env"#),
            "key \"A\" not found in file",
        ),
        (pod("no-file", "true"), "couldn't parse env file"),
        (pod("broken", "echo secret >env"), "couldn't parse env file"),
        (
            pod("escaping", "ln -s ../../../../../../../../etc/host.env env"),
            "couldn't parse env file",
        ),
    ];
    let mut spec = reading(&format!("{write} >env"));
    spec["nodeName"] = Value::Null;
    spec["restartPolicy"] = "Never".into();
    let mut manifest = pod_manifest("static", &spec.to_string());
    manifest["metadata"]["namespace"] = test.namespace.as_str().into();
    node.write(
        "/etc/kubernetes/manifests/static.json",
        manifest.to_string(),
    );

    for reader in [linked, test.pod_named(&format!("static-{}", node.name))] {
        assert_eq!(output_lines(&reader), [value, value, "unset"]);
    }
    for (pod, cause) in &refused {
        let message = until_waiting(pod, "CreateContainerConfigError");
        assert!(
            message.contains(cause) && !message.contains("secret"),
            "{message}"
        );
    }
    let fifo = pod("fifo", "mkfifo env");
    let huge = pod("huge", "truncate -s 64G env");
    until_waiting(&huge, "CreateContainerConfigError");
    upstream_kubelet_fails("it waits for a writer", || {
        until_waiting(&fifo, "CreateContainerConfigError");
    });
}
