//! What a container can ask of a mount: a sub-path, read-only, propagation.

use blackbox::{ObjectExt, Pod, Test, json};

use crate::support::{
    apply_object, delete_and_await_cleanup, first_node, host_directory, host_path, until_output,
    until_refused, with_volume,
};

#[test]
fn a_sub_path_shows_one_part_of_a_volume() {
    let test = Test::new();
    let node = first_node();
    let directory = host_directory(&node, &test);
    node.sh(&format!(
        "cd {directory}; chmod 775 .; mkdir real; echo text >real/file; ln -s real link"
    ));
    let spec = "
        containers:
        - env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
          volumeMounts:
          - {name: v, mountPath: /own, subPathExpr: logs/$(POD)}
          - {name: v, mountPath: /file, subPath: link/file, readOnly: true}";
    let pod = test.pod("web", with_volume(host_path(&directory), spec));
    assert_eq!(
        pod.sh("echo line >/own/log; cat /file; stat -c %a /own"),
        "text\n775"
    );
    assert!(
        pod.try_sh("main", "echo >/file")
            .stderr
            .contains("Read-only file system")
    );
    delete_and_await_cleanup(&pod);
    assert_eq!(
        node.sh(&format!(
            "cat {directory}/logs/web/log {directory}/real/file"
        )),
        "line\ntext"
    );
}

#[test]
fn a_sub_path_cannot_leave_its_volume() {
    let test = Test::new();
    let node = first_node();
    let directory = host_directory(&node, &test);
    node.sh(&format!(
        "cd {directory}; mkdir volume outside; ln -s {directory}/outside volume/absolute; ln -s ../outside volume/relative"
    ));
    let pods = ["absolute", "relative/new"].map(|path| {
        let spec = json!({"containers": [{"volumeMounts": [{"name": "v", "mountPath": "/v", "subPath": path}]}]});
        test.pod(&path[..8], with_volume(host_path(&format!("{directory}/volume")), spec))
    });
    pods.iter().for_each(|pod| until_refused(pod, "subPath"));
    assert_eq!(node.sh(&format!("ls {directory}/outside")), "");
}

#[test]
fn a_sub_path_that_cannot_be_made_names_its_mount_and_container() {
    let test = Test::new();
    let node = first_node();
    let directory = host_directory(&node, &test);
    node.sh(&format!(
        "cd {directory}; ln -s absent dangling; mkdir sealed; mount -t tmpfs -o ro tmpfs sealed"
    ));
    for (name, path) in [("dangling", "dangling"), ("read-only", "sealed/new")] {
        let spec = json!({"containers": [{"volumeMounts": [{"name": "v", "mountPath": "/v", "subPath": path}]}]});
        let pod = test.pod(name, with_volume(host_path(&directory), spec));
        until_refused(&pod, "subPath");
        until_refused(&pod, r#"for volumeMount "v" of container "main""#);
    }
    node.sh(&format!("umount {directory}/sealed"));
}

#[test]
fn a_container_with_a_sub_path_restarts_after_its_config_map_was_edited() {
    let test = Test::new();
    apply_object(&test, "ConfigMap", "settings", "data: {key: old}");
    let spec = "
        containers:
        - sh: until [ -e /tmp/stop ]; do sleep 0.2; done
          volumeMounts: [{name: v, mountPath: /part, subPath: key}, {name: v, mountPath: /whole}]
        terminationGracePeriodSeconds: 1";
    let pod = test.pod("a", with_volume("configMap: {name: settings}", spec));
    pod.until_ready();
    apply_object(&test, "ConfigMap", "settings", "data: {key: new}");
    until_output(&pod, "cat /whole/key /part", "newold");
    pod.try_sh("main", "touch /tmp/stop");
    pod.until("a second run", |pod| {
        pod.restarts("main") == 1 && pod.is_running("main")
    });
    // The size tells an empty file from output that was lost on its way here.
    assert_eq!(pod.sh("cat /part; stat -c ' %s' /part"), "new 3");
    delete_and_await_cleanup(&pod);
}

#[test]
fn mounts_propagate_as_asked() {
    let test = Test::new();
    let node = first_node();
    let directory = host_directory(&node, &test);
    let spec = "
        containers:
        - name: private
        - {name: follower, volumeMounts: [{name: v, mountPath: /v, mountPropagation: HostToContainer}]}
        - securityContext: {privileged: true}
          volumeMounts: [{name: v, mountPath: /v, mountPropagation: Bidirectional}]";
    let pod = test.pod("a", with_volume(host_path(&directory), spec));
    pod.until_ready();
    let mount =
        |path: &str| format!("mkdir {path}; mount -t tmpfs tmpfs {path}; touch {path}/mark");
    node.sh(&mount(&format!("{directory}/node")));
    pod.sh(&mount("/v/pod"));
    let marks = |container| {
        pod.try_sh(container, "cd /v; find . -name mark | sort | xargs")
            .ok()
    };
    assert_eq!(
        ["private", "follower", "main"].map(marks),
        ["", "./node/mark ./pod/mark", "./node/mark ./pod/mark"]
    );
    node.sh(&format!(
        "test -e {directory}/pod/mark; umount {directory}/node {directory}/pod"
    ));
}

#[test]
fn recursive_read_only_is_honoured_or_refused_but_never_dropped() {
    let test = Test::new();
    let node = first_node();
    let directory = host_directory(&node, &test);
    node.sh(&format!(
        "mkdir {directory}/inner; mount -t tmpfs tmpfs {directory}/inner"
    ));
    let [wishing, insisting] = ["IfPossible", "Enabled"].map(|mode| {
        let mount =
            json!({"name": "v", "mountPath": "/v", "readOnly": true, "recursiveReadOnly": mode});
        test.pod(
            &mode.to_lowercase(),
            with_volume(
                host_path(&directory),
                json!({"containers": [{"volumeMounts": [mount]}]}),
            ),
        )
    });
    let handlers = node.get()["status"]["runtimeHandlers"].clone();
    let is_supported = handlers
        .items()
        .iter()
        .any(|handler| handler["features"]["recursiveReadOnlyMounts"] == true);
    let is_read_only = |pod: &Pod, directory: &str| {
        let touch = pod.try_sh("main", &format!("touch {directory}/new"));
        assert!(
            touch.success || touch.stderr.contains("Read-only file system"),
            "{touch:?}"
        );
        !touch.success
    };
    assert!(is_read_only(&wishing, "/v"));
    assert_eq!(is_read_only(&wishing, "/v/inner"), is_supported);
    if is_supported {
        assert!(is_read_only(&insisting, "/v/inner"));
    } else {
        until_refused(
            &insisting,
            "failed to resolve recursive read-only mode: volume \"v\" requested recursive read-only mode, \
             but it is not supported by the runtime",
        );
    }
    node.sh(&format!("umount {directory}/inner"));
}
