//! Measures the time from creating a pod to seeing it Ready, on both kubelets in one run. It needs a lab that is up.

use std::thread::sleep;
use std::time::{Duration, Instant};

use blackbox::{Daemon, Test, Throwaway, View};

const ROUNDS: usize = 15;
const KINDS: [(&str, &str); 2] = [
    ("plain", ""),
    ("with a readiness probe", "containers: [{image: server, readinessProbe: {httpGet: {port: 8080}}}]"),
];

fn node_with(kubelet: Daemon) -> Throwaway {
    let node = Throwaway::ready("");
    node.switch_kubelet(kubelet);
    node
}

fn measure(test: &Test, node: &Throwaway, spec: &str) -> f64 {
    sleep(Duration::from_millis(fastrand::u64(..1000))); // out of step with any poll
    let (name, spec) = (format!("pod-{}", fastrand::u64(..)), node.spec(spec));
    let created = Instant::now();
    let pod = test.pod(&name, spec);
    pod.until_ready();
    let (ready, _) = pod.timeline().into_iter().find(|(_, pod)| pod.is("Ready")).expect("it was seen ready");
    pod.delete();
    pod.until_gone();
    (ready - created).as_secs_f64()
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn main() {
    let test = Test::new();
    let nodes = [Daemon::Ours, Daemon::Upstream].map(node_with);
    println!("Created to Ready, median of {ROUNDS} pods each, taking turns, with the image present:");
    for (kind, spec) in KINDS {
        let round = || nodes.each_ref().map(|node| measure(&test, node, spec));
        round(); // pulls the image
        let (ours, upstream): (Vec<_>, Vec<_>) = (0..ROUNDS).map(|_| round().into()).unzip();
        let (ours, upstream) = (median(ours), median(upstream));
        println!("{kind:<24} ours {ours:.3} s   upstream {upstream:.3} s   ratio {:.2}", ours / upstream);
    }
}
