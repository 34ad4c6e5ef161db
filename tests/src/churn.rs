//! Creates and deletes short-lived pods, each of which must run exactly once and leave nothing behind.

use std::collections::VecDeque;

use crate::{Daemon, Node, ObjectExt, Pod, Test, json, lab, wait_for};

pub struct PodChurn<'a> {
    test: &'a Test,
    node: &'a Node,
    in_flight: VecDeque<Pod>,
    uids: Vec<String>,
    /// The number of pods whose start was cancelled by the kubelet's death. Each may have run once or not at all.
    interrupted_starts: usize,
}

impl<'a> PodChurn<'a> {
    pub fn new(test: &'a Test, node: &'a Node) -> Self {
        test.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: churn}, data: {a: b}}");
        Self {
            test,
            node,
            in_flight: VecDeque::new(),
            uids: Vec::new(),
            interrupted_starts: 0,
        }
    }

    /// Starts a pod, and does not wait for it.
    pub fn add(&mut self) {
        let spec = json!({
            "restartPolicy": "Never",
            "volumes": [{"name": "runs", "hostPath": {"path": self.directory(), "type": "DirectoryOrCreate"}},
                {"name": "words", "configMap": {"name": "churn"}}],
            "containers": [{"sh": "cat /words/a && hostname >>/runs/list",
                "volumeMounts": [{"name": "runs", "mountPath": "/runs"}, {"name": "words", "mountPath": "/words"}]}],
        });
        let pod = self
            .test
            .pod(&format!("churn-{}", self.uids.len()), self.node.spec(spec));
        self.uids.push(pod.get().uid().to_owned());
        self.in_flight.push_back(pod);
    }

    /// Waits for the oldest pods to succeed and deletes them, until only `remaining` are in flight.
    #[track_caller]
    pub fn reap(&mut self, remaining: usize) {
        for pod in self
            .in_flight
            .drain(..self.in_flight.len().saturating_sub(remaining))
        {
            let has_ended = |pod: &crate::Value| ["Succeeded", "Failed"].contains(&pod.phase());
            let ended = wait_for(&format!("{} to end", pod.name), || {
                Some(pod.get()).filter(has_ended)
            });
            if start_was_interrupted(ended.terminated("main")["message"].text()) {
                self.interrupted_starts += 1;
            } else {
                assert_eq!(
                    ended.phase(),
                    "Succeeded",
                    "{}: {}",
                    pod.name,
                    ended["status"]
                );
            }
            pod.delete();
        }
    }

    /// Checks that no pod ran twice and that all are cleaned up. Returns the number of pods.
    #[track_caller]
    pub fn finish(mut self) -> usize {
        self.reap(0);
        assert_eq!(
            self.node
                .sh(&format!("sort {}/list | uniq -d", self.directory())),
            "",
            "pods that ran twice"
        );
        let runs: usize = self
            .node
            .sh(&format!("wc -l <{}/list", self.directory()))
            .parse()
            .expect("a count");
        assert!(
            (self.uids.len() - self.interrupted_starts..=self.uids.len()).contains(&runs),
            "{runs} of {} ran",
            self.uids.len()
        );
        self.node.until_pods_cleaned_up(&self.uids);
        self.uids.len()
    }

    fn directory(&self) -> String {
        format!("/var/tmp/{}", self.test.namespace)
    }
}

/// Ours fails a pod for a cancelled start only if its process may have run. Upstream also does for an earlier step.
fn start_was_interrupted(message: &str) -> bool {
    let was_cancelled = message.contains("context canceled");
    match lab::kubelet() {
        Daemon::Ours => was_cancelled && message.contains("failed to start containerd task"),
        Daemon::Upstream => {
            was_cancelled || message.contains("failed to start shim: signal: killed")
        }
    }
}
