//! What each kind of probe asks, and what follows from the answer.

use blackbox::*;

use crate::support::{requests, run_duration_seconds};

/// A pod whose probe asks the test server for the switch `tcp`, which all four mechanisms can read.
fn probed(test: &Test, kind: &str, mechanism: &str, starts_on: bool, threshold: u32) -> Pod {
    let mut probe = yaml(match mechanism {
        "http" => "httpGet: {port: 8080, path: /check/tcp}",
        "tcp" => "tcpSocket: {port: 9001}",
        "grpc" => "grpc: {port: 9090, service: tcp}",
        _ => "exec: {command: [cat, /tmp/tcp]}",
    });
    probe["periodSeconds"] = 1.into();
    probe["timeoutSeconds"] = 20.into();
    probe["failureThreshold"] = threshold.into();
    let mut container =
        json!({"image": "server", "args": Vec::from_iter(starts_on.then_some("tcp")), kind: probe});
    if kind == "livenessProbe" {
        // A server that is slow to listen must not be taken for dead.
        container["startupProbe"] = yaml(
            "{httpGet: {port: 8080}, periodSeconds: 1, timeoutSeconds: 20, failureThreshold: 600}",
        );
    }
    test.pod(mechanism, json!({"containers": [container]}))
}

const MECHANISMS: [&str; 4] = ["http", "tcp", "grpc", "exec"];

#[test]
fn readiness_follows_each_mechanism_and_restarts_nothing() {
    let test = Test::new();
    let pods = MECHANISMS.map(|mechanism| probed(&test, "readinessProbe", mechanism, false, 1));
    for pod in &pods {
        pod.until_event("Unhealthy", "Readiness probe failed");
        assert!(!pod.history().iter().any(|pod| pod.is("Ready")));
        pod.http("/on/tcp");
    }
    for pod in &pods {
        pod.until_ready();
        pod.http("/off/tcp");
    }
    for pod in &pods {
        let unready = pod.until("unready", |pod| !pod.is("Ready"));
        assert_eq!(
            unready.condition("Ready")["message"],
            "containers with unready status: [main]"
        );
        assert_eq!(unready.restarts("main"), 0);
    }
}

#[test]
fn liveness_restarts_by_each_mechanism() {
    let test = Test::new();
    let pods = MECHANISMS.map(|mechanism| probed(&test, "livenessProbe", mechanism, true, 4));
    for pod in &pods {
        pod.http("/");
    }
    holds_for(seconds(6), "healthy pods are left alone", || {
        pods.iter().all(|pod| pod.get().restarts("main") == 0)
    });
    for pod in &pods {
        pod.http("/off/tcp");
    }
    for pod in &pods {
        pod.until("a restart", |pod| pod.restarts("main") == 1);
        pod.until_event("Unhealthy", "Liveness probe failed");
        pod.until_event(
            "Killing",
            "Container main failed liveness probe, will be restarted",
        );
    }
}

#[test]
fn startup_waits_for_each_mechanism() {
    let test = Test::new();
    let pods = MECHANISMS.map(|mechanism| probed(&test, "startupProbe", mechanism, false, 600));
    for pod in &pods {
        pod.until_event("Unhealthy", "Startup probe failed");
        assert!(
            !pod.history()
                .iter()
                .any(|pod| pod.container("main")["started"] == true || pod.is("Ready"))
        );
        pod.http("/on/tcp");
    }
    for pod in &pods {
        assert_eq!(pod.until_ready().container("main")["started"], true);
    }
}

#[test]
fn other_probes_wait_for_the_startup_probe_which_then_stops() {
    let test = Test::new();
    let probe = |path| json!({"httpGet": {"port": 8080, "path": path}, "periodSeconds": 1, "timeoutSeconds": 20, "failureThreshold": 600});
    let pod = test.pod(
        "slow",
        json!({"containers": [{"image": "server", "startupProbe": probe("/check/up"),
        "livenessProbe": probe("/?live"), "readinessProbe": probe("/?ready")}]}),
    );
    eventually("startup probes", || requests(&pod, "/check/up").len() >= 3);
    assert_eq!(
        (
            requests(&pod, "/?live").len(),
            requests(&pod, "/?ready").len()
        ),
        (0, 0)
    );
    pod.http("/on/up");
    pod.until_ready();
    let startups = requests(&pod, "/check/up").len();
    eventually("liveness probes", || requests(&pod, "/?live").len() >= 3);
    assert_eq!(requests(&pod, "/check/up").len(), startups);
}

#[test]
fn thresholds_count_results_in_a_row() {
    let test = Test::new();
    // Each letter of `results` is one probe's result, `y` or `n`. The last one repeats for ever.
    let scripted = |name: &str, results: &str| {
        let script = format!(
            "echo >>/tmp/n; n=$(wc -l </tmp/n); r=$(echo {results} | cut -c$n); test ${{r:-{}}} = y",
            &results[results.len() - 1..]
        );
        test.pod(
            name,
            json!({"containers": [{"readinessProbe": {"exec": {"command": ["sh", "-c", script]},
            "periodSeconds": 1, "timeoutSeconds": 30, "successThreshold": 2, "failureThreshold": 3}}]}),
        )
    };
    let never = scripted("never", "ynynyn");
    let steady = scripted("steady", "yynnynny");
    let lost = scripted("lost", "yyyyn");
    for pod in [&never, &steady] {
        eventually("nine probes", || {
            pod.sh("cat /tmp/n | wc -l")
                .parse()
                .is_ok_and(|count: u32| count > 8)
        });
    }
    steady.until_ready();
    let changes = |pod: &Pod| {
        pod.history()
            .windows(2)
            .filter(|pair| pair[0].is("Ready") != pair[1].is("Ready"))
            .count()
    };
    assert_eq!((changes(&never), changes(&steady)), (0, 1));
    eventually("readiness to come and go", || changes(&lost) == 2);
}

