//! What a container starts with: its command, variables, files and terminal.

use blackbox::*;

use crate::support::{output_lines, run_once_pod, until_waiting};

#[track_caller]
fn assert_has(environment: &[String], expected: &[&str]) {
    for variable in expected {
        assert!(
            environment.iter().any(|line| line == variable),
            "{variable} in {environment:#?}"
        );
    }
}

#[test]
fn command_and_arguments_replace_those_of_the_image() {
    let test = Test::new();
    let image = format!("{}/echo:1", test.namespace);
    lab::push_busybox(
        &json!({"Entrypoint": ["echo", "entry"], "Cmd": ["cmd"], "WorkingDir": "/root"}),
        &image,
    );
    let cases = [
        ("", "entry cmd"),
        ("args: [argument]", "entry argument"),
        ("command: [echo, command]", "command"),
        ("command: [echo], args: [both]", "both"),
        ("command: [pwd]", "/root"),
        ("command: [pwd], workingDir: /var/run", "/var/run"),
    ];
    let pods = cases
        .iter()
        .enumerate()
        .map(|(number, (fields, expected))| {
            (
                run_once_pod(
                    &test,
                    &format!("case{number}"),
                    format!("containers: [{{image: '{image}', {fields}}}]"),
                ),
                expected,
            )
        });
    for (pod, expected) in pods.collect::<Vec<_>>() {
        assert_eq!(output_lines(&pod), [*expected]);
    }
}

#[test]
fn variables_come_from_config_maps_and_secrets() {
    let test = Test::new();
    test.apply(
        "
        {apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {COLOUR: red, SIZE: small, 1.odd-name: kept}}
        ---
        {apiVersion: v1, kind: Secret, metadata: {name: keys}, stringData: {PASSWORD: a b=c, SIZE: medium}}
        ",
    );
    let spec = "
        containers:
          - command: [env]
            envFrom:
              - configMapRef: {name: settings}
              - secretRef: {name: keys}
              - {prefix: MY_, configMapRef: {name: settings}}
              - configMapRef: {name: absent, optional: true}
              - secretRef: {name: absent, optional: true}
            env:
              - {name: COLOUR, value: blue}
              - {name: ONE, valueFrom: {configMapKeyRef: {name: settings, key: COLOUR}}}
              - {name: TWO, valueFrom: {secretKeyRef: {name: keys, key: PASSWORD}}}
              - {name: UNSET_KEY, valueFrom: {configMapKeyRef: {name: settings, key: absent, optional: true}}}
              - {name: UNSET_OBJECT, valueFrom: {secretKeyRef: {name: absent, key: absent, optional: true}}}
        ";
    let environment = output_lines(&run_once_pod(&test, "reader", spec));
    assert_has(
        &environment,
        &[
            "COLOUR=blue",
            "SIZE=medium",
            "MY_SIZE=small",
            "ONE=red",
            "TWO=a b=c",
            "1.odd-name=kept",
        ],
    );
    assert!(
        !environment.iter().any(|line| line.starts_with("UNSET")),
        "{environment:?}"
    );
}

#[test]
fn a_missing_object_or_key_is_a_configuration_error() {
    let test = Test::new();
    test.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}}");
    let no_object = test.pod(
        "no-object",
        "containers: [{envFrom: [{secretRef: {name: absent}}]}]",
    );
    let no_key = test
        .pod("no-key", "containers: [{env: [{name: A, valueFrom: {configMapKeyRef: {name: settings, key: lost}}}]}]");
    assert_eq!(
        until_waiting(&no_object, "CreateContainerConfigError"),
        r#"secret "absent" not found"#
    );
    assert!(until_waiting(&no_key, "CreateContainerConfigError").contains("lost"));
    no_key.until_event("Failed", "lost");
}

