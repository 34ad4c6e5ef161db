//! Pods from the manifest directory, and their mirrors.

use blackbox::*;

use crate::support::{LifecycleRecorder, call_runtime, running_containers};

const MANIFEST_DIRECTORY: &str = "/etc/kubernetes/manifests";

fn manifest(test: &Test, name: &str, spec: impl ToString) -> String {
    let mut pod = pod_manifest(name, &spec.to_string());
    pod["metadata"]["namespace"] = test.namespace.as_str().into();
    pod["spec"]
        .as_object_mut()
        .expect("a spec")
        .remove("nodeName");
    format!("{pod:#}")
}

/// A shared node's manifest directory. Dropping it removes the files that are named after the test's namespace.
struct SharedManifestDirectory<'a> {
    test: &'a Test,
    node: Node,
}

impl<'a> SharedManifestDirectory<'a> {
    fn new(test: &'a Test) -> Self {
        Self {
            test,
            node: Node::named("node2"),
        }
    }

    /// `NAME` stands for the test's namespace.
    fn path(&self, name: &str) -> String {
        format!("{MANIFEST_DIRECTORY}/{name}").replace("NAME", &self.test.namespace)
    }
}

impl Drop for SharedManifestDirectory<'_> {
    fn drop(&mut self) {
        self.node
            .try_sh(&format!("rm -f {}", self.path("{.,}NAME*")));
    }
}

fn mirror(test: &Test, node: &Node, name: &str) -> Pod {
    test.pod_named(&format!("{name}-{}", node.name))
}

fn annotation<'a>(pod: &'a Value, name: &str) -> &'a str {
    pod["metadata"]["annotations"][format!("kubernetes.io/config.{name}")].text()
}

#[test]
fn a_mirror_pod_follows_its_manifest() {
    let test = Test::new();
    let directory = SharedManifestDirectory::new(&test);
    let node = directory.node.clone();
    let path = directory.path("NAME.json");
    let pod = mirror(&test, &node, "web");
    node.write(
        &path,
        manifest(&test, "web", "containers: [{idle: echo one}]"),
    );
    let first = pod.until_ready();
    assert_eq!(
        (annotation(&first, "source"), annotation(&first, "mirror")),
        ("file", annotation(&first, "hash"))
    );
    assert_eq!(
        first["metadata"]["ownerReferences"][0]["uid"],
        node.get().uid()
    );
    eventually("its log, in the directory that the hash names", || {
        pod.logs("main") == "one\n"
    });

    pod.delete();
    let again = pod.until("a new mirror", |pod| {
        pod.uid() != first.uid() && pod.is("Ready")
    });
    assert_eq!(again.container_id("main"), first.container_id("main"));

    node.write(
        &path,
        manifest(&test, "web", "containers: [{idle: echo two}]"),
    );
    let edited = pod.until("the edit", |pod| {
        annotation(pod, "hash") != annotation(&first, "hash") && pod.is("Ready")
    });
    assert_eq!(
        running_containers(&node, &test.namespace),
        [edited.container_id("main")]
    );

    node.sh(&format!("rm {path}"));
    pod.until_gone();
    eventually("its container to stop", || {
        running_containers(&node, &test.namespace).is_empty()
    });
}

#[test]
fn an_init_container_that_the_runtime_has_lost_counts_as_completed() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let spec = "initContainers: [{name: init, sh: exit 0}]";
    node.write(
        &format!("{MANIFEST_DIRECTORY}/web.json"),
        manifest(&test, "web", spec),
    );
    let pod = mirror(&test, &node, "web");
    let first = pod.until_ready();
    call_runtime(&node, "RemoveContainer", first.container_id("init"));
    upstream_kubelet_fails_before("1.36", "it shows the container as waiting", || {
        for keeps_mirror in [true, false] {
            node.sh("systemctl stop kubelet");
            if !keeps_mirror {
                test.kubectl(&["delete", "pod", &pod.name, "--force"]).ok();
            }
            node.sh("systemctl start kubelet");
            let adopted = pod.until("the init container's end", |pod| {
                let end = &pod["status"]["initContainerStatuses"][0]["state"]["terminated"];
                end["reason"] == "Completed"
                    && end["message"]
                        .text()
                        .starts_with("Unable to get init container status")
            });
            assert_eq!(adopted.container_id("main"), first.container_id("main"));
        }
    });
}

#[test]
fn manifests_are_read_as_go_reads_them_and_get_defaults() {
    let test = Test::new();
    let directory = SharedManifestDirectory::new(&test);
    let node = directory.node.clone();
    let namespace = &test.namespace;
    let saved_on_windows = format!(
        "\u{feff}# A comment
apiVersion: v1
kind: Pod
metadata: {{name: windows, namespace: {namespace}}}
spec:
  hostNetwork: yes
  securityContext: {{runAsUser: 0644}}
  containers:
    - name: main
      image: {TEST_SERVER_IMAGE}
      env: [{{name: PORT_OFFSET, value: '1'}}]
      resources: {{limits: {{cpu: 0.5, memory: 64Mi}}}}
      readinessProbe: {{httpGet: {{port: 8081}}}}
"
    );
    lab::push_test_server();
    node.write(&directory.path(".NAME.yaml"), manifest(&test, "hidden", ""));
    node.write(
        &directory.path("NAME.yaml"),
        saved_on_windows.replace('\n', "\r\n"),
    );
    node.write(
        &directory.path("NAME-no-extension"),
        manifest(&test, "json", ""),
    );

    let windows = mirror(&test, &node, "windows");
    let ready = windows.until_ready();
    assert_eq!(
        (windows.sh("id -u").as_str(), windows.ip()),
        ("420", node.ip())
    );
    assert_eq!(ready["status"]["qosClass"], "Guaranteed");
    assert!(
        ready["spec"]["tolerations"]
            .items()
            .contains(&json!({"operator": "Exists", "effect": "NoExecute"}))
    );
    let json = mirror(&test, &node, "json");
    json.until_ready();
    assert!(json.sh("cat /etc/resolv.conf").contains("10.96.0.10"));
    json.try_sh("main", "kill 1");
    json.until("a restart", |pod| pod.restarts("main") == 1);
    assert!(mirror(&test, &node, "hidden").get().is_null());
}

