//! The dashboard and the alerts of `monitoring/`.

use blackbox::*;

fn read(name: &str) -> Value {
    yaml(
        &std::fs::read_to_string(lab::repository().join("monitoring").join(name))
            .expect("the file"),
    )
}

#[test]
fn each_alert_fires_when_it_should_and_not_before() {
    let mut promtool = Prometheus::program("promtool");
    run(
        promtool
            .args(["test", "rules", "alerts.test.yaml"])
            .current_dir(lab::repository().join("monitoring")),
        b"",
    )
    .ok();
}

#[test]
fn each_query_finds_its_series_in_a_real_prometheus() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "readOnlyPort: 10255");
    node.switch_proxy(Daemon::Ours, "");
    node.sh("echo 'metricsBindAddress: 0.0.0.0:10249' >>/etc/kubernetes/kube-proxy.yaml; systemctl restart kube-proxy");
    test.pod("counted", node.spec("")).until_ready();
    let job = |(name, port)| json!({"job_name": name, "static_configs": [{"targets": [format!("{}:{port}", node.ip())]}]});
    let prometheus = Prometheus::scraping(&[("kubelet", 10255), ("kube-proxy", 10249)].map(job));

    let dashboard = read("dashboard.json");
    let alerts = read("alerts.yaml");
    let panels = dashboard["panels"]
        .items()
        .iter()
        .map(|panel| panel["targets"][0]["expr"].text().to_owned());
    // With `bool`, a comparison that is false gives zero instead of nothing.
    let rules = alerts["groups"][0]["rules"]
        .items()
        .iter()
        .map(|rule| rule["expr"].text().replace(" > ", " > bool "));
    let queries: Vec<_> = panels.chain(rules).collect();
    assert!(queries.len() > 10);
    for query in &queries {
        wait_for(query, || prometheus.query(query).pop());
    }
}
