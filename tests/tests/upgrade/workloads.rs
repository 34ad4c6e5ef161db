//! Pods that make a kubelet keep state: with probes, restarts, volumes, a device, a resize, and a static one.

use blackbox::csi_driver::CsiDriver;
use blackbox::storage::{merged, with_volume};
use blackbox::*;

const STATIC_MANIFEST: &str = "/etc/kubernetes/manifests/static.json";

/// The timeouts are long so that a busy machine fails no probe.
const WEB_POD_SPEC: &str = "
    metadata: {labels: {app: web}}
    initContainers:
    - {name: init, sh: 'true'}
    - {name: sidecar, restartPolicy: Always, startupProbe: {exec: {command: ['true']}, timeoutSeconds: 20}}
    containers:
    - image: server
      args: [ready]
      startupProbe: {httpGet: {port: 8080}, periodSeconds: 1, timeoutSeconds: 20, failureThreshold: 100}
      readinessProbe: {httpGet: {port: 8080, path: /check/ready}, periodSeconds: 1, timeoutSeconds: 20}
      livenessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, timeoutSeconds: 20}";

const CRASH_ONCE_POD_SPEC: &str =
    "containers: [{idle: '[ -e /v/ran ] || { touch /v/ran; exit 1; }'}]";

const VOLUMES_POD_SPEC: &str = "
    volumes:
    - {name: config, configMap: {name: words}}
    - {name: secret, secret: {secretName: words}}
    - {name: projected, projected: {sources: [{configMap: {name: words}}, {serviceAccountToken: {path: token}}]}}
    - {name: disk, emptyDir: {}}
    - {name: memory, emptyDir: {medium: Memory}}
    containers:
    - idle: echo hello
      volumeMounts:
      - {name: config, mountPath: /config}
      - {name: config, mountPath: /fixed, subPath: word}
      - {name: secret, mountPath: /secret}
      - {name: projected, mountPath: /projected}
      - {name: disk, mountPath: /disk}
      - {name: disk, mountPath: /part, subPath: part}
      - {name: memory, mountPath: /memory}
      - {name: v, mountPath: /csi}";
const DATA_FILES: &str = "/disk/data /part/data /memory/data /csi/data";

pub struct Workloads<'a> {
    test: &'a Test,
    node: &'a Node,
    driver: &'a CsiDriver<'a>,
    web: Pod,
    crashed: Pod,
    stored: Pod,
    device: Pod,
}

impl<'a> Workloads<'a> {
    pub fn start(test: &'a Test, node: &'a Node, driver: &'a CsiDriver<'a>) -> Self {
        set_word(test, "first");
        create_deployment(test, node);
        let static_pod = create_static_pod(test, node);
        let crashed = test.pod(
            "crashed",
            node.spec(with_volume("emptyDir: {}", CRASH_ONCE_POD_SPEC)),
        );
        let claim = driver.create_claim("data", "", "");
        let stored = test.pod("stored", node.spec(with_volume(claim, VOLUMES_POD_SPEC)));
        device_plugin::deploy(test, node);
        let device = device_plugin::pod_with_devices(test, node, "device", 1);
        create_resized_pod(test, node);

        static_pod.until_ready();
        until_ready_after_restarts(&crashed, 1);
        stored.sh(&format!("echo kept | tee {DATA_FILES}"));
        Self {
            test,
            node,
            driver,
            web: test.ready_pods("app=web", 1).remove(0),
            crashed,
            stored,
            device,
        }
    }

    /// Checks that the running kubelet manages the pods, without disturbing them. `stage` names the pod and the data
    /// that the check creates.
    pub fn check_served(&self, stage: &str) {
        self.check_volumes(stage);
        self.check_devices(stage);
        assert_eq!(self.test.kubectl(&["logs", "stored"]).ok(), "hello");
        let probes = || self.web.http("/requests").matches("/check/ready").count();
        let so_far = probes();
        eventually("more readiness probes", || probes() > so_far + 1);
    }

    fn check_volumes(&self, word: &str) {
        set_word(self.test, word);
        eventually("the edits to reach their files", || {
            let words = self
                .stored
                .try_sh("main", "cat /config/word /secret/word /projected/word");
            words.stdout == word.repeat(3)
        });
        assert_eq!(self.stored.sh("cat /fixed"), "first");
        self.stored.sh("test -s /projected/token");
        let data = self.stored.sh(&format!("cat {DATA_FILES}"));
        assert_eq!(data, ["kept"; 4].join("\n"));
        for method in ["NodeUnpublishVolume", "NodeUnstageVolume"] {
            assert!(self.driver.calls(method).is_empty(), "{method} was called");
        }
    }

