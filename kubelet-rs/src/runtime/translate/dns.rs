//! A pod's `resolv.conf`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use k8s_openapi::api::core::v1::{Pod, PodDNSConfig, PodDNSConfigOption};

use crate::config::Config;
use crate::runtime::cri::DnsConfig;
use crate::spec::PodExt;
use crate::spec::api_values::EventReason;
use crate::spec::pod_fields::DnsPolicy;
use crate::spec::validation::MAX_DNS_SUBDOMAIN_LENGTH;

const MAX_NAMESERVERS: usize = 3;
const MAX_SEARCH_DOMAINS: usize = 32;
const MAX_SEARCH_LINE_LENGTH: usize = 2048;
/// The number of search domains that `ClusterFirst` puts before the host's.
const CLUSTER_SEARCH_DOMAINS: usize = 3;

/// The message of the `MissingClusterDNS` event on the Node.
pub(crate) const MISSING_CLUSTER_DNS_MESSAGE: &str = "kubelet does not have ClusterDNS IP configured and cannot create Pod using \"ClusterFirst\" policy. Falling back to \"Default\" policy.";

/// A DNS setting that could not be applied, with the message of its event.
pub(crate) enum Warning {
    MissingClusterDns(String),
    DnsConfigForming(String),
}

impl Warning {
    pub(crate) fn reason(&self) -> EventReason {
        match self {
            Self::MissingClusterDns(_) => EventReason::MissingClusterDNS,
            Self::DnsConfigForming(_) => EventReason::DNSConfigForming,
        }
    }

    pub(crate) fn message(&self) -> &str {
        match self {
            Self::MissingClusterDns(message) | Self::DnsConfigForming(message) => message,
        }
    }
}

/// Where a pod's DNS settings come from, before its `dnsConfig` is added. Upstream's `podDNSType`.
#[derive(Clone, Copy, PartialEq)]
enum DnsType {
    Cluster,
    Host,
    None,
}

impl DnsType {
    fn of(pod: &Pod) -> Self {
        match DnsPolicy::of(pod.pod_spec()) {
            Some(DnsPolicy::None) => Self::None,
            Some(DnsPolicy::ClusterFirstWithHostNet) => Self::Cluster,
            Some(DnsPolicy::ClusterFirst) if !pod.uses_host_network() => Self::Cluster,
            _ => Self::Host,
        }
    }
}

/// As upstream's `GetPodDNS`.
pub(super) fn config(
    pod: &Pod,
    config: &Config,
    node_ips: &[IpAddr],
    host_resolv_conf: &str,
) -> (DnsConfig, Vec<Warning>) {
    let mut warnings = Vec::new();
    let mut dns_type = DnsType::of(pod);
    if dns_type == DnsType::Cluster && config.cluster_dns.is_empty() {
        let message = format!(
            "pod: {:?}. {MISSING_CLUSTER_DNS_MESSAGE}",
            pod.name_with_uid()
        );
        warnings.push(Warning::MissingClusterDns(message));
        dns_type = DnsType::Host;
    }
    let mut dns = match dns_type {
        DnsType::None => DnsConfig::default(),
        DnsType::Cluster => cluster_first(pod, config, parse_resolv_conf(host_resolv_conf)),
        DnsType::Host if config.resolv_conf.is_none() => localhost_resolver(node_ips),
        DnsType::Host => parse_resolv_conf(host_resolv_conf),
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
        apply_limits(&mut dns)
            .into_iter()
            .map(Warning::DnsConfigForming),
    );
    (dns, warnings)
}

/// As upstream's `CheckLimitsForResolvConf`: names the limit that the host's search line exceeds, if any.
pub(crate) fn check_search_limits(config: &Config, host_resolv_conf: &str) -> Option<String> {
    let searches = parse_resolv_conf(host_resolv_conf).searches;
    let max_domains = match config.cluster_domain.is_empty() {
        true => MAX_SEARCH_DOMAINS,
        false => MAX_SEARCH_DOMAINS - CLUSTER_SEARCH_DOMAINS,
    };
    if searches.len() > max_domains {
        Some(format!(
            "search line consisting of more than {max_domains} domains!"
        ))
    } else if searches
        .iter()
        .any(|domain| domain.len() > MAX_DNS_SUBDOMAIN_LENGTH)
    {
        Some(format!(
            "a search path which length is more than allowed {MAX_DNS_SUBDOMAIN_LENGTH} chars!"
        ))
    } else if searches.join(" ").len() > MAX_SEARCH_LINE_LENGTH {
        Some(format!(
            "search line which length is more than allowed {MAX_SEARCH_LINE_LENGTH} chars!"
        ))
    } else {
        None
    }
}

fn cluster_first(pod: &Pod, config: &Config, host: DnsConfig) -> DnsConfig {
    let domain = &config.cluster_domain;
    let cluster_searches = [
        format!("{}.svc.{domain}", pod.pod_namespace()),
        format!("svc.{domain}"),
        domain.clone(),
    ];
    DnsConfig {
        servers: config.cluster_dns.iter().map(IpAddr::to_string).collect(),
        searches: cluster_searches
            .into_iter()
            .filter(|_| !domain.is_empty())
            .chain(host.searches)
            .collect(),
        options: vec!["ndots:5".to_owned()],
    }
}

/// With `resolvConf` empty, pods use a resolver on localhost, in each of the node's IP families.
fn localhost_resolver(node_ips: &[IpAddr]) -> DnsConfig {
    let localhost_in_family_of = |ip: &IpAddr| {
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
        servers: ips.iter().map(localhost_in_family_of).collect(),
        searches: vec![".".to_owned()],
        options: Vec::new(),
    }
}

pub(crate) fn parse_resolv_conf(file: &str) -> DnsConfig {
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

/// Adds `option`, replacing an earlier one of the same name.
fn set_option(options: &mut Vec<String>, option: String) {
    // The API does not validate options, and a line break in one would start a line of its own.
    let option = option.replace(char::is_control, " ");
    options.retain(|other| other.split(':').next() != option.split(':').next());
    options.push(option);
}

/// Removes duplicates and whatever exceeds the resolvers' limits. Returns a warning for each limit that was exceeded.
fn apply_limits(dns: &mut DnsConfig) -> Vec<String> {
    for list in [&mut dns.servers, &mut dns.searches] {
        let mut seen = std::collections::HashSet::new();
        list.retain(|item| seen.insert(item.clone()));
    }
    let mut warnings = Vec::new();
    if dns.servers.len() > MAX_NAMESERVERS {
        dns.servers.truncate(MAX_NAMESERVERS);
        let line = dns.servers.join(" ");
        warnings.push(format!("Nameserver limits were exceeded, some nameservers have been omitted, the applied nameserver line is: {line}"));
    }
    let search_count = dns.searches.len();
    dns.searches.truncate(MAX_SEARCH_DOMAINS);
    dns.searches
        .retain(|domain| domain.len() <= MAX_DNS_SUBDOMAIN_LENGTH);
    while dns.searches.join(" ").len() > MAX_SEARCH_LINE_LENGTH {
        dns.searches.pop();
    }
    if dns.searches.len() < search_count {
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
            check_search_limits(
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
        assert_eq!(warnings[0].reason(), EventReason::DNSConfigForming);
    }
}
