//! AppArmor, swap and the clock, which a node that shares the host's kernel must leave alone.

use blackbox::*;

const PROFILE: &str =
    "profile no-notes flags=(attach_disconnected) { file, signal, capability, deny /tmp/notes w, }";
const SWAP_MEBIBYTES: u64 = 256;

pub fn prepare(node: &Node) {
    node.write("/root/profile", PROFILE);
    node.sh(&format!(
        "apparmor_parser /root/profile; fallocate -l {SWAP_MEBIBYTES}M /swap; chmod 600 /swap; mkswap /swap; swapon /swap"
    ));
}

pub fn profiles_confine_and_only_burstable_pods_swap(node: &Node) {
    let test = Test::new();
    let spec = "
        securityContext: {appArmorProfile: {type: Localhost, localhostProfile: no-notes}}
        containers:
        - {name: shared, resources: {requests: {memory: 400Mi}}}
        - {name: default, securityContext: {appArmorProfile: {type: RuntimeDefault}}, resources: {limits: {memory: 64Mi}}}
        - {name: free, securityContext: {appArmorProfile: {type: Unconfined}}}";
    let pod = test.pod("confined", node.spec(spec));
    pod.until("ready", |pod| pod.is("Ready"));
    let names = ["shared", "default", "free"];
    let script = "echo $(cat /proc/1/attr/current) $(touch /tmp/notes 2>/dev/null && echo writes)";
    // Debian gives runc a profile that allows everything, and a container with none of its own inherits that.
    let expected = [
        "no-notes (enforce)",
        "cri-containerd.apparmor.d (enforce) writes",
        "runc (unconfined) writes",
    ];
    assert_eq!(names.map(|name| pod.try_sh(name, script).ok()), expected);

    let swap = |name| {
        pod.try_sh(name, "cat /sys/fs/cgroup/memory.swap.max")
            .ok()
            .parse::<u64>()
            .expect("a number")
            >> 20
    };
    let memory: u64 = node
        .sh("awk '/MemTotal/ {print $2}' /proc/meminfo")
        .parse()
        .expect("a number");
    assert_eq!(
        names.map(swap),
        [SWAP_MEBIBYTES * (400 << 10) / memory, 0, 0]
    );
    pod.delete();
    eventually("the pod to go", || pod.get().is_null());
}

pub fn a_jump_of_the_clock_disturbs_no_pod(node: &Node) {
    let test = Test::new();
    let probed =
        "containers: [{image: server, livenessProbe: {httpGet: {port: 8080}, timeoutSeconds: 20}}]";
    let steady = test.pod("steady", node.spec(probed));
    let before = steady.until_ready();
    node.sh("date --set '+2 hours'");
    let crasher = test.pod("crasher", node.spec("containers: [{sh: exit 1}]"));
    crasher.until("a long back-off", |pod| {
        pod.restarts("main") == 2 && pod.waiting_reason("main") == "CrashLoopBackOff"
    });
    node.sh("date --set '-2 hours'");
    upstream_kubelet_fails("it waits until the clock has caught up", || {
        crasher.until("another run", |pod| pod.restarts("main") > 2);
    });
    assert_eq!(steady.get().container("main"), before.container("main"));
    assert!(node.get().is("Ready"));
}
