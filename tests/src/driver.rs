//! The CSI driver of `tests/plugin`, as a pod. Each test has its own, named like its namespace.

use std::fmt::Display;

use crate::storage::{claim, merged, mounts_with};
use crate::{Node, Pod, Test, Value, View, api, eventually, json, lab, wait_for};

pub const STAGES: &str = "STAGE_UNSTAGE_VOLUME";

/// The calls that tests may ask about. A misspelt one would seem never to have been made.
const METHODS: [&str; 7] = [
    "NodeExpandVolume",
    "NodeGetVolumeStats",
    "NodePublishVolume",
    "NodeStageVolume",
    "NodeUnpublishVolume",
    "NodeUnstageVolume",
    "NotifyRegistrationStatus",
];

pub struct Driver<'a> {
    test: &'a Test,
    node: &'a Node,
    pub name: String,
    pub folder: String,
}

impl<'a> Driver<'a> {
    /// Declares the driver with these fields of a `CSIDriver`'s spec, and does not start it.
    pub fn declare(test: &'a Test, node: &'a Node, settings: &str) -> Self {
        lab::push_storage();
        let name = test.namespace.clone();
        let spec = merged(json!({"attachRequired": false}), settings);
        test.apply(
            json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": {"name": name}, "spec": spec}),
        );
        Self {
            test,
            node,
            folder: format!("/var/csi/{name}"),
            name,
        }
    }

    pub fn running(test: &'a Test, node: &'a Node, settings: &str, abilities: &[&str]) -> Self {
        let driver = Self::declare(test, node, settings);
        driver.start(abilities);
        driver
    }

    /// Returns once the `CSINode` lists the driver.
    pub fn start(&self, abilities: &[&str]) -> Pod {
        let paths = [
            ("kubelet", "/var/lib/kubelet"),
            ("data", "/var/csi"),
            ("devices", "/dev"),
        ];
        let mut mounts = paths.map(|(name, path)| json!({"name": name, "mountPath": path}));
        mounts[0]["mountPropagation"] = "Bidirectional".into();
        let container = json!({
            "image": "plugin:1", "args": ([&["csi", &self.name], abilities].concat()),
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
            self.entry().is_object()
        });
        pod
    }

    pub fn stop(&self) {
        let pod = self.test.pod_named("driver");
        pod.delete();
        pod.until_gone();
    }

    /// The driver's entry in the `CSINode`, or null.
    pub fn entry(&self) -> Value {
        let csi_node = self.test.get("CSINode", &self.node.name);
        csi_node["spec"]["drivers"]
            .items()
            .iter()
            .find(|entry| entry["name"] == *self.name)
            .cloned()
            .unwrap_or_default()
    }

    /// A claim on the volume `handle`. `source` and `spec` are further fields of the PersistentVolume.
    pub fn claim(&self, handle: &str, source: impl Display, spec: impl Display) -> Value {
        let source = merged(json!({"driver": self.name, "volumeHandle": handle}), source);
        claim(self.test, handle, merged(json!({"csi": source}), spec))
    }

    #[track_caller]
    pub fn calls(&self, method: &str) -> Vec<Value> {
        assert!(METHODS.contains(&method), "no method is called {method:?}");
        let log = self
            .node
            .try_sh(&format!("cat {}/calls", self.folder))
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
    pub fn next_call(&self, method: &str, seen: usize) -> Value {
        wait_for(&format!("a call of {method}"), || {
            self.calls(method).into_iter().skip(seen).next_back()
        })
    }

    /// Sets a switch such as `hold-NodeStageVolume`.
    pub fn set(&self, switch: &str) {
        self.node.write(&format!("{}/{switch}", self.folder), "");
    }

    pub fn clear(&self, switch: &str) {
        self.node.sh(&format!("rm {}/{switch}", self.folder));
    }

    pub fn is_staged(&self) -> bool {
        !mounts_with(
            self.node,
            &format!("/plugins/kubernetes.io/csi/{}/", self.name),
        )
        .is_empty()
    }

    /// Plays the driver's controller, which attaches volumes.
    pub fn attach(&self) {
        let attachment = wait_for("a VolumeAttachment", || {
            api::list("VolumeAttachment", "", "")
                .into_iter()
                .find(|each| each["spec"]["attacher"] == *self.name)
        });
        let status = json!({"status": {"attached": true, "attachmentMetadata": {"lun": "3"}}});
        self.test.patch(
            "VolumeAttachment",
            &format!("{}/status", attachment.name()),
            status,
        );
    }
}

/// The other pods go first, since they need the driver for that. Nothing may stay mounted.
impl Drop for Driver<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return println!(
                "--- the driver's calls\n{}",
                self.node
                    .try_sh(&format!("cut -c-200 {}/calls", self.folder))
                    .stdout
            );
        }
        let users = || {
            api::list("Pod", &self.name, "")
                .into_iter()
                .filter(|pod| pod.name() != "driver")
        };
        users().for_each(|pod| self.test.delete("Pod", pod.name()));
        eventually("the driver's pods to go", || users().count() == 0);
        eventually("the driver's volumes to be unstaged", || !self.is_staged());
        assert_eq!(
            self.node.sh(&format!("ls {}/published", self.folder)),
            "",
            "volumes that stay published"
        );
        assert_eq!(
            self.node
                .try_sh(&format!("cat {}/faults", self.folder))
                .stdout,
            "",
            "calls out of order"
        );
    }
}