#[test]
fn the_downward_api_gives_fields_and_resources() {
    let test = Test::new();
    let fields = [
        "metadata.name",
        "metadata.namespace",
        "metadata.uid",
        "metadata.labels['app']",
        "metadata.annotations['note']",
        "spec.nodeName",
        "spec.serviceAccountName",
        "status.hostIP",
        "status.hostIPs",
        "status.podIP",
        "status.podIPs",
    ];
    let resources = [
        ("limits.cpu", "1"),
        ("requests.cpu", "1m"),
        ("requests.memory", "1Mi"),
        ("limits.memory", "1Ki"),
    ];
    let field = |path| json!({"name": path, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let resource = |(name, divisor)| json!({"name": name, "valueFrom": {"resourceFieldRef": {"resource": name, "divisor": divisor}}});
    let env: Vec<_> = fields
        .map(field)
        .into_iter()
        .chain(resources.map(resource))
        .collect();
    let pod = test.pod(
        "mirror",
        json!({
            "metadata": {"labels": {"app": "shop"}, "annotations": {"note": "two words"}},
            "containers": [{"idle": "tr '\\0' '\\n' </proc/1/environ; echo end", "env": env,
                "resources": {"requests": {"cpu": "15m", "memory": "20Mi"}, "limits": {"cpu": "1500m"}}}],
        }),
    );
    let object = pod.until_ready();
    let node = pod.node().get();
    let log = wait_for("its variables", || {
        Some(pod.logs("main")).filter(|log| log.ends_with("end\n"))
    });
    let joined = |list: &str| {
        object["status"][list]
            .items()
            .iter()
            .map(|entry| entry["ip"].text())
            .collect::<Vec<_>>()
            .join(",")
    };
    let expected = [
        "mirror",
        &test.namespace,
        object.uid(),
        "shop",
        "two words",
        "node1",
        "default",
        "172.30.0.11",
        &joined("hostIPs"),
        object["status"]["podIP"].text(),
        &joined("podIPs"),
        "2",
        "15",
        "20",
        node["status"]["allocatable"]["memory"]
            .text()
            .trim_end_matches("Ki"),
    ];
    for (name, value) in fields
        .into_iter()
        .chain(resources.map(|(name, _)| name))
        .zip(expected)
    {
        assert!(
            log.lines().any(|line| line == format!("{name}={value}")),
            "{name}={value} in {log}"
        );
    }
}

#[test]
fn references_to_earlier_variables_are_expanded() {
    let test = Test::new();
    let spec = r#"
        containers:
          - command: [printf, '%s\n', '$(B)']
            args: ['$(A)-$(C)', '$$(A)', '$(UNKNOWN)', '$(A', '$A', '$(KUBERNETES_SERVICE_PORT)']
            env: [{name: A, value: one}, {name: B, value: '$(A)+$(C)'}, {name: C, value: three}]
        "#;
    assert_eq!(
        output_lines(&run_once_pod(&test, "expander", spec)),
        [
            "one+$(C)",
            "one-three",
            "$(A)",
            "$(UNKNOWN)",
            "$(A",
            "$A",
            "443"
        ]
    );
}

#[test]
fn services_of_the_namespace_become_variables() {
    let test = Test::new();
    let service = test.apply(
        "
        {apiVersion: v1, kind: Service, metadata: {name: headless}, spec: {clusterIP: None}}
        ---
        {apiVersion: v1, kind: Service, metadata: {name: my-db}, spec: {ports: [{name: sql-port, port: 5432}]}}
        ",
    );
    let ip = service["spec"]["clusterIP"].text();
    // The kubelet may see the pod before the Service, so run new pods until one gets the variables.
    let mut attempts = 0..;
    let linked = wait_for("the Service's variables", || {
        let environment = output_lines(&run_once_pod(
            &test,
            &format!("linked{}", attempts.next()?),
            "containers: [{command: [env]}]",
        ));
        environment
            .contains(&format!("MY_DB_SERVICE_HOST={ip}"))
            .then_some(environment)
    });
    assert_has(
        &linked,
        &[
            "MY_DB_SERVICE_PORT=5432",
            "MY_DB_SERVICE_PORT_SQL_PORT=5432",
            "MY_DB_PORT_5432_TCP_PROTO=tcp",
        ],
    );
    assert_has(
        &linked,
        &[
            &format!("MY_DB_PORT=tcp://{ip}:5432"),
            &format!("MY_DB_PORT_5432_TCP_ADDR={ip}"),
        ],
    );
    assert!(
        !linked
            .iter()
            .any(|line| line.starts_with("HEADLESS") || line.starts_with("KUBE_DNS")),
        "{linked:?}"
    );

    let unlinked = output_lines(&run_once_pod(
        &test,
        "unlinked",
        "{enableServiceLinks: false, containers: [{command: [env]}]}",
    ));
    assert_has(
        &unlinked,
        &[
            "KUBERNETES_SERVICE_HOST=10.96.0.1",
            "KUBERNETES_SERVICE_PORT=443",
        ],
    );
    assert!(
        !unlinked.iter().any(|line| line.starts_with("MY_DB")),
        "{unlinked:?}"
    );
}

#[test]
fn the_service_account_is_projected() {
    let test = Test::new();
    let pod = test.pod("holder", "");
    let read = |file| {
        pod.sh(&format!(
            "cat /var/run/secrets/kubernetes.io/serviceaccount/{file}"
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
    let verdict = run(
        test.kubectl_command()
            .args(["create", "-o=json", "--validate=false", "-f-"]),
        review.to_string().as_bytes(),
    );
    let user = &yaml(&verdict.ok())["status"]["user"];
    assert_eq!(
        user["username"],
        format!("system:serviceaccount:{}:default", test.namespace)
    );
    assert_eq!(
        user["extra"]["authentication.kubernetes.io/pod-uid"][0],
        pod.get().uid()
    );
}

#[test]
fn containers_share_an_empty_dir_and_reach_a_host_path() {
    let test = Test::new();
    let directory = format!("/var/lib/{}", test.namespace);
    let spec = format!(
        "
        volumes: [{{name: scratch, emptyDir: {{}}}}, {{name: host, hostPath: {{path: {directory}, type: DirectoryOrCreate}}}}]
        initContainers: [{{name: init, sh: echo handed on >/out/file, volumeMounts: [{{name: scratch, mountPath: /out}}]}}]
        containers: [{{sh: cp /in/file /host, volumeMounts: [{{name: scratch, mountPath: /in}}, {{name: host, mountPath: /host}}]}}]
        "
    );
    let pod = run_once_pod(&test, "copier", spec);
    pod.until_phase("Succeeded");
    assert_eq!(pod.node().sh(&format!("cat {directory}/file")), "handed on");
}

#[test]
fn stdin_stays_open_and_a_terminal_is_given_on_request() {
    let test = Test::new();
    let spec = "
        containers:
          - {name: closed, sh: 'cat; ! test -t 1'}
          - {name: open, stdin: true, stdinOnce: true, sh: 'timeout 2 cat; test $? = 143'}
          - {name: terminal, stdin: true, tty: true, sh: test -t 0 -a -t 1}
        ";
    run_once_pod(&test, "terminals", spec).until_phase("Succeeded");
}

#[test]
fn a_value_that_is_not_utf8_is_left_to_the_runtime_with_a_warning() {
    let test = Test::new();
    // The bytes are `A`, the first two of a three-byte character, and `B`.
    test.apply("{apiVersion: v1, kind: Secret, metadata: {name: keys}, data: {RAW: QeKCQg==}}");
    let spec =
        r#"containers: [{envFrom: [{secretRef: {name: keys}}], sh: 'printf %s "$RAW" | xxd -p'}]"#;
    let pod = run_once_pod(&test, "binary", spec);
    let check_output = || assert_eq!(output_lines(&pod), ["41efbfbdefbfbd42"]);
    if lab::env_value("MINOR_VERSION") == "1.34" {
        upstream_kubelet_fails("1.34.3 cannot encode the request", check_output);
    } else {
        check_output();
    }
    upstream_kubelet_fails("it has no such warning", || {
        pod.until_event("BinaryEnvironmentValue", "RAW");
    });
}
