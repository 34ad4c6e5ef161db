//! Chooses the HTTP proxy for the API server from `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, as Go's `httpproxy` does.

use std::net::IpAddr;

use http::Uri;
use ipnet::IpNet;

const HTTP_PORT: u16 = 80;
const HTTPS_PORT: u16 = 443;

pub(crate) fn from_environment(server: &Uri) -> Option<String> {
    let variable = |name: &str| {
        let mut values = [name.to_uppercase(), name.to_owned()]
            .into_iter()
            .flat_map(std::env::var);
        values.find(|value| !value.is_empty())
    };
    let proxy = variable(&format!("{}_proxy", server.scheme_str()?))?;
    (!bypasses_proxy(server, &variable("no_proxy").unwrap_or_default())).then_some(proxy)
}

fn bypasses_proxy(server: &Uri, no_proxy: &str) -> bool {
    let host = server
        .host()
        .unwrap_or_default()
        .trim_matches(['[', ']'])
        .to_lowercase();
    let default_port = if server.scheme_str() == Some("https") {
        HTTPS_PORT
    } else {
        HTTP_PORT
    };
    let port = server.port_u16().unwrap_or(default_port).to_string();
    let ip = host.parse::<IpAddr>().ok();
    let matches = |entry: &str| {
        if let Ok(cidr) = entry.parse::<IpNet>() {
            return ip.is_some_and(|ip| cidr.contains(&ip));
        }
        let (name, entry_port) = match entry.rsplit_once(':') {
            Some((name, port)) if entry.parse::<IpAddr>().is_err() => (name, port),
            _ => (entry, ""),
        };
        let name = name.trim_matches(['[', ']']);
        let host_matches = match (ip, name.strip_prefix("*.").or(name.strip_prefix('.'))) {
            (Some(ip), _) => name.parse() == Ok(ip),
            (None, Some(domain)) => host.ends_with(&format!(".{domain}")),
            (None, None) => {
                !name.is_empty() && (host == name || host.ends_with(&format!(".{name}")))
            }
        };
        entry == "*" || (host_matches && (entry_port.is_empty() || entry_port == port))
    };
    let is_loopback = host == "localhost" || ip.is_some_and(|ip| ip.to_canonical().is_loopback());
    is_loopback
        || no_proxy
            .to_lowercase()
            .split(',')
            .map(str::trim)
            .any(matches)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (server, no_proxy, expected) in [
            ("127.0.0.1:6444", "", true),
            ("[::1]:6444", "", true),
            ("localhost", "", true),
            ("api.corp.example", "", false),
            ("api.corp.example", "other, Corp.Example,", true),
            ("api.notcorp.example", "corp.example,", false),
            ("corp.example", ".corp.example", false),
            ("api.corp.example", "*.corp.example", true),
            ("api.corp.example", "api.corp.example:443", true),
            ("api.corp.example:6443", "api.corp.example:443", false),
            ("10.1.2.3:6443", "<local>,10.0.0.0/8", true),
            ("10.1.2.3:6443", "2.3", false),
            ("[fd00::1]:6443", "fd00:0::1", true),
            ("[fd00::1]:6443", "[fd00::1]:6443", true),
            ("10.1.2.3", "a,*", true),
        ] {
            let server = format!("https://{server}").parse().unwrap();
            assert_eq!(
                bypasses_proxy(&server, no_proxy),
                expected,
                "{server} and {no_proxy}"
            );
        }
    }
}
