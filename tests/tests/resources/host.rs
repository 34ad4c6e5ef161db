//! The kubelet's own place on its host.

use blackbox::*;

/// The unit `rootless` holds a user and a mount namespace. The kubelet enters both. containerd enters only the second,
/// since the node's network belongs to the initial user namespace.
fn move_into_user_namespace(node: &Node) {
    node.sh("mkdir -p /var/lib/kubelet
        systemd-run --unit rootless --service-type notify -p NotifyAccess=all \
          unshare --user --map-users 0:0:65536 --map-groups 0:0:65536 --mount --propagation shared \
          sh -c 'systemd-notify --ready; exec sleep infinity'
        holder=$(systemctl show -P MainPID rootless)
        enter() {
          mkdir -p /etc/systemd/system/$1.service.d
          systemctl cat $1 | sed -e :a -e '/\\\\$/{N;s/\\\\\\n//;ba}' | grep ^ExecStart= | tail -n 1 |
            sed \"s|=|=nsenter --target $holder $2 |; i [Service]\\\\nExecStart=\" >/etc/systemd/system/$1.service.d/99-rootless.conf
        }
        enter containerd --mount
        enter kubelet '--user --mount'
        systemctl daemon-reload
        systemctl restart containerd");
}

#[test]
fn in_a_user_namespace_the_gate_forgives_the_kernels_tunables_and_pods_run() {
    let node = Throwaway::ready("");
    // The lab has put this file over the host's setting, which must not be uncovered.
    node.sh("systemctl stop kubelet; echo 0 >/run/kernel.panic; mount -o remount,bind,ro /proc/sys/kernel/panic");
    move_into_user_namespace(&node);
    node.try_sh("systemctl start kubelet");
    eventually("advice to turn on the gate", || {
        node.journal("kubelet").contains("KubeletInUserNamespace")
    });

    node.reconfigure_kubelet("{featureGates: {KubeletInUserNamespace: true}}");
    let test = Test::new();
    test.apply("{apiVersion: v1, kind: Secret, metadata: {name: key}, stringData: {key: hidden}}");
    let spec = "
        securityContext: {fsGroup: 7}
        volumes: [{name: key, secret: {secretName: key}}]
        containers:
        - resources: {limits: {memory: 32Mi}}
          volumeMounts: [{name: key, mountPath: /key, subPath: key}]";
    let pod = test.pod("rootless", node.spec(spec));
    assert_eq!(pod.sh("echo $(cat /key) $(stat -c %g /key)"), "hidden 7");
    let uid_map = node.sh("xargs </proc/$(systemctl show -P MainPID kubelet)/uid_map");
    assert_eq!(uid_map, "0 0 65536");
    pod.delete();
    pod.until_gone();
}

#[test]
fn the_kubelet_and_processes_with_no_cgroup_are_moved_and_the_lock_is_handed_over() {
    let node = Throwaway::boot();
    // On cgroup v2 a node's root cgroup cannot hold a process, and the kubelet stays in its service.
    let is_v1 = node.exists("/sys/fs/cgroup/memory");
    node.sh("systemd-run --unit stray sleep infinity");
    let pid_of = |unit| format!("$(systemctl show -P MainPID {unit})");
    if is_v1 {
        let stray = pid_of("stray");
        node.sh(&format!(
            "for file in /sys/fs/cgroup/*/cgroup.procs; do echo {stray} >$file; done"
        ));
    }
    node.add_kubelet_flags("--lock-file=/run/kubelet.lock --exit-on-lock-contention");
    node.join("{kubeletCgroups: /daemon, systemCgroups: /strays}");
    node.until_ready();
    let cgroup_of = |unit| {
        let pid = pid_of(unit);
        node.sh(&format!(
            "sed -En 's/.*:memory:|^0:://p' /proc/{pid}/cgroup | head -n 1"
        ))
    };
    if is_v1 {
        eventually("both to be moved", || {
            ["kubelet", "stray"].map(cgroup_of) == ["/daemon", "/strays"]
        });
    } else {
        upstream_kubelet_fails("it leaves its service", || {
            assert_eq!(cgroup_of("kubelet"), "/kubelet.slice/kubelet.service");
        });
    }
    assert_eq!(cgroup_of("containerd"), "/system.slice/containerd.service");

    node.sh("systemd-run --unit contender flock /run/kubelet.lock sh -c 'touch /run/has-lock; sleep infinity'");
    eventually("the lock to be handed over", || {
        node.exists("/run/has-lock")
    });
}

#[test]
fn default_sysctls_reach_a_pod_that_does_not_set_them_itself() {
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    node.reconfigure_kubelet(
        "{featureGates: {DefaultPodSysctls: true},
          defaultPodSysctls: {net.core.somaxconn: '777', net.ipv4.tcp_syncookies: '2'}}",
    );
    let test = Test::new();
    let spec = "{securityContext: {sysctls: [{name: net/ipv4/tcp_syncookies, value: '0'}]}, containers: [{}]}";
    let pod = test.pod("tuned", node.spec(spec));
    let script = "cd /proc/sys/net; echo $(cat core/somaxconn ipv4/tcp_syncookies)";
    assert_eq!(pod.sh(script), "777 0");
}
