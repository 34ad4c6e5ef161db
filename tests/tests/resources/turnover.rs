//! A full node that the scheduler refills as fast as pods end. `JOB_PODS` is how many pass through.

use blackbox::*;

#[test]
fn short_job_pods_pass_through_a_full_node_and_leave_nothing() {
    let count: u64 = std::env::var("JOB_PODS").map_or(40, |value| value.parse().expect("a whole number"));
    let (test, node) = (Test::new(), Throwaway::ready(""));
    let tasks = || metric_sum(&node.metrics(), "go_goroutines");
    let idle = tasks();
    assert!(idle > 0.0);
    let cores: u64 = node.get()["status"]["allocatable"]["cpu"].text().parse().expect("whole cores");
    let spec = json!({
        "restartPolicy": "Never", "nodeName": null, "nodeSelector": {"kubernetes.io/hostname": node.name},
        "tolerations": [{"key": "lab/throwaway"}],
        "containers": [{"sh": "true", "resources": {"requests": {"cpu": format!("{}m", cores * 250)}}}],
    });
    let template = json!({"spec": pod_manifest("", &spec.to_string())["spec"]});
    test.apply(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "many"},
        "spec": {"completions": count, "parallelism": 12, "backoffLimit": 0, "template": template}}));
    within(PATIENCE + seconds(count * 2), "the Job to end", || {
        Some(test.get("Job", "many")).is_some_and(|job| job.is("Complete") || job.is("Failed"))
    });

    let pods = api::list("Pod", &test.namespace, "");
    assert_eq!(pods.iter().find(|pod| pod.phase() != "Succeeded").map(|pod| &pod["status"]), None);
    assert_eq!(pods.len() as u64, count);
    test.delete("Job", "many");
    let uids: Vec<_> = pods.iter().map(|pod| pod.uid().to_owned()).collect();
    within(PATIENCE + seconds(count), "all that they had to go", || node.traces_of(&uids).is_empty());
    // Each connection that is kept for reuse is a task too.
    eventually("their tasks to end", || tasks() <= idle + 10.0);
}