#[test]
fn a_probe_that_takes_too_long_fails() {
    let test = Test::new();
    let http = test.pod(
        "http",
        "containers: [{image: server, readinessProbe: {httpGet: {port: 8080, path: /sleep/60}, periodSeconds: 2}}]",
    );
    let exec = test.pod(
        "exec",
        "containers: [{readinessProbe: {exec: {command: [sleep, '60']}, periodSeconds: 2}}]",
    );
    let patient = test.pod(
        "patient",
        "containers: [{readinessProbe: {exec: {command: [sleep, '3']}, timeoutSeconds: 60}}]",
    );
    eventually("three probes to be given up", || {
        requests(&http, "/sleep/60").len() > 3
    });
    for pod in [http, exec] {
        pod.until_event("Unhealthy", "Readiness probe");
        assert!(
            !pod.history().iter().any(|pod| pod.is("Ready")),
            "{}",
            pod.name
        );
    }
    patient.until_ready();
}

#[test]
fn a_probe_has_its_own_grace_period() {
    let test = Test::new();
    let spec = "
        terminationGracePeriodSeconds: 600
        containers:
          - command: [sleep, '9999']
            livenessProbe: {tcpSocket: {port: 1}, periodSeconds: 1, failureThreshold: 1, terminationGracePeriodSeconds: 3}
        ";
    let again = test
        .pod("deaf", spec)
        .until("a restart", |pod| pod.restarts("main") > 0);
    let killed = &again.container("main")["lastState"]["terminated"];
    assert_eq!(killed["exitCode"], 137);
    assert!(run_duration_seconds(killed) >= 3);
}

#[test]
fn http_probes_use_named_ports_hosts_headers_and_https() {
    let test = Test::new();
    let server = test.pod(
        "server",
        "
        containers:
          - image: server
            ports: [{name: secure, containerPort: 8443}]
            readinessProbe:
              periodSeconds: 1
              timeoutSeconds: 20
              httpGet:
                port: secure
                scheme: HTTPS
                path: /?own
                httpHeaders:
                  - {name: Host, value: shop.example}
                  - {name: host, value: second.example}
                  - {name: X-Probe, value: mine}
                  - {name: Accept, value: ''}
                  - {name: Content-Length, value: '5'}
        ",
    );
    server.until_ready();
    let headers = requests(&server, "/?own")[0]["headers"].take();
    assert_eq!(
        (headers["host"].text(), headers["x-probe"].text()),
        ("shop.example", "mine")
    );
    assert!(headers["accept"].is_null() && headers["content-length"].is_null());

    let host = server.ip();
    let other = test.pod(
        "other",
        json!({"containers": [
            {"readinessProbe": {"httpGet": {"host": host, "port": 8080, "path": "/?other", "httpHeaders": [{"name": "Host", "value": ""}]}, "periodSeconds": 1, "timeoutSeconds": 20}},
            {"name": "tcp", "readinessProbe": {"tcpSocket": {"host": host, "port": 9000}, "periodSeconds": 1, "timeoutSeconds": 20}},
        ]}),
    );
    other.until_ready();
    let headers = requests(&server, "/?other")[0]["headers"].take();
    assert_eq!(
        (headers["user-agent"].text(), headers["accept"].text()),
        ("kube-probe/1.34", "*/*")
    );
    assert_eq!(headers["host"], format!("{host}:8080"));
}

#[test]
fn http_probes_judge_statuses_redirects_and_endless_replies() {
    let test = Test::new();
    let server = test.pod("server", "containers: [{image: server}]");
    server.http("/");
    let cases = [
        ("edge", "/status/399", true),
        ("error", "/status/400", false),
        ("followed", "/redirect?/status/204", true),
        ("followed-to-error", "/redirect?/status/500", false),
        (
            "not-followed",
            "/redirect?http://elsewhere.invalid/status/500",
            true,
        ),
        ("endless", "/endless", true),
    ];
    let containers = cases.map(|(name, path, _)| {
        json!({"name": name, "readinessProbe": {"httpGet": {"host": server.ip(), "port": 8080, "path": path}, "periodSeconds": 2, "timeoutSeconds": 20}})
    });
    let pod = test.pod("prober", json!({"containers": containers}));
    pod.until_event("Unhealthy", "statuscode: 400");
    pod.until_event("ProbeWarning", "redirect");
    eventually("two redirects to an error", || {
        requests(&server, "/status/500").len() >= 2
    });
    pod.until("each verdict", |pod| {
        cases
            .iter()
            .all(|(name, _, ready)| pod.is_running(name) && pod.container(name)["ready"] == *ready)
    });
}
