//! The certificate that the HTTPS server presents: from configured files, self-signed, or issued by the cluster.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use component::metrics::counter;
use component::{Causes, ClientHandle, Tasks, blocking};
use futures::StreamExt;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use k8s_openapi::api::core::v1::Node;
use prometheus::IntCounter;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::sync::watch::{Receiver, Sender, channel};

use super::certificate::{Certificate, TtlGauge};
use super::csr::{APPROVAL_TIMEOUT, Purpose, RETRY_BACKOFF, request_certificate};
use super::error::Error;
use super::files::{
    PRIVATE_FILE_MODE, PUBLIC_FILE_MODE, load_and_watch, read, wait_for_change, watch_async,
    write_atomically,
};
use super::store::CertificateStore;
use crate::config::Config;
use crate::file_watch::{FileWatcher, Subscription};

const TASK_NAME: &str = "serving-certificate";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const SELF_SIGNED_VALIDITY_DAYS: u32 = 365;

static RENEWAL_ERRORS: LazyLock<IntCounter> =
    LazyLock::new(|| counter("kubelet_server_expiration_renew_errors", "Failed renewals."));

type CurrentKey = Option<Arc<CertifiedKey>>;

/// Always the newest certificate. Handshakes fail while the cluster has issued none.
#[derive(Debug)]
pub(crate) struct ServingCertificate(Receiver<CurrentKey>);

impl ResolvesServerCert for ServingCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> CurrentKey {
        self.0.borrow().clone()
    }
}

impl ServingCertificate {
    /// Loads the files that [`Self::start`] needs, and writes none. Blocks.
    pub(crate) fn try_load(config: &Config) -> Result<(), Error> {
        let (chain, key) = config.self_signed_certificate_paths();
        let self_signed = Some(CertKeyFiles { chain, key }).filter(CertKeyFiles::exist);
        match CertKeyFiles::configured(config).or(self_signed) {
            Some(files) if !config.server_tls_bootstrap => files.load().map(drop),
            _ => Ok(()),
        }
    }

    pub(crate) fn start(
        tasks: &Tasks,
        config: &Config,
        connection: &ClientHandle,
        watcher: &FileWatcher,
    ) -> Result<Self, Error> {
        let configured = CertKeyFiles::configured(config);
        if config.server_tls_bootstrap {
            let (current, receiver) = channel(None);
            let manager = ServingCertificateManager {
                configured,
                store: CertificateStore::new(&config.cert_dir, "kubelet-server"),
                node_name: config.node_name.clone(),
                connection: connection.clone(),
                files: Arc::new(watcher.subscribe()),
            };
            let addresses = manager.watch_addresses(tasks);
            tasks.spawn(TASK_NAME, manager.run(current, addresses));
            return Ok(Self(receiver));
        }
        let pair = match configured {
            Some(pair) => pair,
            None => CertKeyFiles::self_signed(
                config.self_signed_certificate_paths(),
                &config.node_name,
            )?,
        };
        load_and_watch(
            tasks,
            TASK_NAME,
            watcher,
            &[&pair.chain.clone(), &pair.key.clone()],
            move || Ok(pair.load()?.certified_key),
        )
        .map(Self)
    }
}

#[derive(Clone)]
struct CertKeyFiles {
    chain: PathBuf,
    key: PathBuf,
}

impl CertKeyFiles {
    fn configured(config: &Config) -> Option<Self> {
        Some(Self {
            chain: config.tls_cert_file.clone()?,
            key: config.tls_private_key_file.clone()?,
        })
    }

    fn exist(&self) -> bool {
        self.chain.exists() && self.key.exists()
    }

    /// Generates a self-signed certificate, unless the files hold an unexpired one, ours or upstream's.
    fn self_signed((chain, key): (PathBuf, PathBuf), node_name: &str) -> Result<Self, Error> {
        let pair = Self { chain, key };
        if pair.exist() && !pair.load()?.has_expired() {
            return Ok(pair);
        }
        let midnight = |time: Timestamp| {
            let date = time.to_zoned(TimeZone::UTC).date();
            rcgen::date_time_ymd(
                date.year().into(),
                date.month().unsigned_abs(),
                date.day().unsigned_abs(),
            )
        };
        let now = Timestamp::now();
        let key = KeyPair::generate()?;
        let mut params = CertificateParams::new([node_name.to_owned()])?;
        params.distinguished_name.push(
            DnType::CommonName,
            format!("{node_name}@{}", now.as_second()),
        );
        params
            .extended_key_usages
            .push(ExtendedKeyUsagePurpose::ServerAuth);
        params.not_before = midnight(now - DAY);
        params.not_after = midnight(now + SELF_SIGNED_VALIDITY_DAYS * DAY);
        // Remove the old certificate first, so that a crash cannot leave it paired with the new key.
        std::fs::remove_file(&pair.chain).ok();
        write_atomically(&pair.key, key.serialize_pem().as_bytes(), PRIVATE_FILE_MODE)?;
        write_atomically(
            &pair.chain,
            params.self_signed(&key)?.pem().as_bytes(),
            PUBLIC_FILE_MODE,
        )?;
        Ok(pair)
    }

