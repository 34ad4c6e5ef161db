//! Measures upstream's daemons and ours in turn, in a lab that is up and has no other work.
//!
//! Usage: `bench [startup] [kubelet[=PODS]] [endpoints=COUNT] [proxy=SERVICES]...`. It prints a table, and draws `bench.svg`.

mod figures;
mod floor;
mod kubelet;
mod proxy;

use blackbox::Daemon;

use crate::figures::Figures;

fn main() {
    let mut figures = Figures::default();
    for argument in std::env::args().skip(1) {
        let (part, size) = argument.split_once('=').unwrap_or((&argument, "100"));
        let size = size.parse().expect("a whole number after =");
        match part {
            "startup" => {
                [Daemon::Upstream, Daemon::Ours].into_iter().for_each(|one| kubelet::startup(one, &mut figures))
            }
            "kubelet" => {
                [Daemon::Upstream, Daemon::Ours].into_iter().for_each(|one| kubelet::all(one, size, &mut figures))
            }
            "endpoints" => proxy::one_wide_service(size, &mut figures),
            "proxy" => proxy::many_services(size, &mut figures),
            _ => panic!("{part:?} is none of startup, kubelet, endpoints and proxy"),
        }
    }
    println!("{}", figures.table());
    std::fs::write(blackbox::lab::built("../bench.svg"), figures.chart()).expect("room for the chart");
}
