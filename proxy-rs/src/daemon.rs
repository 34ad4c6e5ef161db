//! Starts the proxy's tasks and runs until a signal stops it. The rules stay in the kernel, so traffic keeps flowing.

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use component::systemd::{Watchdog, limit_open_files, notify_ready, stop_requested};
use component::{Causes, ClientHandle, Tasks, blocking, connection};
use futures::StreamExt;
use tokio::sync::oneshot;

use crate::config::{Config, ProxyMode};
use crate::dataplane::Kernel;
use crate::health::{self, ProxyHealth};
use crate::model::IpFamily;
use crate::reconciler::{FailureReporter, Message, Reconciler, RequestError};
use crate::{network, sysctls, watches};

pub(crate) const CONSOLE_SOCKET: &str = "/run/proxy-rs/console.sock";
/// The kubelet's default. A health check node port needs a descriptor for each node address and each client.
const MAX_OPEN_FILES: u64 = 1_000_000;

pub(crate) async fn run(config: Config) -> Result<()> {
    tracing::info!(
        version = component::VERSION,
        mode = config.mode.name(),
        node = config.node_name,
        "starting"
    );
    if let Err(error) = limit_open_files(MAX_OPEN_FILES) {
        tracing::debug!(limit = error.limit, %error, "cannot raise the limit on open files further");
    }
    let tasks = Tasks::on_this_runtime();
    let client = api_client(&config).await?;
    let kernel = blocking({
        let config = config.clone();
        let tasks = tasks.clone();
        move || prepare_kernel(&config, &tasks)
    })
    .await?;
    let families = blocking(network::supported_ip_families).await;

    let health = Arc::new(ProxyHealth::new(config.sync_period, tasks.stalled()));
    let reporter = FailureReporter::new(client.clone(), &config.node_name, tasks.clone());
    let reconciler = Reconciler::new(config.clone(), kernel, health.clone(), reporter, &tasks)
        .context("cannot start")?;
    let (messages, receiver) = mpsc::channel();
    let firewall_messages = messages.clone();
    tasks.spawn_thread(Reconciler::TASK, move || {
        let on_firewall_change = move || send(&firewall_messages, Message::FirewallChanged);
        Ok(reconciler.run(&receiver, on_firewall_change)?)
    })?;
    serve_console(tasks.clone(), messages.clone()).await;
    let events = watches::events(ClientHandle::fixed(client), config.node_name.clone());
    let forward = move |event| {
        send(&messages, Message::Watch(event));
        std::future::ready(())
    };
    tasks.spawn("watches", events.for_each(forward));
    tasks.spawn_finite("readiness", {
        let health = health.clone();
        async move {
            health.wait_for_first_sync().await;
            notify_ready();
        }
    });

    let health_routes = health::health_routes(health);
    let metrics_routes = health::metrics_routes(config.mode);
    tokio::select! {
        stop = stop_requested() => stop.context("cannot wait for signals"),
        ended = tasks.supervise(Watchdog::from_environment()) => Err(ended.into()),
        failure = serve(config.healthz_bind_address, &families, health_routes, &config) => failure,
        failure = serve(config.metrics_bind_address, &families, metrics_routes, &config) => failure,
    }
}

/// Opens the data plane and applies the kernel settings. Blocks.
fn prepare_kernel(config: &Config, tasks: &Tasks) -> Result<Kernel> {
    let kernel = Kernel::open(config, tasks).with_context(|| match config.mode {
        ProxyMode::Ebpf => "mode ebpf cannot run on this node, where mode nftables may",
        ProxyMode::Nftables => "mode nftables cannot run on this node, where mode iptables may",
        ProxyMode::Iptables => "mode iptables cannot run on this node, where mode nftables may",
    })?;
    let mut errors = sysctls::apply_node_settings(config);
    errors.extend(sysctls::set_oom_score_adj(config.oom_score_adj).err());
    for error in errors {
        tracing::warn!(error = %Causes(&error), "going on without a setting");
    }
    Ok(kernel)
}

/// Starts answering the operator's requests, by passing them to the reconciler.
async fn serve_console(tasks: Tasks, reconciler: mpsc::Sender<Message>) {
    let handler = move |request| {
        let (reply, answer) = oneshot::channel();
        send(&reconciler, Message::Console(request, reply));
        async { answer.await.unwrap_or(Err(RequestError::Stopping)) }
    };
    blocking(move || component::console::serve(&tasks, CONSOLE_SOCKET, handler)).await;
}

fn send(reconciler: &mpsc::Sender<Message>, message: Message) {
    // This fails only if the reconciler has ended, which `Tasks::supervise` reports.
    reconciler.send(message).ok();
}

async fn api_client(config: &Config) -> Result<kube::Client> {
    let master = config
        .master
        .as_deref()
        .map(str::parse)
        .transpose()
        .context("--master is not a URL")?;
    let mut client_config = match (&config.kubeconfig, master.clone()) {
        (Some(path), _) => connection::read_kubeconfig(path).await?,
        (None, Some(url)) => kube::Config::new(url),
        (None, None) => blocking(kube::Config::incluster)
            .await
            .context("there is no kubeconfig, and this is not a pod")?,
    };
    if let Some(url) = master {
        client_config.cluster_url = url;
    }
    Ok(blocking(|| connection::client(client_config, "proxy-rs")).await?)
}

async fn serve(
    address: Option<SocketAddr>,
    families: &[IpFamily],
    routes: axum::Router,
    config: &Config,
) -> Result<()> {
    let Some(address) = address else {
        return std::future::pending().await;
    };
    health::serve(address, families, routes, config.bind_address_hard_fail)
        .await
        .with_context(|| format!("cannot serve on {address}"))
}
