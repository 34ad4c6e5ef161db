//! Wires the parts together, and runs until told to stop. The rules stay, so traffic flows on.

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use component::service::{Watchdog, notify_ready, stop_requested};
use component::{Causes, Connection, connection};
use futures::StreamExt;
use tokio::sync::oneshot;

use crate::config::{Config, Mode};
use crate::dataplane::Kernel;
use crate::health::{self, Progress};
use crate::reconciler::{Input, Reconciler, Reporter};
use crate::{tuning, watches};

pub(crate) const CONSOLE: &str = "/run/proxy-rs/console.sock";

pub(crate) async fn run(config: Config) -> Result<()> {
    tracing::info!(
        version = component::VERSION,
        mode = config.mode.name(),
        node = config.node_name,
        "starting"
    );
    let client = api_client(&config).await?;
    let kernel = Kernel::open(&config).with_context(|| match config.mode {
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

    let progress = Arc::new(Progress::new(config.sync_period));
    let reporter = Reporter::new(client.clone(), &config.node_name);
    let reconciler = Reconciler::new(config.clone(), kernel, progress.clone(), reporter)
        .context("cannot start")?;
    let (inputs, receiver) = mpsc::channel();
    let (report_end, reconciler_ended) = oneshot::channel();
    let alarms = inputs.clone();
    std::thread::Builder::new()
        .name("reconciler".into())
        .spawn(move || {
            report_end
                .send(reconciler.run(&receiver, move || drop(alarms.send(Input::FirewallChanged))))
        })?;
    let questions = inputs.clone();
    component::console::serve(CONSOLE, move |question| {
        let (asker, answer) = oneshot::channel();
        drop(questions.send(Input::Question(question, asker)));
        async {
            answer
                .await
                .map_err(|_| "the proxy is stopping".to_owned())?
        }
    });
    let watching = watches::updates(Connection::fixed(client), config.node_name.clone()).for_each(
        async |update| {
            // If the reconciler has ended, the branch below says why.
            drop(inputs.send(Input::Cluster(update)));
        },
    );

    tokio::select! {
        stop = stop_requested() => stop.context("cannot wait for signals"),
        ended = reconciler_ended => Ok(ended.context("the reconciler has crashed")??),
        failure = serve(config.healthz_address, health::health_routes(progress.clone()), &config) => failure,
        failure = serve(config.metrics_address, health::metrics_routes(config.mode), &config) => failure,
        _ = futures::future::join(watching, keep_systemd_informed(&progress)) => Ok(()),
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

async fn keep_systemd_informed(progress: &Progress) {
    progress.first_sync().await;
    notify_ready();
    let mut watchdog = Watchdog::from_environment();
    loop {
        watchdog.feed().await;
    }
}
