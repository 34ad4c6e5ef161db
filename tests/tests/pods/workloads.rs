//! Controllers act on the status that the kubelet reports.

use blackbox::*;

fn deployment(version: &str) -> String {
    format!(
        "
        apiVersion: apps/v1
        kind: Deployment
        metadata: {{name: web}}
        spec:
          replicas: 3
          selector: {{matchLabels: {{app: web}}}}
          template:
            metadata: {{labels: {{app: web, version: {version}}}}}
            spec:
              containers:
                - name: main
                  image: {BUSYBOX_IMAGE}
                  command: [sh, -c, 'echo {version} $(hostname) >/tmp/index.html; httpd -p 8080 -h /tmp; trap exit TERM; sleep 9999 & wait']
                  readinessProbe: {{httpGet: {{port: 8080}}, periodSeconds: 2, timeoutSeconds: 20}}
        "
    )
}

const SERVICE: &str = "{apiVersion: v1, kind: Service, metadata: {name: web},
    spec: {selector: {app: web}, ports: [{port: 80, targetPort: 8080}]}}";

#[test]
fn a_deployment_rolls_to_a_new_version_behind_its_service() {
    let test = Test::new();
    test.apply(SERVICE);
    let client = test.pod("client", "");
    for version in ["v1", "v2"] {
        test.apply(deployment(version));
        let pods = test.ready_pods(&format!("version={version}"), 3);
        test.ready_pods("app=web", 3);
        let mut expected: Vec<_> = pods
            .iter()
            .map(|pod| format!("{version} {}", pod.name))
            .collect();
        expected.sort();
        eventually(&format!("answers from {expected:?} alone"), || {
            let script = "for i in $(seq 30); do timeout 3 wget -qO- http://web || { echo failed; break; }; done | sort -u";
            client.sh(script).lines().eq(&expected)
        });
    }
    test.until("Deployment", "web", "rolled out", |web| {
        web.condition("Progressing")["reason"] == "NewReplicaSetAvailable"
            && web["status"]["availableReplicas"] == 3
    });
}

#[test]
fn jobs_count_successes_and_failures() {
    let test = Test::new();
    for (name, script) in [("good", "true"), ("bad", "exit 3")] {
        let pod = pod_manifest(
            "",
            &format!("{{nodeName: null, restartPolicy: Never, containers: [{{sh: {script}}}]}}"),
        );
        test.apply(
            json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name},
            "spec": {"completions": 2, "backoffLimit": 0, "template": {"spec": pod["spec"]}}}),
        );
    }
    assert_eq!(
        test.until("Job", "good", "complete", |job| job.is("Complete"))["status"]["succeeded"],
        2
    );
    assert_eq!(
        test.until("Job", "bad", "failed", |job| job.is("Failed"))["status"]["failed"],
        1
    );
}

#[test]
fn endpoint_slices_follow_readiness_and_termination() {
    let test = Test::new();
    test.apply(SERVICE);
    let pod = test.pod(
        "web",
        "
        metadata: {labels: {app: web}}
        terminationGracePeriodSeconds: 600
        containers:
          - image: server
            env: [{name: LINGER, value: '600'}]
            readinessProbe: {httpGet: {port: 8080, path: /check/ready}, periodSeconds: 1, timeoutSeconds: 20}
        ",
    );
    let until_endpoint = |ready: bool, serving: bool, terminating: bool| {
        let conditions = json!({"ready": ready, "serving": serving, "terminating": terminating});
        eventually(&format!("an endpoint with {conditions}"), || {
            let slices = api::list("EndpointSlice", &test.namespace, "");
            slices
                .iter()
                .any(|slice| slice["endpoints"][0]["conditions"] == conditions)
        });
    };
    until_endpoint(false, false, false);
    pod.http("/on/ready");
    until_endpoint(true, true, false);
    pod.delete();
    until_endpoint(false, true, true);
}
