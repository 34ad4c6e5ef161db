//! Every fault in a seeded order, and daemons killed at random moments, under pod churn and traffic.

use std::thread::sleep;
use std::time::Duration;

use blackbox::storage::mounting;
use blackbox::*;

use crate::catalogue::Fault;

const STEADY: &str = "{metadata: {labels: {app: web}}, containers: [{image: server,
    livenessProbe: {httpGet: {port: 8080}, periodSeconds: 1, failureThreshold: 20, timeoutSeconds: 20}}]}";
const WITNESS: &str = "containers: [{image: server, args: [good],
    readinessProbe: {httpGet: {port: 8080, path: /check/good}, periodSeconds: 1, failureThreshold: 1, timeoutSeconds: 20}}]";

/// Runs `storm` on a node whose steady pods, data and Service must not notice.
fn weather(storm: impl FnOnce(&Test, &Node, &mut Churn<'_>, &mut fastrand::Rng)) {
    let test = Test::new();
    let node = Throwaway::boot();
    node.sh("mkdir -p /var/lib/kubelet && mount -t tmpfs -o size=20m disk /var/lib/kubelet");
    node.join("");
    node.until_ready();
    node.switch_proxy(lab::proxy(), "");
    let steady =
        ["one", "two"].map(|name| test.pod(name, node.spec(mounting("emptyDir: {}", STEADY))));
    let before = steady.each_ref().map(|pod| {
        let ready = pod.until_ready();
        pod.sh("echo kept >/v/data");
        ready
    });
    let mut churn = Churn::new(&test, &node);
    let mut random = fastrand::Rng::with_seed(knob("SEED", 1));

    let failures = failures_during(&node, test.expose("web", 8080), || {
        storm(&test, &node, &mut churn, &mut random)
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
    weather(|test, node, churn, random| {
        let witness = test.pod("witness", node.spec(WITNESS));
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
    weather(|_, node, churn, random| {
        for kill in 1..=knob("KILLS", 8) {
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

/// strace holds each call that changes a file for a moment, in which the kubelet is killed.
#[test]
fn a_kubelet_that_is_killed_between_the_steps_of_its_writes_loses_nothing() {
    const CHANGES: &str =
        "/^(mkdir|rename|symlink|unlink|rmdir|f?chmod|f?chown|fsync|mount|move_mount|umount)";
    weather(|_, node, churn, _| {
        let stride = knob("STRIDE", 15);
        for step in (knob("SEED", 1) % stride + 1..).step_by(stride as usize) {
            let process = node.sh("systemctl show -P MainPID kubelet");
            let trace = format!(
                "strace -qq -f -z -e signal=none -e trace='{CHANGES}' -e inject='{CHANGES}:delay_exit=20ms'"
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
            eventually("the pod's folder to go", || {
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
