//! Runs the CSI driver of `tests/plugin` as a pod. Each test has its own driver, named after the test's namespace.

use std::fmt::Display;

use crate::storage::{create_bound_claim, merged, mounts_containing};
use crate::{Node, ObjectExt, Pod, Test, Value, api, eventually, json, lab, wait_for};

pub const STAGE_UNSTAGE_VOLUME: &str = "STAGE_UNSTAGE_VOLUME";

/// The methods that tests may ask about. Without this list, a misspelt method would look as if it was never called.
const KNOWN_METHODS: [&str; 7] = [
    "NodeExpandVolume",
    "NodeGetVolumeStats",
    "NodePublishVolume",
    "NodeStageVolume",
    "NodeUnpublishVolume",
    "NodeUnstageVolume",
    "NotifyRegistrationStatus",
];

pub struct CsiDriver<'a> {
    test: &'a Test,
    node: &'a Node,
    pub name: String,
    /// Where on the node the driver keeps its volumes, its log of calls and the injected faults.
    pub directory: String,
}

impl<'a> CsiDriver<'a> {
    /// Creates the `CSIDriver` object with these fields in its spec, and does not start the driver's pod.
    pub fn create_object(test: &'a Test, node: &'a Node, settings: &str) -> Self {
        Self::create_named(test, node, &test.namespace, settings)
    }

    /// As [`Self::create_object`], to stand in for a real driver. Only one test may use each name.
    pub fn create_named(test: &'a Test, node: &'a Node, name: &str, settings: &str) -> Self {
        lab::push_storage_images();
        let name = name.to_owned();
        let spec = merged(json!({"attachRequired": false}), settings);
        test.apply(
            json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": {"name": name}, "spec": spec}),
        );
        Self {
            test,
            node,
            directory: format!("/var/csi/{name}"),
            name,
        }
    }

    /// Creates the `CSIDriver` object and starts the driver.
    pub fn deploy(test: &'a Test, node: &'a Node, settings: &str, capabilities: &[&str]) -> Self {
        let driver = Self::create_object(test, node, settings);
        driver.start(capabilities);
        driver
    }

    /// Starts the driver's pod with these node capabilities, and waits until the `CSINode` lists the driver.
    pub fn start(&self, capabilities: &[&str]) -> Pod {
        let paths = [
            ("kubelet", "/var/lib/kubelet"),
            ("data", "/var/csi"),
            ("devices", "/dev"),
        ];
        let mut mounts = paths.map(|(name, path)| json!({"name": name, "mountPath": path}));
        mounts[0]["mountPropagation"] = "Bidirectional".into();
        let container = json!({
            "image": "plugin:1", "args": ([&["csi", &self.name], capabilities].concat()),
            "securityContext": {"privileged": true}, "volumeMounts": mounts,
        });
        let volumes =
            paths.map(|(name, path)| json!({"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}}));
        let pod = self.test.pod(
            "driver",
            self.node
                .spec(json!({"containers": [container], "volumes": volumes})),
        );
        eventually("the driver to be in the CSINode", || {
            self.csi_node_entry().is_object()
        });
        pod
    }

    pub fn stop(&self) {
        let pod = self.test.pod_named("driver");
        pod.delete();
        pod.until_gone();
    }

    /// The driver's entry in the `CSINode`, or null.
    pub fn csi_node_entry(&self) -> Value {
        let csi_node = self.test.get("CSINode", &self.node.name);
        csi_node["spec"]["drivers"]
            .items()
            .iter()
            .find(|entry| entry["name"] == *self.name)
            .cloned()
            .unwrap_or_default()
    }

    /// Creates a bound claim on the volume `handle`, and returns a pod's volume for it. `source` has more fields for
    /// the PersistentVolume's `csi`, and `spec` for its spec.
    pub fn create_claim(&self, handle: &str, source: impl Display, spec: impl Display) -> Value {
        let source = merged(json!({"driver": self.name, "volumeHandle": handle}), source);
        create_bound_claim(self.test, handle, merged(json!({"csi": source}), spec))
    }

    /// The requests that the driver has received for this method, oldest first.
    #[track_caller]
    pub fn calls(&self, method: &str) -> Vec<Value> {
        assert!(
            KNOWN_METHODS.contains(&method),
            "no method is called {method:?}"
        );
        let log = self
            .node
            .try_sh(&format!("cat {}/calls", self.directory))
            .stdout;
        let calls = log
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        calls
            .filter(|call| call["method"] == method)
            .map(|call| call["request"].clone())
            .collect()
    }

    /// Waits until there have been more than `seen` such calls, and returns the last.
    pub fn wait_for_call(&self, method: &str, seen: usize) -> Value {
        wait_for(&format!("a call of {method}"), || {
            self.calls(method).into_iter().skip(seen).next_back()
        })
    }

    /// Makes the driver hold or fail a call. Examples are `hold-NodeStageVolume` and `fail-NodePublishVolume`.
    pub fn inject_fault(&self, fault: &str) {
        self.node.write(&format!("{}/{fault}", self.directory), "");
    }

    pub fn clear_fault(&self, fault: &str) {
        self.node.sh(&format!("rm {}/{fault}", self.directory));
    }

    pub fn is_staged(&self) -> bool {
        !mounts_containing(
            self.node,
            &format!("/plugins/kubernetes.io/csi/{}/", self.name),
        )
        .is_empty()
    }

    /// Marks the `VolumeAttachment` as attached, as the external attacher would.
    pub fn attach(&self) {
        self.set_attachment_status(json!({"attached": true, "attachmentMetadata": {"lun": "3"}}));
    }

    pub fn set_attachment_status(&self, status: Value) {
        let attachment = wait_for("a VolumeAttachment", || {
            api::list("VolumeAttachment", "", "")
                .into_iter()
                .find(|each| each["spec"]["attacher"] == *self.name)
        });
        let status = json!({"status": status});
        self.test.patch(
            "VolumeAttachment",
            &format!("{}/status", attachment.name()),
            status,
        );
    }
}

/// Deletes the test's other pods while the driver can still unmount their volumes, and checks that nothing stays
/// mounted.
impl Drop for CsiDriver<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return println!(
                "--- the driver's calls\n{}",
                self.node
                    .try_sh(&format!("cut -c-200 {}/calls", self.directory))
                    .stdout
            );
        }
        let other_pods = || {
            api::list("Pod", &self.test.namespace, "")
                .into_iter()
                .filter(|pod| pod.name() != "driver")
        };
        other_pods().for_each(|pod| self.test.delete("Pod", pod.name()));
        eventually("the driver's pods to go", || other_pods().count() == 0);
        eventually("the driver's volumes to be unstaged", || !self.is_staged());
        assert_eq!(
            self.node.sh(&format!("ls {}/published", self.directory)),
            "",
            "volumes that stay published"
        );
        assert_eq!(
            self.node
                .try_sh(&format!("cat {}/faults", self.directory))
                .stdout,
            "",
            "calls out of order"
        );
    }
}
