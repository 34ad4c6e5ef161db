//! Short pods that come and go, each of which must run exactly once and leave nothing behind.

use std::collections::VecDeque;

use crate::{Node, Pod, Test, View, json, wait_for};

pub struct Churn<'a> {
    test: &'a Test,
    node: &'a Node,
    under_way: VecDeque<Pod>,
    uids: Vec<String>,
    /// Pods whose process may or may not have begun when the kubelet died, and which must not be run again.
    in_doubt: usize,
}

impl<'a> Churn<'a> {
    pub fn new(test: &'a Test, node: &'a Node) -> Self {
        test.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: churn}, data: {a: b}}");
        Self {
            test,
            node,
            under_way: VecDeque::new(),
            uids: Vec::new(),
            in_doubt: 0,
        }
    }

    /// Starts a pod, and does not wait for it.
    pub fn add(&mut self) {
        let spec = json!({
            "restartPolicy": "Never",
            "volumes": [{"name": "runs", "hostPath": {"path": self.folder(), "type": "DirectoryOrCreate"}},
                {"name": "words", "configMap": {"name": "churn"}}],
            "containers": [{"sh": "cat /words/a && hostname >>/runs/list",
                "volumeMounts": [{"name": "runs", "mountPath": "/runs"}, {"name": "words", "mountPath": "/words"}]}],
        });
        let pod = self
            .test
            .pod(&format!("churn-{}", self.uids.len()), self.node.spec(spec));
        self.uids.push(pod.get().uid().to_owned());
        self.under_way.push_back(pod);
    }

    /// Waits for the oldest pods to succeed, and deletes them, until so many are left.
    #[track_caller]
    pub fn reap(&mut self, left: usize) {
        for pod in self
            .under_way
            .drain(..self.under_way.len().saturating_sub(left))
        {
            let has_ended = |pod: &crate::Value| ["Succeeded", "Failed"].contains(&pod.phase());
            let ended = wait_for(&format!("{} to end", pod.name), || {
                Some(pod.get()).filter(has_ended)
            });
            let message = ended.terminated("main")["message"].text();
            if message.contains("failed to start containerd task")
                && message.contains("context canceled")
            {
                self.in_doubt += 1;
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

    /// Returns how many pods have run.
    #[track_caller]
    pub fn finish(mut self) -> usize {
        self.reap(0);
        assert_eq!(
            self.node
                .sh(&format!("sort {}/list | uniq -d", self.folder())),
            "",
            "pods that ran twice"
        );
        let runs: usize = self
            .node
            .sh(&format!("wc -l <{}/list", self.folder()))
            .parse()
            .expect("a count");
        assert!(
            (self.uids.len() - self.in_doubt..=self.uids.len()).contains(&runs),
            "{runs} of {} ran",
            self.uids.len()
        );
        self.node.until_rid_of(&self.uids);
        self.uids.len()
    }

    fn folder(&self) -> String {
        format!("/var/tmp/{}", self.test.namespace)
    }
}
