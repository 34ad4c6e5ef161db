//! Keeps the API client's credentials valid: TLS bootstrap, certificate rotation, and reloading of replaced files.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use component::client_certificate::ClientCertificate;
use component::connection::{self, ClientPublisher, read_kubeconfig};
use component::metrics::counter;
use component::{Causes, ClientHandle, Tasks, blocking};
use jiff::Timestamp;
use kube::Client;
use kube::config::AuthInfo;
use prometheus::IntCounter;
use serde_json::{Value, json};

use super::certificate::{Certificate, TtlGauge};
use super::csr::{APPROVAL_TIMEOUT, Purpose, RETRY_BACKOFF, request_certificate};
use super::error::{Error, cannot};
use super::files::{
    PRIVATE_FILE_MODE, time_until, wait_for_change, watch, watch_async, write_atomically,
};
use super::store::CertificateStore;
use crate::config::Config;
use crate::file_watch::{FileWatcher, Subscription};

/// Prevents a busy loop if the signer issues certificates that are already due for rotation.
const POST_ROTATION_DELAY: Duration = Duration::from_secs(1);

static RENEWAL_ERRORS: LazyLock<IntCounter> = LazyLock::new(|| {
    counter(
        "kubelet_certificate_manager_client_expiration_renew_errors",
        "Failed renewals.",
    )
});

/// Fails if there is neither the kubeconfig nor a way to get one. Blocks.
pub(crate) fn require_kubeconfig(config: &Config) -> Result<(), Error> {
    let bootstrap = config.bootstrap_kubeconfig.as_deref();
    if let Some(kubeconfig) = &config.kubeconfig
        && !bootstrap.is_some_and(Path::exists)
    {
        kubeconfig
            .metadata()
            .map_err(cannot("read the kubeconfig", kubeconfig))?;
    }
    Ok(())
}

/// Does not wait for credentials: the connection gets its client once there are some. In standalone mode it gets none.
pub(crate) fn connect(tasks: &Tasks, config: &Config, watcher: &FileWatcher) -> ClientHandle {
    let (publisher, connection) = ClientHandle::channel();
    let Some(kubeconfig) = config.kubeconfig.clone() else {
        return connection;
    };
    LazyLock::force(&RENEWAL_ERRORS);
    let manager = ClientCertificateManager {
        kubeconfig,
        bootstrap_kubeconfig: config.bootstrap_kubeconfig.clone(),
        node_name: config.node_name.clone(),
        user_agent: config.features.release.user_agent("kubelet"),
        rotate_certificates: config.rotate_certificates,
        store: CertificateStore::new(&config.cert_dir, "kubelet-client"),
        files: Arc::new(watcher.subscribe()),
        ttl_gauge: config
            .rotate_certificates
            .then(|| TtlGauge::register("kubelet_certificate_manager_client_ttl_seconds")),
        publisher,
        connection: connection.clone(),
        client_settings: Value::Null,
    };
    tasks.spawn("client-certificate", manager.run());
    connection
}

struct ClientCertificateManager {
    kubeconfig: PathBuf,
    bootstrap_kubeconfig: Option<PathBuf>,
    node_name: String,
    user_agent: String,
    rotate_certificates: bool,
    store: CertificateStore,
    files: Arc<Subscription>,
    ttl_gauge: Option<TtlGauge>,
    publisher: ClientPublisher,
    connection: ClientHandle,
    /// The settings that the current client was built from, to detect changes. Null before the first client.
    client_settings: Value,
}

struct Credentials {
    config: kube::Config,
    /// A kubeconfig with a token or an exec plugin has none.
    certificate: Option<Certificate>,
}

impl ClientCertificateManager {
    async fn run(mut self) {
        let mut backoff = RETRY_BACKOFF;
        loop {
            let next = match self.sync().await {
                Ok(next) => {
                    backoff.reset();
                    next
                }
                Err(error) => {
                    tracing::error!(error = %Causes(&error), "cannot get or renew the API server credentials");
                    Some(Timestamp::now() + backoff.next_delay())
                }
            };
            wait_for_change(&self.files, next).await;
        }
    }

    /// Loads, bootstraps or rotates the credentials as needed. Returns when to run again if no file changes.
    async fn sync(&mut self) -> Result<Option<Timestamp>, Error> {
        let Credentials {
            config,
            certificate,
        } = match self.load().await {
            Ok(credentials) => credentials,
            Err(error) => {
                // If there is a client already, an unreadable file is probably being replaced, so do not bootstrap.
                let needs_bootstrap =
                    matches!(error, Error::Expired(_)) || self.client_settings.is_null();
                let bootstrap = self
                    .bootstrap_kubeconfig
                    .clone()
                    .filter(|_| needs_bootstrap);
                let bootstrap = blocking(move || bootstrap.filter(|path| path.exists())).await;
                self.bootstrap(&bootstrap.ok_or(error)?).await?;
                self.load().await?
            }
        };
        self.publish(config).await?;
        let Some(certificate) = certificate else {
            return Ok(self.exec_plugin_expiry());
        };
        let Some(ttl_gauge) = &self.ttl_gauge else {
            return Ok(Some(certificate.not_after));
        };
        ttl_gauge.set(&certificate);
        if certificate.rotation_deadline() > Timestamp::now() {
            return Ok(Some(certificate.rotation_deadline()));
        }
        let approval_timeout = time_until(certificate.not_after).min(APPROVAL_TIMEOUT);
        let renewed = request_certificate(
            self.connection.clone(),
            &self.node_name,
            Purpose::Client,
            approval_timeout,
        )
        .await;
        let renewed = renewed.inspect_err(|_| RENEWAL_ERRORS.inc())?;
        self.store.save(&renewed).await?;
        Ok(Some(Timestamp::now() + POST_ROTATION_DELAY))
    }

