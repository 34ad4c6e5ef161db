//! NFS, huge pages and a power cut.

use blackbox::{Node, ObjectExt, Pod, Test, eventually, holds_for, json, seconds};

pub fn prepare(node: &Node) {
    // Clients would otherwise wait a minute and a half for others to reclaim their locks.
    node.sh("
        echo vm.nr_hugepages=8 >/etc/sysctl.d/pages.conf; sysctl -qp /etc/sysctl.d/pages.conf
        printf '[nfsd]\\ngrace-time=10\\nlease-time=10\\n' >/etc/nfs.conf.d/quick.conf
        mkdir -p /srv/share; echo '/srv/share *(rw,no_root_squash,no_subtree_check)' >/etc/exports
        systemctl restart nfs-server");
}

pub fn check_all(node: &Node) {
    let test = Test::new();
    huge_pages_back_an_empty_dir(&test, node);
    nfs_is_mounted_inline_and_through_a_claim(&test, node);
    a_silent_server_holds_up_its_own_pod_only(&test, node);
    volumes_come_back_after_a_power_cut(&test, node);
}

/// Starts a pod that has the volume at `/v`.
fn pod_with(test: &Test, node: &Node, name: &str, mut volume: blackbox::Value) -> Pod {
    volume["name"] = "v".into();
    let limits = json!({"memory": "64Mi", "hugepages-2Mi": "4Mi"});
    let container = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}], "resources": {"limits": limits}});
    test.pod(
        name,
        node.tolerant_spec(json!({"volumes": [volume], "containers": [container]})),
    )
}

fn ready(pod: Pod) -> Pod {
    pod.until("ready", |pod| pod.is("Ready"));
    pod
}

fn remove(pod: &Pod) {
    let node = pod.node();
    let uid = pod.get().uid().to_owned();
    pod.delete();
    eventually("the pod to go", || pod.get().is_null());
    assert!(!node.sh("cat /proc/mounts").contains(&uid));
}

fn share(node: &Node) -> blackbox::Value {
    json!({"server": node.ip(), "path": "/srv/share"})
}

fn huge_pages_back_an_empty_dir(test: &Test, node: &Node) {
    let pod = ready(pod_with(
        test,
        node,
        "pages",
        json!({"emptyDir": {"medium": "HugePages"}}),
    ));
    assert_eq!(
        pod.sh("awk '$2 == \"/v\" {print $3}' /proc/mounts; stat -fc %S /v"),
        "hugetlbfs\n2097152"
    );
    remove(&pod);
}

fn nfs_is_mounted_inline_and_through_a_claim(test: &Test, node: &Node) {
    let writer = ready(pod_with(test, node, "writer", json!({"nfs": share(node)})));
    assert_eq!(writer.sh("echo kept >/v/file; stat -fc %T /v"), "nfs");
    remove(&writer);

    test.apply(format!(
        "
        apiVersion: v1
        kind: PersistentVolume
        metadata: {{name: $NAMESPACE}}
        spec: {{accessModes: [ReadOnlyMany], capacity: {{storage: 1Gi}}, mountOptions: [vers=4.1], nfs: {}}}
        ---
        apiVersion: v1
        kind: PersistentVolumeClaim
        metadata: {{name: share}}
        spec: {{accessModes: [ReadOnlyMany], volumeName: $NAMESPACE, resources: {{requests: {{storage: 1Gi}}}}}}",
        share(node)
    ));
    let claim = json!({"persistentVolumeClaim": {"claimName": "share", "readOnly": true}});
    let reader = ready(pod_with(test, node, "reader", claim));
    assert_eq!(
        reader.sh("cat /v/file; grep -c ' /v nfs4 ro,.*vers=4.1' /proc/mounts"),
        "kept\n1"
    );
    remove(&reader);
    assert_eq!(node.sh("cat /srv/share/file"), "kept");
}

fn a_silent_server_holds_up_its_own_pod_only(test: &Test, node: &Node) {
    let user = ready(pod_with(test, node, "user", json!({"nfs": share(node)})));
    let is_mounted = format!(
        "grep -q {}/volumes/kubernetes.io~nfs /proc/self/mountinfo",
        user.get().uid()
    );
    node.sh("iptables -w -I INPUT -p tcp --dport 2049 -j DROP");
    user.delete();
    user.until("its container to stop", |pod| {
        pod.terminated("main").is_object()
    });
    holds_for(seconds(20), "the mount waits for its server", || {
        node.try_sh(&is_mounted).says_yes()
    });
    let stuck = pod_with(test, node, "stuck", json!({"nfs": share(node)}));
    eventually("the mount to hang", || {
        node.try_sh("pgrep mount.nfs").success
    });
    remove(&ready(pod_with(
        test,
        node,
        "other",
        json!({"emptyDir": {}}),
    )));
    assert_eq!(stuck.get().phase(), "Pending");
    remove(&stuck);
    node.sh("iptables -w -D INPUT -p tcp --dport 2049 -j DROP");
    eventually("the pod to go", || user.get().is_null());
}

fn volumes_come_back_after_a_power_cut(test: &Test, node: &Node) {
    test.apply(
        "{apiVersion: v1, kind: Secret, metadata: {name: keys}, stringData: {file: secret}}",
    );
    test.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: words}, data: {file: old}}");
    let volumes = [
        ("words", json!({"configMap": {"name": "words"}})),
        ("disk", json!({"emptyDir": {}})),
        ("secret", json!({"secret": {"secretName": "keys"}})),
        ("nfs", json!({"nfs": share(node)})),
    ];
    let pods = volumes
        .map(|(name, volume)| pod_with(test, node, name, volume))
        .map(ready);
    pods[1].sh("echo scratch >/v/file");
    node.sh("sync");
    // Cut the power before the edit is flushed to disk. The command fails, since its connection dies with the machine.
    let file = format!(
        "/var/lib/kubelet/pods/{}/volumes/*/v/file",
        pods[0].get().uid()
    );
    test.patch("ConfigMap", "words", "data: {file: new}");
    node.try_sh(&format!(
        "until grep -q new {file}; do sleep 0.1; done; echo b >/proc/sysrq-trigger"
    ));
    let contents = pods.each_ref().map(|pod| {
        pod.until("a second run", |pod| {
            pod.restarts("main") > 0 && pod.is_running("main")
        });
        pod.sh("cat /v/file")
    });
    assert_eq!(contents, ["new", "scratch", "secret", "kept"]);
    pods.iter().for_each(remove);
}
