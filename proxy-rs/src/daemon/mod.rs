//! Starts the proxy's tasks and runs until a signal stops it. The rules stay in the kernel, so traffic keeps flowing.

mod api_client;
mod config_file;
mod release;

use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use component::systemd::{Watchdog, limit_open_files, notify_ready, stop_requested};
use component::{ClientHandle, Tasks, blocking};
use futures::FutureExt;
use futures::StreamExt;
use tokio::sync::oneshot;

use crate::config::{Config, GATES, ProxyMode};
use crate::dataplane::Kernel;
use crate::events::{EventReason, EventRecorder};
use crate::health::{self, ProxyHealth, Server};
use crate::reconciler::{Message, Reconciler, RequestError};
use crate::writer_lock::WriterLock;
use crate::{sysctls, watches};

const RELEASE_CHECK_TIME: Duration = Duration::from_secs(2);

pub(crate) const CONSOLE_SOCKET: &str = "/run/proxy-rs/console.sock";
/// The kubelet's default. A health check node port needs a descriptor for each node address and each client.
const MAX_OPEN_FILES: u64 = 1_000_000;

pub(crate) async fn run(config: Config) -> Result<()> {
    tracing::info!(
        version = config.features.release.version(),
        mode = config.mode.name(),
        node = config.node_name,
        "starting"
    );
    if let Err(error) = limit_open_files(MAX_OPEN_FILES) {
        tracing::debug!(limit = error.limit, %error, "cannot raise the limit on open files further");
    }
    component::metrics::register_build_info(config.features, &GATES);
    let tasks = Tasks::on_this_runtime();
    let file = config.file.clone();
    tokio::select! {
        stop = stop_requested() => stop.context("cannot wait for signals"),
        ended = tasks.supervise(Watchdog::from_environment()) => Err(ended.into()),
        () = config_file::edited(file.as_deref()) => Err(anyhow!("the configuration file has changed, which takes a restart")),
        Err(error) = serve(config, &tasks) => Err(error),
    }
}

/// Writes nothing until it is the node's only proxy.
async fn serve(config: Config, tasks: &Tasks) -> Result<Infallible> {
    // The reconciler's thread may write until the process ends, so the lock is never released.
    std::mem::forget(WriterLock::acquire().await?);
    let client = api_client::start(&config, tasks).await?;
    let events = EventRecorder::new(client.clone(), &config.node_name, tasks.clone());
    let server = |address| Server::new(address, &config.families, config.bind_address_hard_fail);
    let mut healthz = config.healthz_bind_address.map(server);
    let metrics = config.metrics_bind_address.map(server);
    if let Some(healthz) = &mut healthz {
        wait_for_health_port(healthz, &events).await?;
    }
    events.about_node(
        EventReason::Starting,
        format!(
            "proxy-rs {} in mode {}",
            config.features.release.version(),
            config.mode.name()
        ),
    );

    let health = Arc::new(ProxyHealth::new(config.sync_period, tasks.stalled()));
    let release_check = release::keep_behind_api_server(config.features.release, client.clone());
    let mut release_check = pin!(release_check.fuse());
    // It is better to start again before a rule is being written, but an API server that is away must not hold them up.
    if let Ok(outcome) = tokio::time::timeout(RELEASE_CHECK_TIME, &mut release_check).await {
        outcome.context("cannot start again")?;
    }
    let metrics_routes = health::metrics_routes(&config);
    let (config, kernel) = blocking({
        let tasks = tasks.clone();
        let events = events.clone();
        move || prepare_kernel(config, &tasks, events)
    })
    .await?;
    let health_routes = health::health_routes(health.clone(), config.families.clone());
    let node_name = config.node_name.clone();
    let reconciler =
        Reconciler::new(config, kernel, health.clone(), &events, tasks).context("cannot start")?;
    start_reconciler(reconciler, client, node_name, tasks).await?;
    tasks.spawn_finite("readiness", async move {
        health.wait_for_first_sync().await;
        notify_ready();
    });
    tokio::select! {
        failure = serve_routes(healthz, health_routes) => failure,
        failure = serve_routes(metrics, metrics_routes) => failure,
        Err(error) = release_check => Err(error).context("cannot start again"),
    }
}

/// Whoever holds the health port is almost always a running kube-proxy, whose rules must be left alone.
async fn wait_for_health_port(server: &mut Server, events: &EventRecorder) -> Result<()> {
    let address = server.address;
    match server.try_listen() {
        Err(error) if server.is_hard_fail => Err(error).with_context(|| cannot_serve(address)),
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            let message = format!(
                "Writing no rules while another program, probably kube-proxy, holds the health port {}. \
                 Stop it; on k3s, restart the agent with kube-proxy disabled",
                address.port()
            );
            tracing::warn!("{message}");
            events.about_node(EventReason::FailedToStartProxierHealthcheck, message);
            server.wait_while_in_use().await;
            Ok(())
        }
        // The address may not be on the node yet. The server tries again.
        Ok(()) | Err(_) => Ok(()),
    }
}

/// Opens the data plane and applies the kernel settings. Blocks. The configuration is returned with what was learnt
/// about the kernel.
fn prepare_kernel(
    mut config: Config,
    tasks: &Tasks,
    events: EventRecorder,
) -> Result<(Config, Kernel)> {
    let kernel = Kernel::open(&config, tasks, events).with_context(|| match config.mode {
        ProxyMode::Iptables => "mode iptables cannot run on this node, where mode nftables may",
        _ => "nftables cannot be used on this node, where mode iptables may run",
    })?;
    sysctls::apply_node_settings(&config);
    sysctls::set_oom_score_adj(config.oom_score_adj);
    config.is_conntrack_strict = !sysctls::is_conntrack_liberal();
    config.families = kernel.usable_families(&config);
    Ok((config, kernel))
}

/// Starts the reconciler's thread, and the tasks that send it messages.
async fn start_reconciler(
    reconciler: Reconciler,
    client: ClientHandle,
    node_name: String,
    tasks: &Tasks,
) -> Result<()> {
    let (messages, receiver) = mpsc::channel();
    let firewall_messages = messages.clone();
    tasks.spawn_thread(Reconciler::TASK, move || {
        let on_firewall_change = move || send(&firewall_messages, Message::FirewallChanged);
        Ok(reconciler.run(&receiver, on_firewall_change)?)
    })?;
    serve_console(tasks.clone(), messages.clone()).await;
    let forward = move |event| {
        send(&messages, Message::Watch(event));
        std::future::ready(())
    };
    tasks.spawn(
        "watches",
        watches::events(client, node_name).for_each(forward),
    );
    Ok(())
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

async fn serve_routes(server: Option<Server>, routes: axum::Router) -> Result<Infallible> {
    if let Some(server) = server {
        let address = server.address;
        server
            .serve(routes)
            .await
            .with_context(|| cannot_serve(address))?;
    }
    std::future::pending().await
}

fn cannot_serve(address: SocketAddr) -> String {
    format!("cannot serve on {address}")
}
