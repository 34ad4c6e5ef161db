//! A full node goes from upstream to ours and back.

use blackbox::csi_driver::{CsiDriver, STAGE_UNSTAGE_VOLUME};
use blackbox::storage::{mounts_containing, with_volume};
use blackbox::*;

use crate::{until_served_by, upstream_node};

const WEB_POD_SPEC: &str = "{metadata: {labels: {app: web}}, containers: [{image: server,
    readinessProbe: {httpGet: {port: 8080}, timeoutSeconds: 20}, livenessProbe: {tcpSocket: {port: 8080}, timeoutSeconds: 20}}]}";
const POD_SPECS: [&str; 8] = [
    WEB_POD_SPEC,
    "{}",
    "{initContainers: [{name: init, sh: 'true'}, {name: sidecar, restartPolicy: Always}]}",
    "{hostNetwork: true}",
    "{containers: [{resources: {limits: {cpu: 50m, memory: 32Mi}}}]}",
    "{containers: [{}, {name: second}], shareProcessNamespace: true}",
    "{volumes: [{name: v, emptyDir: {medium: Memory}}], containers: [{volumeMounts: [{name: v, mountPath: /v, subPath: a}]}]}",
    "{volumes: [{name: v, secret: {secretName: keys}}], containers: [{volumeMounts: [{name: v, mountPath: /v}]}]}",
];

fn set_config_map_word(test: &Test, word: &str) {
    test.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "words"}, "data": {"word": word}}));
}

fn special_pods(test: &Test, node: &Node, driver: &CsiDriver<'_>) -> Vec<Pod> {
    let mut static_pod = pod_manifest("static", "nodeName: null");
    static_pod["metadata"]["namespace"] = test.namespace.as_str().into();
    node.write(
        "/etc/kubernetes/manifests/static.json",
        static_pod.to_string(),
    );
    let resized = test.pod(
        "resized",
        node.spec("containers: [{resources: {limits: {memory: 32Mi}}}]"),
    );
    resized.until_ready();
    let larger = r#"{"spec": {"containers": [{"name": "main", "resources": {"limits": {"memory": "48Mi"}}}]}}"#;
    test.kubectl(&[
        "patch",
        "pod",
        "resized",
        "--subresource=resize",
        "-p",
        larger,
    ])
    .ok();
    resized.until("its new size", |pod| {
        pod.container("main")["resources"]["limits"]["memory"] == "48Mi"
    });
    vec![
        test.pod(
            "reader",
            node.spec(with_volume(
                "configMap: {name: words}",
                "containers: [{idle: echo hello}]",
            )),
        ),
        test.pod(
            "stored",
            node.spec(with_volume(driver.create_claim("data", "", ""), "")),
        ),
        test.pod_named(&format!("static-{}", node.name)),
        device_plugin::deploy(test, node),
        device_plugin::pod_with_devices(test, node, "device", 1),
        resized,
    ]
}

fn containers(pods: &[Pod]) -> Vec<Value> {
    let statuses = pods.iter().map(Pod::get).flat_map(|pod| {
        [
            pod["status"]["initContainerStatuses"].items(),
            pod["status"]["containerStatuses"].items(),
        ]
        .concat()
    });
    statuses
        .map(|status| json!([status["containerID"], status["restartCount"]]))
        .collect()
}

#[test]
fn thirty_mixed_pods_go_to_ours_and_back_with_no_restart() {
    let test = Test::new();
    let node = upstream_node();
    test.apply("{apiVersion: v1, kind: Secret, metadata: {name: keys}, stringData: {key: secret}}");
    set_config_map_word(&test, "first");
    let driver = CsiDriver::deploy(&test, &node, "", &[STAGE_UNSTAGE_VOLUME]);
    let looping = test.pod("looping", node.spec("containers: [{sh: exit 1}]"));
    let mut pods = special_pods(&test, &node, &driver);
    pods.push(test.pod_named("driver"));
    pods.extend(
        POD_SPECS
            .iter()
            .cycle()
            .zip(0..22)
            .map(|(spec, number)| test.pod(&format!("pod-{number}"), node.spec(spec))),
    );
    for pod in &pods {
        pod.until_ready();
    }
    looping.until("a back-off", |pod| pod.restarts("main") > 0);
    let mounts = || node.sh("grep /var/lib/kubelet/ /proc/self/mountinfo | cut -d' ' -f1,5");
    let containers_before = containers(&pods);
    let mounts_before = mounts();
    let ready_since = node.get().condition("Ready")["lastTransitionTime"].clone();
    assert!(!mounts_containing(&node, "globalmount").is_empty());

    let check = |kubelet: Daemon| {
        until_served_by(&node, kubelet);
        set_config_map_word(&test, kubelet.as_str());
        eventually("the edit to reach its file", || {
            // Upstream refreshes a pod's volumes when the pod changes.
            test.pod_named("reader").patch(&format!(
                "metadata: {{annotations: {{nudge: '{}'}}}}",
                fastrand::u32(..)
            ));
            test.kubectl(&["exec", "reader", "--", "cat", "/v/word"])
                .stdout
                == kubelet.as_str()
        });
        assert_eq!(test.kubectl(&["logs", "reader"]).ok(), "hello");
        let newcomer = device_plugin::pod_with_devices(&test, &node, kubelet.as_str(), 1);
        assert_ne!(
            newcomer.sh("echo $WIDGETS"),
            test.pod_named("device").sh("echo $WIDGETS")
        );
        newcomer.delete();
        newcomer.until_gone();
        for pod in &pods {
            pod.until_ready();
        }
        assert_eq!(
            (containers(&pods), mounts()),
            (containers_before.clone(), mounts_before.clone()),
            "on {kubelet:?}"
        );
        assert!(looping.get().restarts("main") > 0 && looping.get().phase() == "Running");
    };
    let service = test.expose("web", 8080);
    let failures = failures_during(&Node::named("node1"), service, || {
        node.sh("kubelet-rs install; kubelet-rs install");
        device_plugin::until_device_count(&node, "3", "3");
        check(Daemon::Ours);
    });
    assert_eq!(failures, [""; 0]);
    assert_eq!(
        node.get().condition("Ready")["lastTransitionTime"],
        ready_since
    );

    node.sh("kubelet-rs uninstall; kubelet-rs uninstall");
    until_served_by(&node, Daemon::Upstream);
    device_plugin::until_device_count(&node, "3", "3");
    check(Daemon::Upstream);
    node.sh("rm /etc/kubernetes/manifests/static.json");
}
