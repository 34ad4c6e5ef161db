//! The switch from kube-proxy's `ipvs` mode to ours and back, under traffic.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use blackbox::*;

/// The emulated machine is slow, so this allows for retransmissions.
const TIMEOUT: Duration = seconds(60);
/// Other programs' virtual servers. The first looks like a node port, but the configuration excludes it.
const NEIGHBOURS: [&str; 2] = ["192.0.2.1:30000", "198.51.100.1:6443"];

#[test]
fn ipvs_mode_is_taken_over_and_given_back_under_traffic() {
    let node = Throwaway::boot_vm();
    node.join("");
    node.until_ready();
    node.install("proxy-rs");
    let test = Test::new();
    for name in ["first", "second"] {
        let spec =
            format!("{{metadata: {{labels: {{app: {name}}}}}, containers: [{{image: server}}]}}");
        test.pod(name, node.spec(spec)).until_ready();
    }
    let service = test.apply(
        "{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {type: NodePort, ipFamilyPolicy: PreferDualStack, selector: {app: first}, ports: [
          {name: tcp, port: 80, targetPort: 9000}, {name: udp, port: 80, targetPort: 9000, protocol: UDP}]}}",
    );
    let cluster_ip = service["spec"]["clusterIP"].text();
    lab::run_script(&[
        "run",
        "ip",
        "route",
        "add",
        cluster_ip,
        "via",
        &node.ip().to_string(),
    ])
    .ok();
    let address = SocketAddr::new(cluster_ip.parse().expect("an IP"), 80);
    let node_port = service["spec"]["ports"][0]["nodePort"]
        .as_u64()
        .expect("a port");
    let mut addresses = vec![address, SocketAddr::new(node.ip(), node_port as u16)];
    addresses.extend(lab::dual_stack().then(|| SocketAddr::new(node.ip6(), node_port as u16)));
    let move_to = |name: &str, addresses: &[SocketAddr]| {
        test.patch(
            "Service",
            "web",
            format!("spec: {{selector: {{app: {name}}}}}"),
        );
        for address in addresses {
            eventually(&format!("{name} to answer at {address}"), || {
                request(*address).is_ok_and(|(_, greeting)| greeting.starts_with(name))
            });
        }
    };

    switch(&node, Daemon::Upstream, "ipvs");
    move_to("first", &addresses);
    node.sh("ipset create KUBE-SRC-NEIGHBOUR hash:ip");
    let flow = UdpSocket::bind("0.0.0.0:0").expect("a socket");
    flow.connect(address).expect("a route");
    until_answered(&flow);
    let (mut open, _) = request(address).expect("a connection");

    let failures = failures_during(&addresses, || {
        switch(&node, Daemon::Ours, "ipvs");
        eventually("kube-ipvs0 to go", || {
            !node.exists("/sys/class/net/kube-ipvs0")
        });
        move_to("second", &addresses);
        eventually("the ipsets to go", || {
            node.sh("ipset list -n") == "KUBE-SRC-NEIGHBOUR"
        });
    });
    // The one connection that was open in IPVS when its virtual server went may have been reset.
    assert!(failures.len() <= 1, "{failures:?}");
    assert_eq!(
        node.sh("ipvsadm -S -n | cut -d' ' -f3 | sort"),
        NEIGHBOURS.join("\n")
    );
    until_answered(&flow);
    let echo = open
        .write_all(b"?")
        .and_then(|()| open.read_exact(&mut [0]));
    assert_eq!(
        echo.map_err(|error| error.kind()),
        Err(ErrorKind::ConnectionReset)
    );

    // Nobody cleans up our rules, which would go on leading to the other pod.
    let steps = [
        (Daemon::Upstream, "ipvs", "first"),
        (Daemon::Ours, "iptables", "second"),
        (Daemon::Upstream, "ipvs", "first"),
        (Daemon::Ours, "ebpf", "second"),
        (Daemon::Upstream, "ipvs", "first"),
    ];
    for (daemon, mode, backend) in steps {
        let failures = failures_during(&addresses, || {
            switch(&node, daemon, mode);
            move_to(backend, &addresses);
            eventually("kube-ipvs0 to be there only under kube-proxy", || {
                node.exists("/sys/class/net/kube-ipvs0") == (daemon == Daemon::Upstream)
            });
        });
        assert!(failures.len() <= 1, "to {daemon:?} {mode}: {failures:?}");
    }
}

/// While no proxy runs, it adds the neighbours' virtual servers, since kube-proxy removes those that are not excluded.
fn switch(node: &Node, to: Daemon, mode: &str) {
    let mut command = lab::command();
    command.args(["proxy", &node.name, to.as_str(), mode]);
    run(command.env("KEEP_RULES", "1").env("NO_START", "1"), b"").ok();
    if to == Daemon::Ours {
        for neighbour in NEIGHBOURS {
            node.sh(&format!(
                "ipvsadm -L -t {neighbour} || ipvsadm -A -t {neighbour}"
            ));
        }
    }
    node.sh("echo 'ipvs: {excludeCIDRs: [192.0.2.0/24]}' >>/etc/kubernetes/kube-proxy.yaml; systemctl start kube-proxy");
}

fn request(address: SocketAddr) -> std::io::Result<(TcpStream, String)> {
    lab::enter_network();
    let stream = TcpStream::connect_timeout(&address, TIMEOUT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let mut greeting = String::new();
    BufReader::new(&stream).read_line(&mut greeting)?;
    Ok((stream, greeting))
}

fn until_answered(flow: &UdpSocket) {
    flow.set_read_timeout(Some(seconds(5))).expect("a timeout");
    let payload = fastrand::u64(..).to_string();
    eventually("the UDP flow to be answered", || {
        let mut answer = [0; 200];
        let length = flow
            .send(payload.as_bytes())
            .and_then(|_| flow.recv(&mut answer));
        length.is_ok_and(|length| answer[..length].ends_with(payload.as_bytes()))
    });
}

/// Opens one connection after another to the addresses, and returns the failures.
fn failures_during(addresses: &[SocketAddr], disturbance: impl FnOnce() + Send) -> Vec<String> {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let client = scope.spawn(|| {
            let mut failures = Vec::new();
            let mut count = 0;
            for address in addresses
                .iter()
                .cycle()
                .take_while(|_| !done.load(Ordering::Relaxed))
            {
                failures.extend(
                    request(*address)
                        .err()
                        .map(|error| format!("{address}: {error}")),
                );
                count += 1;
                thread::sleep(Duration::from_millis(50));
            }
            println!("{count} requests, {} failed", failures.len());
            assert!(count >= addresses.len());
            failures
        });
        let outcome = scope.spawn(disturbance).join();
        done.store(true, Ordering::Relaxed);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        client.join().expect("a client that ran to the end")
    })
}
