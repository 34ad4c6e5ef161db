//! A mount, teardown, runtime or program that hangs must block nothing else.

use blackbox::csi_driver::{CsiDriver, STAGE_UNSTAGE_VOLUME};
use blackbox::storage::with_volume;
use blackbox::*;

use crate::fault::Fault;
use crate::put_static_pod;

#[test]
fn only_the_pods_on_a_mount_that_hangs_wait_for_it() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    // A FUSE server that never answers.
    node.write(
        "/run/hang",
        "exec 3<>/dev/fuse; mount -ci -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 hung /srv/hung; exec sleep inf",
    );
    node.sh("mkdir /srv/hung /var/fine; ln -s /srv/hung /var/link; systemd-run --unit hang bash -e /run/hang");
    eventually("the mount", || {
        node.try_sh("grep /srv/hung /proc/mounts").says_yes()
    });
    let stuck: Vec<_> = (0..20)
        .map(|pod| {
            let directory = if pod % 2 == 0 { "/srv/hung" } else { "/var/link" };
            let volume = |number| {
                let source = json!({"path": format!("{directory}/{pod}-{number}"), "type": "Directory"});
                let name = format!("v{number}");
                (json!({"name": name, "hostPath": source}), json!({"name": name, "mountPath": format!("/{name}")}))
            };
            let (volumes, mounts): (Vec<_>, Vec<_>) = (0..30).map(volume).unzip();
            let spec = json!({"automountServiceAccountToken": false, "volumes": volumes, "containers": [{"volumeMounts": mounts}]});
            test.pod(&format!("stuck-{pod}"), node.spec(spec))
        })
        .collect();
    for pod in &stuck {
        pod.until("a status", |pod| {
            pod.waiting_reason("main") == "ContainerCreating"
        });
    }

    let fine = with_volume(
        "hostPath: {path: /var/fine, type: Directory}",
        "containers: [{idle: echo hello}]",
    );
    test.pod("fine", node.spec(fine)).until_ready();
    eventually("its log", || {
        test.kubectl(&["logs", "fine"]).stdout.trim() == "hello"
    });
    let threads =
        node.sh("cat /proc/$(systemctl show -P MainPID kubelet)/task/*/comm 2>/dev/null || true");
    assert_eq!(threads.matches("volume-io").count(), 4);
    let (_, explanation) = node.run_json(&format!("kubelet explain {}/stuck-0", test.namespace));
    assert!(
        explanation["summary"].text().contains("is not mounted yet"),
        "{explanation}"
    );
    stuck[0].until_event("FailedMount", "has not finished");
    stuck[0].delete();
    stuck[0].until_gone();
}

#[test]
fn a_sub_path_that_is_being_mounted_when_its_pod_is_deleted_is_unmounted_again() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    let kubelet = node.sh("systemctl show -P MainPID kubelet");
    node.sh(&format!(
        "mkdir /srv/data; systemd-run --unit slow strace -f -p {kubelet} -o /run/calls -P /srv/data \
            -e trace=mkdirat -e inject=mkdirat:delay_enter=40s"
    ));
    eventually("strace", || node.journal("slow").contains("attached"));
    let spec = "containers: [{volumeMounts: [{name: v, mountPath: /v, subPath: part}]}]";
    let pod = test.pod(
        "brief",
        node.spec(with_volume("hostPath: {path: /srv/data}", spec)),
    );
    let uid = pod.get().uid().to_owned();
    eventually("the mount to begin", || {
        node.sh("cat /run/calls").contains("\"part\"")
    });
    pod.until_event("FailedMount", "still being prepared");
    pod.delete();
    pod.until_gone();
    assert!(
        node.exists("/srv/data/part"),
        "the pod went before its mount had ended"
    );
    assert!(!node.sh("cat /proc/mounts").contains(&uid));
    node.until_pods_cleaned_up(&[uid]);
}

