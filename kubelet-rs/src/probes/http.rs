//! The HTTP request of a probe or a hook.

use std::fmt;

use http::header::{
    ACCEPT, AUTHORIZATION, CONNECTION, CONTENT_LENGTH, HOST, LOCATION, REFERER, TRAILER,
    TRANSFER_ENCODING, USER_AGENT,
};
use http::{HeaderMap, HeaderName, HeaderValue};
use k8s_openapi::api::core::v1::{HTTPGetAction, HTTPHeader};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use url::Url;

use super::Target;
use super::exchange::{self, Reply};

const MOST_REDIRECTS: usize = 10;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("dial tcp {0}: connect: {cause}", cause = .1.kind())]
    Connect(Address, std::io::Error),
    #[error("tls: {0}")]
    Tls(std::io::Error),
    #[error("{}", component::Causes(.0))]
    Exchange(#[from] hyper::Error),
    #[error(transparent)]
    Request(#[from] http::Error),
    #[error("context deadline exceeded (Client.Timeout exceeded while awaiting headers)")]
    TimedOut,
    #[error("stopped after {MOST_REDIRECTS} redirects")]
    Redirects,
}

impl Error {
    /// The server answered the TLS handshake in something else than TLS.
    pub(crate) fn is_plain_text_answer(&self) -> bool {
        let Self::Tls(error) = self else { return false };
        let not_tls = rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType);
        error.get_ref().and_then(|cause| cause.downcast_ref()) == Some(&not_tls)
    }
}

#[derive(Debug)]
pub(crate) struct Address {
    pub(super) host: String,
    pub(super) port: u16,
}

impl Address {
    /// The pod's own address unless a host is given, and a port by number or by name.
    pub(super) fn new(
        target: &Target,
        host: Option<&str>,
        port: &IntOrString,
    ) -> Result<Self, String> {
        let named = |name: &String| {
            target
                .container
                .ports
                .iter()
                .flatten()
                .find(|port| port.name.as_ref() == Some(name))
        };
        let number = match port {
            IntOrString::Int(number) => Some(*number),
            IntOrString::String(name) => named(name)
                .map(|port| port.container_port)
                .or(name.parse().ok()),
        };
        let number = number
            .and_then(|number| u16::try_from(number).ok())
            .filter(|number| *number > 0);
        let host = host
            .filter(|host| !host.is_empty())
            .or(target.pod_ip.as_deref());
        Ok(Self {
            host: host.ok_or("the pod has no address")?.to_owned(),
            port: number.ok_or_else(|| format!("port {} not found", serde_json::json!(port)))?,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

pub(crate) struct Get {
    pub(crate) url: Url,
    headers: HeaderMap,
}

impl Get {
    pub(crate) fn new(
        target: &Target,
        action: &HTTPGetAction,
        user_agent: &'static str,
    ) -> Result<Self, String> {
        let HTTPGetAction {
            host,
            http_headers,
            path,
            port,
            scheme,
        } = action;
        let address = Address::new(target, host.as_deref(), port)?;
        let scheme = if scheme.as_deref() == Some("HTTPS") {
            "https"
        } else {
            "http"
        };
        let path = without_origin(path.as_deref().unwrap_or_default());
        let url = format!(
            "{scheme}://{address}/{}",
            path.strip_prefix('/').unwrap_or(path)
        );
        let mut headers = HeaderMap::new();
        for HTTPHeader { name, value } in http_headers.iter().flatten() {
            let header = HeaderName::try_from(name)
                .ok()
                .zip(HeaderValue::from_bytes(value.as_bytes()).ok());
            let (name, value) = header.ok_or_else(|| format!("invalid header {name:?}"))?;
            // As Go's `Request.write`. A server would refuse two hosts, and wait for a body that has a length.
            let is_repeated = [HOST, USER_AGENT].contains(&name) && headers.contains_key(&name);
            if !is_repeated && ![CONTENT_LENGTH, TRANSFER_ENCODING, TRAILER].contains(&name) {
                headers.append(name, value);
            }
        }
        if headers.get(HOST).is_some_and(HeaderValue::is_empty) {
            headers.remove(HOST);
        }
        // An empty value asks for the header to be left out.
        for (name, default) in [
            (USER_AGENT, user_agent),
            (ACCEPT, "*/*"),
            (CONNECTION, "close"),
        ] {
            if headers
                .entry(&name)
                .or_insert(HeaderValue::from_static(default))
                .is_empty()
            {
                headers.remove(name);
            }
        }
        Ok(Self {
            url: Url::parse(&url).map_err(|error| format!("{url}: {error}"))?,
            headers,
        })
    }

    /// The same request without TLS, and so without credentials.
    pub(crate) fn in_plain_text(&self) -> Option<Self> {
        let (mut url, mut headers) = (self.url.clone(), self.headers.clone());
        url.set_scheme("http")
            .and(url.set_port(self.url.port_or_known_default()))
            .ok()?;
        headers.remove(AUTHORIZATION);
        Some(Self { url, headers })
    }

    /// Follows redirects, but only on the same host: a container must not steer the node's requests elsewhere.
    pub(crate) async fn send(&self) -> Result<Reply, Error> {
        let (mut url, mut headers) = (self.url.clone(), self.headers.clone());
        for _ in 0..MOST_REDIRECTS {
            let reply = exchange::get(&url, headers).await?;
            match redirection(&url, &reply).filter(|next| next.host() == self.url.host()) {
                Some(next) => {
                    headers = self.headers.clone();
                    // As Go's client, which keeps a secure address from a plain one.
                    if let Ok(referer) = HeaderValue::from_str(url.as_str())
                        && (url.scheme(), next.scheme()) != ("https", "http")
                    {
                        headers.entry(REFERER).or_insert(referer);
                    }
                    url = next;
                }
                None => return Ok(reply),
            }
        }
        Err(Error::Redirects)
    }
}

fn redirection(from: &Url, reply: &Reply) -> Option<Url> {
    let is_redirect = matches!(reply.status().as_u16(), 301..=303 | 307 | 308);
    let location = reply.headers().get(LOCATION).filter(|_| is_redirect)?;
    from.join(&String::from_utf8_lossy(location.as_bytes()))
        .ok()
}

/// As upstream's `formatURL`: a `path` may be a whole URL, of which the scheme and the host are ignored.
fn without_origin(path: &str) -> &str {
    let is_scheme = |text: &str| {
        text.chars()
            .all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
    };
    let after_scheme = match path.split_once("://") {
        Some((scheme, rest)) if is_scheme(scheme) => Some(rest),
        _ => path
            .strip_prefix("//")
            .filter(|rest| !rest.starts_with('/')),
    };
    after_scheme.map_or(path, |rest| {
        rest.find(['/', '?']).map_or("", |start| &rest[start..])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_that_is_a_url_counts_from_its_own_path_on() {
        for (given, asked) in [
            ("http://localhost:8001/healthz?full", "/healthz?full"),
            ("https://localhost", ""),
            ("//host/healthz", "/healthz"),
            ("///healthz", "///healthz"),
            ("/check?url=http://other/", "/check?url=http://other/"),
            ("healthz", "healthz"),
        ] {
            assert_eq!(without_origin(given), asked);
        }
    }
}
