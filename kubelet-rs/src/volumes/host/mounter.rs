//! The containerized mounter of `--experimental-mounter-path`, which runs `mount` in a root filesystem beside it.

use std::fs;

use crate::config::Config;
use crate::runtime::translate::dns;

/// As upstream's `SetupDNSinContainerizedMounter`: lets the mounter resolve the names of Services. Blocks.
pub(crate) fn write_mounter_resolv_conf(config: &Config) {
    let Some(mounter) = &config.mounter_path else {
        return;
    };
    let host = config.resolv_conf.as_ref().map(fs::read_to_string);
    let host = host.and_then(Result::ok).unwrap_or_default();
    let servers = config.cluster_dns.iter();
    let mut text: String = servers.map(|ip| format!("nameserver {ip}\n")).collect();
    text += &format!(
        "search {}\n",
        dns::parse_resolv_conf(&host).searches.join(" ")
    );
    let path = mounter.with_file_name("rootfs/etc/resolv.conf");
    if let Err(error) = fs::write(&path, text) {
        tracing::warn!(file = %path.display(), %error, "cannot give the mounter the cluster's DNS");
    }
}
