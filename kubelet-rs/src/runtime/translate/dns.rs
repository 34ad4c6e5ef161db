//! A pod's `resolv.conf`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use k8s_openapi::api::core::v1::{Pod, PodDNSConfig, PodDNSConfigOption};

use crate::config::Config;
use crate::runtime::cri::DnsConfig;
use crate::spec::PodExt;

const MOST_SERVERS: usize = 3;
const MOST_SEARCHES: usize = 32;
const LONGEST_SEARCH_LINE: usize = 2048;
const LONGEST_DOMAIN: usize = 253;
/// The search domains that `ClusterFirst` puts before the host's.
const CLUSTER_SEARCHES: usize = 3;

/// The reason and the message of an event that the Node gets as well as the pod.
pub(crate) const MISSING_CLUSTER_DNS: &str = "MissingClusterDNS";
pub(crate) const NO_CLUSTER_DNS: &str = "kubelet does not have ClusterDNS IP configured and cannot create Pod using \"ClusterFirst\" policy. Falling back to \"Default\" policy.";

/// An event's reason and message.
pub(crate) type Warning = (&'static str, String);

pub(super) fn config(
    pod: &Pod,
    config: &Config,
    node_ips: &[IpAddr],
    host_file: &str,
) -> (DnsConfig, Vec<Warning>) {
    let mut warnings = Vec::new();
    let policy = pod
        .pod_spec()
        .dns_policy
        .as_deref()
        .unwrap_or("ClusterFirst");
    let wants_cluster = policy == "ClusterFirstWithHostNet"
        || (policy == "ClusterFirst" && !pod.uses_host_network());
    if wants_cluster && config.cluster_dns.is_empty() {
        let message = format!("pod: {:?}. {NO_CLUSTER_DNS}", pod.log_name());
        warnings.push((MISSING_CLUSTER_DNS, message));
    }
    let mut dns = match policy {
        "None" => DnsConfig::default(),
        _ if wants_cluster && !config.cluster_dns.is_empty() => {
            cluster(pod, config, parse(host_file))
        }
        _ if config.resolv_conf.is_none() => loopback(node_ips),
        _ => parse(host_file),
    };
    if let Some(PodDNSConfig {
        nameservers,
        options,
        searches,
    }) = &pod.pod_spec().dns_config
    {
        dns.servers.extend(nameservers.iter().flatten().cloned());
        dns.searches.extend(searches.iter().flatten().cloned());
        for PodDNSConfigOption { name, value } in options.iter().flatten() {
            let value = value
                .as_ref()
                .filter(|value| !value.is_empty())
                .map(|value| format!(":{value}"));
            set_option(
                &mut dns.options,
                name.clone().unwrap_or_default() + &value.unwrap_or_default(),
            );
        }
    }
    warnings.extend(
        fit(&mut dns)
            .into_iter()
            .map(|message| ("DNSConfigForming", message)),
    );
    (dns, warnings)
}

/// Why pods would lose some of the host's search domains, as upstream's `CheckLimitsForResolvConf` finds it.
pub(crate) fn excess_searches(config: &Config, host_file: &str) -> Option<String> {
    let searches = parse(host_file).searches;
    let most = match config.cluster_domain.is_empty() {
        true => MOST_SEARCHES,
        false => MOST_SEARCHES - CLUSTER_SEARCHES,
    };
    if searches.len() > most {
        Some(format!(
            "search line consisting of more than {most} domains!"
        ))
    } else if searches.iter().any(|domain| domain.len() > LONGEST_DOMAIN) {
        Some(format!(
            "a search path which length is more than allowed {LONGEST_DOMAIN} chars!"
        ))
    } else if searches.join(" ").len() > LONGEST_SEARCH_LINE {
        Some(format!(
            "search line which length is more than allowed {LONGEST_SEARCH_LINE} chars!"
        ))
    } else {
        None
    }
}

fn cluster(pod: &Pod, config: &Config, host: DnsConfig) -> DnsConfig {
    let domain = &config.cluster_domain;
    let own = [
        format!("{}.svc.{domain}", pod.pod_namespace()),
        format!("svc.{domain}"),
        domain.clone(),
    ];
    DnsConfig {
        servers: config.cluster_dns.iter().map(IpAddr::to_string).collect(),
        searches: own
            .into_iter()
            .filter(|_| !domain.is_empty())
            .chain(host.searches)
            .collect(),
        options: vec!["ndots:5".to_owned()],
    }
}

fn loopback(node_ips: &[IpAddr]) -> DnsConfig {
    let of_family = |ip: &IpAddr| {
        if ip.is_ipv6() {
            Ipv6Addr::LOCALHOST.to_string()
        } else {
            Ipv4Addr::LOCALHOST.to_string()
        }
    };
    let ips = if node_ips.is_empty() {
        &[Ipv4Addr::LOCALHOST.into()]
    } else {
        node_ips
    };
    DnsConfig {
        servers: ips.iter().map(of_family).collect(),
        searches: vec![".".to_owned()],
        options: Vec::new(),
    }
}

fn parse(file: &str) -> DnsConfig {
    let mut dns = DnsConfig::default();
    for line in file.trim_start_matches('\u{feff}').lines() {
        let mut words = line
            .split_whitespace()
            .take_while(|word| !word.starts_with(['#', ';']));
        match words.next() {
            Some("nameserver") => dns.servers.extend(words.next().map(str::to_owned)),
            Some("search") => {
                dns.searches = words
                    .filter(|word| *word != ".")
                    .map(|word| word.trim_end_matches('.').to_owned())
                    .collect()
            }
            Some("options") => {
                words.for_each(|option| set_option(&mut dns.options, option.to_owned()))
            }
            _ => {}
        }
    }
    dns
}

fn set_option(options: &mut Vec<String>, option: String) {
    // The API does not validate options, and a line break in one would start a line of its own.
    let option = option.replace(char::is_control, " ");
    options.retain(|other| other.split(':').next() != option.split(':').next());
    options.push(option);
}

/// Drops duplicates, and what resolvers could not take.
fn fit(dns: &mut DnsConfig) -> Vec<String> {
    for list in [&mut dns.servers, &mut dns.searches] {
        let mut seen = std::collections::HashSet::new();
        list.retain(|item| seen.insert(item.clone()));
    }
    let mut warnings = Vec::new();
    if dns.servers.len() > MOST_SERVERS {
        dns.servers.truncate(MOST_SERVERS);
        let line = dns.servers.join(" ");
        warnings.push(format!("Nameserver limits were exceeded, some nameservers have been omitted, the applied nameserver line is: {line}"));
    }
    let given = dns.searches.len();
    dns.searches.truncate(MOST_SEARCHES);
    dns.searches.retain(|domain| domain.len() <= LONGEST_DOMAIN);
    while dns.searches.join(" ").len() > LONGEST_SEARCH_LINE {
        dns.searches.pop();
    }
    if dns.searches.len() < given {
        let line = dns.searches.join(" ");
        warnings.push(format!(
            "Search Line limits were exceeded, some search paths have been omitted, the applied search line is: {line}"
        ));
    }
    warnings
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    const HOST: &str = "\u{feff}# note\r\nnameserver 10.0.0.1 # ours\r\nsearch old\r\nsearch corp. .\r\noptions ndots:1 rotate\r\n";

    fn resolve(spec: serde_json::Value) -> (DnsConfig, Vec<Warning>) {
        let pod = from_value(json!({"metadata": {"namespace": "web"}, "spec": spec})).unwrap();
        config(
            &pod,
            &Config::for_test(&["--cluster-dns=10.96.0.10", "--cluster-domain=k8s"]),
            &[],
            HOST,
        )
    }

    #[test]
    fn cluster_first_searches_the_cluster_and_then_the_hosts_domains() {
        let (dns, _) =
            resolve(json!({"dnsConfig": {"options": [{"name": "ndots", "value": "2"}]}}));
        assert_eq!(dns.servers, ["10.96.0.10"]);
        assert_eq!(dns.searches, ["web.svc.k8s", "svc.k8s", "k8s", "corp"]);
        assert_eq!(dns.options, ["ndots:2"]);
    }

    #[test]
    fn the_hosts_search_line_must_leave_room_for_the_clusters() {
        let config = Config::for_test(&["--cluster-domain=k8s"]);
        let excess = |domain: &str, count| {
            excess_searches(
                &config,
                &format!("search {}", format!("{domain} ").repeat(count)),
            )
        };
        assert_eq!(excess("a", 29), None);
        assert!(excess("a", 30).unwrap().contains("29 domains"));
        assert!(excess(&"a".repeat(254), 1).unwrap().contains("253 chars"));
        assert!(excess(&"a".repeat(250), 9).unwrap().contains("2048 chars"));
    }

    #[test]
    fn a_host_network_pod_gets_the_hosts_servers_up_to_three() {
        let (dns, warnings) = resolve(
            json!({"hostNetwork": true, "dnsConfig": {"nameservers": ["10.0.0.1", "a", "b", "c"]}}),
        );
        assert_eq!(dns.servers, ["10.0.0.1", "a", "b"]);
        assert_eq!(warnings[0].0, "DNSConfigForming");
    }
}
