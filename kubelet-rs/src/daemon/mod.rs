//! Starts the parts and connects them. Nothing is decided here.

pub(crate) mod pods;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use component::service::{self, Watchdog};
use component::{Connection, Tasks, blocking};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use tokio::sync::watch;

use self::pods::{Edges, Pods};
use crate::clock::Clock;
use crate::config::Config;
use crate::devices::{self, Devices};
use crate::explain::{CONSOLE, Explainer};
use crate::file_watch::FileWatcher;
use crate::machine::{Machine, Strain, addresses, host};
use crate::pod;
use crate::registry::Orders;
use crate::resources::cgroups::Cgroupfs;
use crate::resources::checkpoints;
use crate::resources::eviction::Evictor;
use crate::resources::garbage::Collector;
use crate::runtime::{self, Images, Runtime};
use crate::spec::CONTAINER_LOG_LINKS;
use crate::stats::Stats;
use crate::{identity, node, server};

/// How long the kubelet waits at exit for container starts that are in progress.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
const WORKER_THREADS: usize = 2;

/// Runs the kubelet until it gets a signal to stop or one of its tasks ends. Pods keep running after it exits.
pub(crate) fn run(config: Config) -> Result<()> {
    component::memory::use_one_heap();
    let config = Arc::new(config);
    config.start_logging();
    let _lock = config.lock_file.as_deref().map(host::lock).transpose()?;
    let machine = Arc::new(host::prepare(&config)?);
    tracing::info!(
        version = component::VERSION,
        node = config.node_name,
        "kubelet-rs is starting"
    );
    let tokio_runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(WORKER_THREADS)
        .enable_all()
        .build()?;
    let outcome = tokio_runtime.block_on(serve(config, machine));
    // Do not wait for blocking calls, since one may hang on a mount.
    tokio_runtime.shutdown_background();
    outcome
}

async fn serve(config: Arc<Config>, machine: Arc<Machine>) -> Result<()> {
    let runtime = Runtime::remote(&config, config.runtime_request_timeout);
    let images = Images::new(runtime.clone(), &config)?;
    let tasks = Tasks::on_this_runtime();
    let files = FileWatcher::start(&tasks).context("cannot watch files")?;
    let connection = identity::connect(&tasks, &config, &files)?;
    server::spawn_healthz(&tasks, &config)?;
    service::notify_ready();

    let start = Box::pin(start_components(
        &tasks,
        config,
        machine,
        runtime.clone(),
        images,
        files,
        connection,
    ));
    let outcome = tokio::select! {
        Err(error) = start => Err(error),
        ended = tasks.supervise(Watchdog::from_environment()) => Err(ended.into()),
        stop = service::stop_requested() => stop.context("cannot wait for signals"),
    };
    tokio::time::timeout(SHUTDOWN_TIMEOUT, runtime.settle())
        .await
        .ok();
    outcome
}

/// Waits until the container runtime answers, but never for the API server.
async fn start_components(
    tasks: &Tasks,
    config: Arc<Config>,
    machine: Arc<Machine>,
    runtime: Runtime,
    images: Images,
    files: FileWatcher,
    connection: Connection,
) -> Result<()> {
    let edges = Edges {
        tasks: tasks.clone(),
        node_ips: addresses::watch(tasks, config.clone()).await,
        clock: Clock::new(Timestamp::now),
        cgroup_tree: Arc::new(Cgroupfs::of(&machine)),
        log_links_dir: CONTAINER_LOG_LINKS.into(),
        devices: Devices::new(tasks.clone(), blocking(devices::load).await?),
        files: files.clone(),
        config,
        machine,
        connection,
        runtime,
        images,
    };
    let Pods {
        supervisor,
        sources,
        context,
        node_object,
        strain,
        orders,
    } = pods::start(edges).await?;
    let root_dir = &context.config.root_dir;
    devices::serve(&context.devices, root_dir, context.registry.clone()).await?;
    spawn_node_tasks(&context, &node_object, strain.subscribe());
    spawn_log_rotation(&context);
    spawn_explain_socket(&context);
    let stats = spawn_server(&context, files)?;
    let collector = spawn_garbage_collection(&context, stats.clone());
    spawn_shutdown_manager(&context, orders.clone(), strain.clone());
    spawn_eviction_manager(&context, stats, collector, orders, strain);
    let checkpoints = checkpoints::keep(root_dir.clone(), context.registry.clone(), sources);
    tasks.spawn("checkpoints", checkpoints);
    tasks.spawn(pod::SYNC_LOOP, supervisor);
    Ok(())
}

