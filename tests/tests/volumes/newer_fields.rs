//! Fields and kinds that the lab's API server may not have. Static pods get them to the kubelet.

use blackbox::{
    Node, Pod, Test, Throwaway, Value, eventually, json, pod_manifest, upstream_kubelet_fails,
};

use crate::support::{PODS_DIRECTORY, with_volume};

/// Returns the mirror pod. The static pod's UID is its name.
fn static_pod(test: &Test, node: &Node, name: &str, spec: Value) -> Pod {
    let mut manifest = pod_manifest(name, &node.spec(spec).to_string());
    manifest["metadata"]["namespace"] = test.namespace.as_str().into();
    manifest["metadata"]["uid"] = name.into();
    node.write(
        &format!("/etc/kubernetes/manifests/{name}.json"),
        manifest.to_string(),
    );
    test.pod_named(&format!("{name}-{}", node.name))
}

#[test]
fn modes_and_owners_are_applied_and_what_is_unknown_is_refused() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let spec = "
        containers:
        - volumeMounts:
          - {name: v, mountPath: /v}
          - {name: disk, mountPath: /disk}
          - {name: memory, mountPath: /memory}
          - {name: info, mountPath: /info}
        volumes:
        - {name: disk, emptyDir: {mode: 1000}}
        - {name: memory, emptyDir: {medium: Memory, mode: 488}}
        - name: info
          downwardAPI:
            defaultUser: 1000
            items:
            - {path: default, fieldRef: {fieldPath: metadata.name}}
            - {path: own, user: 2000, fieldRef: {fieldPath: metadata.name}}";
    let accepted = static_pod(&test, &node, "accepted", with_volume("", spec));
    let options =
        "containers: [{volumeMounts: [{name: v, mountPath: /v, bindMountOptions: [noexec]}]}]";
    let unknown = "spec.volumes[v] has no source of a kind that kubelet-rs knows";
    let refused = [
        ("kind", with_volume("tape: {drive: 1}", ""), unknown),
        ("bare", with_volume(json!({"tape": null}), ""), unknown),
        (
            "options",
            with_volume("emptyDir: {}", options),
            "volumeMounts[v].bindMountOptions is not supported",
        ),
    ]
    .map(|(name, spec, message)| (static_pod(&test, &node, name, spec), message));
    let source = with_volume("projected: {sources: [{ticket: {path: x}}]}", "");
    static_pod(&test, &node, "source", source);
    // The API server leaves this of a source whose gate it has off.
    let emptied = with_volume("projected: {sources: [{}]}", "");
    test.pod("emptied", node.spec(emptied)).until_ready();

    assert_eq!(accepted.sh("stat -c %a /v"), "777");
    upstream_kubelet_fails("it drops the fields, whose gates are off or absent", || {
        assert_eq!(
            accepted.sh("stat -c %a /disk /memory; stat -Lc %u /info/default /info/own"),
            "1750\n750\n1000\n2000"
        );
    });
    upstream_kubelet_fails(
        "it drops what it does not know, and makes an emptyDir",
        || {
            for (pod, message) in &refused {
                pod.until_event("UnsupportedField", message);
            }
            // An unknown projection may be of an API object, so the manifest itself is refused.
            eventually("the refusal", || {
                node.journal("kubelet")
                    .contains("source.json: field spec.volumes[0]: a static pod may not refer")
            });
            for uid in ["kind", "bare", "source"] {
                assert!(!node.exists(&format!("{PODS_DIRECTORY}/{uid}/volumes")));
            }
        },
    );
}
