//! `configMap`, `secret`, `downwardAPI` and `projected`.

use base64::Engine;
use blackbox::{ObjectExt, Test, Value, eventually, json, upstream_kubelet_fails, wait_for};

use crate::support::{
    apply_object, delete_and_await_cleanup, pod_directory, until_output, with_volume,
};

const CONFIG_MAP_VOLUME: &str = "configMap: {name: settings}";

#[test]
fn keys_become_files_with_their_modes() {
    let test = Test::new();
    apply_object(
        &test,
        "ConfigMap",
        "settings",
        "{data: {a: one, b: two}, binaryData: {raw: AP8K}}",
    );
    let spec = "
        volumes:
        - name: some
          configMap: {name: settings, defaultMode: 256, items: [{key: a, path: deep/first}, {key: b, path: run, mode: 493}]}
        - {name: nested, emptyDir: {}}
        containers:
        - volumeMounts: [{name: v, mountPath: /v}, {name: some, mountPath: /some}, {name: nested, mountPath: /v/x/y}]";
    let pod = test.pod("a", with_volume(CONFIG_MAP_VOLUME, spec));
    assert_eq!(
        pod.sh("cat /v/a /some/deep/first /some/run; xxd -p /v/raw"),
        "oneonetwo00ff0a"
    );
    assert_eq!(
        pod.sh("stat -Lc %a /v/a /some/deep /some/deep/first /some/run"),
        "644\n755\n400\n755"
    );
    assert_eq!(
        pod.sh("ls /some; readlink /v/a; touch /v/x/y/new"),
        "deep\nrun\n..data/a"
    );
    assert!(
        pod.try_sh("main", "touch /v/new")
            .stderr
            .contains("Read-only file system")
    );
}

#[test]
fn a_pod_waits_for_what_it_requires_but_not_for_what_is_optional() {
    let test = Test::new();
    let required = test.pod(
        "required",
        with_volume(
            "configMap: {name: settings, items: [{key: b, path: b}]}",
            "",
        ),
    );
    let optional = test.pod(
        "optional",
        with_volume("configMap: {name: settings, optional: true}", ""),
    );
    assert_eq!(optional.sh("ls /v"), "");
    required.until_event("FailedMount", r#"configmap "settings" not found"#);
    apply_object(&test, "ConfigMap", "settings", "data: {a: one}");
    until_output(&optional, "ls /v", "a");
    assert_eq!(required.get().phase(), "Pending");
    apply_object(&test, "ConfigMap", "settings", "data: {b: two}");
    assert_eq!(required.sh("cat /v/b"), "two");

    test.delete("ConfigMap", "settings");
    until_output(&optional, "ls /v", "");
    assert_eq!(required.sh("cat /v/b"), "two");
}

#[test]
fn edits_reach_the_file_without_waiting_for_a_periodic_sync() {
    let test = Test::new();
    apply_object(&test, "ConfigMap", "settings", "data: {a: first}");
    let pod = test.pod("a", with_volume(CONFIG_MAP_VOLUME, ""));
    pod.until_ready();
    // Read the file from the host, so that polling starts no process.
    let file = pod.node().path_on_host(&format!(
        "{}/volumes/kubernetes.io~configmap/v/a",
        pod_directory(&pod)
    ));
    let write = |round: u8| {
        apply_object(
            &test,
            "ConfigMap",
            "settings",
            json!({"data": {"a": round.to_string()}}),
        )
    };
    upstream_kubelet_fails("it refreshes volumes about once a minute", || {
        // Each edit is made once the last has arrived. All nine share one timeout, which a sync once a minute would
        // exceed.
        let mut round = 1;
        write(round);
        eventually("nine edits to arrive in turn", || {
            if std::fs::read_to_string(&file).is_ok_and(|text| text == round.to_string()) {
                round += 1;
                write(round);
            }
            round > 9
        });
    });
}

#[test]
fn an_update_swaps_all_files_at_once() {
    let test = Test::new();
    let write = |round: u8| {
        apply_object(
            &test,
            "ConfigMap",
            "settings",
            json!({"data": {"a": format!("{round} "), "b": round.to_string()}}),
        )
    };
    write(0);
    let reader = "containers: [{idle: 'while usleep 5000; do (cd -P /v/..data && both=$(cat a b) && echo $both) 2>/dev/null; done'}]";
    let pod = test.pod("a", with_volume(CONFIG_MAP_VOLUME, reader));
    pod.until_ready();
    (1..=20).for_each(write);
    until_output(&pod, "cat /v/a /v/b; ls -A /v | wc -l", "20 204");
    let log = wait_for("the reader's last line", || {
        Some(pod.logs("main")).filter(|log| log.ends_with("20 20\n"))
    });
    assert!(
        log.lines()
            .all(|line| line.split_once(' ').is_some_and(|(a, b)| a == b)),
        "{log}"
    );
    delete_and_await_cleanup(&pod);
}

#[test]
fn a_secret_stays_in_memory_and_belongs_to_the_fs_group() {
    let test = Test::new();
    apply_object(&test, "Secret", "keys", "stringData: {key: old}");
    let spec = "securityContext: {runAsUser: 1000, fsGroup: 2000}";
    let pod = test.pod(
        "a",
        with_volume("secret: {secretName: keys, defaultMode: 256}", spec),
    );
    let describe = "stat -fc %T /v; stat -Lc %a:%u:%g /v/key; cat /v/key";
    assert_eq!(pod.sh(describe), "tmpfs\n440:0:2000\nold");
    apply_object(&test, "Secret", "keys", "stringData: {key: new}");
    until_output(&pod, describe, "tmpfs\n440:0:2000\nnew");
    delete_and_await_cleanup(&pod);
}

#[test]
fn an_immutable_object_is_not_watched() {
    let test = Test::new();
    apply_object(
        &test,
        "ConfigMap",
        "settings",
        "{immutable: true, data: {a: old}}",
    );
    let early = test.pod("early", with_volume(CONFIG_MAP_VOLUME, ""));
    assert_eq!(early.sh("cat /v/a"), "old");
    test.delete("ConfigMap", "settings");
    apply_object(
        &test,
        "ConfigMap",
        "settings",
        "{immutable: true, data: {a: new}}",
    );
    let late = test
        .pod("late", with_volume(CONFIG_MAP_VOLUME, ""))
        .sh("cat /v/a");
    assert_eq!(early.sh("cat /v/a"), "old");
    upstream_kubelet_fails("it gives a new pod the deleted object", || {
        assert_eq!(late, "new")
    });
}

#[test]
fn the_downward_api_follows_the_pod() {
    let test = Test::new();
    let volume = "
        downwardAPI:
          items:
          - {path: name, fieldRef: {fieldPath: metadata.name}}
          - {path: labels, fieldRef: {fieldPath: metadata.labels}}
          - {path: memory, resourceFieldRef: {containerName: main, resource: limits.memory, divisor: 1Mi}}";
    let spec =
        "{metadata: {labels: {tier: web}}, containers: [{resources: {limits: {memory: 64Mi}}}]}";
    let pod = test.pod("a", with_volume(volume, spec));
    assert_eq!(
        pod.sh("cat /v/name /v/labels /v/memory"),
        r#"atier="web"64"#
    );
    pod.patch("metadata: {labels: {app: shop}}");
    until_output(&pod, "cat /v/labels", "app=\"shop\"\ntier=\"web\"");
}

fn claims_of(token: &str) -> Value {
    let payload =
        base64::prelude::BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1).expect("a JWT"));
    serde_json::from_slice(&payload.expect("base64")).expect("JSON")
}

