//! Resource claims when the driver, the sandbox or the kubelet fails.

use blackbox::dra_driver::{DRIVER_NAME, DraDriver};
use blackbox::*;

use crate::dra::*;

const CHECKPOINT: &str = "/var/lib/kubelet/dra_manager_state";

fn until_explained(driver: &DraDriver<'_>, pod: &Pod, text: &str) {
    upstream_kubelet_fails("it has no such command", || {
        let command = format!("kubelet explain {}/{}", driver.test.namespace, pod.name);
        let has_command = driver.node.exists("/run/kubelet-rs/console.sock");
        assert_that(has_command, "no operator's socket");
        eventually(&format!("explain to say {text:?}"), || {
            let answer = driver.node.try_sh(&command).stdout;
            answer.lines().take(3).any(|line| line.contains(text))
        });
    });
}

#[test]
fn a_driver_that_is_away_slow_or_failing_holds_up_only_its_own_pods() {
    let node = Throwaway::boot();
    let test = Test::new();
    let driver = set_up(&test, &node);
    let away = format!("DRA driver {DRIVER_NAME} is not registered");
    let [impatient, pod] = ["impatient", "patient"].map(|name| driver.pod_with_claim(name, name));
    for pod in [&impatient, &pod] {
        pod.until_event("FailedPrepareDynamicResources", &away);
    }
    until_explained(&driver, &pod, &away);
    impatient.delete();
    impatient.until_gone();

    driver.write(&format!("fail-{PREPARE}"), "");
    driver.start("driver", "v1beta1.DRAPlugin");
    let failure = format!("{PREPARE} failed for ResourceClaim patient: told to fail");
    pod.until_event("FailedPrepareDynamicResources", &failure);
    driver.write(&format!("hold-{PREPARE}"), "");
    driver.remove(&format!("fail-{PREPARE}"));
    let slow = driver.pod_with_claim("slow", "slow");
    driver.until_called("slow", PREPARE);
    until_explained(
        &driver,
        &slow,
        &format!("{DRIVER_NAME} has been asked to prepare"),
    );
    test.pod("plain", node.spec("")).until_ready();
    assert!(!slow.get().was_created("main"));
    slow.delete();
    driver.remove(&format!("hold-{PREPARE}"));
    slow.until_gone();
    assert_eq!(devices(&pod, "main"), "a=patient b=patient");
    assert_eq!(driver.prepared_claims(), ["patient"]);

    // The control plane frees the claim of a pod that has ended, so that phase must wait for the driver.
    driver.write(&format!("fail-{UNPREPARE}"), "");
    driver.create_claim("job");
    let job = "{restartPolicy: Never, resourceClaims: [{name: gpu, resourceClaimName: job}], containers: [{sh: 'true'}]}";
    let job = driver.pod("job", job);
    pod.delete();
    driver.until_called("job", UNPREPARE);
    driver.until_called("patient", UNPREPARE);
    until_explained(
        &driver,
        &job,
        &format!("told to fail (DRA driver {DRIVER_NAME})"),
    );
    holds_for(seconds(2), "both pods to keep their claims", || {
        let is_reserved =
            |claim| test.get("ResourceClaim", claim)["status"]["reservedFor"].is_array();
        let is_live = |pod: &Pod| ["Pending", "Running"].contains(&pod.get().phase());
        is_live(&job) && is_live(&pod) && is_reserved("job") && is_reserved("patient")
    });
    driver.remove(&format!("fail-{UNPREPARE}"));
    job.until_phase("Succeeded");
    pod.until_gone();
    assert_eq!(driver.prepared_claims(), [""; 0]);
}

#[test]
fn a_kubelet_that_is_killed_during_a_call_leaks_nothing_and_a_damaged_checkpoint_stops_it() {
    let node = Throwaway::boot();
    let test = Test::new();
    let driver = set_up(&test, &node);
    driver.start("driver", V1);
    let kill = || node.sh("systemctl kill --signal KILL kubelet; systemctl stop kubelet");

    driver.write(&format!("hold-{PREPARE}"), "");
    let [kept, gone] = ["kept", "gone"].map(|name| driver.pod_with_claim(name, name));
    for claim in ["kept", "gone"] {
        driver.until_called(claim, PREPARE);
    }
    kill();
    gone.delete_with_grace(0);
    driver.remove(&format!("hold-{PREPARE}"));
    eventually("the driver to finish", || {
        driver.prepared_claims() == ["gone", "kept"]
    });
    node.sh("systemctl start kubelet");
    assert_eq!(devices(&kept, "main"), "a=kept b=kept");
    within(
        default_timeout() + seconds(60),
        "the deleted pod's claim to go",
        || driver.prepared_claims() == ["kept"],
    );

    driver.write(&format!("fail-{UNPREPARE}"), "");
    kept.delete();
    driver.until_called("kept", UNPREPARE);
    kill();
    driver.remove(&format!("fail-{UNPREPARE}"));
    node.sh(&format!("cp {CHECKPOINT} /run/intact; sed -i s/kept/kepu/ {CHECKPOINT}; systemctl start --no-block kubelet"));
    eventually("the kubelet to refuse to start", || {
        node.journal("kubelet").contains("dra_manager_state")
    });
    node.install("kubelet-rs");
    let report = node.run_json("kubelet-rs check").1.to_string();
    assert!(
        report.contains("drain the pods that have resource claims"),
        "{report}"
    );
    assert_eq!(driver.prepared_claims(), ["kept"]);
    node.sh(&format!(
        "cp /run/intact {CHECKPOINT}; systemctl restart kubelet"
    ));
    kept.until_gone();
    assert_eq!(driver.prepared_claims(), [""; 0]);
}

