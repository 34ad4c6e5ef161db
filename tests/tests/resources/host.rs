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
