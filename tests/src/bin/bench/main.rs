//! Measures upstream's daemons and ours in turn, in a lab that is up and has no other work.
//!
//! Usage: `bench [startup] [cold] [kubelet[=PODS]] [pods=PODS] [paths] [endpoints=COUNT] [proxy=SERVICES]...`. It prints a
//! table, and draws `bench.svg`. `ONLY=ours` or `ONLY=upstream` leaves the other out.
//! `SCHEDULERS=rr,sh` also measures our table with each of those as `ipvs.scheduler`.

mod cri_baseline;
mod idle;
mod kubelet;
mod many_pods;
mod netprobe;
mod paths;
mod proxy;
mod results;
mod usage;

use blackbox::Daemon;

use crate::results::Results;

fn daemons() -> impl Iterator<Item = Daemon> {
    let only = std::env::var("ONLY").ok();
    [Daemon::Upstream, Daemon::Ours]
        .into_iter()
        .filter(move |one| only.as_ref().is_none_or(|only| only == one.as_str()))
}

fn main() {
    let mut results = Results::default();
    for argument in std::env::args().skip(1) {
        let (part, size) = argument.split_once('=').unwrap_or((&argument, "100"));
        let size = size.parse().expect("a whole number after =");
        if part == "kubelet" {
            daemons().for_each(|one| kubelet::measure(one, &mut results));
            kubelet::measure_cri_baseline(&mut results);
        }
        match part {
            "startup" => daemons().for_each(|one| kubelet::startup(one, &mut results)),
            "cold" => daemons().for_each(|one| kubelet::cold_start(one, &mut results)),
            "paths" => paths::measure(&mut results),
            "kubelet" | "pods" => {
                daemons().for_each(|one| many_pods::measure(one, size, &mut results));
                many_pods::measure_cri_baseline(size, &mut results);
            }
            "endpoints" => proxy::one_large_service(size, &mut results),
            "proxy" => proxy::many_services(size, &mut results),
            _ => panic!(
                "{part:?} is none of startup, cold, kubelet, pods, paths, endpoints and proxy"
            ),
        }
        // Write after each part, so that an interrupted run keeps its results so far.
        for (name, content) in [
            ("../bench.svg", results.chart()),
            ("../bench.md", results.table()),
        ] {
            std::fs::write(blackbox::lab::build_path(name), content).expect("room for the results");
        }
    }
    println!("{}", results.table());
}
