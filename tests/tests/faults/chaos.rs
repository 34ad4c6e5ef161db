//! Every fault in a seeded order, and daemons killed at random moments, under pod churn and traffic.

use std::thread::sleep;
use std::time::Duration;

use blackbox::storage::with_volume;
use blackbox::*;

use crate::fault::Fault;

const STEADY_POD_SPEC: &str = "{metadata: {labels: {app: web}}, containers: [{image: server,
    livenessProbe: {httpGet: {port: 8080}, periodSeconds: 1, failureThreshold: 20, timeoutSeconds: 20}}]}";
const PROBED_POD_SPEC: &str = "containers: [{image: server, args: [good],
    readinessProbe: {httpGet: {port: 8080, path: /check/good}, periodSeconds: 1, failureThreshold: 1, timeoutSeconds: 20}}]";

/// Runs `disruption` on a new node, and checks that its long-running pods, their data and their Service are not
/// affected.
fn run_under_load(disruption: impl FnOnce(&Test, &Node, &mut PodChurn<'_>, &mut fastrand::Rng)) {
    let test = Test::new();
    let node = Throwaway::boot();
    node.sh("mkdir -p /var/lib/kubelet && mount -t tmpfs -o size=20m disk /var/lib/kubelet");
    node.join("");
    node.until_ready();
    node.switch_proxy(lab::proxy(), "");
    let steady = ["one", "two"].map(|name| {
        test.pod(
            name,
            node.spec(with_volume("emptyDir: {}", STEADY_POD_SPEC)),
        )
    });
    let before = steady.each_ref().map(|pod| {
        let ready = pod.until_ready();
        pod.sh("echo kept >/v/data");
        ready
    });
    let mut churn = PodChurn::new(&test, &node);
    let mut random = fastrand::Rng::with_seed(env_number("SEED", 1));

    let failures = failures_during(&node, test.expose("web", 8080), || {
        disruption(&test, &node, &mut churn, &mut random)
    });
    assert_eq!(failures, [""; 0]);
    println!("{} pods ran once each", churn.finish());
    for (pod, before) in steady.iter().zip(before) {
        assert_eq!(
            (pod.get().container("main"), pod.sh("cat /v/data").as_str()),
            (before.container("main"), "kept")
        );
    }
}

#[test]
fn status_catches_up_after_each_fault() {
    run_under_load(|test, node, churn, random| {
        let witness = test.pod("witness", node.spec(PROBED_POD_SPEC));
        let mut faults = Fault::ALL;
        let mut is_good = witness.until_ready().is("Ready");
        random.shuffle(&mut faults);
        for fault in faults {
            println!("{}: {fault:?}", jiff::Timestamp::now());
            churn.add();
            sleep(Duration::from_millis(random.u64(..300)));
            fault.begin(test, node);
            churn.add();
            is_good = !is_good;
            witness.http(if is_good { "/on/good" } else { "/off/good" });
            sleep(Duration::from_millis(random.u64(2000..4000)));
            fault.end(test, node);
            witness.until(&format!("its readiness after {fault:?}"), |pod| {
                pod.is("Ready") == is_good
            });
            churn.reap(0);
        }
    });
}

#[test]
fn daemons_that_are_killed_at_random_moments_lose_nothing() {
    run_under_load(|_, node, churn, random| {
        for kill in 1..=env_number("KILLS", 8) {
            churn.add();
            sleep(Duration::from_millis(random.u64(..700)));
            let unit = if kill % 4 == 0 {
                "kube-proxy"
            } else {
                "kubelet"
            };
            node.sh(&format!(
                "systemctl kill --kill-whom main --signal KILL {unit}; systemctl restart {unit}"
            ));
            churn.reap(2);
        }
    });
}

/// strace delays each system call that changes a file, and the kubelet is killed during that delay.
#[test]
fn a_kubelet_that_is_killed_between_the_steps_of_its_writes_loses_nothing() {
    const WRITE_SYSCALLS: &str =
        "/^(mkdir|rename|symlink|unlink|rmdir|f?chmod|f?chown|fsync|mount|move_mount|umount)";
    run_under_load(|_, node, churn, _| {
        let stride = env_number("STRIDE", 15);
        for step in (env_number("SEED", 1) % stride + 1..).step_by(stride as usize) {
            let process = node.sh("systemctl show -P MainPID kubelet");
            let trace = format!(
                "strace -qq -f -z -e signal=none -e trace='{WRITE_SYSCALLS}' -e inject='{WRITE_SYSCALLS}:delay_exit=20ms'"
            );
            let kill =
                format!("sed -n '{step}{{p;q}}' | grep . >/run/last-step && kill -9 {process}");
            node.write(
                "/run/killer",
                format!("{trace} -p {process} 2>&1 | {{ {kill}; }}"),
            );
            node.sh(": >/run/last-step; systemd-run --collect --unit killer sh /run/killer");
            let is_traced = format!(
                "test -d /proc/{process} && ! grep -q 'TracerPid:.0' /proc/{process}/task/*/status"
            );
            eventually("strace to attach", || node.try_sh(&is_traced).success);
            churn.add();
            churn.reap(0);
            eventually("the pod's directory to go", || {
                node.sh("ls /var/lib/kubelet/pods | wc -l") == "2"
            });
            node.try_sh("systemctl stop killer");
            match node.sh("cat /run/last-step; systemctl start kubelet") {
                none if none.is_empty() => {
                    return assert!(step > 30, "a pod's life has more steps than {step}");
                }
                last => println!("killed after step {step}: {last}"),
            }
        }
    });
}
