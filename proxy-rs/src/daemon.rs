//! Wires the parts together, and runs until told to stop. The rules stay, so traffic flows on.

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use component::service::{Watchdog, limit_open_files, notify_ready, stop_requested};
use component::{Causes, Connection, Tasks, connection};
use futures::StreamExt;
use tokio::sync::oneshot;

use crate::config::{Config, Mode};
use crate::dataplane::Kernel;
use crate::health::{self, Progress};
use crate::reconciler::{Input, Reconciler, Reporter};
use crate::{tuning, watches};

pub(crate) const CONSOLE: &str = "/run/proxy-rs/console.sock";
/// As the kubelet's default. Each health check node port takes one for each address, and one for each client.
const OPEN_FILES: u64 = 1_000_000;

pub(crate) async fn run(config: Config) -> Result<()> {
    tracing::info!(
        version = component::VERSION,
        mode = config.mode.name(),
        node = config.node_name,
        "starting"
    );
    if let Err((limit, error)) = limit_open_files(OPEN_FILES) {
        tracing::debug!(limit, %error, "cannot raise the limit on open files further");
    }
    let tasks = Tasks::on_this_runtime();
    let client = api_client(&config).await?;
    let kernel = Kernel::open(&config, &tasks).with_context(|| match config.mode {
        Mode::Ebpf => "mode ebpf cannot run on this node, where mode nftables may",
        Mode::Nftables => "mode nftables cannot run on this node, where mode iptables may",
        Mode::Iptables => "mode iptables cannot run on this node, where mode nftables may",
    })?;
    for error in tuning::tune_node(&config)
        .into_iter()
        .chain(tuning::set_oom_score(config.oom_score_adj).err())
    {
        tracing::warn!(error = %Causes(&error), "going on without a setting");
    }

    let progress = Arc::new(Progress::new(config.sync_period, tasks.stalled()));
    let reporter = Reporter::new(client.clone(), &config.node_name, tasks.clone());
    let reconciler = Reconciler::new(config.clone(), kernel, progress.clone(), reporter, &tasks)
        .context("cannot start")?;
    let (inputs, receiver) = mpsc::channel();
    let alarms = inputs.clone();
    tasks.spawn_thread(Reconciler::TASK, move || {
        let alarm = move || drop(alarms.send(Input::FirewallChanged));
        Ok(reconciler.run(&receiver, alarm)?)
    })?;
    let questions = inputs.clone();
    component::console::serve(&tasks, CONSOLE, move |question| {
        let (asker, answer) = oneshot::channel();
        drop(questions.send(Input::Question(question, asker)));
        async {
            answer
                .await
                .map_err(|_| "the proxy is stopping".to_owned())?
        }
    });
    let updates = watches::updates(Connection::fixed(client), config.node_name.clone());
    // If the reconciler has ended, the supervision says why.
    let forward = move |update| {
        inputs.send(Input::Cluster(update)).ok();
        std::future::ready(())
    };
    tasks.spawn("watches", updates.for_each(forward));
    let first_sync = progress.clone();
    tasks.spawn_finite("readiness", async move {
        first_sync.first_sync().await;
        notify_ready();
    });

    tokio::select! {
        stop = stop_requested() => stop.context("cannot wait for signals"),
        ended = tasks.supervise(Watchdog::from_environment()) => Err(ended.into()),
        failure = serve(config.healthz_address, health::health_routes(progress), &config) => failure,
        failure = serve(config.metrics_address, health::metrics_routes(config.mode), &config) => failure,
    }
}

async fn api_client(config: &Config) -> Result<kube::Client> {
    let master = config
        .master
        .as_deref()
        .map(str::parse)
        .transpose()
        .context("--master is not a URL")?;
    let mut settings = match (&config.kubeconfig, master.clone()) {
        (Some(path), _) => connection::read_kubeconfig(path).await?,
        (None, Some(url)) => kube::Config::new(url),
        (None, None) => {
            kube::Config::incluster().context("there is no kubeconfig, and this is not a pod")?
        }
    };
    if let Some(url) = master {
        settings.cluster_url = url;
    }
    Ok(connection::client(settings, "proxy-rs")?)
}

async fn serve(address: Option<SocketAddr>, routes: axum::Router, config: &Config) -> Result<()> {
    let Some(address) = address else {
        return std::future::pending().await;
    };
    health::serve(address, routes, config.must_bind)
        .await
        .with_context(|| format!("cannot serve on {address}"))
}