#[test]
fn a_pod_that_ends_waits_for_no_other_pod_and_releases_what_it_can() {
    let node = Throwaway::boot();
    let test = Test::new();
    let driver = set_up(&test, &node);
    driver.start("driver", V1);
    let ends_in_spite_of_the_driver = |pod: &Pod| {
        pod.delete();
        upstream_kubelet_fails("its pods wait for the driver", || pod.until_gone());
    };

    // One pod has joined the claim before a restart, and one waits behind the call that prepares it again.
    let joined = driver.pod_with_claim("joined", "shared");
    joined.until_ready();
    driver.write(&format!("hold-{PREPARE}"), "");
    node.sh("systemctl restart kubelet");
    republish_slice(&driver);
    let preparing = driver.pod_with_claim("preparing", "shared");
    eventually("a second call", || driver.calls("shared").len() == 2);
    let waiting = driver.pod_with_claim("waiting", "shared");
    waiting.until("a status", |pod| pod["status"]["startTime"].is_string());
    holds_for(seconds(1), "it to wait", || {
        !waiting.get().is("PodReadyToStartContainers")
    });
    joined.delete();
    joined.until_gone();
    ends_in_spite_of_the_driver(&waiting);
    driver.remove(&format!("hold-{PREPARE}"));
    preparing.until_ready();

    let uid = preparing.get().uid().to_owned();
    let has_mounts = || node.sh("cat /proc/mounts").contains(&uid);
    assert!(has_mounts());
    driver.write(&format!("fail-{UNPREPARE}"), "");
    preparing.delete();
    upstream_kubelet_fails("it unmounts only after it has unprepared", || {
        eventually("its volumes to be released", || !has_mounts());
    });
    assert_eq!(driver.prepared_claims(), ["shared"]);
    driver.remove(&format!("fail-{UNPREPARE}"));
    preparing.until_gone();

    let stuck = driver.pod_with_claim("stuck", "stuck");
    stuck.until_ready();
    node.sh("ln -sf /bin/false /opt/cni/bin/portmap");
    stuck.delete_with_grace(0);
    stuck.until_event("FailedKillPod", "");
    eventually("its claim to be unprepared", || {
        driver.prepared_claims().is_empty()
    });
}

/// Kills the kubelet within a moment of the condition's coming true, while `trigger` runs. `$POD` is the pod's name.
fn kill_when(node: &Node, pod: &str, condition: &str, trigger: impl FnOnce() + Send) {
    let script = format!(
        "cd /var/lib/kubelet; POD={pod}; pid=$(systemctl show -P MainPID kubelet); touch /run/watching
         until {{ {condition}; }} &>/dev/null; do ((SECONDS < 100)); sleep 0.002; done
         kill -KILL $pid; rm /run/watching; systemctl restart kubelet"
    );
    std::thread::scope(|scope| {
        scope.spawn(|| node.sh(&script));
        eventually("the watch to begin", || node.exists("/run/watching"));
        trigger();
    });
    device_plugin::until_registered(node);
}

#[test]
fn a_kill_at_each_step_moves_nothing_and_leaks_nothing() {
    const CALLS: &str = "plugins/dra.example.com/calls";
    const DEVICES: &str = "device-plugins/kubelet_internal_checkpoint";
    let node = Throwaway::boot();
    let test = Test::new();
    node.switch_kubelet(Daemon::Ours);
    let driver = set_up_managers(&test, &node);
    // Each pod is interrupted once on its way up and once on its way down.
    let steps = [
        (
            "grep entries cpu_manager_state",
            "[ -z \"$(pgrep -f '^sleep 4321')\" ]",
        ),
        (
            "grep $POD dra_manager_state",
            "! grep entries cpu_manager_state",
        ),
        (
            &format!("grep Prepare.*$POD {CALLS}"),
            &format!("! grep PodUID {DEVICES}"),
        ),
        (
            "grep $POD /etc/cdi/*.json",
            &format!("grep Unprepare.*$POD {CALLS}"),
        ),
        (
            &format!("grep PodUID {DEVICES}"),
            "! grep $POD /etc/cdi/*.json",
        ),
        (
            "ls -d /var/log/pods/*_${POD}_*",
            "! grep $POD dra_manager_state",
        ),
        (
            "ls -d /var/log/pods/*_${POD}_*/main",
            "! ls -d /var/log/pods/*_${POD}_*",
        ),
    ];
    for (step, (up, down)) in steps.into_iter().enumerate() {
        let name = format!("step{step}");
        let pod = test.pod_named(&name);
        kill_when(&node, &name, up, || {
            drop(pod_with_everything(&driver, &name))
        });
        republish_slice(&driver);
        let shown = pod.sh(SHOW_ALLOCATION);
        assert_eq!(shown, format!("1 0 b {name}"), "killed at: {up}");
        assert!(
            driver
                .calls(&name)
                .iter()
                .all(|call| !call.ends_with(UNPREPARE))
        );
        pod.sh("sleep 4321 >/dev/null 2>&1 &");

        let uid = pod.get().uid().to_owned();
        kill_when(&node, &name, down, || pod.delete());
        republish_slice(&driver);
        pod.until_gone();
        eventually(&format!("all to be free after a kill at: {down}"), || {
            let state = node.sh(&format!(
                "cd /var/lib/kubelet; cat *_manager_state {DEVICES}"
            ));
            !state.contains(&uid) && driver.prepared_claims().is_empty()
        });
    }
}
