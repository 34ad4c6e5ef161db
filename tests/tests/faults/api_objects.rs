//! API objects that are hard to decode, change fast, or are unavailable during an outage.

use std::time::Instant;

use blackbox::storage::with_volume;
use blackbox::*;

use crate::fault::Fault;

const MAX_TIMESTAMP: &str = "9999-12-31T23:59:59Z";

#[test]
fn a_timestamp_in_year_9999_harms_no_pod_and_no_service() {
    let test = Test::new();
    let node = Throwaway::ready("");
    test.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {until: '9999-12-31T23:59:59Z'}}");
    let spec = "{metadata: {labels: {app: web}}, containers: [{image: server}]}";
    let pod = test.pod(
        "web",
        node.spec(with_volume("configMap: {name: settings}", spec)),
    );
    pod.until_ready();
    let service = test.expose("web", 8080);
    node.sh("systemctl stop kubelet");

    let condition = json!({"type": "example.com/far", "status": "True", "reason": "Far", "message": "", "lastTransitionTime": MAX_TIMESTAMP});
    for kind in ["Pod", "Service"] {
        test.patch(
            kind,
            "web/status",
            json!({"status": {"conditions": [condition]}}),
        );
    }
    // Change the manager too, since the API server ignores an edit of only a `managedFields` time.
    let replace = |field, value| json!({"op": "replace", "path": format!("/metadata/managedFields/0/{field}"), "value": value});
    let change = json!([replace("manager", "far"), replace("time", MAX_TIMESTAMP)]);
    let patch = [
        "patch",
        "configmap",
        "settings",
        "--type=json",
        "--patch",
        &change.to_string(),
    ];
    test.kubectl(&patch).ok();
    let stored = test.kubectl(&[
        "get",
        "configmap",
        "settings",
        "-ojson",
        "--show-managed-fields",
    ]);
    assert_eq!(stored.ok().matches(MAX_TIMESTAMP).count(), 2);

    node.sh("systemctl start kubelet");
    node.switch_proxy(lab::proxy(), "");
    let later = test.pod(
        "later",
        node.spec(with_volume("configMap: {name: settings}", "")),
    );
    assert_eq!(
        later.sh("cat /v/until; echo \" $WEB_SERVICE_HOST\""),
        format!("{MAX_TIMESTAMP} {}", service.ip())
    );
    eventually("the Service", || {
        node.in_netns(|| http_get(service, "/")).is_ok()
    });
    node.sh("pkill -KILL -x testserver");
    let restarted = pod.until("its restart", |pod| {
        pod.restarts("main") == 1 && pod.is("Ready")
    });
    assert_eq!(
        restarted.condition("example.com/far")["lastTransitionTime"],
        MAX_TIMESTAMP
    );
}

#[test]
fn a_container_with_variables_from_the_api_restarts_during_an_outage() {
    let test = Test::new();
    let node = Throwaway::ready("");
    test.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {WHO: world}}");
    test.apply("{apiVersion: v1, kind: Secret, metadata: {name: keys}, stringData: {word: hello}}");
    let spec = "containers: [{sh: 'echo $WORD $WHO; exec sleep 777', envFrom: [{configMapRef: {name: settings}}],
        env: [{name: WORD, valueFrom: {secretKeyRef: {name: keys, key: word}}}]}]";
    let pod = test.pod("web", node.spec(spec));
    eventually("its first run", || {
        pod.until_ready().is_object() && pod.logs("main") == "hello world\n"
    });
    Fault::ApiRefuses.begin(&test, &node);
    eventually("its process", || {
        node.try_sh("pkill -KILL -fx 'sleep 777'").says_yes()
    });
    eventually("a second run", || {
        node.try_sh("grep -qs 'hello world' /var/log/pods/*/main/1.log")
            .success
    });
}

#[test]
fn quick_edits_of_a_config_map_are_coalesced() {
    const SIZE: usize = 200_000;
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    let edit = |number: u32| {
        let data = json!({"number": number.to_string(), "ballast": "x".repeat(SIZE)});
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "big"}, "data": data});
        api::apply(&test.namespace, &object);
    };
    let versions_written = || {
        let bytes =
            node.sh("awk '/^wchar/ {print $2}' /proc/$(systemctl show -P MainPID kubelet)/io");
        bytes.parse::<usize>().unwrap() / SIZE
    };
    edit(0);
    let pod = test.pod(
        "reader",
        node.spec(with_volume("configMap: {name: big}", "")),
    );
    pod.until_ready();
    let before = versions_written();
    let begun = Instant::now();
    (1..=60).for_each(edit);
    let most = 4 + begun.elapsed().as_secs() as usize / 2;
    eventually("the last edit", || pod.sh("cat /v/number") == "60");
    let written = versions_written() - before;
    println!("60 edits were written as {written} versions");
    assert!(written <= most, "{written} of {most}");
}

#[test]
fn the_resize_checkpoints_keep_pods_that_have_not_been_listed_yet() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    let spec = "containers: [{resources: {requests: {cpu: 10m}}}]";
    let pod = test.pod("listed", node.spec(spec));
    let uid = pod.until_ready().uid().to_owned();
    let files_with = |text: &str| {
        let files = "/var/lib/kubelet/allocated_pods_state /var/lib/kubelet/actuated_pods_state";
        node.try_sh(&format!("grep -l {text} {files}"))
            .stdout
            .lines()
            .count()
    };
    eventually("its entries", || files_with(&uid) == 2);

    Fault::ApiRefuses.begin(&test, &node);
    node.sh("systemctl restart kubelet");
    crate::put_static_pod(
        &test,
        &node,
        "containers: [{resources: {requests: {cpu: 77m}}}]",
    );
    eventually("the static pod's entries", || files_with("77m") == 2);
    assert_eq!(files_with(&uid), 2);

    pod.delete_with_grace(0);
    Fault::ApiRefuses.end(&test, &node);
    eventually("its entries to go", || files_with(&uid) == 0);
}