#[test]
fn pods_whose_network_teardown_fails_do_not_block_their_replacements() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    let static_spec = |version| {
        format!("{{terminationGracePeriodSeconds: 1, containers: [{{idle: echo {version}}}]}}")
    };
    let mirror = put_static_pod(&test, &node, &static_spec(1));
    let old_mirror = mirror.until_ready();
    device_plugin::deploy(&test, &node);
    let driver = CsiDriver::deploy(&test, &node, "", &[STAGE_UNSTAGE_VOLUME]);
    let claim = driver.create_claim("data", "", "accessModes: [ReadWriteOncePod]");
    let web = |script: &str, widgets: u32| {
        let container = json!({"idle": script, "resources": {"limits": {device_plugin::RESOURCE_NAME: widgets}}});
        test.pod(
            "web-0",
            node.spec(with_volume(&claim, json!({"containers": [container]}))),
        )
    };
    let pod = web("echo first", 1);
    let old = pod.until_ready();
    node.sh("mv /opt/cni/bin/portmap /opt/cni/");
    node.write(
        "/opt/cni/bin/portmap",
        "#!/bin/sh\n[ $CNI_COMMAND != DEL ] || { echo '{\"code\": 100, \"msg\": \"stuck\"}'; exit 1; }\nexec /opt/cni/portmap",
    );
    node.sh("chmod +x /opt/cni/bin/portmap");

    put_static_pod(&test, &node, &static_spec(2));
    mirror.until_event("WaitingForPod", "static pod that it replaces");
    let (_, explanation) = node.run_json(&format!(
        "kubelet explain {}/{}",
        test.namespace, mirror.name
    ));
    assert!(
        explanation["summary"]
            .text()
            .contains("has not stopped yet"),
        "{explanation}"
    );

    // The successor needs the old pod's claim, and every device of the node.
    pod.delete_with_grace(0);
    pod.until_gone();
    web("echo second", 3).until_ready();
    eventually("the new pod's log", || {
        test.kubectl(&["logs", "web-0"]).stdout.trim() == "second"
    });
    let last_mirror = mirror.until("its successor", |pod| {
        pod.uid() != old_mirror.uid() && pod.is("Ready")
    });

    // A restored manifest gives the same pod UID, so that pod can start again only after its last run is cleaned up.
    let explanation = || {
        node.run_json(&format!(
            "kubelet explain {}/{}",
            test.namespace, mirror.name
        ))
        .1
        .to_string()
    };
    node.sh("mv /etc/kubernetes/manifests/static.json /root/");
    eventually("its removal", || {
        explanation().contains("it is being deleted")
    });
    node.sh("mv /root/static.json /etc/kubernetes/manifests/");
    mirror.until_event("WaitingForPod", "its last run");

    node.sh("mv /opt/cni/portmap /opt/cni/bin/");
    mirror.until("its return", |pod| {
        pod.is("Ready") && pod.container_id("main") != last_mirror.container_id("main")
    });
    node.until_pods_cleaned_up(&[old.uid()]);
    // Remove the static pod, since dropping the driver waits until the namespace has no other pods.
    node.sh("rm /etc/kubernetes/manifests/static.json");
}

#[test]
fn a_paused_runtime_is_reported_and_holds_up_neither_probes_nor_pressure() {
    let test = Test::new();
    let node = Throwaway::boot();
    node.sh("mkdir -p /var/lib/kubelet && mount -t tmpfs -o size=20m disk /var/lib/kubelet");
    node.switch_kubelet(Daemon::Ours);
    node.join("{evictionHard: {nodefs.available: 5Mi, pid.available: '100'}, evictionPressureTransitionPeriod: 1s}");
    let spec = "{priorityClassName: system-node-critical, containers: [{image: server, args: [good],
        readinessProbe: {httpGet: {port: 8080, path: /check/good}, periodSeconds: 1, failureThreshold: 1, timeoutSeconds: 20}}]}";
    let pod = test.pod("probed", node.spec(spec));
    pod.until_ready();

    Fault::RuntimeHangs.begin(&test, &node);
    node.sh("head -c 17m /dev/zero >/var/lib/kubelet/ballast");
    // The real `pid_max` is shared with the whole machine, so bind-mount a lower value on this node only.
    node.sh("echo 50 >/run/pid_max; mount --bind /run/pid_max /proc/sys/kernel/pid_max");
    pod.http("/off/good");
    pod.until("its probe's failure", |pod| {
        pod.container("main")["ready"] == false
    });
    // The simulation tests check the exact time. This timeout is well below that of a CRI call.
    within(seconds(75), "all three conditions", || {
        let node = node.get();
        node.is("DiskPressure")
            && node.is("PIDPressure")
            && node.condition("Ready")["message"]
                .text()
                .contains("runtime is down")
    });
    node.sh("rm /var/lib/kubelet/ballast; umount /proc/sys/kernel/pid_max");
    within(seconds(60), "the pressure to pass", || {
        !node.get().is("DiskPressure")
    });
    Fault::RuntimeHangs.end(&test, &node);
    node.until_ready();
}

#[test]
fn programs_that_hang_are_killed() {
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    // Stop the kubelet first. The exec plugin hangs only once, and that must happen in the next kubelet process.
    node.sh("systemctl stop kubelet");
    let hang_once = |name: &str, seconds: u32, afterwards: &str| {
        let path = format!("/usr/local/bin/{name}");
        node.write(
            &path,
            format!(
                "#!/bin/sh\n! mkdir /run/{name} 2>/dev/null || exec sleep {seconds}\n{afterwards}"
            ),
        );
        node.sh(&format!("chmod +x {path}"));
    };
    hang_once(
        "iptables-restore",
        771,
        r#"exec /usr/sbin/iptables-restore "$@""#,
    );
    hang_once("login", 772, "exit 1");
    let plugin = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "/usr/local/bin/login", "interactiveMode": "Never"});
    let mut kubeconfig = yaml(&node.sh("cat /etc/kubernetes/kubelet.conf"));
    kubeconfig["users"][0]["user"] = json!({"exec": plugin});
    node.write("/etc/kubernetes/kubelet.conf", kubeconfig.to_string());
    node.sh("systemctl start kubelet");
    let kubelet = || node.sh("systemctl show -P MainPID kubelet");
    let hanging = || node.sh("pgrep -cfx 'sleep 77[12]' || true");
    let before = kubelet();
    eventually("both to hang", || hanging() == "2");
    eventually("both to be killed", || hanging() == "0");
    assert_eq!(kubelet(), before);
}
