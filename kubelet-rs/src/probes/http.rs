//! The HTTP request of an `httpGet` probe or lifecycle hook.

use http::header::{
    ACCEPT, AUTHORIZATION, CONNECTION, CONTENT_LENGTH, HOST, LOCATION, REFERER, TRAILER,
    TRANSFER_ENCODING, USER_AGENT,
};
use http::{HeaderMap, HeaderName, HeaderValue};
use k8s_openapi::api::core::v1::{HTTPGetAction, HTTPHeader};
use url::Url;

pub(crate) use super::http_client::Error;
use super::http_client::{self, HttpResponse, MAX_REDIRECTS};
use super::target::{Address, AddressError, ProbeTarget};
use crate::spec::pod_fields::UriScheme;

/// An `httpGet` action from which no request can be made.
#[derive(Debug, thiserror::Error)]
pub(crate) enum InvalidAction {
    #[error(transparent)]
    Address(#[from] AddressError),
    #[error("invalid header {name:?}")]
    Header { name: String },
    #[error("{url}: {cause}")]
    Url { url: String, cause: url::ParseError },
}

pub(crate) struct HttpGetRequest {
    pub(crate) url: Url,
    headers: HeaderMap,
}

impl HttpGetRequest {
    pub(crate) fn new(
        target: &ProbeTarget,
        action: &HTTPGetAction,
        program: &str,
    ) -> Result<Self, InvalidAction> {
        let HTTPGetAction {
            host,
            http_headers,
            path,
            port,
            scheme,
            // Admission refuses this.
            protocol: _,
        } = action;
        let address = Address::new(target, host.as_deref(), port)?;
        let scheme = scheme.as_deref().and_then(UriScheme::parse);
        let scheme = if scheme == Some(UriScheme::HTTPS) {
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
            let (name, value) =
                header.ok_or_else(|| InvalidAction::Header { name: name.clone() })?;
            // As Go's `Request.write`: drop a second `Host` or `User-Agent`, and the headers that announce a body.
            // A server would refuse two hosts, and would wait for the body.
            let is_repeated = [HOST, USER_AGENT].contains(&name) && headers.contains_key(&name);
            if !is_repeated && ![CONTENT_LENGTH, TRANSFER_ENCODING, TRAILER].contains(&name) {
                headers.append(name, value);
            }
        }
        if headers.get(HOST).is_some_and(HeaderValue::is_empty) {
            headers.remove(HOST);
        }
        // An empty value in the probe means that the header is omitted.
        for (name, default) in [
            (USER_AGENT, target.user_agent(program).as_str()),
            (ACCEPT, "*/*"),
            (CONNECTION, "close"),
        ] {
            let default = HeaderValue::from_str(default).map_err(|_| InvalidAction::Header {
                name: name.to_string(),
            })?;
            if headers.entry(&name).or_insert(default).is_empty() {
                headers.remove(name);
            }
        }
        Ok(Self {
            url: Url::parse(&url).map_err(|cause| InvalidAction::Url { url, cause })?,
            headers,
        })
    }

    /// The same request over plain HTTP, without its `Authorization` header.
    pub(crate) fn without_tls(&self) -> Option<Self> {
        let mut url = self.url.clone();
        let mut headers = self.headers.clone();
        url.set_scheme("http")
            .and(url.set_port(self.url.port_or_known_default()))
            .ok()?;
        headers.remove(AUTHORIZATION);
        Some(Self { url, headers })
    }

    /// Follows redirects, but only to the same host, so that a container cannot make the kubelet call another.
    pub(crate) async fn send(&self) -> Result<HttpResponse, Error> {
        let mut url = self.url.clone();
        let mut headers = self.headers.clone();
        for _ in 0..MAX_REDIRECTS {
            let reply = http_client::get(&url, headers).await?;
            match redirect_target(&url, &reply).filter(|next| next.host() == self.url.host()) {
                Some(next) => {
                    headers = self.headers.clone();
                    // As Go's client, which does not send an HTTPS URL as the referer of an HTTP request.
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
        Err(Error::TooManyRedirects)
    }
}

fn redirect_target(from: &Url, reply: &HttpResponse) -> Option<Url> {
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
    fn the_scheme_and_host_in_a_path_are_ignored() {
        for (given, expected) in [
            ("http://localhost:8001/healthz?full", "/healthz?full"),
            ("https://localhost", ""),
            ("//host/healthz", "/healthz"),
            ("///healthz", "///healthz"),
            ("/check?url=http://other/", "/check?url=http://other/"),
            ("healthz", "healthz"),
        ] {
            assert_eq!(without_origin(given), expected);
        }
    }
}