#[test]
fn a_projection_joins_sources_and_its_token_is_bound_to_the_pod() {
    let test = Test::new();
    apply_object(&test, "ConfigMap", "settings", "data: {a: one}");
    apply_object(&test, "Secret", "keys", "stringData: {b: two}");
    let volume = "
        projected:
          sources:
          - configMap: {name: settings, items: [{key: a, path: a, mode: 292}]}
          - secret: {name: keys, items: [{key: b, path: b, mode: 365}]}
          - secret: {name: absent, optional: true}
          - serviceAccountToken: {path: token, audience: vault, expirationSeconds: 700}";
    let pod = test.pod(
        "a",
        with_volume(volume, "securityContext: {runAsUser: 1000}"),
    );
    assert_eq!(
        pod.sh("cat /v/a /v/b; stat -Lc ' %a:%u' /v/token"),
        "onetwo 600:1000"
    );
    assert_eq!(pod.sh("stat -Lc %a /v/a /v/b"), "444\n555");
    let claims = claims_of(&pod.sh("cat /v/token"));
    assert_eq!(claims["aud"], json!(["vault"]));
    assert_eq!(
        claims["exp"]
            .as_i64()
            .zip(claims["iat"].as_i64())
            .map(|(end, start)| end - start),
        Some(700)
    );
    assert_eq!(claims["kubernetes.io"]["pod"]["uid"], pod.get().uid());
}

#[test]
fn the_service_account_token_authenticates_the_pod() {
    let test = Test::new();
    let pod = test.pod("a", "");
    let read = |name| {
        pod.sh(&format!(
            "cat /var/run/secrets/kubernetes.io/serviceaccount/{name}"
        ))
    };
    assert_eq!(read("namespace"), test.namespace);
    assert_eq!(
        read("ca.crt"),
        test.get("ConfigMap", "kube-root-ca.crt")["data"]["ca.crt"]
            .text()
            .trim_end()
    );
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": read("token")}});
    let mut create = test.kubectl_command();
    create.args(["create", "-f-", "-ojsonpath={.status.user.username}"]);
    let user = blackbox::run(&mut create, review.to_string().as_bytes()).ok();
    assert_eq!(
        user,
        format!("system:serviceaccount:{}:default", test.namespace)
    );
}

#[test]
fn a_volume_that_is_mounted_over_an_items_directory_survives_an_edit() {
    let test = Test::new();
    apply_object(&test, "ConfigMap", "settings", "data: {a: old}");
    let volume =
        "configMap: {name: settings, items: [{key: a, path: conf.d/a}, {key: a, path: top/}]}";
    let spec = "
        volumes: [{name: extra, emptyDir: {}}]
        containers: [{volumeMounts: [{name: v, mountPath: /v}, {name: extra, mountPath: /v/conf.d/extra}]}]";
    let pod = test.pod("a", with_volume(volume, spec));
    pod.sh("echo kept >/v/conf.d/extra/file");
    apply_object(&test, "ConfigMap", "settings", "data: {a: new}");
    until_output(&pod, "cat /v/top /v/conf.d/extra/file", "newkept");
}
