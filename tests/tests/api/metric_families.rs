//! Both kubelets serve the same metrics for the same node and pods.

use std::collections::{BTreeMap, BTreeSet};

use blackbox::csi_driver::CsiDriver;
use blackbox::storage::with_volume;
use blackbox::*;

use crate::support::get;

/// What `/metrics` has beyond the series of the kubernetes-mixin, which another test checks.
const OF_AGENTS: &str = "apiserver_client_certificate_expiration_seconds_count csi_operations_seconds_count go_threads
    kubelet_active_pods kubelet_admission_rejections_total kubelet_container_log_filesystem_used_bytes kubelet_desired_pods
    kubelet_http_inflight_requests kubelet_http_requests_duration_seconds_count kubelet_http_requests_total
    kubelet_image_pull_duration_seconds_count kubelet_pleg_last_seen_seconds kubelet_pod_start_total_duration_seconds_count
    kubelet_pod_worker_start_duration_seconds_count kubernetes_feature_enabled
    kubelet_mirror_pods kubelet_pleg_discard_events kubelet_working_pods";

/// The names of the labels of each series.
fn families(page: &str) -> BTreeMap<String, BTreeSet<String>> {
    let label = regex::Regex::new(r#"(\w+)=""#).expect("a pattern");
    let series = page.lines().filter(|line| !line.starts_with('#'));
    let family = |line: &str| {
        let name = line.split(['{', ' ']).next().expect("a name");
        let labels = label.captures_iter(line).map(|found| found[1].to_owned());
        (name.to_owned(), labels.collect())
    };
    series.map(family).collect()
}

#[test]
fn the_families_have_upstreams_names_and_labels() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let driver = CsiDriver::deploy(&test, &node, "", &[]);
    let [ours, theirs] = [Daemon::Ours, Daemon::Upstream].map(|kubelet| {
        node.switch_kubelet(kubelet);
        let name = kubelet.as_str();
        let large = node.spec("containers: [{resources: {requests: {cpu: 999}}}]");
        test.pod(&format!("large-{name}"), large)
            .until_phase("Failed");
        let container = "{imagePullPolicy: Always, resources: {limits: {cpu: 100m, memory: 64Mi}}}";
        let spec = node.spec(format!("containers: [{container}]"));
        let pod = test.pod(name, with_volume(driver.create_claim(name, "", ""), spec));
        pod.until_ready();
        let metrics = wait_for("the series that agents read", || {
            // Upstream times a start at the first change that it sees after its own patch has returned.
            let change =
                json!({"metadata": {"annotations": {"changed": fastrand::u64(..).to_string()}}});
            pod.patch(&change.to_string());
            let found = families(&node.metrics());
            let missing = OF_AGENTS
                .split_whitespace()
                .find(|name| !found.contains_key(*name));
            missing
                .inspect(|name| println!("{kubelet:?} lacks {name}"))
                .is_none()
                .then_some(found)
        });
        let cadvisor = wait_for("the pod's container", || {
            Some(get(&node, "/metrics/cadvisor")).filter(|page| page.contains("container=\"main\""))
        });
        (metrics, families(&cadvisor))
    });
    for name in OF_AGENTS.split_whitespace() {
        assert_eq!(ours.0[name], theirs.0[name], "{name}");
    }
    for (name, labels) in &theirs.1 {
        assert_eq!(ours.1.get(name), Some(labels), "{name}");
    }
}
