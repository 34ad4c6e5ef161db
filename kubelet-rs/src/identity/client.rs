//! Keeps the API client valid: TLS bootstrap, renewal, and files that someone else replaces.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use component::client_certificate::ClientCertificate;
use component::connection::{self, Publisher, read_kubeconfig};
use component::metrics::register;
use component::{Causes, Connection, Tasks};
use jiff::Timestamp;
use kube::Client;
use prometheus::IntCounter;
use serde_json::{Value, json};

use super::certificate::{Certificate, TimeToLive};
use super::request::{PATIENCE, Purpose, request};
use super::store::{Store, write_whole};
use super::{Error, RETRIES, cannot, time_until, wait_for_change, watch};
use crate::config::Config;
use crate::file_watch::{FileWatcher, Subscription};

static RENEWAL_ERRORS: LazyLock<IntCounter> = LazyLock::new(|| {
    register(IntCounter::new(
        "kubelet_certificate_manager_client_expiration_renew_errors",
        "Failed renewals.",
    ))
});

/// Returns at once. The connection gets its client when there are credentials, and never on a standalone node.
pub(crate) fn connect(
    tasks: &Tasks,
    config: &Config,
    watcher: &FileWatcher,
) -> Result<Connection, Error> {
    let (publisher, connection) = Connection::channel();
    let Some(kubeconfig) = config.kubeconfig.clone() else {
        return Ok(connection);
    };
    if !config
        .bootstrap_kubeconfig
        .as_deref()
        .is_some_and(Path::exists)
    {
        kubeconfig
            .metadata()
            .map_err(cannot("read the kubeconfig", &kubeconfig))?;
    }
    LazyLock::force(&RENEWAL_ERRORS);
    let keeper = Keeper {
        kubeconfig,
        bootstrap_kubeconfig: config.bootstrap_kubeconfig.clone(),
        node_name: config.node_name.clone(),
        rotates: config.rotate_certificates,
        store: Store::new(&config.cert_dir, "kubelet-client"),
        files: watcher.subscribe(),
        time_to_live: config
            .rotate_certificates
            .then(|| TimeToLive::register("kubelet_certificate_manager_client_ttl_seconds")),
        publisher,
        connection: connection.clone(),
        published: Value::Null,
    };
    tasks.spawn("client-certificate", keeper.run());
    Ok(connection)
}

struct Keeper {
    kubeconfig: PathBuf,
    bootstrap_kubeconfig: Option<PathBuf>,
    node_name: String,
    rotates: bool,
    store: Store,
    files: Subscription,
    time_to_live: Option<TimeToLive>,
    publisher: Publisher,
    connection: Connection,
    /// All that the current client was made from.
    published: Value,
}

struct Credentials {
    config: kube::Config,
    /// A kubeconfig with a token or an exec plugin has none.
    certificate: Option<Certificate>,
}

impl Keeper {
    async fn run(mut self) {
        let mut retries = RETRIES;
        loop {
            let next = match self.step().await {
                Ok(next) => {
                    retries.reset();
                    next
                }
                Err(error) => {
                    tracing::error!(error = %Causes(&error), "cannot get or renew the API server credentials");
                    Some(Timestamp::now() + retries.next_pause())
                }
            };
            wait_for_change(&self.files, next).await;
        }
    }

    /// Does what is due, and says when to look again.
    async fn step(&mut self) -> Result<Option<Timestamp>, Error> {
        let Credentials {
            config,
            certificate,
        } = match self.load().await {
            Ok(credentials) => credentials,
            Err(error) => {
                let bootstrap = self
                    .bootstrap_kubeconfig
                    .as_deref()
                    .filter(|path| path.exists());
                // With a client at hand, a file that cannot be read is more likely being replaced than lost.
                let is_lost = matches!(error, Error::Expired(_)) || self.published.is_null();
                self.bootstrap(bootstrap.filter(|_| is_lost).ok_or(error)?)
                    .await?;
                self.load().await?
            }
        };
        self.publish(config).await?;
        let Some(certificate) = certificate else {
            return Ok(self.plugin_expiry());
        };
        let Some(time_to_live) = &self.time_to_live else {
            return Ok(Some(certificate.not_after));
        };
        time_to_live.follow(&certificate);
        if certificate.renew_at() > Timestamp::now() {
            return Ok(Some(certificate.renew_at()));
        }
        let patience = time_until(certificate.not_after).min(PATIENCE);
        let renewed = request(
            self.connection.clone(),
            &self.node_name,
            Purpose::Client,
            patience,
        )
        .await;
        self.store
            .save(&renewed.inspect_err(|_| RENEWAL_ERRORS.inc())?)?;
        // The pause keeps a signer whose certificates are born old from being asked without end.
        Ok(Some(Timestamp::now() + std::time::Duration::from_secs(1)))
    }

