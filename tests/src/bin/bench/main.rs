//! Measures upstream's daemons and ours in turn, in a lab that is up and has no other work.
//!
//! Usage: `bench [startup] [kubelet[=PODS]] [pods=PODS] [endpoints=COUNT] [proxy=SERVICES]...`. It prints a
//! table, and draws `bench.svg`. `ONLY=ours` or `ONLY=upstream` leaves the other out.

mod crowd;
mod figures;
mod floor;
mod kubelet;
mod proxy;
mod rest;
mod usage;

use blackbox::Daemon;

use crate::figures::Figures;

fn daemons() -> impl Iterator<Item = Daemon> {
    let only = std::env::var("ONLY").ok();
    [Daemon::Upstream, Daemon::Ours]
        .into_iter()
        .filter(move |one| only.as_ref().is_none_or(|only| only == one.as_str()))
}

fn main() {
    let mut figures = Figures::default();
    for argument in std::env::args().skip(1) {
        let (part, size) = argument.split_once('=').unwrap_or((&argument, "100"));
        let size = size.parse().expect("a whole number after =");
        if part == "kubelet" {
            daemons().for_each(|one| kubelet::measure(one, &mut figures));
            kubelet::measure_floor(&mut figures);
        }
        match part {
            "startup" => daemons().for_each(|one| kubelet::startup(one, &mut figures)),
            "kubelet" | "pods" => {
                daemons().for_each(|one| crowd::measure(one, size, &mut figures));
                crowd::measure_floor(size, &mut figures);
            }
            "endpoints" => proxy::one_wide_service(size, &mut figures),
            "proxy" => proxy::many_services(size, &mut figures),
            _ => panic!("{part:?} is none of startup, kubelet, pods, endpoints and proxy"),
        }
        // After each part, so that a run that is cut short leaves what it has.
        for (name, content) in [
            ("../bench.svg", figures.chart()),
            ("../bench.md", figures.table()),
        ] {
            std::fs::write(blackbox::lab::built(name), content).expect("room for the results");
        }
    }
    println!("{}", figures.table());
}
