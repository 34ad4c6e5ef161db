//! Runs the device plugin of `tests/plugin` as a pod, and checks how its devices are allocated.

use crate::{
    Node, ObjectExt, Pod, Test, Value, eventually, json, lab, upstream_kubelet_fails,
    upstream_kubelet_fails_before,
};

pub const RESOURCE_NAME: &str = "example.com/widget";
const CDI_SPEC: &str = r#"{"cdiVersion": "0.5.0", "kind": "example.com/widget",
    "devices": [{"name": "any", "containerEdits": {"env": ["FROM_CDI=yes"]}}]}"#;

pub fn plugin_pod(test: &Test, node: &Node, name: &str, arguments: &str, policy: &str) -> Pod {
    lab::push_storage_images();
    let spec = format!(
        "{{restartPolicy: {policy}, volumes: [{{name: v, hostPath: {{path: /var/lib/kubelet}}}}],
          containers: [{{image: 'plugin:1', args: {arguments}, volumeMounts: [{{name: v, mountPath: /var/lib/kubelet}}]}}]}}"
    );
    test.pod(name, node.spec(spec))
}

/// A kubelet that starts removes the plugin's socket, and the plugin then makes it again and registers.
pub fn until_registered(node: &Node) {
    eventually("the plugin to register again", || {
        node.exists("/var/lib/kubelet/device-plugins/widget.sock")
    });
}

pub fn until_device_count(node: &Node, capacity: &str, allocatable: &str) {
    node.until(&format!("{allocatable} of {capacity} widgets"), |node| {
        node["status"]["capacity"][RESOURCE_NAME] == capacity
            && node["status"]["allocatable"][RESOURCE_NAME] == allocatable
    });
}

/// Starts the plugin, and waits for its three devices.
pub fn deploy(test: &Test, node: &Node) -> Pod {
    node.write("/etc/cdi/widget.json", CDI_SPEC);
    let plugin = plugin_pod(
        test,
        node,
        "plugin",
        &format!("[device, {RESOURCE_NAME}]"),
        "Always",
    );
    until_device_count(node, "3", "3");
    plugin
}

pub fn pod_with_devices(test: &Test, node: &Node, name: &str, count: u32) -> Pod {
    test.pod(
        name,
        node.spec(format!(
            "containers: [{{resources: {{limits: {{{RESOURCE_NAME}: {count}}}}}}}]"
        )),
    )
}

/// Containers get the plugin's preferred healthy devices, with the variables, mounts and device nodes that it returns.
pub fn check_allocation(node: &Node) {
    let test = Test::new();
    let plugin = deploy(&test, node);
    node.sh("touch /var/lib/kubelet/device-plugins/sick-c");
    until_device_count(node, "3", "2");

    let first = pod_with_devices(&test, node, "first", 1);
    let script = "echo $WIDGETS $FROM_CDI $(cat /widget-library) $(head -c 3 /dev/widget | wc -c)";
    assert_eq!(
        first.sh(script),
        format!("b yes {} 3", node.sh("cat /etc/hostname"))
    );
    assert_eq!(plugin.logs("main"), "Allocate [b]\nPreStartContainer [b]\n");
    let holders = plugin_pod(&test, node, "holders", "[holders, v1]", "Never");
    holders.until_phase("Succeeded");
    assert_eq!(
        holders.logs("main"),
        format!("first main {RESOURCE_NAME} [b]\n")
    );

    pod_with_devices(&test, node, "greedy", 2).until_phase("Failed");
    first.delete();
    first.until_gone();
    let container = format!(
        "{{env: [{{name: COPY, value: $(WIDGETS)}}], resources: {{limits: {{{RESOURCE_NAME}: 2}}}}}}"
    );
    let second = test.pod("second", node.spec(format!("containers: [{container}]")));
    assert_eq!(second.sh("echo $WIDGETS $COPY"), "ab $(WIDGETS)");
    plugin.delete();
    until_device_count(node, "3", "0");
}

fn devices_after_restart(pod: &Pod) -> String {
    let restarts = pod.get().restarts("main");
    pod.try_sh("main", "kill 1");
    pod.until("another run", |pod| {
        pod.restarts("main") > restarts && pod.is_running("main")
    });
    pod.sh("echo $WIDGETS")
}

/// A pod keeps its devices through a new plugin, and through a switch of kubelet both ways.
pub fn check_kept_through_restarts(node: &Node) {
    let test = Test::new();
    let plugin = deploy(&test, node);
    let early = pod_with_devices(&test, node, "early", 1);
    assert_eq!(early.sh("echo $WIDGETS"), "c");
    let holder = pod_with_devices(&test, node, "holder", 1);
    assert_eq!(holder.sh("echo $WIDGETS"), "b");
    early.delete();
    early.until_gone();
    plugin.delete();
    until_device_count(node, "3", "0");
    let plugin = plugin_pod(
        &test,
        node,
        "successor",
        &format!("[device, {RESOURCE_NAME}]"),
        "Always",
    );
    until_device_count(node, "3", "3");

    for kubelet in [lab::kubelet().other(), lab::kubelet()] {
        let restarts = holder.get().restarts("main");
        node.switch_kubelet(kubelet);
        // Upstream fails a pod with devices whose container is down while it starts, so the crash must come later.
        test.pod(kubelet.as_str(), node.spec("")).until_ready();
        eventually("the plugin to register again", || {
            node.exists("/var/lib/kubelet/device-plugins/widget.sock")
        });
        assert_eq!(holder.get().restarts("main"), restarts);
        assert_eq!(devices_after_restart(&holder), "b");
    }
    assert!(
        !plugin.logs("main").contains("Allocate"),
        "{}",
        plugin.logs("main")
    );
}