    /// A new pod takes two of the three devices, and must not get the one that is in use.
    fn check_devices(&self, name: &str) {
        eventually("the plugin to register again", || {
            self.node
                .exists("/var/lib/kubelet/device-plugins/widget.sock")
        });
        device_plugin::until_device_count(self.node, "3", "3");
        let newcomer = device_plugin::pod_with_devices(self.test, self.node, name, 2);
        let given = newcomer.sh("echo $WIDGETS");
        let held = self.device.sh("echo $WIDGETS");
        assert_eq!(given.len(), 2);
        assert!(!given.contains(&held), "{held} is also in {given}");
        let uid = newcomer.get().uid().to_owned();
        newcomer.delete();
        newcomer.until_gone();
        self.node.until_pods_cleaned_up(&[uid]);
    }

    /// Checks that a failing probe still takes effect, and that restart counts go on from before the upgrade. This
    /// disturbs the pods.
    pub fn check_probes_and_restarts(&self) {
        self.crashed.try_sh("main", "kill 1");
        self.web.http("/off/ready");
        self.web.until("not ready", |pod| !pod.is("Ready"));
        until_ready_after_restarts(&self.crashed, 2);
    }

    /// Removes every pod but the CSI driver's, and checks that nothing of them stays on the node.
    pub fn tear_down(&self) {
        let mut pods = api::list("Pod", &self.test.namespace, "");
        pods.retain(|pod| pod.name() != "driver");
        self.node.sh(&format!("rm {STATIC_MANIFEST}"));
        self.test.delete("Deployment", "web");
        for pod in &pods {
            self.test.delete("Pod", pod.name());
        }
        let uids: Vec<_> = pods.iter().map(uid_on_node).collect();
        self.node.until_pods_cleaned_up(&uids);
        eventually("the CSI volume to be unstaged", || !self.driver.is_staged());
    }
}

fn set_word(test: &Test, word: &str) {
    for (kind, field) in [("ConfigMap", "data"), ("Secret", "stringData")] {
        let metadata = json!({"name": "words"});
        test.apply(
            json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, field: {"word": word}}),
        );
    }
}

fn create_deployment(test: &Test, node: &Node) {
    let pod = pod_manifest("web", &node.spec(WEB_POD_SPEC).to_string());
    let template = json!({"metadata": pod["metadata"], "spec": pod["spec"]});
    let spec = json!({"selector": {"matchLabels": {"app": "web"}}, "template": template});
    test.apply(merged(
        json!({"spec": spec}),
        "{apiVersion: apps/v1, kind: Deployment, metadata: {name: web}}",
    ));
}

fn create_static_pod(test: &Test, node: &Node) -> Pod {
    let mut manifest = pod_manifest("static", "nodeName: null");
    manifest["metadata"]["namespace"] = test.namespace.as_str().into();
    node.write(STATIC_MANIFEST, manifest.to_string());
    test.pod_named(&format!("static-{}", node.name))
}

fn create_resized_pod(test: &Test, node: &Node) {
    let small = "containers: [{resources: {limits: {memory: 32Mi}}}]";
    let pod = test.pod("resized", node.spec(small));
    pod.until_ready();
    let larger = r#"{"spec": {"containers": [{"name": "main", "resources": {"limits": {"memory": "48Mi"}}}]}}"#;
    let patch = [
        "patch",
        "pod",
        "resized",
        "--subresource=resize",
        "-p",
        larger,
    ];
    test.kubectl(&patch).ok();
    pod.until("its new size", |pod| {
        pod.container("main")["resources"]["limits"]["memory"] == "48Mi"
    });
}

fn until_ready_after_restarts(pod: &Pod, count: u64) {
    pod.until(&format!("ready after {count} restarts"), |pod| {
        pod.is("Ready") && pod.restarts("main") == count
    });
}

/// A static pod has another UID than its mirror.
fn uid_on_node(pod: &Value) -> &str {
    let mirrored = &pod["metadata"]["annotations"]["kubernetes.io/config.mirror"];
    mirrored.as_str().unwrap_or(pod.uid())
}
