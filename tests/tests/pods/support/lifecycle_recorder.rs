//! Records the order of containers' actions in a host directory, which outlives them.

use std::fmt::Display;

use blackbox::{Node, Pod, Test, Value, eventually, json};

/// Gives each container two commands: `note WORD` records the word, and `gate NAME` blocks until [`Self::open_gate`] is
/// called.
pub(crate) struct LifecycleRecorder<'a> {
    test: &'a Test,
    node: Node,
    directory: String,
}

impl<'a> LifecycleRecorder<'a> {
    pub(crate) fn new(test: &'a Test) -> Self {
        Self::on(test, &Node::named("node1"))
    }

    pub(crate) fn on(test: &'a Test, node: &Node) -> Self {
        let directory = format!("/var/lib/notes/{}", test.namespace);
        node.sh(&format!(
            r#"mkdir -p {directory}; cd {directory}
            printf '#!/bin/sh\necho "$1" >>/usr/local/bin/notes' >note
            printf '#!/bin/sh\nuntil [ -e /usr/local/bin/$1.open ]; do sleep 0.3; done' >gate
            touch notes; chmod +x note gate"#
        ));
        Self {
            test,
            node: node.clone(),
            directory,
        }
    }

    /// The spec, bound to this node, with the commands in every container.
    #[track_caller]
    pub(crate) fn spec(&self, spec: impl Display) -> Value {
        let mut spec = self.node.spec(spec);
        spec["volumes"] = json!([{"name": "notes", "hostPath": {"path": self.directory}}]);
        for list in ["initContainers", "containers"] {
            for container in spec
                .get_mut(list)
                .and_then(Value::as_array_mut)
                .into_iter()
                .flatten()
            {
                container["volumeMounts"] =
                    json!([{"name": "notes", "mountPath": "/usr/local/bin"}]);
            }
        }
        spec
    }

    #[track_caller]
    pub(crate) fn pod(&self, name: &str, spec: impl Display) -> Pod {
        self.test.pod(name, self.spec(spec))
    }

    pub(crate) fn open_gate(&self, gate: &str) {
        self.node
            .write(&format!("{}/{gate}.open", self.directory), "");
    }

    pub(crate) fn read(&self) -> Vec<String> {
        self.node
            .sh(&format!("cat {}/notes", self.directory))
            .lines()
            .map(Into::into)
            .collect()
    }

    /// Waits until this many notes are recorded, and asserts that they equal `expected`.
    #[track_caller]
    pub(crate) fn until(&self, expected: &[&str]) {
        eventually(&format!("the notes {expected:?}"), || {
            self.read().len() >= expected.len()
        });
        assert_eq!(self.read(), expected);
    }
}
