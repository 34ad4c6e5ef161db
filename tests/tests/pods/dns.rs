//! DNS, host names and the hosts file.

use blackbox::*;

use crate::support::{output_lines, run_once_pod};

#[test]
fn each_dns_policy_gives_its_resolver() {
    let test = Test::new();
    let search = format!(
        "search {}.svc.cluster.local svc.cluster.local cluster.local",
        test.namespace
    );
    let cluster = format!("{search}; nameserver 10.96.0.10; options ndots:5");
    let node = "nameserver 172.30.0.1";
    let extra = "dnsConfig: {nameservers: [10.9.9.9], searches: [shop.example], options: [{name: ndots, value: '2'}]}";
    let cases = [
        ("dnsPolicy: ClusterFirst", cluster.as_str()),
        ("dnsPolicy: Default", node),
        ("hostNetwork: true", node),
        (
            "hostNetwork: true, dnsPolicy: ClusterFirstWithHostNet",
            &cluster,
        ),
        (
            "dnsPolicy: None, dnsConfig: {nameservers: [10.9.9.9], options: [{name: edns0}]}",
            "nameserver 10.9.9.9; options edns0",
        ),
        (
            extra,
            &format!(
                "{search} shop.example; nameserver 10.96.0.10; nameserver 10.9.9.9; options ndots:2"
            ),
        ),
    ];
    let pod = |(number, (fields, _))| {
        run_once_pod(
            &test,
            &format!("case{number}"),
            format!("{{{fields}, containers: [{{sh: cat /etc/resolv.conf}}]}}"),
        )
    };
    let pods: Vec<_> = cases.into_iter().enumerate().map(pod).collect();
    for (pod, (fields, expected)) in pods.iter().zip(cases) {
        assert_eq!(output_lines(pod).join("; "), expected, "{fields}");
    }
}

#[test]
fn an_override_replaces_the_host_name_and_its_domain() {
    let test = Test::new();
    let node = Throwaway::ready("featureGates: {HostnameOverride: true}");
    let spec = "{hostnameOverride: db.example.com, hostname: other, subdomain: shop,
        containers: [{sh: 'hostname; tail -n 1 /etc/hosts | cut -f 2-'}]}";
    let pod = run_once_pod(&test, "overridden", node.spec(spec));
    assert_eq!(output_lines(&pod), ["db.example.com"; 2]);
}

#[test]
fn the_host_name_follows_hostname_subdomain_and_fqdn() {
    let test = Test::new();
    let full = format!("db.shop.{}.svc.cluster.local", test.namespace);
    let long = "x".repeat(62);
    let cases = [
        ("plain", "", ["plain", "plain"]),
        (&format!("{long}-cut"), "", [&long, &long]),
        ("named", "hostname: db, subdomain: shop,", ["db", &full]),
        (
            "full",
            "hostname: db, subdomain: shop, setHostnameAsFQDN: true,",
            [&full, &full],
        ),
    ];
    let pods = cases.map(|(name, fields, _)| {
        run_once_pod(
            &test,
            name,
            format!("{{{fields} containers: [{{sh: hostname; hostname -f}}]}}"),
        )
    });
    for (pod, (_, _, expected)) in pods.iter().zip(cases) {
        assert_eq!(output_lines(pod), expected);
    }
    let too_long = test.pod(
        "too-long",
        json!({"hostname": long, "subdomain": "shop", "setHostnameAsFQDN": true}),
    );
    too_long.until_event("FailedCreatePodSandBox", "too long");
}

#[test]
fn the_hosts_file_has_the_pods_addresses_and_aliases() {
    let test = Test::new();
    let pod = test.pod(
        "aliased",
        "
        hostAliases: [{ip: 10.9.9.9, hostnames: [one.example, two.example]}]
        volumes: [{name: hosts, hostPath: {path: /etc/hosts}}]
        containers: [{}, {name: own, volumeMounts: [{name: hosts, mountPath: /etc/hosts, readOnly: true}]}]
        ",
    );
    let ready = pod.until_ready();
    assert!(!ready["status"]["podIPs"].items().is_empty());
    let hosts = pod.sh("cat /etc/hosts");
    let own = ready["status"]["podIPs"]
        .items()
        .iter()
        .map(|entry| format!("{}\taliased", entry["ip"].text()));
    let fixed = [
        "# Kubernetes-managed hosts file.",
        "127.0.0.1\tlocalhost",
        "10.9.9.9\tone.example\ttwo.example",
    ];
    for line in own.chain(fixed.map(String::from)) {
        assert!(
            hosts.lines().any(|present| present == line),
            "{line} in {hosts}"
        );
    }
    assert_eq!(
        pod.try_sh("own", "cat /etc/hosts").ok(),
        pod.node().sh("cat /etc/hosts")
    );
}