fn spawn_log_rotation(context: &pod::Context) {
    let pods = context.registry.clone();
    let running_containers = move || pods.running_containers();
    let rotation = runtime::logs::rotate_logs(
        context.config.clone(),
        context.runtime.clone(),
        running_containers,
    );
    context.tasks.spawn("log-rotation", rotation);
}

fn spawn_explain_socket(context: &pod::Context) {
    let explainer = Explainer {
        pods: context.registry.clone(),
        recorder: context.recorder.clone(),
        volumes: context.volumes.clone(),
    };
    component::console::serve(&context.tasks, CONSOLE, move |question| {
        std::future::ready(explainer.answer(&question))
    });
}

fn spawn_server(context: &pod::Context, watcher: FileWatcher) -> Result<Stats> {
    let stats = Stats::new(
        &context.tasks,
        context.config.clone(),
        context.registry.clone(),
        context.runtime.clone(),
        context.volumes.clone(),
        context.cgroups.all_pods_path(),
    );
    let node = server::Node {
        tasks: context.tasks.clone(),
        config: context.config.clone(),
        pods: context.registry.clone(),
        runtime: context.runtime.clone(),
        stats: stats.clone(),
        watcher,
    };
    server::spawn(node, &context.connection)?;
    Ok(stats)
}

fn spawn_garbage_collection(context: &pod::Context, stats: Stats) -> Collector {
    let collector = Collector {
        config: context.config.clone(),
        runtime: context.runtime.clone(),
        stats,
        pods: context.registry.clone(),
        recorder: context.recorder.clone(),
        history: Arc::default(),
    };
    context.tasks.spawn("image-gc", collector.clone().run());
    collector
}

fn spawn_shutdown_manager(context: &pod::Context, orders: Orders, strain: watch::Sender<Strain>) {
    let shutdown = node::Shutdown {
        config: context.config.clone(),
        pods: context.registry.clone(),
        orders,
        recorder: context.recorder.clone(),
        strain,
    };
    shutdown.spawn(&context.tasks);
}

fn spawn_eviction_manager(
    context: &pod::Context,
    stats: Stats,
    collector: Collector,
    orders: Orders,
    strain: watch::Sender<Strain>,
) {
    let evictor = Evictor {
        config: context.config.clone(),
        machine: context.machine.clone(),
        all_pods_cgroup: context.cgroups.all_pods_path(),
        stats,
        pods: context.registry.clone(),
        orders,
        recorder: context.recorder.clone(),
        collector,
        strain,
    };
    evictor.spawn(&context.tasks);
}

/// Starts the tasks that maintain the Node's status, its lease and the iptables chains.
fn spawn_node_tasks(
    context: &pod::Context,
    object: &watch::Receiver<Option<Arc<Node>>>,
    strain: watch::Receiver<Strain>,
) {
    let pod::Context {
        tasks,
        config,
        machine,
        connection,
        ..
    } = context;
    let reporter = node::Reporter {
        config: config.clone(),
        machine: machine.clone(),
        connection: connection.clone(),
        recorder: context.recorder.clone(),
        runtime: context.runtime.clone(),
        volumes: context.volumes.clone(),
        facts: context.facts.clone(),
        devices: context.devices.subscribe(),
        strain,
        object: object.clone(),
        stalled_tasks: tasks.stalled(),
    };
    reporter.spawn(tasks);
    node::keep_lease(
        tasks,
        connection.clone(),
        object.clone(),
        config.node_lease_duration_seconds,
    );
    if config.make_iptables_util_chains {
        tasks.spawn("iptables-chains", node::iptables::keep_chains());
    }
}
