//! `emptyDir` and `hostPath`.

use blackbox::{ObjectExt, Test, json};

use crate::support::{
    delete_and_await_cleanup, first_node, host_directory, mounts_containing, pod_directory,
    with_volume,
};

#[test]
fn an_empty_dir_is_shared_and_outlives_containers_but_not_the_pod() {
    let test = Test::new();
    let spec = "
        securityContext: {fsGroup: 2000}
        containers:
        - idle: echo run >>/v/runs; [ $(wc -l </v/runs) = 2 ] || exit 1
        - name: reader";
    let pod = test.pod("a", with_volume("emptyDir: {}", spec));
    pod.until("a second run", |pod| {
        pod.restarts("main") == 1 && pod.is("Ready")
    });
    assert_eq!(
        pod.try_sh(
            "reader",
            "until [ $(wc -l </v/runs) = 2 ]; do sleep 0.1; done; stat -c %a:%g /v /v/runs"
        )
        .ok(),
        "2777:2000\n644:2000"
    );
    assert!(pod.node().exists(&format!(
        "{}/volumes/kubernetes.io~empty-dir/v/runs",
        pod_directory(&pod)
    )));
    delete_and_await_cleanup(&pod);
}

#[test]
fn a_memory_empty_dir_is_as_large_as_the_smaller_limit() {
    let test = Test::new();
    let limited = "containers: [{resources: {limits: {memory: 64Mi}}}]";
    let own = test.pod(
        "own",
        with_volume("emptyDir: {medium: Memory, sizeLimit: 2Mi}", limited),
    );
    let inherited = test.pod(
        "inherited",
        with_volume("emptyDir: {medium: Memory}", limited),
    );
    let size = "df -k /v | awk 'END {print $1, $2}'";
    assert_eq!(
        [own.sh(size), inherited.sh(size)],
        ["tmpfs 2048", "tmpfs 65536"]
    );
    assert!(
        own.try_sh("main", "dd if=/dev/zero of=/v/big bs=1M count=3")
            .stderr
            .contains("No space left")
    );
    let directory = pod_directory(&own);
    delete_and_await_cleanup(&own);
    assert_eq!(mounts_containing(&first_node(), &directory), [""; 0]);
}

#[test]
fn a_host_path_of_the_declared_type_is_mounted() {
    let test = Test::new();
    let node = first_node();
    let directory = host_directory(&node, &test);
    node.sh(&format!(
        "cd {directory}; echo text >file; mknod disk b 7 200"
    ));
    let cases = [
        (
            "DirectoryOrCreate",
            format!("{directory}/new/folder"),
            "directory 755",
        ),
        ("Directory", directory.clone(), "directory 755"),
        (
            "FileOrCreate",
            format!("{directory}/new-file"),
            "regular empty file 644",
        ),
        ("File", format!("{directory}/file"), "regular file 644"),
        (
            "Socket",
            "/run/containerd/containerd.sock".into(),
            "socket 660",
        ),
        (
            "CharDevice",
            "/dev/null".into(),
            "character special file 666",
        ),
        (
            "BlockDevice",
            format!("{directory}/disk"),
            "block special file 644",
        ),
    ];
    let volumes = cases
        .each_ref()
        .map(|(kind, path, _)| json!({"name": kind.to_lowercase(), "hostPath": {"path": path, "type": kind}}));
    let mounts = cases
        .each_ref()
        .map(|(kind, ..)| json!({"name": kind.to_lowercase(), "mountPath": format!("/{kind}")}));
    let pod = test.pod(
        "a",
        json!({"volumes": volumes, "containers": [{"volumeMounts": mounts}]}),
    );
    for (kind, _, expected) in cases {
        assert_eq!(
            pod.sh(&format!("stat -c '%F %a' /{kind}")),
            expected,
            "{kind}"
        );
    }
    pod.sh("echo more >>/File");
    delete_and_await_cleanup(&pod);
    assert_eq!(node.sh(&format!("cat {directory}/file")), "text\nmore");
}

#[test]
fn a_host_path_of_another_type_keeps_the_pod_waiting() {
    let test = Test::new();
    let node = first_node();
    let path = format!("{}/late", host_directory(&node, &test));
    let with = |name, kind, path: &str| {
        test.pod(
            name,
            with_volume(json!({"hostPath": {"path": path, "type": kind}}), ""),
        )
    };
    let late = with("late", "File", &path);
    let wrong = [
        (
            with("a", "DirectoryOrCreate", "/dev/null"),
            "is not a directory",
        ),
        (with("b", "FileOrCreate", "/etc"), "is not a file"),
        (with("c", "Socket", "/etc"), "is not a socket file"),
        (with("d", "CharDevice", "/etc"), "is not a character device"),
        (
            with("e", "BlockDevice", "/dev/null"),
            "is not a block device",
        ),
    ];
    late.until_event(
        "FailedMount",
        &format!("hostPath type check failed: {path} is not a file"),
    );
    node.write(&path, "here");
    for (pod, message) in wrong {
        pod.until_event("FailedMount", message);
        assert_eq!(pod.get().phase(), "Pending");
    }
    assert_eq!(late.sh("cat /v"), "here");
}

#[test]
fn an_fs_group_that_cannot_be_applied_does_not_keep_the_pod_from_running() {
    let test = Test::new();
    let node = blackbox::Throwaway::ready("");
    node.sh(
        "systemd-run --unit refuse strace -f -p $(systemctl show -P MainPID kubelet) -o /dev/null \
        -e trace=fchownat -e inject=fchownat:error=EINVAL",
    );
    blackbox::eventually("strace", || node.journal("refuse").contains("attached"));
    let pod = test.pod(
        "a",
        node.spec(with_volume(
            "emptyDir: {}",
            "securityContext: {fsGroup: 2000}",
        )),
    );
    assert_eq!(pod.sh("stat -c %g /v"), "0");
}