    fn load(&self) -> Result<Certificate, Error> {
        Certificate::parse(&read(&self.chain)?, &read(&self.key)?, &self.chain)
    }
}

/// Requests and rotates the serving certificate, for `serverTLSBootstrap`.
struct ServingCertificateManager {
    /// Served until the cluster has issued a certificate.
    configured: Option<CertKeyFiles>,
    store: CertificateStore,
    node_name: String,
    connection: ClientHandle,
    files: Arc<Subscription>,
}

impl ServingCertificateManager {
    async fn run(self, current: Sender<CurrentKey>, mut addresses: Receiver<Vec<String>>) {
        let ttl_gauge = TtlGauge::register("kubelet_certificate_manager_server_ttl_seconds");
        LazyLock::force(&RENEWAL_ERRORS);
        let mut backoff = RETRY_BACKOFF;
        loop {
            watch_async(&self.files, &self.store.current_path()).await;
            let stored = self.load().await;
            if let Some(certificate) = &stored {
                ttl_gauge.set(certificate);
                current.send_replace(Some(certificate.certified_key.clone()));
            }
            let names = addresses.borrow_and_update().clone();
            let matching = stored
                .filter(|certificate| names.iter().all(|name| certificate.names.contains(name)));
            let rotation_deadline = matching
                .map(|certificate| certificate.rotation_deadline())
                .filter(|time| *time > Timestamp::now());
            let has_address = names.iter().any(|name| name.parse::<IpAddr>().is_ok());
            if rotation_deadline.is_some() || !has_address {
                backoff.reset();
                tokio::select! {
                    () = wait_for_change(&self.files, rotation_deadline) => {}
                    _ = addresses.changed() => {}
                }
                continue;
            }
            let request = request_certificate(
                self.connection.clone(),
                &self.node_name,
                Purpose::Serving { names },
                APPROVAL_TIMEOUT,
            );
            // Start again if the addresses change, since an approver may never approve a request for the old ones.
            let issued = tokio::select! {
                issued = request => issued,
                Ok(()) = addresses.changed() => continue,
            };
            let saved = match issued {
                Ok(certificate) => self.store.save(&certificate).await,
                Err(error) => Err(error),
            };
            if let Err(error) = saved {
                RENEWAL_ERRORS.inc();
                tracing::error!(error = %Causes(&error), "cannot get a serving certificate");
            }
            backoff.wait().await;
        }
    }

    /// The issued certificate, or else the configured one.
    async fn load(&self) -> Option<Certificate> {
        if let Some(issued) = self.store.current().await {
            return Some(issued);
        }
        let configured = self.configured.clone()?;
        blocking(move || configured.load().ok()).await
    }

    /// Watches the names and addresses in the Node's status, which a cloud controller may write.
    fn watch_addresses(&self, tasks: &Tasks) -> Receiver<Vec<String>> {
        let (sender, receiver) = channel(Vec::new());
        let nodes = component::watch::named::<Node>(self.connection.clone(), None, &self.node_name);
        tasks.spawn(
            "serving-addresses",
            nodes.for_each(move |version| {
                if let Ok(Some(node)) = version {
                    let names = subject_alternative_names(node);
                    sender.send_if_modified(|known| std::mem::replace(known, names) != *known);
                }
                std::future::ready(())
            }),
        );
        receiver
    }
}

/// The Node's addresses without duplicates. IPs are in canonical form, so that they compare equal to a certificate's.
fn subject_alternative_names(node: Node) -> Vec<String> {
    let addresses = node
        .status
        .and_then(|status| status.addresses)
        .unwrap_or_default();
    let canonical = |name: String| name.parse::<IpAddr>().map_or(name, |ip| ip.to_string());
    let names: BTreeSet<_> = addresses
        .into_iter()
        .map(|address| canonical(address.address))
        .collect();
    names.into_iter().filter(|name| !name.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_has_each_name_once() {
        let addresses = [
            ("InternalIP", "fd00:0::1"),
            ("ExternalIP", "fd00::1"),
            ("Hostname", "node"),
            ("InternalDNS", "node"),
        ];
        let addresses =
            addresses.map(|(kind, address)| serde_json::json!({"type": kind, "address": address}));
        let node = serde_json::from_value(serde_json::json!({"status": {"addresses": addresses}}))
            .unwrap();
        assert_eq!(subject_alternative_names(node), ["fd00::1", "node"]);
    }
}
