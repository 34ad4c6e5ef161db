//! Ephemeral containers.

use blackbox::*;

#[test]
fn an_ephemeral_container_sees_its_target_and_is_never_restarted() {
    let test = Test::new();
    let pod = test.pod("patient", "containers: [{image: server}]");
    pod.until_ready();
    let debugger = |name: &str, target: Option<&str>| json!({"name": name, "image": BUSYBOX_IMAGE, "command": ["sh", "-c", "ps; exit 5"], "targetContainerName": target});
    let containers = [debugger("aimed", Some("main")), debugger("apart", None)];
    test.patch(
        "Pod",
        "patient/ephemeralcontainers",
        json!({"spec": {"ephemeralContainers": containers}}),
    );

    pod.until("both to end", |pod| {
        ["aimed", "apart"]
            .iter()
            .all(|name| pod.terminated(name)["exitCode"] == 5)
    });
    assert!(pod.logs("aimed").contains("testserver"));
    assert!(!pod.logs("apart").contains("testserver"));
    holds_for(seconds(3), "the pod is as it was", || {
        let now = pod.get();
        now.is("Ready") && now.restarts("aimed") == 0 && now.restarts("main") == 0
    });
}