#[test]
fn a_broken_manifest_is_reported_and_leaves_its_pod_alone() {
    let test = Test::new();
    let node = Throwaway::ready("fileCheckFrequency: 1s");
    let path = format!("{MANIFEST_DIRECTORY}/web.yaml");
    let good = manifest(&test, "web", "");
    node.write(&path, &good);
    let running = mirror(&test, &node, "web").until_ready();
    let undisturbed =
        || running_containers(&node, &test.namespace) == [running.container_id("main")];

    node.write(&path, "apiVersion: v1\nkind: Pod\nmetadata: name: web\n");
    eventually("a report with the file and the line", || {
        node.journal("kubelet")
            .lines()
            .any(|line| line.contains("web.yaml") && line.contains("line 3"))
    });
    upstream_kubelet_fails(
        "it takes a file that it cannot read for one that was removed",
        || {
            holds_for(
                seconds(4),
                "the pod runs on under a broken file",
                undisturbed,
            );
            for unfinished in ["", &good[..good.len() / 2], &good] {
                node.write(&path, unfinished);
                holds_for(
                    seconds(2),
                    "the pod runs on while the file is written again",
                    undisturbed,
                );
            }
        },
    );
}

#[test]
fn a_manifest_that_is_removed_and_written_again_at_once_restarts_its_pod() {
    let test = Test::new();
    let directory = SharedManifestDirectory::new(&test);
    let (node, path) = (&directory.node, directory.path("NAME.json"));
    let aside = directory.path(".NAME.json");
    node.write(&path, manifest(&test, "web", ""));
    let pod = mirror(&test, node, "web");
    pod.until_ready();
    node.sh(&format!("cp {path} {aside}; rm {path}; cp {aside} {path}"));
    let restarted = pod.until("a restart", |pod| {
        pod.is("Ready") && pod.restarts("main") == 1
    });

    node.sh(&format!("mv {aside} {path}"));
    holds_for(
        seconds(2),
        "a file that takes the place of its twin restarts nothing",
        || running_containers(node, &test.namespace) == [restarted.container_id("main")],
    );
}

#[test]
fn a_static_pod_that_is_put_back_waits_for_its_predecessor() {
    let test = Test::new();
    let directory = SharedManifestDirectory::new(&test);
    let node = directory.node.clone();
    let path = directory.path("NAME.json");
    let aside = format!("/root/{}.json", test.namespace);
    let notes = LifecycleRecorder::on(&test, &node);
    let script =
        "trap 'note stopping; gate go; note stopped; exit' TERM; note started; sleep 9999 & wait";
    let spec =
        notes.spec(json!({"terminationGracePeriodSeconds": 600, "containers": [{"sh": script}]}));
    node.write(&path, manifest(&test, "db", spec));
    notes.until(&["started"]);
    node.sh(&format!("mv {path} {aside}"));
    notes.until(&["started", "stopping"]);
    node.sh(&format!("mv {aside} {path}"));
    holds_for(seconds(4), "no second copy", || notes.read().len() == 2);
    notes.open_gate("go");
    notes.until(&["started", "stopping", "stopped", "started"]);
    mirror(&test, &node, "db").until_ready();
}

#[test]
fn static_pods_start_restart_and_stop_with_no_api_server() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let notes = LifecycleRecorder::on(&test, &node);
    let rule = "OUTPUT -p tcp --dport 6443 -j REJECT --reject-with tcp-reset";
    node.sh(&format!("iptables -w -I {rule}; systemctl restart kubelet"));

    let path = format!("{MANIFEST_DIRECTORY}/lonely.json");
    let sick = "containers: [{idle: note sick, livenessProbe: {tcpSocket: {port: 1}, periodSeconds: 1, failureThreshold: 2}}]";
    node.write(&path, manifest(&test, "lonely", notes.spec(sick)));
    eventually("a restart by the probe", || notes.read().len() >= 2);
    node.write(
        &path,
        manifest(
            &test,
            "lonely",
            notes.spec("containers: [{idle: note well}]"),
        ),
    );
    upstream_kubelet_fails(
        "it stops no pod until it has heard from the API server",
        || {
            eventually("the edit", || notes.read().contains(&"well".into()));
            assert_eq!(running_containers(&node, &test.namespace).len(), 1);
        },
    );

    node.sh(&format!("iptables -w -D {rule}"));
    let edited =
        |pod: &Value| pod["spec"]["containers"][0]["livenessProbe"].is_null() && pod.is("Ready");
    assert_eq!(
        mirror(&test, &node, "lonely")
            .until("a mirror of the edit", edited)
            .restarts("main"),
        0
    );
}
