//! The API client, which is replaced when its certificate's files are renewed.

use std::time::Duration;

use anyhow::{Context, Result};
use component::client_certificate::ClientCertificate;
use component::connection::{self, ClientPublisher};
use component::features::Release;
use component::{Causes, ClientHandle, Tasks, blocking};

use crate::config::Config;

/// kube-proxy looks every five minutes, and also for each new connection.
const CERTIFICATE_CHECK_INTERVAL: Duration = Duration::from_secs(10);

pub(super) async fn start(config: &Config, tasks: &Tasks) -> Result<ClientHandle> {
    let client_config = read_config(config).await?;
    // This is read first, so that a renewal between the two reads is noticed.
    let certificate = read_certificate(&client_config).await;
    let (publisher, handle) = ClientHandle::channel();
    let release = config.features.release;
    publisher.publish(connect(&client_config, release).await?);
    if client_config.auth_info.client_certificate.is_some() {
        tasks.spawn(
            "client-certificate",
            follow_certificate(client_config, release, certificate, publisher),
        );
    }
    Ok(handle)
}

async fn read_config(config: &Config) -> Result<kube::Config> {
    let master = config.master.as_deref();
    let url = master
        .map(str::parse)
        .transpose()
        .context("--master is not a URL")?;
    Ok(match (&config.kubeconfig, url) {
        (Some(path), _) => connection::read_kubeconfig_with_server(path, master).await?,
        (None, Some(url)) => kube::Config::new(url),
        (None, None) => blocking(kube::Config::incluster)
            .await
            .context("there is no kubeconfig, and this is not a pod")?,
    })
}

async fn connect(
    config: &kube::Config,
    release: Release,
) -> Result<kube::Client, connection::Error> {
    let config = config.clone();
    blocking(move || connection::client(config, &release.user_agent("proxy-rs"))).await
}

/// `None` also while a file cannot be read, as in the middle of a renewal.
async fn read_certificate(config: &kube::Config) -> Option<ClientCertificate> {
    let user = config.auth_info.clone();
    blocking(move || ClientCertificate::read(&user).ok().flatten()).await
}

async fn follow_certificate(
    config: kube::Config,
    release: Release,
    mut last_read: Option<ClientCertificate>,
    publisher: ClientPublisher,
) {
    loop {
        tokio::time::sleep(CERTIFICATE_CHECK_INTERVAL).await;
        let current = read_certificate(&config).await;
        if current == last_read {
            continue;
        }
        last_read = current;
        match connect(&config, release).await {
            Ok(client) => {
                tracing::info!("using the renewed client certificate");
                publisher.publish(client);
            }
            Err(error) => {
                tracing::warn!(error = %Causes(&error), "keeping the old client certificate")
            }
        }
    }
}
