//! The certificate that the HTTPS server shows: given in files, self-signed, or issued by the cluster.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use component::metrics::register;
use component::{Causes, Connection, Tasks};
use futures::StreamExt;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use k8s_openapi::api::core::v1::Node;
use prometheus::IntCounter;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::sync::watch::{Receiver, Sender, channel};

use super::certificate::{Certificate, TimeToLive};
use super::request::{PATIENCE, Purpose, request};
use super::store::{Store, write_whole};
use super::{Error, RETRIES, keep_loaded, read, wait_for_change, watch};
use crate::config::Config;
use crate::file_watch::{FileWatcher, Subscription};

const TASK: &str = "serving-certificate";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

static RENEWAL_ERRORS: LazyLock<IntCounter> = LazyLock::new(|| {
    register(IntCounter::new(
        "kubelet_server_expiration_renew_errors",
        "Failed renewals.",
    ))
});

type Current = Option<Arc<CertifiedKey>>;

/// Always the newest certificate. Handshakes fail while the cluster has issued none.
#[derive(Debug)]
pub(crate) struct ServingCertificate(Receiver<Current>);

impl ResolvesServerCert for ServingCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Current {
        self.0.borrow().clone()
    }
}

impl ServingCertificate {
    pub(crate) fn start(
        tasks: &Tasks,
        config: &Config,
        connection: &Connection,
        watcher: &FileWatcher,
    ) -> Result<Self, Error> {
        if config.server_tls_bootstrap {
            let (current, receiver) = channel(None);
            let (store, files) = (
                Store::new(&config.cert_dir, "kubelet-server"),
                watcher.subscribe(),
            );
            let given = config
                .tls_cert_file
                .clone()
                .zip(config.tls_private_key_file.clone());
            let issuer = Issuer {
                given: given.map(|(chain, key)| Pair { chain, key }),
                store,
                node_name: config.node_name.clone(),
                connection: connection.clone(),
                files,
            };
            let addresses = issuer.addresses(tasks);
            tasks.spawn(TASK, issuer.run(current, addresses));
            return Ok(Self(receiver));
        }
        let pair = match config
            .tls_cert_file
            .clone()
            .zip(config.tls_private_key_file.clone())
        {
            Some((chain, key)) => Pair { chain, key },
            None => Pair::self_signed(config.self_signed_files(), &config.node_name)?,
        };
        keep_loaded(
            tasks,
            TASK,
            watcher,
            &[&pair.chain.clone(), &pair.key.clone()],
            move || Ok(pair.load()?.signer),
        )
        .map(Self)
    }
}

struct Pair {
    chain: PathBuf,
    key: PathBuf,
}

impl Pair {
    /// Keeps the pair that either kubelet made before, while that is valid.
    fn self_signed((chain, key): (PathBuf, PathBuf), node_name: &str) -> Result<Self, Error> {
        let pair = Self { chain, key };
        if pair.chain.exists() && pair.key.exists() && !pair.load()?.has_expired() {
            return Ok(pair);
        }
        let midnight = |moment: Timestamp| {
            let date = moment.to_zoned(TimeZone::UTC).date();
            rcgen::date_time_ymd(
                date.year().into(),
                date.month().unsigned_abs(),
                date.day().unsigned_abs(),
            )
        };
        let (now, key) = (Timestamp::now(), KeyPair::generate()?);
        let mut subject = CertificateParams::new([node_name.to_owned()])?;
        subject.distinguished_name.push(
            DnType::CommonName,
            format!("{node_name}@{}", now.as_second()),
        );
        subject
            .extended_key_usages
            .push(ExtendedKeyUsagePurpose::ServerAuth);
        (subject.not_before, subject.not_after) = (midnight(now - DAY), midnight(now + 365 * DAY));
        // Without its certificate, a key that a crash leaves behind is made again.
        std::fs::remove_file(&pair.chain).ok();
        write_whole(&pair.key, key.serialize_pem().as_bytes(), 0o600)?;
        write_whole(
            &pair.chain,
            subject.self_signed(&key)?.pem().as_bytes(),
            0o644,
        )?;
        Ok(pair)
    }

    fn load(&self) -> Result<Certificate, Error> {
        Certificate::parse(&read(&self.chain)?, &read(&self.key)?, &self.chain)
    }
}

struct Issuer {
    /// Shown until the cluster has issued one.
    given: Option<Pair>,
    store: Store,
    node_name: String,
    connection: Connection,
    files: Subscription,
}

impl Issuer {
    async fn run(self, current: Sender<Current>, mut addresses: Receiver<Vec<String>>) {
        let time_to_live = TimeToLive::register("kubelet_certificate_manager_server_ttl_seconds");
        LazyLock::force(&RENEWAL_ERRORS);
        let mut retries = RETRIES;
        loop {
            watch(&self.files, &self.store.current_path());
            let stored = self
                .store
                .current()
                .or_else(|| self.given.as_ref()?.load().ok());
            if let Some(certificate) = &stored {
                time_to_live.follow(certificate);
                current.send_replace(Some(certificate.signer.clone()));
            }
            let names = addresses.borrow_and_update().clone();
            let covering = stored
                .filter(|certificate| names.iter().all(|name| certificate.names.contains(name)));
            let renew_at = covering
                .map(|certificate| certificate.renew_at())
                .filter(|time| *time > Timestamp::now());
            let has_address = names.iter().any(|name| name.parse::<IpAddr>().is_ok());
            if renew_at.is_some() || !has_address {
                retries.reset();
                tokio::select! {
                    () = wait_for_change(&self.files, renew_at) => {}
                    _ = addresses.changed() => {}
                }
                continue;
            }
            let asked = request(
                self.connection.clone(),
                &self.node_name,
                Purpose::Serving { names },
                PATIENCE,
            );
            // An approver may leave a request for the old addresses pending.
            let issued = tokio::select! {
                issued = asked => issued,
                Ok(()) = addresses.changed() => continue,
            };
            if let Err(error) = issued.and_then(|certificate| self.store.save(&certificate)) {
                RENEWAL_ERRORS.inc();
                tracing::error!(error = %Causes(&error), "cannot get a serving certificate");
            }
            retries.wait().await;
        }
    }

    /// The names and addresses in the Node's status, which a cloud controller may write.
    fn addresses(&self, tasks: &Tasks) -> Receiver<Vec<String>> {
        let (sender, receiver) = channel(Vec::new());
        let nodes = component::watch::named::<Node>(self.connection.clone(), None, &self.node_name);
        tasks.spawn(
            "serving-addresses",
            nodes.for_each(move |version| {
                if let Ok(Some(node)) = version {
                    let names = names_of(node);
                    sender.send_if_modified(|known| std::mem::replace(known, names) != *known);
                }
                std::future::ready(())
            }),
        );
        receiver
    }
}

/// Each once, and an IP address in the form that a certificate gives it back in.
fn names_of(node: Node) -> Vec<String> {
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
        assert_eq!(names_of(node), ["fd00::1", "node"]);
    }
}
