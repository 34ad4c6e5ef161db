//! A kubelet with no pods, and with one at a time, on a node of its own.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use blackbox::storage::with_volume;
use blackbox::*;

use crate::results::Results;
use crate::{cri_baseline, idle};

const PLAIN_STARTUP: &str = "Created to Ready, a plain pod, s";
const STARTUP_WITH_INIT_CONTAINERS: &str = "The same with three init containers, s";
const DELETION: &str = "Deleted to gone, s";

pub(crate) fn probed_server_spec(probes: [&str; 2]) -> Value {
    let probe = json!({"httpGet": {"port": 80}, "periodSeconds": 10});
    let script = format!("echo ok >/tmp/index.html; httpd -p 80 -h /tmp; {IDLE_SCRIPT}");
    json!({"containers": [{"sh": script, probes[0]: probe, probes[1]: probe}]})
}

pub(crate) fn ready_at(pod: &Pod) -> Instant {
    let mut seen = None;
    within(seconds(900), "the pod to be ready", || {
        seen = pod
            .timeline()
            .into_iter()
            .find(|(_, pod)| pod.is("Ready"))
            .map(|(at, _)| at);
        seen.is_some()
    });
    seen.expect("it was seen ready")
}

/// Returns each round's seconds to start and to stop a pod. Random pauses keep the rounds from lining up with a
/// kubelet's polling.
fn start_and_stop(test: &Test, node: &Node, spec: &str, rounds: usize) -> (Vec<f64>, Vec<f64>) {
    let round = |_| {
        let name = format!("pod-{}", fastrand::u64(..));
        let spec = node.spec(spec);
        sleep(Duration::from_millis(fastrand::u64(..1000)));
        let created = Instant::now();
        let pod = test.pod(&name, spec);
        let ready = ready_at(&pod) - created;
        sleep(Duration::from_millis(fastrand::u64(..1000)));
        let deleted = Instant::now();
        pod.delete();
        pod.until_gone();
        sleep(Duration::from_millis(50));
        (
            ready.as_secs_f64(),
            (pod.timeline().last().expect("its end").0 - deleted).as_secs_f64(),
        )
    };
    (0..rounds).map(round).unzip()
}

pub(crate) fn warm_node(kubelet: Daemon) -> (Test, Throwaway) {
    let test = Test::new();
    let node = Throwaway::with_kubelet(kubelet, "maxPods: 250");
    start_and_stop(&test, &node, "", 1);
    (test, node)
}

pub(crate) fn startup(kubelet: Daemon, results: &mut Results) {
    let (test, node) = warm_node(kubelet);
    results.add(
        PLAIN_STARTUP,
        kubelet.as_str(),
        start_and_stop(&test, &node, "", 15).0,
    );
}

/// Each round has three images that the node lacks. Each takes 2 s, and the init container 5 s.
pub(crate) fn cold_start(kubelet: Daemon, results: &mut Results) {
    let (test, node) = warm_node(kubelet);
    let registry = SlowRegistry::for_node(&node);
    registry.release_with_delay(seconds(2));
    let round = |round| {
        let image = |name| registry.image(&format!("{}-{round}-{name}", test.namespace));
        let spec = json!({
            "initContainers": [{"name": "init", "image": image("init"), "sh": "sleep 5"}],
            "containers": [{"image": image("main")}, {"name": "second", "image": image("second")}],
        });
        start_and_stop(&test, &node, &spec.to_string(), 1).0
    };
    let name = "Created to Ready, cold, s";
    results.add(name, kubelet.as_str(), (0..3).flat_map(round));
}

pub(crate) fn measure(kubelet: Daemon, results: &mut Results) {
    let (test, node) = warm_node(kubelet);
    let subject = kubelet.as_str();
    idle::measure(&node, "no pods", subject, results);
    let (starts, stops) = start_and_stop(&test, &node, "", 15);
    results.add(PLAIN_STARTUP, subject, starts);
    results.add(DELETION, subject, stops);
    let inits = "initContainers: [{name: a, sh: true}, {name: b, sh: true}, {name: c, sh: true}]";
    results.add(
        STARTUP_WITH_INIT_CONTAINERS,
        subject,
        start_and_stop(&test, &node, inits, 5).0,
    );
    let probed = probed_server_spec(["startupProbe", "readinessProbe"]).to_string();
    results.add(
        "The same with startup and readiness probes, s",
        subject,
        start_and_stop(&test, &node, &probed, 5).0,
    );
    results.add(
        "ConfigMap edit to file, s",
        subject,
        [config_map_propagation_seconds(&test, &node)],
    );
}

pub(crate) fn measure_cri_baseline(results: &mut Results) {
    let (_test, node) = warm_node(Daemon::Ours);
    let (starts, stops) = cri_baseline::start_and_stop(&node, 0, 15);
    results.add(PLAIN_STARTUP, "floor", starts);
    results.add(DELETION, "floor", stops);
    results.add(
        STARTUP_WITH_INIT_CONTAINERS,
        "floor",
        cri_baseline::start_and_stop(&node, 3, 5).0,
    );
}

fn config_map_propagation_seconds(test: &Test, node: &Node) -> f64 {
    let page = |text| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "page"}, "data": {"index.html": text}});
    test.apply(page("old"));
    let reader = test.pod(
        "reader",
        node.spec(with_volume(
            "configMap: {name: page}",
            "containers: [{idle: httpd -p 80 -h /v}]",
        )),
    );
    let address = SocketAddr::new(reader.ip(), 80);
    sleep(seconds(5));
    let edited = Instant::now();
    test.apply(page("new"));
    while !http_get(address, "/").is_ok_and(|text| text == "new") {
        assert!(edited.elapsed() < seconds(200), "the edit never arrived");
        sleep(Duration::from_millis(5).max(edited.elapsed() / 100));
    }
    let took = edited.elapsed().as_secs_f64();
    reader.delete();
    reader.until_gone();
    took
}