    async fn load(&self) -> Result<Credentials, Error> {
        watch(&self.files, &self.kubeconfig);
        let mut config = read_kubeconfig(&self.kubeconfig).await?;
        let certificate = self.newest(self.named_certificate(&config)?)?;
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

    fn named_certificate(&self, config: &kube::Config) -> Result<Option<Certificate>, Error> {
        let user = &config.auth_info;
        for file in [&user.client_certificate, &user.client_key]
            .into_iter()
            .flatten()
        {
            watch(&self.files, Path::new(file));
        }
        let file = user
            .client_certificate
            .as_ref()
            .filter(|_| user.client_certificate_data.is_none());
        let parse = |ClientCertificate { chain, key }| {
            Certificate::parse(&chain, &key, file.map_or(&self.kubeconfig, Path::new))
        };
        ClientCertificate::read(user)
            .map_err(connection::Error::from)?
            .map(parse)
            .transpose()
    }

    /// Renewals go to the store, whatever the kubeconfig names. `kubeadm init` looks there for the first one too.
    fn newest(&self, named: Option<Certificate>) -> Result<Option<Certificate>, Error> {
        let Some(named) = named.as_ref().filter(|_| self.rotates) else {
            return Ok(named);
        };
        match self.store.current() {
            Some(stored)
                if named.has_expired()
                    || !stored.has_expired() && stored.not_before >= named.not_before =>
            {
                Ok(Some(stored))
            }
            _ => self.store.save(named).map(|()| Some(named.clone())),
        }
    }

    async fn publish(&mut self, config: kube::Config) -> Result<(), Error> {
        let inputs = json!([
            config.cluster_url.to_string(),
            config.root_cert,
            config.tls_server_name,
            config.auth_info
        ]);
        if inputs != self.published
            || self
                .plugin_expiry()
                .is_some_and(|expiry| expiry <= Timestamp::now())
        {
            let server = config.cluster_url.clone();
            self.publisher.publish(make_client(config).await?);
            self.published = inputs;
            tracing::info!(%server, "loaded the API server credentials");
        }
        Ok(())
    }

    /// When the certificate that an exec plugin gave runs out.
    fn plugin_expiry(&self) -> Option<Timestamp> {
        *self.connection.current()?.valid_until()
    }

    async fn bootstrap(&self, bootstrap_kubeconfig: &Path) -> Result<(), Error> {
        if self
            .store
            .current()
            .is_none_or(|stored| stored.has_expired())
        {
            let connection =
                Connection::fixed(make_client(read_kubeconfig(bootstrap_kubeconfig).await?).await?);
            self.store
                .save(&request(connection, &self.node_name, Purpose::Client, PATIENCE).await?)?;
        }
        write_whole(
            &self.kubeconfig,
            self.kubeconfig_for(bootstrap_kubeconfig)?.as_bytes(),
            0o600,
        )
    }

    /// The bootstrap kubeconfig's cluster, with our certificate as the user.
    fn kubeconfig_for(&self, bootstrap: &Path) -> Result<String, Error> {
        let describe = |source| connection::Error::Kubeconfig {
            path: bootstrap.to_owned(),
            source,
        };
        let file = kube::config::Kubeconfig::read_from(bootstrap).map_err(describe)?;
        let pem = self.store.current_path();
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
        // Scripts edit this file as YAML, so it is written as that.
        serde_saphyr::to_string(&kubeconfig)
            .map_err(|error| cannot("write", &self.kubeconfig)(std::io::Error::other(error)))
    }
}

/// An exec plugin runs, and blocks, while the client is made.
async fn make_client(config: kube::Config) -> Result<Client, Error> {
    let made = tokio::task::spawn_blocking(|| connection::client(config, "kubelet")).await;
    Ok(made.unwrap_or_else(|error| {
        Err(connection::Error::Client(kube::Error::Service(
            error.into(),
        )))
    })?)
}
