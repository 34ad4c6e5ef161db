//! The API client, which may come late (TLS bootstrap), be replaced (rotation), or never exist (standalone).

use std::path::Path;
use std::sync::Arc;

use kube::Client;
use kube::client::{ClientBuilder, ConfigExt};
use kube::config::{Cluster, KubeConfigOptions, Kubeconfig};
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::SingleCertAndKey;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tower::filter::AsyncFilterLayer;
use tower::{BoxError, Layer, ServiceExt};
use tower_http::decompression::DecompressionLayer;

use crate::client_certificate::ClientCertificate;
pub use crate::connection_error::Error;
use crate::request_metrics::RequestMetricsLayer;
use crate::retry_after::RetryAfter;
use crate::tls::{self, ServerVerifier};
use crate::transport::{CONNECT_TIMEOUT, Transport};
use crate::{blocking, exec_plugin, http_proxy};

/// A handle to the current API client.
#[derive(Clone)]
pub struct ClientHandle(watch::Receiver<Option<Client>>);

/// Gives every [`ClientHandle`] of its channel a new client.
pub struct ClientPublisher(watch::Sender<Option<Client>>);

impl ClientPublisher {
    pub fn publish(&self, client: Client) {
        self.0.send_replace(Some(client));
    }
}

impl ClientHandle {
    /// A connection with no client yet. If the publisher is dropped first, it never has one.
    pub fn channel() -> (ClientPublisher, Self) {
        let (sender, receiver) = watch::channel(None);
        (ClientPublisher(sender), Self(receiver))
    }

    pub fn fixed(client: Client) -> Self {
        Self(watch::channel(Some(client)).1)
    }

    pub fn current(&self) -> Option<Client> {
        self.0.borrow().clone()
    }

    /// Whether there is no client and never will be.
    pub fn is_standalone(&self) -> bool {
        self.0.has_changed().is_err() && self.0.borrow().is_none()
    }

    /// The current client, once there is one.
    pub async fn client(&self) -> Client {
        self.clone().client_and_mark_seen().await
    }

    pub(crate) async fn client_and_mark_seen(&mut self) -> Client {
        loop {
            if let Some(client) = self.0.borrow_and_update().clone() {
                return client;
            }
            self.replaced().await;
        }
    }