/// An update starts a second copy beside the first, and is rolled back.
pub fn check_return_to_the_first_plugin(node: &Node) {
    let test = Test::new();
    let first = deploy(&test, node);
    let mut spec = first.get()["spec"].clone();
    spec["containers"][0]["env"] = json!([{"name": "COPY", "value": "-second"}]);
    let second = test.pod("second", spec);
    eventually("the second plugin to register", || {
        let log = node.journal("kubelet");
        log.matches("a device plugin has registered").count()
            + log
                .matches("Got registration request from device plugin")
                .count()
            == 2
    });
    second.delete();
    second.until_gone();
    upstream_kubelet_fails_before("1.37", "it forgets the first plugin", || {
        pod_with_devices(&test, node, "user", 1).until_ready();
        until_device_count(node, "3", "3");
        assert!(first.logs("main").contains("Allocate"));
    });
}

/// A CNI plugin such as Multus asks during its ADD which devices the pod has.
pub fn check_chosen_before_the_sandbox(node: &Node) {
    let test = Test::new();
    deploy(&test, node);
    let holders = r#"/proc/$(pgrep -x plugin)/exe holders v1alpha1"#;
    node.sh("mv /opt/cni/bin/portmap /opt/cni/");
    node.write(
        "/opt/cni/bin/portmap",
        format!(
            "#!/bin/sh\n[ $CNI_COMMAND != ADD ] || {holders} >/run/holders\nexec /opt/cni/portmap"
        ),
    );
    node.sh("chmod +x /opt/cni/bin/portmap");
    let pod = pod_with_devices(&test, node, "first", 1);
    pod.until_ready();
    assert_eq!(
        node.sh("cat /run/holders"),
        format!("first main {RESOURCE_NAME} [c]")
    );

    node.sh("touch /var/lib/kubelet/device-plugins/sick-c");
    until_device_count(node, "3", "2");
    assert_eq!(devices_after_restart(&pod), "c");
}

/// Needs the gate `ResourceHealthStatus`.
pub fn check_health_in_pod_status(node: &Node) {
    let test = Test::new();
    let plugin = deploy(&test, node);
    let shows = |pod: &Value, id: &str, health: &str| {
        let devices = json!([{"resourceID": id, "health": health}]);
        pod["status"]["containerStatuses"][0]["allocatedResourcesStatus"]
            == json!([{"name": RESOURCE_NAME, "resources": devices}])
    };
    let container = format!("{{resources: {{limits: {{{RESOURCE_NAME}: 1}}}}}}");
    let job = format!("{{restartPolicy: Never, containers: [{container}]}}");
    let job = test.pod("job", node.spec(job));
    job.until_ready();
    job.until("a healthy device", |pod| shows(pod, "c", "Healthy"));
    let holder = pod_with_devices(&test, node, "holder", 1);
    holder.until("a healthy device", |pod| shows(pod, "b", "Healthy"));

    node.sh("touch /var/lib/kubelet/device-plugins/sick-c");
    job.until("a sick device", |pod| shows(pod, "c", "Unhealthy"));
    job.try_sh("main", "kill 1");
    let ended = job.until("its end", |pod| pod.phase() != "Running");
    assert!(shows(&ended, "c", "Unhealthy"), "{}", ended["status"]);
    assert!(shows(&holder.get(), "b", "Healthy"));

    plugin.delete();
    until_device_count(node, "3", "0");
    upstream_kubelet_fails("it goes on showing the last health", || {
        holder.until("an unknown health", |pod| shows(pod, "b", "Unknown"));
    });
}

pub fn check_failing_plugin(node: &Node) {
    let test = Test::new();
    let switch = |command: &str, method: &str| {
        node.sh(&format!(
            "{command} /var/lib/kubelet/device-plugins/fail-{method}"
        ))
    };
    switch("touch", "GetDevicePluginOptions");
    switch("touch", "ListAndWatch");
    let plugin = plugin_pod(
        &test,
        node,
        "plugin",
        &format!("[device, {RESOURCE_NAME}]"),
        "Always",
    );
    eventually("its refusal, with the plugin's own error", || {
        plugin.logs("main").lines().any(|line| {
            line.contains("failed to get device plugin options") && line.contains("told to fail")
        })
    });
    assert!(node.get()["status"]["capacity"][RESOURCE_NAME].is_null());
    switch("rm", "GetDevicePluginOptions");
    until_device_count(node, "0", "0");
}
