//! Security contexts.

use std::process::Command;

use blackbox::*;

use crate::support::{assert_refused, container_config, output_lines, run_once_pod, until_waiting};

/// Runs the script once under each security context, side by side, and compares what it prints.
#[track_caller]
fn assert_prints(script: &str, cases: &[(&str, &str)]) {
    let test = Test::new();
    let pod = |(number, (context, _)): (usize, &(&str, &str))| {
        run_once_pod(
            &test,
            &format!("case{number}"),
            json!({"containers": [{"sh": script, "securityContext": yaml(context)}]}),
        )
    };
    let pods: Vec<_> = cases.iter().enumerate().map(pod).collect();
    for (pod, (context, expected)) in pods.iter().zip(cases) {
        assert_eq!(output_lines(pod).join(" "), *expected, "{context}");
    }
}

#[test]
fn users_and_groups_come_from_the_container_then_the_pod() {
    let test = Test::new();
    let spec = "
        securityContext: {runAsUser: 1000, runAsGroup: 2000, fsGroup: 3000, supplementalGroups: [4000], supplementalGroupsPolicy: Merge}
        containers:
          - {sh: id -u; id -G}
          - {name: own, sh: id -u; id -g, securityContext: {runAsUser: 1001, runAsGroup: 2001}}
        ";
    let pod = run_once_pod(&test, "users", spec);
    assert_eq!(output_lines(&pod), ["1000", "2000 3000 4000"]);
    assert_eq!(pod.logs("own"), "1001\n2001\n");
}

#[test]
fn a_container_runs_as_its_images_user_at_every_start() {
    let test = Test::new();
    let image = format!("{}/as-nobody:1", test.namespace);
    lab::push_busybox(&json!({"User": "nobody"}), &image);
    let pod = test.pod(
        "twice",
        json!({"containers": [{"image": image, "sh": IDLE_SCRIPT}]}),
    );
    assert_eq!(pod.sh("id -u"), "65534");
    pod.try_sh("main", "kill 1");
    pod.until("another run", |pod| {
        pod.restarts("main") == 1 && pod.is_running("main")
    });
    assert_eq!(pod.sh("id -u"), "65534");
}

#[test]
fn run_as_non_root_needs_a_numeric_non_root_user() {
    let test = Test::new();
    let pod = |user: &str| {
        let image = format!("{}/as-{user}:1", test.namespace);
        lab::push_busybox(&json!({"User": user, "Cmd": ["id", "-u"]}), &image);
        run_once_pod(
            &test,
            &format!("as-{user}"),
            json!({"securityContext": {"runAsNonRoot": true}, "containers": [{"image": image}]}),
        )
    };
    let root = pod("0");
    let named = pod("nobody");
    let numbered = pod("1234");
    let explicit = test.pod(
        "explicit",
        "containers: [{securityContext: {runAsNonRoot: true, runAsUser: 0}}]",
    );
    assert!(until_waiting(&root, "CreateContainerConfigError").contains("image will run as root"));
    assert!(
        until_waiting(&named, "CreateContainerConfigError").contains("non-numeric user (nobody)")
    );
    assert!(until_waiting(&explicit, "CreateContainerConfigError").contains("non-root policy"));
    assert_eq!(output_lines(&numbered), ["1234"]);
}

#[test]
fn capabilities_are_added_and_dropped() {
    assert_prints(
        "awk '/CapEff/ {print $2}' /proc/self/status",
        &[
            ("{}", "00000000a80425fb"),
            (
                "capabilities: {add: [NET_ADMIN], drop: [CHOWN]}",
                "00000000a80435fa",
            ),
            (
                "capabilities: {drop: [ALL], add: [KILL]}",
                "0000000000000020",
            ),
        ],
    );
}

