//! A pod's host name and `/etc/hosts`.

use k8s_openapi::api::core::v1::{HostAlias, Pod};

use crate::spec::PodExt;

const LONGEST_LABEL: usize = 63;
const LONGEST_KERNEL_NAME: usize = 64;

const LOOPBACK: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\nfe00::0\tip6-localnet\n\
    fe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n";

fn short_name(pod: &Pod) -> &str {
    let name = pod
        .pod_spec()
        .hostname
        .as_deref()
        .filter(|name| !name.is_empty())
        .unwrap_or(pod.pod_name());
    name[..name.floor_char_boundary(LONGEST_LABEL)].trim_end_matches(['-', '.'])
}

fn qualified_name(pod: &Pod, cluster_domain: &str) -> Option<String> {
    let subdomain = pod
        .pod_spec()
        .subdomain
        .as_deref()
        .filter(|subdomain| !subdomain.is_empty())?;
    Some(format!(
        "{}.{subdomain}.{}.svc.{cluster_domain}",
        short_name(pod),
        pod.pod_namespace()
    ))
}

pub(super) fn kernel_hostname(pod: &Pod, cluster_domain: &str) -> Result<String, String> {
    match qualified_name(pod, cluster_domain)
        .filter(|_| pod.pod_spec().set_hostname_as_fqdn == Some(true))
    {
        Some(name) if name.len() > LONGEST_KERNEL_NAME => Err(format!(
            "failed to construct FQDN from pod hostname and cluster domain, FQDN {name} is too long \
             ({LONGEST_KERNEL_NAME} characters is the max, {} characters requested)",
            name.len()
        )),
        name => Ok(name.unwrap_or_else(|| short_name(pod).to_owned())),
    }
}

/// The pod's addresses come from its status. `node_file` is used only on the host's network.
pub(crate) fn file(pod: &Pod, cluster_domain: &str, node_file: &str) -> String {
    let mut text = if pod.uses_host_network() {
        format!("# Kubernetes-managed hosts file (host network).\n{node_file}")
    } else {
        let names = qualified_name(pod, cluster_domain)
            .map(|name| name + "\t")
            .unwrap_or_default()
            + short_name(pod);
        let own: String = pod
            .pod_status()
            .pod_ips
            .iter()
            .flatten()
            .map(|own| format!("{}\t{names}\n", own.ip))
            .collect();
        format!("# Kubernetes-managed hosts file.\n{LOOPBACK}{own}")
    };
    let line = |HostAlias { ip, hostnames }: &HostAlias| {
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
        .map(line)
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
    fn a_long_name_is_cut_but_a_long_qualified_name_is_refused() {
        let name = format!("{}-b", "a".repeat(62));
        let mut pod: Pod =
            from_value(json!({"metadata": {"name": name}, "spec": {"subdomain": "db"}})).unwrap();
        assert_eq!(kernel_hostname(&pod, "k8s").unwrap(), "a".repeat(62));
        pod.spec.as_mut().unwrap().set_hostname_as_fqdn = Some(true);
        assert!(
            kernel_hostname(&pod, "k8s")
                .unwrap_err()
                .contains("is too long")
        );
    }
}