    /// Resolves when a client is published that this handle has not seen.
    pub async fn replaced(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

pub async fn read_kubeconfig(path: &Path) -> Result<kube::Config, Error> {
    read_kubeconfig_with_server(path, None).await
}

/// `server` takes the place of the file's, which may then be missing.
pub async fn read_kubeconfig_with_server(
    path: &Path,
    server: Option<&str>,
) -> Result<kube::Config, Error> {
    let path = path.to_owned();
    let server = server.map(str::to_owned);
    // kube's loader is async in name only: it reads the certificate authority's file with `std::fs`.
    blocking(move || Handle::current().block_on(load_kubeconfig(&path, server))).await
}

async fn load_kubeconfig(path: &Path, server: Option<String>) -> Result<kube::Config, Error> {
    let kubeconfig_error = |source| Error::Kubeconfig {
        path: path.to_owned(),
        source,
    };
    let mut file = Kubeconfig::read_from(path).map_err(kubeconfig_error)?;
    for cluster in file
        .clusters
        .iter_mut()
        .flat_map(|named| &mut named.cluster)
    {
        cluster.server = server.clone().or(cluster.server.take());
    }
    let has_proxy_url = current_cluster(&file).is_some_and(|cluster| {
        cluster
            .proxy_url
            .as_ref()
            .is_some_and(|url| !url.is_empty())
    });
    let mut config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
        .await
        .map_err(kubeconfig_error)?;
    // kube falls back to the proxy variables by rules that differ from Go's. `client` applies Go's.
    config.proxy_url.take_if(|_| !has_proxy_url);
    Ok(config)
}

pub fn current_cluster(file: &Kubeconfig) -> Option<&Cluster> {
    let context = file
        .contexts
        .iter()
        .find(|context| Some(&context.name) == file.current_context.as_ref())?;
    let name = &context.context.as_ref()?.cluster;
    file.clusters
        .iter()
        .find(|cluster| cluster.name == *name)?
        .cluster
        .as_ref()
}

/// A client that names itself `program` to the API server, which records that as the manager of the fields it writes.
///
/// Blocks: it reads certificate files, and may run the kubeconfig's exec plugin.
pub fn client(mut config: kube::Config, user_agent: &str) -> Result<Client, Error> {
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    // kube's own retries back off for minutes. `RetryAfter` replaces them.
    config.default_retry = false;
    if let Some(plugin) = &mut config.auth_info.exec {
        exec_plugin::add_timeout(plugin);
    }
    if let Ok(agent) = user_agent.parse() {
        config.headers.push((http::header::USER_AGENT, agent));
    }
    let host = config
        .cluster_url
        .authority()
        .map(ToString::to_string)
        .unwrap_or_default();
    let metrics = RequestMetricsLayer { host };
    let proxy_url = config.proxy_url.take().map(|url| url.to_string());
    let proxy_url = proxy_url.or_else(|| http_proxy::from_environment(&config.cluster_url));
    let tls = tls_config(&mut config)?;
    // `Transport` replaces kube's connections, which carry one watch each and take five minutes to notice a lost peer.
    // kube's client is built only to learn when an exec plugin's certificate expires.
    let valid_until = *ClientBuilder::try_from(config.clone())?
        .build()
        .valid_until();
    let authorizer = config.auth_layer()?.map(|layer| {
        // kube's auth layer must wrap a service. This one returns the request, which by then has its credentials.
        let echo = tower::service_fn(|request| {
            std::future::ready(Ok::<_, BoxError>(http::Response::new(request)))
        });
        let authorizer = layer.layer(echo).map_response(http::Response::into_body);
        AsyncFilterLayer::new(exec_plugin::one_at_a_time(authorizer))
    });
    let service = tower::ServiceBuilder::new()
        .layer(&metrics)
        .layer(config.base_uri_layer())
        .layer(DecompressionLayer::new().gzip(!config.disable_compression))
        .retry(RetryAfter::default())
        .option_layer(authorizer)
        .layer(config.extra_headers_layer()?)
        .service(Transport::new(&config, tls, proxy_url)?);
    Ok(Client::new(service, &config.default_namespace).with_valid_until(valid_until))
}

/// Takes the client certificate out of the configuration, because kube refuses X.509 version 1.
fn tls_config(config: &mut kube::Config) -> Result<ClientConfig, Error> {
    let user = &mut config.auth_info;
    let certificate = ClientCertificate::read(user)?;
    user.client_certificate = None;
    user.client_certificate_data = None;
    user.client_key = None;
    user.client_key_data = None;
    let mut client_config = config.rustls_client_config()?;
    if let Some(ClientCertificate { chain, key }) =
        certificate.filter(|_| !client_config.client_auth_cert_resolver.has_certs())
    {
        let chain = CertificateDer::pem_slice_iter(&chain)
            .collect::<Result<_, _>>()
            .map_err(|_| Error::Pem)?;
        let key = PrivateKeyDer::from_pem_slice(&key).map_err(|_| Error::Pem)?;
        client_config.client_auth_cert_resolver =
            Arc::new(SingleCertAndKey::from(tls::certified_key(chain, key)?));
    }
    // With an in-cluster configuration kube reloads the CA file, so its verifier is kept.
    if let Some(trusted) = config
        .root_cert
        .clone()
        .filter(|_| !config.accept_invalid_certs && config.root_cert_file.is_none())
    {
        let verifier = ServerVerifier::new(trusted.into_iter().map(Into::into).collect())?;
        client_config
            .dangerous()
            .set_certificate_verifier(Arc::new(verifier));
    }
    Ok(client_config)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use k8s_openapi::api::core::v1::Node;
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    use tokio::net::{TcpListener, TcpStream};

    use super::*;
    use crate::api::{Api, status_code};

    /// A fake API server that is also an HTTP proxy. It responds 429 with `Retry-After` once, and 503 from then on.
    async fn serve(mut connection: TcpStream, requests: Arc<AtomicUsize>) {
        let (from, mut to) = connection.split();
        let mut lines = BufReader::new(from).lines();
        while let Ok(Some(request)) = lines.next_line().await {
            while lines
                .next_line()
                .await
                .unwrap()
                .is_some_and(|line| !line.is_empty())
            {}
            let response = if request.starts_with("CONNECT") {
                "200 OK"
            } else if requests.fetch_add(1, Relaxed) == 0 {
                "429 Too Many Requests\r\nRetry-After: 1\r\nContent-Length: 0"
            } else {
                "503 Service Unavailable\r\nContent-Length: 0"
            };
            let response = format!("HTTP/1.1 {response}\r\n\r\n");
            to.write_all(response.as_bytes()).await.unwrap();
        }
    }

    #[tokio::test]
    async fn a_request_is_retried_only_on_retry_after() {
        for is_proxied in [false, true] {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = format!("http://{}", listener.local_addr().unwrap());
            let requests = Arc::new(AtomicUsize::new(0));
            let count = requests.clone();
            tokio::spawn(async move {
                while let Ok((connection, _)) = listener.accept().await {
                    tokio::spawn(serve(connection, count.clone()));
                }
            });
            let mut config = kube::Config::new(url.parse().unwrap());
            config.proxy_url = is_proxied.then(|| url.parse().unwrap());
            let nodes = Api::<Node>::all(client(config, "test").unwrap());
            let error = nodes.get("node").await.unwrap_err();
            assert_eq!(status_code(&error), Some(503), "{error}");
            assert_eq!(requests.load(Relaxed), 2);
        }
    }
}