#[test]
fn only_a_privileged_container_gets_devices_and_an_unmasked_proc() {
    assert_prints(
        "test -e /dev/kmsg && echo devices; grep -q ' /proc/keys ' /proc/mounts && echo masked
         grep -q ' /proc/sys proc ro' /proc/mounts && echo read-only; true",
        &[
            ("procMount: Default", "masked read-only"),
            ("privileged: true", "devices"),
        ],
    );
}

#[test]
fn the_root_can_be_read_only_and_escalation_denied() {
    assert_prints(
        "touch /file 2>/dev/null && echo writable; awk '/NoNewPrivs/ {print $2}' /proc/self/status",
        &[
            ("{}", "writable 0"),
            (
                "{readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}",
                "1",
            ),
        ],
    );
}

#[test]
fn seccomp_profiles_apply() {
    let profile = r#"{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}]}"#;
    Node::named("node1").write("/var/lib/kubelet/seccomp/lab/no-mkdir.json", profile);
    assert_prints(
        "unshare -U true 2>/dev/null && echo unshare; mkdir /tmp/new 2>/dev/null && echo mkdir; true",
        &[
            ("{}", "unshare mkdir"),
            ("seccompProfile: {type: RuntimeDefault}", "mkdir"),
            (
                "seccompProfile: {type: Localhost, localhostProfile: lab/no-mkdir.json}",
                "unshare",
            ),
        ],
    );
}

#[test]
fn selinux_options_reach_the_runtime() {
    let test = Test::new();
    let pod = test.pod("labelled", "{securityContext: {seLinuxOptions: {level: 's0:c1,c2'}}, containers: [{}, {name: own, securityContext: {seLinuxOptions: {type: spc_t}}}]}");
    let ready = pod.until_ready();
    let options = |name| {
        container_config(&pod.node(), ready.container_id(name))["linux"]["security_context"]["selinux_options"].take()
    };
    assert_eq!(
        (options("main"), options("own")),
        (json!({"level": "s0:c1,c2"}), json!({"type": "spc_t"}))
    );
}

/// The lab's containerd has AppArmor turned off, and is too old for strict supplemental groups and user namespaces.
#[test]
fn isolation_that_the_node_lacks_keeps_the_pod_from_running() {
    let test = Test::new();
    let armoured = test.pod(
        "armoured",
        "securityContext: {appArmorProfile: {type: Localhost, localhostProfile: absent}}",
    );
    let strict = test.pod(
        "strict",
        "securityContext: {supplementalGroupsPolicy: Strict}",
    );
    let mapped = test.pod(
        "mapped",
        "{hostUsers: false, containers: [{securityContext: {procMount: Unmasked}}]}",
    );
    assert_refused(&strict, "SupplementalGroupsPolicyNotSupported");
    for (pod, words) in [
        (armoured, ["apparmor"; 2]),
        (mapped, ["user namespace", "hostusers"]),
    ] {
        eventually(&format!("a warning with one of {words:?}"), || {
            pod.events().iter().any(|event| {
                words
                    .iter()
                    .any(|word| event["message"].text().to_lowercase().contains(word))
            })
        });
        assert!(!pod.history().iter().any(|pod| pod.is_running("main")));
    }
}

/// An image whose user 1000 is in the group 5000 too.
fn image_with_groups(test: &Test) -> String {
    let root = tempfile::tempdir().expect("a directory");
    let image = format!("{}/groups:1", test.namespace);
    let script = "cp -a $0/busybox/. .; echo app:x:1000:1000::/: >>etc/passwd; echo extra:x:5000:app >>etc/group";
    run(
        Command::new("sh")
            .args(["-ec", script, lab::env_value("BASE_IMAGES")])
            .current_dir(&root),
        b"",
    )
    .ok();
    lab::push_image(root.path(), &json!({}), &image);
    image
}

