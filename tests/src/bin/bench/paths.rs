//! What a Service costs in `ebpf` and in `nftables` mode, with its backend on the client's node and on another.

use blackbox::*;

use crate::netprobe::{NetProbeClient, netprobe_pod};
use crate::results::Results;

const ROUNDS: usize = 3;
const SERIES_PER_ROUND: usize = 3;

/// The modes take turns on the same nodes. Each figure is a ratio to direct traffic, so the machine's drift cancels out.
pub(crate) fn measure(results: &mut Results) {
    let test = Test::new();
    let nodes = [(); 2].map(|()| Throwaway::ready(""));
    let services = [
        ("one node", "near", &nodes[0]),
        ("two nodes", "far", &nodes[1]),
    ]
    .map(|(path, name, node)| {
        netprobe_pod(&test, node, name, "/netprobe sink & exec /netprobe serve").until_ready();
        let ports = [80, 81].map(|port| json!({"name": format!("p{port}"), "port": port}));
        let service = test.apply(
            json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name},
            "spec": {"selector": {"app": name}, "ports": ports}}),
        );
        (path, service["spec"]["clusterIP"].text().to_owned())
    });
    let client = NetProbeClient::start(&test, &nodes[0]);
    for mode in ["ebpf", "nftables"].repeat(ROUNDS) {
        for node in &nodes {
            node.switch_proxy(Daemon::Ours, mode);
        }
        for (path, address) in services
            .iter()
            .cycle()
            .take(services.len() * SERIES_PER_ROUND)
        {
            eventually("the Service", || client.connect(1, 50, address).is_some());
            let connections = client.series(address);
            let output = run(&mut client.probe(&format!("stream {address}")), b"\n").ok();
            let (round_trip, bulk) = output.split_once(' ').expect("two ratios");
            for (figure, ratio) in [
                ("a connection", connections.via_service / connections.direct),
                ("a round trip", round_trip.parse().expect("a ratio")),
                ("a bulk transfer", bulk.parse().expect("a ratio")),
            ] {
                let name = format!("On {path}: time of {figure} ÷ a direct one");
                results.add(&name, &format!("ours {mode}"), [ratio]);
            }
        }
    }
}