    async fn load(&self) -> Result<Credentials, Error> {
        watch_async(&self.files, &self.kubeconfig).await;
        let mut config = read_kubeconfig(&self.kubeconfig).await?;
        let configured = self
            .kubeconfig_certificate(config.auth_info.clone())
            .await?;
        let certificate = self.newest(configured).await?;
        if let Some(certificate) = &certificate {
            if certificate.has_expired() {
                return Err(Error::Expired(certificate.not_after));
            }
            let pem = BASE64_STANDARD.encode(&certificate.pem);
            config.auth_info.client_key_data = Some(pem.clone().into());
            config.auth_info.client_certificate_data = Some(pem);
        }
        Ok(Credentials {
            config,
            certificate,
        })
    }

    /// Reads the certificate that the kubeconfig's user refers to, and watches its files.
    async fn kubeconfig_certificate(&self, user: AuthInfo) -> Result<Option<Certificate>, Error> {
        let files = self.files.clone();
        let kubeconfig = self.kubeconfig.clone();
        blocking(move || {
            for file in [&user.client_certificate, &user.client_key]
                .into_iter()
                .flatten()
            {
                watch(&files, Path::new(file));
            }
            let file = user
                .client_certificate
                .as_ref()
                .filter(|_| user.client_certificate_data.is_none());
            let parse = |ClientCertificate { chain, key }| {
                Certificate::parse(&chain, &key, file.map_or(&kubeconfig, Path::new))
            };
            ClientCertificate::read(&user)
                .map_err(connection::Error::from)?
                .map(parse)
                .transpose()
        })
        .await
    }

    /// Chooses between the kubeconfig's certificate and the store's, since rotation writes only to the store. If the
    /// kubeconfig's wins, it is copied to the store, where `kubeadm init` expects to find it.
    async fn newest(&self, configured: Option<Certificate>) -> Result<Option<Certificate>, Error> {
        let Some(configured) = configured.as_ref().filter(|_| self.rotate_certificates) else {
            return Ok(configured);
        };
        match self.store.current().await {
            Some(stored)
                if configured.has_expired()
                    || !stored.has_expired() && stored.not_before >= configured.not_before =>
            {
                Ok(Some(stored))
            }
            _ => {
                self.store.save(configured).await?;
                Ok(Some(configured.clone()))
            }
        }
    }

    async fn publish(&mut self, config: kube::Config) -> Result<(), Error> {
        let settings = json!([
            config.cluster_url.to_string(),
            config.root_cert,
            config.tls_server_name,
            config.auth_info
        ]);
        if settings != self.client_settings
            || self
                .exec_plugin_expiry()
                .is_some_and(|expiry| expiry <= Timestamp::now())
        {
            let server = config.cluster_url.clone();
            self.publisher.publish(self.make_client(config).await?);
            self.client_settings = settings;
            tracing::info!(%server, "loaded the API server credentials");
        }
        Ok(())
    }

    /// When the certificate from an exec plugin expires.
    fn exec_plugin_expiry(&self) -> Option<Timestamp> {
        *self.connection.current()?.valid_until()
    }

    /// Building the client runs the kubeconfig's exec plugin, if it has one, and that blocks.
    async fn make_client(&self, config: kube::Config) -> Result<Client, Error> {
        let user_agent = self.user_agent.clone();
        Ok(blocking(move || connection::client(config, &user_agent)).await?)
    }

    /// As upstream's `LoadClientCert`: requests a certificate unless the store has a valid one, and writes the
    /// kubeconfig.
    async fn bootstrap(&self, bootstrap_kubeconfig: &Path) -> Result<(), Error> {
        let stored = self.store.current().await;
        if stored.is_none_or(|stored| stored.has_expired()) {
            let config = read_kubeconfig(bootstrap_kubeconfig).await?;
            let connection = ClientHandle::fixed(self.make_client(config).await?);
            let issued = request_certificate(
                connection,
                &self.node_name,
                Purpose::Client,
                APPROVAL_TIMEOUT,
            )
            .await?;
            self.store.save(&issued).await?;
        }
        let path = self.kubeconfig.clone();
        let bootstrap = bootstrap_kubeconfig.to_owned();
        let pem = self.store.current_path();
        blocking(move || write_kubeconfig(&path, &bootstrap, &pem)).await
    }
}

/// Writes a kubeconfig with the bootstrap kubeconfig's cluster, and the certificate and key at `pem` as its user.
fn write_kubeconfig(path: &Path, bootstrap: &Path, pem: &Path) -> Result<(), Error> {
    let describe = |source| connection::Error::Kubeconfig {
        path: bootstrap.to_owned(),
        source,
    };
    let file = kube::config::Kubeconfig::read_from(bootstrap).map_err(describe)?;
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "default-cluster", "cluster": connection::current_cluster(&file)}],
        "users": [{"name": "default-auth", "user": {"client-certificate": pem, "client-key": pem}}],
        "contexts": [{
            "name": "default-context",
            "context": {"cluster": "default-cluster", "namespace": "default", "user": "default-auth"},
        }],
        "current-context": "default-context",
    });
    // YAML rather than JSON, because scripts edit this file as YAML text.
    let yaml = serde_saphyr::to_string(&kubeconfig)
        .map_err(|error| cannot("write", path)(std::io::Error::other(error)))?;
    write_atomically(path, yaml.as_bytes(), PRIVATE_FILE_MODE)
}
