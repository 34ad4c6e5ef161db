//! Settings and gates that few distributions use, and that change what happens to a pod.

use blackbox::storage::with_volume;
use blackbox::*;

#[test]
fn without_cgroups_per_qos_containers_are_still_limited_and_measured() {
    let test = Test::new();
    let node = Throwaway::boot();
    // runc's systemd driver needs a parent slice.
    node.sh("sed -i /SystemdCgroup/d /etc/containerd/config.toml; systemctl restart containerd");
    node.join("{cgroupsPerQOS: false, enforceNodeAllocatable: [], cgroupDriver: cgroupfs, cgroupRoot: ''}");
    let pod = test.pod(
        "plain",
        node.spec("containers: [{resources: {limits: {memory: 64Mi}}}]"),
    );
    let uid = pod.until_ready().uid().to_owned();

    let limit =
        pod.sh("cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes");
    assert_eq!(limit, (64 << 20).to_string());
    assert_eq!(node.sh("find /sys/fs/cgroup -name '*kubepods*'"), "");
    eventually("the pod's figures", || {
        let summary = yaml(&api::get_raw(&format!(
            "/api/v1/nodes/{}/proxy/stats/summary",
            node.name
        )));
        let pod = &summary["pods"][0];
        [pod, &pod["containers"][0]]
            .iter()
            .all(|stats| stats["memory"]["workingSetBytes"].as_u64() > Some(0))
    });
    let spec = "containers: [{sh: head -c 4000000 /dev/zero >/file; sleep 600, resources: {limits: {ephemeral-storage: 1Mi}}}]";
    let greedy = test.pod("greedy", node.spec(spec));
    greedy.until("its eviction", |pod| pod["status"]["reason"] == "Evicted");
    pod.delete();
    node.until_pods_cleaned_up(&[uid]);
}

#[test]
fn ids_per_pod_is_the_size_of_a_user_namespace() {
    let test = Test::new();
    let node = Throwaway::boot();
    node.switch_containerd("2");
    node.allow_user_namespaces();
    node.join("userNamespaces: {idsPerPod: 131072}");
    let pod = test.pod("mapped", node.spec("hostUsers: false"));
    pod.until_ready();
    let mapping = pod.sh("cat /proc/self/uid_map");
    let numbers: Vec<u32> = mapping.split_whitespace().flat_map(str::parse).collect();
    upstream_kubelet_fails("1.34.3 ignores the field", || {
        let is_whole =
            matches!(numbers[..], [0, first, 131_072] if first > 0 && first % 131_072 == 0);
        assert_that(is_whole, &mapping);
    });
}

#[test]
fn nfs_is_mounted_through_the_mounter() {
    let test = Test::new();
    let node = Throwaway::boot();
    // It mounts a tmpfs, since the host's kernel may lack NFS.
    node.write(
        "/opt/chroot/mounter",
        "#!/bin/bash\nmount -t tmpfs tmpfs \"${!#}\"; echo \"$*\" >\"${!#}/call\"\n",
    );
    node.sh("chmod +x /opt/chroot/mounter; mkdir -p /opt/chroot/rootfs/etc");
    node.add_kubelet_flags("--experimental-mounter-path=/opt/chroot/mounter");
    node.join("");
    let pod = test.pod(
        "client",
        node.spec(with_volume("nfs: {server: files.test, path: /share}", "")),
    );
    pod.until_ready();
    let call = pod.sh("cat /v/call");
    assert!(
        call.starts_with("mount -t nfs ") && call.contains(" files.test:/share "),
        "{call}"
    );
    let resolver = node.sh("cat /opt/chroot/rootfs/etc/resolv.conf");
    assert!(
        resolver.starts_with("nameserver 10.96.0.10\n"),
        "{resolver}"
    );
}

#[test]
fn gates_forgive_slow_exec_probes_and_shorten_back_offs() {
    let test = Test::new();
    let gates = "featureGates: {ExecProbeTimeout: false, ReduceDefaultCrashLoopBackOffDecay: true}";
    let node = Throwaway::ready(gates);
    let probe = "{exec: {command: [sleep, '5']}, periodSeconds: 1, failureThreshold: 1}";
    let slow = test.pod(
        "slow",
        node.spec(format!("containers: [{{livenessProbe: {probe}}}]")),
    );
    let crashing = test.pod("crashing", node.spec("containers: [{sh: exit 1}]"));

    crashing.until_seen("a back-off of less than ten seconds", |pod| {
        let message = pod.container("main")["state"]["waiting"]["message"].as_str();
        message.is_some_and(|message| {
            [1, 2, 4, 8]
                .iter()
                .any(|n| message.starts_with(&format!("back-off {n}s ")))
        })
    });
    slow.until_event("Unhealthy", "errored");
    assert_eq!(slow.get().restarts("main"), 0);
}

#[test]
fn a_node_that_someone_else_registered_gets_our_label() {
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    node.sh("systemctl stop kubelet");
    let unlabelled = node.patch("metadata: {labels: {kubelet-rs/version: null}}");
    assert!(unlabelled["metadata"]["labels"]["kubelet-rs/version"].is_null());
    node.add_kubelet_flags("--register-node=false");
    node.sh("systemctl start kubelet");
    node.until("our label", |node| {
        node["metadata"]["labels"]["kubelet-rs/version"] == env!("CARGO_PKG_VERSION")
    });
}