#[test]
fn containerd_2_gives_strict_groups_and_user_namespaces() {
    let test = Test::new();
    let node = Throwaway::boot();
    node.switch_containerd("2");
    node.allow_user_namespaces();
    node.join("");
    assert_eq!(
        node.until_ready()["status"]["features"]["supplementalGroupsPolicy"],
        true
    );

    let image = image_with_groups(&test);
    for (policy, groups) in [
        ("Merge", json!([1000, 4000, 5000])),
        ("Strict", json!([1000, 4000])),
    ] {
        let context = json!({"runAsUser": 1000, "supplementalGroups": [4000], "supplementalGroupsPolicy": policy});
        let spec = json!({"securityContext": context, "containers": [{"image": image, "sh": "id -G | tr ' ' '\\n'"}]});
        let pod = run_once_pod(&test, &policy.to_lowercase(), node.spec(spec));
        assert_eq!(
            output_lines(&pod),
            groups
                .items()
                .iter()
                .map(Value::to_string)
                .collect::<Vec<_>>()
        );
        assert_eq!(
            pod.get().container("main")["user"]["linux"]["supplementalGroups"],
            groups
        );
    }
    each_pod_keeps_user_ids_of_its_own(&test, &node);
}

fn each_pod_keeps_user_ids_of_its_own(test: &Test, node: &Node) {
    let mapped = |name, proc_mount| {
        let spec = format!(
            "{{hostUsers: false, containers: [{{securityContext: {{procMount: {proc_mount}}}}}]}}"
        );
        test.pod(name, node.spec(storage::with_volume("emptyDir: {}", spec)))
    };
    let range = |pod: &Pod| {
        pod.sh("awk '$1 == 0 && $3 == 65536 {print $2}' /proc/self/uid_map")
            .parse::<u32>()
            .expect("an ID")
    };
    let masked = mapped("masked", "Default");
    let unmasked = mapped("unmasked", "Unmasked");
    let ranges = [&masked, &unmasked].map(range);
    assert!(
        ranges[0] != ranges[1] && ranges.iter().all(|first| *first >= 65536),
        "{ranges:?}"
    );
    let masks = |pod: &Pod| pod.sh("grep -cE ' /proc/(keys|sys) ' /proc/mounts || true");
    assert_eq!([&masked, &unmasked].map(masks), ["2", "0"]);
    let token = "/var/run/secrets/kubernetes.io/serviceaccount/token";
    assert_eq!(
        masked.sh(&format!("touch /v/own; stat -Lc %u /v/own {token}")),
        "0\n0"
    );

    node.switch_kubelet(lab::kubelet().other());
    assert!(!ranges.contains(&range(&mapped("later", "Default"))));
    masked.try_sh("main", "kill 1");
    masked.until("another run", |pod| {
        pod.restarts("main") == 1 && pod.is_running("main")
    });
    assert_eq!(range(&masked), ranges[0]);
}

fn with_sysctl(name: &str, value: &str) -> Value {
    json!({"securityContext": {"sysctls": [{"name": name, "value": value}]}, "containers": [{"command": ["sysctl", "-n", name]}]})
}

#[test]
fn safe_sysctls_apply_and_others_are_refused() {
    let test = Test::new();
    let safe = run_once_pod(
        &test,
        "safe",
        with_sysctl("net.ipv4.ip_unprivileged_port_start", "77"),
    );
    assert_refused(
        &run_once_pod(&test, "unsafe", with_sysctl("net.core.somaxconn", "777")),
        "SysctlForbidden",
    );
    assert_eq!(output_lines(&safe), ["77"]);
}

#[test]
fn the_allow_list_admits_more_sysctls() {
    let test = Test::new();
    let node = Throwaway::ready("allowedUnsafeSysctls: [net.core.somaxconn, kernel.msg*]");
    let pod = |name, sysctl| run_once_pod(&test, name, node.spec(with_sysctl(sysctl, "777")));
    let exact = pod("exact", "net.core.somaxconn");
    let pattern = pod("pattern", "kernel.msgmax");
    assert_refused(&pod("unlisted", "kernel.shmmni"), "SysctlForbidden");
    assert_eq!(
        [output_lines(&exact), output_lines(&pattern)],
        [["777"], ["777"]]
    );
}
