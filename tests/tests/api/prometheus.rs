//! A real Prometheus scrapes a node as kube-prometheus would.

use blackbox::{
    Node, Prometheus, Test, Throwaway, eventually, json, upstream_kubelet_fails_before, wait_for,
};

use crate::support::token_for;

const ENDPOINTS: [&str; 5] = [
    "/metrics",
    "/metrics/cadvisor",
    "/metrics/probes",
    "/metrics/resource",
    "/metrics/slis",
];

/// The series of the manual's list that a healthy node with one pod has, with the labels that the mixin selects by.
const SERIES: &str = r#"
    kubernetes_build_info{git_version!=""} process_resident_memory_bytes process_cpu_seconds_total go_goroutines
    kubelet_node_name{node="node1"} kubelet_running_pods kubelet_running_containers{container_state="running"}
    kubelet_runtime_operations_total{operation_type!=""} kubelet_runtime_operations_duration_seconds_bucket
    kubelet_pod_start_duration_seconds_bucket kubelet_pod_worker_duration_seconds_bucket{operation_type!=""}
    kubelet_cgroup_manager_duration_seconds_bucket{operation_type!=""}
    kubelet_pleg_relist_duration_seconds_bucket kubelet_pleg_relist_interval_seconds_bucket
    volume_manager_total_volumes{state="actual_state_of_world"} volume_manager_total_volumes{state="desired_state_of_world"}
    storage_operation_duration_seconds_bucket{operation_name!="",volume_plugin!=""}
    kubelet_volume_stats_available_bytes{persistentvolumeclaim="claim"} kubelet_volume_stats_capacity_bytes
    kubelet_volume_stats_used_bytes kubelet_volume_stats_inodes kubelet_volume_stats_inodes_free
    kubelet_volume_stats_inodes_used
    kubelet_certificate_manager_client_ttl_seconds kubelet_certificate_manager_client_expiration_renew_errors
    rest_client_requests_total{code="200"} rest_client_request_duration_seconds_bucket{verb="GET"}
    prober_probe_total{OURS,probe_type="Readiness",result="successful"} kubernetes_healthcheck{name="ping"}
    node_cpu_usage_seconds_total node_memory_working_set_bytes pod_memory_working_set_bytes{OURS} machine_memory_bytes
    container_cpu_usage_seconds_total{OURS,image!=""} container_memory_working_set_bytes{OURS,image!=""}
    container_cpu_cfs_periods_total{OURS,container="main"} container_cpu_cfs_throttled_periods_total{OURS}
    container_memory_rss{OURS} container_memory_cache{OURS} container_memory_swap{OURS}
    container_network_receive_bytes_total{OURS} container_network_transmit_bytes_total{OURS}
    container_network_receive_packets_total{OURS} container_network_transmit_packets_total{OURS}
    container_network_receive_packets_dropped_total{OURS} container_network_transmit_packets_dropped_total{OURS}"#;

fn start_pod_with_a_claim(test: &Test) {
    test.apply(
        "
        apiVersion: v1
        kind: PersistentVolume
        metadata: {name: $NAMESPACE}
        spec:
          accessModes: [ReadWriteOnce]
          capacity: {storage: 1Gi}
          local: {path: /var/tmp}
          claimRef: {name: claim, namespace: $NAMESPACE}
          nodeAffinity:
            required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}]}
        ---
        apiVersion: v1
        kind: PersistentVolumeClaim
        metadata: {name: claim}
        spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}, volumeName: $NAMESPACE}",
    );
    let spec = "
        volumes: [{name: data, persistentVolumeClaim: {claimName: claim}}]
        containers:
        - resources: {limits: {cpu: 500m}}
          volumeMounts: [{name: data, mountPath: /data}]
          readinessProbe: {exec: {command: ['true']}, timeoutSeconds: 20}";
    test.pod("a", spec).until_ready();
}

#[test]
fn prometheus_scrapes_every_endpoint_and_finds_the_mixins_series() {
    let test = Test::new();
    start_pod_with_a_claim(&test);
    let token = token_for(&test, "get", "metrics");
    let job = |path| {
        json!({
            "job_name": path, "metrics_path": path, "scheme": "https", "authorization": {"credentials": token},
            "tls_config": {"insecure_skip_verify": true},
            "static_configs": [{"targets": [format!("{}:10250", Node::named("node1").ip())]}],
        })
    };
    let prometheus = Prometheus::scraping(&ENDPOINTS.map(job));

    wait_for("every endpoint to be up", || {
        (prometheus.query("up == 1").len() == ENDPOINTS.len()).then_some(())
    });
    let ours = format!("namespace={:?}", test.namespace);
    for series in SERIES.replace("OURS", &ours).split_whitespace() {
        wait_for(series, || prometheus.query(series).pop());
    }
}

#[test]
fn starts_failures_to_start_and_exits_are_each_counted_once() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let job = "{restartPolicy: Never, initContainers: [{name: init, sh: 'true'}], containers: [{sh: exit 42}]}";
    test.pod("job", node.spec(job)).until_phase("Failed");
    let env = "[{name: A, valueFrom: {configMapKeyRef: {name: absent, key: a}}}]";
    test.pod("stuck", node.spec(format!("containers: [{{env: {env}}}]")));
    let until_sample = |name: &str, labels: &str, value: &str| {
        let line = format!("\nkubelet_{name}_total{labels} {value}");
        eventually(&line, || node.metrics().contains(&line));
    };
    let labels = r#"{code="CreateContainerConfigError",container_type="container"}"#;
    until_sample("started_containers_errors", labels, "");
    until_sample(
        "started_containers",
        r#"{container_type="init_container"}"#,
        "1\n",
    );
    until_sample("started_pods", "", "2\n");
    until_sample("started_pods_errors", "", "0\n");
    upstream_kubelet_fails_before("1.36", "it has no such metric", || {
        for labels in [
            r#"{container_type="container",exit_code="42",reason="Error"}"#,
            r#"{container_type="init_container",exit_code="0",reason="Completed"}"#,
        ] {
            until_sample("terminated_containers", labels, "1\n");
        }
    });
}
