//! A pod's host name and `/etc/hosts`.

use k8s_openapi::api::core::v1::{HostAlias, Pod};

use crate::spec::PodExt;
use crate::spec::validation::MAX_DNS_LABEL_LENGTH;

pub(crate) const MAX_KERNEL_HOSTNAME_LENGTH: usize = 64;

const LOOPBACK_ENTRIES: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\nfe00::0\tip6-localnet\n\
    fe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n";

#[derive(Debug, thiserror::Error)]
#[error(
    "failed to construct FQDN from pod hostname and cluster domain, FQDN {fqdn} is too long \
     ({MAX_KERNEL_HOSTNAME_LENGTH} characters is the max, {} characters requested)",
    .fqdn.len()
)]
pub(crate) struct FqdnTooLongError {
    fqdn: String,
}

/// `spec.hostnameOverride`, `spec.hostname` or else the pod's name, truncated to the length of a DNS label.
fn hostname(pod: &Pod) -> &str {
    let spec = pod.pod_spec();
    let name = [&spec.hostname_override, &spec.hostname]
        .into_iter()
        .find_map(|name| name.as_deref().filter(|name| !name.is_empty()))
        .unwrap_or(pod.pod_name());
    name[..name.floor_char_boundary(MAX_DNS_LABEL_LENGTH)].trim_end_matches(['-', '.'])
}

fn fqdn(pod: &Pod, cluster_domain: &str) -> Option<String> {
    let spec = pod.pod_spec();
    let subdomain = spec
        .subdomain
        .as_deref()
        .filter(|subdomain| !subdomain.is_empty() && spec.hostname_override.is_none())?;
    Some(format!(
        "{}.{subdomain}.{}.svc.{cluster_domain}",
        hostname(pod),
        pod.pod_namespace()
    ))
}

/// As upstream's `GetNodenameForKernel`.
pub(super) fn kernel_hostname(pod: &Pod, cluster_domain: &str) -> Result<String, FqdnTooLongError> {
    match fqdn(pod, cluster_domain).filter(|_| pod.pod_spec().set_hostname_as_fqdn == Some(true)) {
        Some(fqdn) if fqdn.len() > MAX_KERNEL_HOSTNAME_LENGTH => Err(FqdnTooLongError { fqdn }),
        name => Ok(name.unwrap_or_else(|| hostname(pod).to_owned())),
    }
}

/// The pod's `/etc/hosts`. Its IPs come from its status. Only a `hostNetwork` pod uses `node_hosts_file`.
pub(crate) fn etc_hosts(pod: &Pod, cluster_domain: &str, node_hosts_file: &str) -> String {
    let mut text = if pod.uses_host_network() {
        format!("# Kubernetes-managed hosts file (host network).\n{node_hosts_file}")
    } else {
        let names = fqdn(pod, cluster_domain)
            .map(|name| name + "\t")
            .unwrap_or_default()
            + hostname(pod);
        let pod_entries: String = pod
            .pod_status()
            .pod_ips
            .iter()
            .flatten()
            .map(|pod_ip| format!("{}\t{names}\n", pod_ip.ip))
            .collect();
        format!("# Kubernetes-managed hosts file.\n{LOOPBACK_ENTRIES}{pod_entries}")
    };
    let alias_entry = |HostAlias { ip, hostnames }: &HostAlias| {
        format!(
            "{ip}\t{}\n",
            hostnames.as_deref().unwrap_or_default().join("\t")
        )
    };
    let aliases: String = pod
        .pod_spec()
        .host_aliases
        .iter()
        .flatten()
        .map(alias_entry)
        .collect();
    if !aliases.is_empty() {
        text = text + "\n# Entries added by HostAliases.\n" + &aliases;
    }
    text
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_long_hostname_is_truncated_but_a_long_fqdn_is_refused() {
        let name = format!("{}-b", "a".repeat(62));
        let mut pod: Pod =
            from_value(json!({"metadata": {"name": name}, "spec": {"subdomain": "db"}})).unwrap();
        assert_eq!(kernel_hostname(&pod, "k8s").unwrap(), "a".repeat(62));
        pod.spec.as_mut().unwrap().set_hostname_as_fqdn = Some(true);
        assert!(
            kernel_hostname(&pod, "k8s")
                .unwrap_err()
                .to_string()
                .contains("is too long")
        );
    }
}
