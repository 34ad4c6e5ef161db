//! One test's namespace.

use std::fmt::Display;
use std::net::SocketAddr;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{iter, thread};

use serde_json::{Value, json};

use crate::pod::{Pod, PodHistory};
use crate::wait::wait_for_prerequisite;
use crate::{Node, ObjectExt, Output, api, lab, pod_manifest, run, spec, wait_for, yaml};

/// A namespace for one test. Dropping it deletes the namespace, and first prints its pods, events and logs if the test
/// has failed.
pub struct Test {
    pub namespace: String,
    history: Arc<PodHistory>,
    cluster_objects: Mutex<Vec<Value>>,
}

impl Test {
    /// Also moves this thread into the lab's network, from where nodes and pods are reached.
    #[expect(clippy::new_without_default, reason = "it changes the cluster")]
    pub fn new() -> Self {
        let thread = thread::current();
        let name = thread
            .name()
            .and_then(|path| path.rsplit("::").next())
            .unwrap_or("test")
            .replace('_', "-");
        let suffix: String = iter::repeat_with(fastrand::lowercase).take(5).collect();
        let namespace = format!("{name:.18}-{suffix}");
        api::apply(
            "",
            &json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}),
        );
        let test = Self {
            history: PodHistory::record(&namespace),
            namespace,
            cluster_objects: Mutex::default(),
        };
        wait_for_prerequisite("the namespace's service account", || {
            test.get("ServiceAccount", "default")
                .is_object()
                .then_some(())
        });
        wait_for_prerequisite("the namespace's root certificate", || {
            test.get("ConfigMap", "kube-root-ca.crt")
                .is_object()
                .then_some(())
        });
        test
    }

    /// Creates a pod from its spec in YAML or JSON, completed by [`pod_manifest`].
    #[track_caller]
    pub fn pod(&self, name: &str, spec: impl Display) -> Pod {
        let created = api::apply(&self.namespace, &pod_manifest(name, &spec.to_string()));
        self.history.await_version(&created);
        self.pod_named(name)
    }

    /// A handle on a pod that a controller or a kubelet creates, now or later.
    pub fn pod_named(&self, name: &str) -> Pod {
        Pod::new(&self.namespace, name, &self.history)
    }

    /// Waits until exactly so many pods have these labels, and all are ready.
    #[track_caller]
    pub fn ready_pods(&self, labels: &str, count: usize) -> Vec<Pod> {
        wait_for(&format!("{count} ready pods with {labels}"), || {
            let pods = api::list("Pod", &self.namespace, labels);
            let done = pods.len() == count && pods.iter().all(|pod| pod.is("Ready"));
            done.then(|| pods.iter().map(|pod| self.pod_named(pod.name())).collect())
        })
    }

    /// Creates or updates the objects of a manifest, and returns the last. `$NAMESPACE` in it is this test's.
    /// Cluster-wide objects are deleted with the test too.
    #[track_caller]
    pub fn apply(&self, manifest: impl Display) -> Value {
        let mut last = Value::Null;
        for document in spec::dedent(&manifest.to_string())
            .replace("$NAMESPACE", &self.namespace)
            .split("\n---\n")
        {
            let object = yaml(document);
            last = api::apply(&self.namespace, &object);
            if last["metadata"]["namespace"] != *self.namespace {
                self.cluster_objects
                    .lock()
                    .expect("no panic under the lock")
                    .push(last.clone());
            }
        }
        last
    }

    /// Makes a Service on port 80 for the pods whose label `app` is this, and returns its address.
    #[track_caller]
    pub fn expose(&self, app: &str, target_port: u16) -> SocketAddr {
        let spec =
            json!({"selector": {"app": app}, "ports": [{"port": 80, "targetPort": target_port}]});
        let service = self.apply(
            json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": app}, "spec": spec}),
        );
        SocketAddr::new(
            service["spec"]["clusterIP"]
                .text()
                .parse()
                .expect("a cluster IP"),
            80,
        )
    }

    /// The object, or null if there is none.
    #[track_caller]
    pub fn get(&self, kind: &str, name: &str) -> Value {
        api::get(kind, &self.namespace, name)
    }

    /// See [`api::patch`].
    #[track_caller]
    pub fn patch(&self, kind: &str, name: &str, change: impl Display) -> Value {
        api::patch(kind, &self.namespace, name, &yaml(&change.to_string()))
    }

    #[track_caller]
    pub fn delete(&self, kind: &str, name: &str) {
        api::delete(kind, &self.namespace, name, None);
    }

    /// Waits until the object passes the check, and returns it.
    #[track_caller]
    pub fn until(
        &self,
        kind: &str,
        name: &str,
        what: &str,
        check: impl Fn(&Value) -> bool,
    ) -> Value {
        wait_for(&format!("{kind} {name}: {what}"), || {
            Some(self.get(kind, name)).filter(&check)
        })
    }

    /// `kubectl` in this namespace, for a caller that streams.
    pub fn kubectl_command(&self) -> Command {
        let mut command = lab::command();
        command.args(["run", "kubectl", "--namespace", &self.namespace]);
        command
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Output {
        run(self.kubectl_command().args(arguments), b"")
    }

    fn report(&self) {
        for pod in api::list("Pod", &self.namespace, "") {
            println!(
                "--- pod {} on {}: {}",
                pod.name(),
                pod["spec"]["nodeName"],
                pod["status"]
            );
        }
        println!("--- events");
        for event in api::list("Event", &self.namespace, "") {
            let [time, reason, message] =
                ["lastTimestamp", "reason", "message"].map(|field| event[field].text());
            println!(
                "{time} {} {reason} x{}: {message}",
                event["involvedObject"]["name"].text(),
                event["count"]
            );
        }
        for node in Node::shared() {
            let script = format!(
                "journalctl -u kubelet -u kube-proxy -o cat | grep {} | tail -n 15 | cut -c-500",
                self.namespace
            );
            println!(
                "--- the daemons of {} on this namespace\n{}",
                node.name,
                node.try_sh(&script).stdout
            );
        }
    }
}

impl Drop for Test {
    fn drop(&mut self) {
        self.history.stop();
        // The clean-up runs in its own thread, since a second panic in this one would abort all tests.
        let failed = thread::panicking();
        let clean_up = || {
            if failed {
                self.report();
            }
            // Delete the pods directly, since the namespace controller waits five seconds first.
            for pod in api::list("Pod", &self.namespace, "") {
                api::delete("Pod", &self.namespace, pod.name(), Some(1));
            }
            api::delete("Namespace", "", &self.namespace, None);
            for object in self
                .cluster_objects
                .lock()
                .expect("no panic under the lock")
                .iter()
            {
                api::delete(
                    object["kind"].text(),
                    object["metadata"]["namespace"].text(),
                    object.name(),
                    None,
                );
            }
        };
        let cleaned = thread::scope(|scope| scope.spawn(clean_up).join());
        assert!(
            failed || cleaned.is_ok(),
            "cannot clean up {}",
            self.namespace
        );
    }
}
