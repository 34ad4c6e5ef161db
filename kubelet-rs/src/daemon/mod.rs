//! Starts the parts and connects them. Nothing is decided here.

pub(crate) mod pods;
pub(crate) mod preflight;
mod release;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use component::features::Gate;
use component::offline::POD_ADDRESSES_FILE;
use component::skew;
use component::systemd::{self, Watchdog};
use component::{ClientHandle, Tasks, blocking};
use futures::TryFutureExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::pods::{Dependencies, PodSubsystem};
use crate::clock::Clock;
use crate::config::Config;
use crate::devices::{self, DeviceManager};
use crate::explain::{Explainer, SOCKET_PATH};
use crate::file_watch::FileWatcher;
use crate::machine::lock_file::{self, Contention};
use crate::machine::{Machine, NodeConditions, addresses, host};
use crate::pod;
use crate::pod_store::KillRequests;
use crate::resources::cgroups::{Cgroupfs, ProcessPlacement};
use crate::resources::checkpoints;
use crate::resources::eviction::EvictionManager;
use crate::resources::garbage_collection::GarbageCollector;
use crate::resources::oom_watcher::watch_oom_kills;
use crate::runtime::{self, ImageManager, Runtime};
use crate::sources::offline::publish_pod_addresses;
use crate::spec::CONTAINER_LOG_SYMLINK_DIR;
use crate::stats::StatsProvider;
use crate::{identity, node, plugins, server, traces, volumes};

/// How long the kubelet waits at exit for container starts that are in progress.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
const WORKER_THREADS: usize = 2;

/// Runs the kubelet until it gets a signal to stop or one of its tasks ends. Pods keep running after it exits.
pub(crate) fn run(config: Config) -> Result<()> {
    component::memory::use_one_arena();
    let config = Arc::new(config);
    config.start_logging();
    component::metrics::register_build_info(config.features, Gate::ALL);
    let (_lock, contention) = lock_file::acquire(&config)?;
    host::create_directories(&config)?;
    let machine = Arc::new(Machine::read(&config).context("cannot read what this machine has")?);
    if let Some(obstacle) = preflight::obstacles(&config, &machine).into_iter().next() {
        return Err(obstacle.error);
    }
    host::prepare(&config, &machine)?;
    volumes::write_mounter_resolv_conf(&config);
    tracing::info!(
        version = config.features.release.version(),
        node = config.node_name,
        "kubelet-rs is starting"
    );
    let tokio_runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(WORKER_THREADS)
        .enable_all()
        .build()?;
    let outcome = tokio_runtime.block_on(serve(config, machine, contention));
    // Do not wait for blocking calls, since one may hang on a mount.
    tokio_runtime.shutdown_background();
    match outcome? {
        Exit::Stop => Ok(()),
        Exit::StartAgain => Err(skew::start_again(&[])).context("cannot start again"),
    }
}

enum Exit {
    Stop,
    StartAgain,
}

async fn serve(config: Arc<Config>, machine: Arc<Machine>, contention: Contention) -> Result<Exit> {
    traces::start(&config)?;
    let runtime = Runtime::from_config(&config, config.runtime_request_timeout);
    let images = ImageManager::new(runtime.clone(), &config)?;
    let tasks = Tasks::on_this_runtime();
    let file_watcher = FileWatcher::start(&tasks).context("cannot watch files")?;
    let connection = identity::connect(&tasks, &config, &file_watcher);
    let started = CancellationToken::new();
    server::spawn_healthz(&tasks, &config, started.clone())?;
    systemd::notify_ready();

    let start = Box::pin(start_components(
        &tasks,
        config.clone(),
        machine,
        runtime.clone(),
        images,
        file_watcher,
        connection.clone(),
    ));
    let outcome = tokio::select! {
        Err(error) = start.inspect_ok(|()| started.cancel()) => Err(error),
        ended = tasks.supervise(Watchdog::from_environment()) => Err(ended.into()),
        contended = contention.wait() => contended.map(|()| Exit::Stop).context("cannot watch --lock-file"),
        stop = systemd::stop_requested() => stop.map(|()| Exit::Stop).context("cannot wait for signals"),
        changed = release::changed(&config, &connection) => changed.map(|()| Exit::StartAgain),
    };
    tokio::time::timeout(SHUTDOWN_TIMEOUT, runtime.drain_creations())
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
    images: ImageManager,
    file_watcher: FileWatcher,
    connection: ClientHandle,
) -> Result<()> {
    // This comes before the stats, which look up the daemon's cgroup once.
    ProcessPlacement::start(tasks, config.clone(), &machine).await;
    let dependencies = Dependencies {
        tasks: tasks.clone(),
        node_ips: addresses::watch(tasks, config.clone()).await,
        clock: Clock::new(Timestamp::now),
        cgroup_backend: Arc::new(Cgroupfs::new(&machine)),
        log_links_dir: CONTAINER_LOG_SYMLINK_DIR.into(),
        devices: DeviceManager::new(tasks.clone(), blocking(devices::read_checkpoint).await?),
        file_watcher: file_watcher.clone(),
        config,
        machine,
        connection,
        runtime,
        images,
    };
    let PodSubsystem {
        supervisor,
        pod_sources,
        context,
        node_object,
        node_conditions,
        kill_requests,
    } = pods::start(dependencies).await?;
    let root_dir = &context.config.root_dir;
    spawn_plugin_watcher(&context, &file_watcher);
    let node_name = context.config.node_name.clone();
    context.dra.spawn_slice_cleanup(tasks, node_name);
    devices::serve(
        &context.devices,
        &context.dra,
        root_dir,
        context.pod_store.clone(),
        context.allocator.clone(),
    )
    .await?;
    spawn_node_tasks(&context, &node_object, node_conditions.subscribe());
    spawn_log_rotation(&context);
    if context.config.offline_autonomy {
        tasks.spawn(
            "pod-addresses",
            publish_pod_addresses(context.pod_store.clone()),
        );
    } else {
        // A proxy that still has the setting must not go by old addresses.
        tokio::fs::remove_file(POD_ADDRESSES_FILE).await.ok();
    }
    let stats = spawn_server(&context, file_watcher).await?;
    let pods = context.pod_store.clone();
    server::serve_pods_api(tasks, &context.config, pods, pod_sources.clone())
        .await
        .context("cannot serve the Pods API")?;
    // The installer takes this socket as the sign that the start has succeeded, so nothing that can fail follows.
    spawn_explain_socket(&context).await;
    let oom_kills = watch_oom_kills(
        stats.clone(),
        context.pod_store.clone(),
        context.recorder.clone(),
    );
    tasks.spawn("oom-kills", oom_kills);
    let garbage_collector = spawn_garbage_collection(&context, stats.clone());
    spawn_shutdown_manager(&context, kill_requests.clone(), node_conditions.clone());
    spawn_eviction_manager(
        &context,
        stats,
        garbage_collector,
        kill_requests,
        node_conditions,
    );
    let checkpoints = checkpoints::write_on_change(
        root_dir.clone(),
        context.config.features,
        context.pod_store.clone(),
        pod_sources,
    );
    tasks.spawn("checkpoints", checkpoints);
    tasks.spawn(pod::SYNC_LOOP, supervisor);
    Ok(())
}

fn spawn_plugin_watcher(context: &pod::PodContext, file_watcher: &FileWatcher) {
    let handlers = vec![
        context.volumes.plugin_handler(),
        Box::new(context.devices.clone()),
        context.dra.plugin_handler(),
    ];
    plugins::spawn_watcher(
        &context.tasks,
        &context.config.root_dir,
        file_watcher,
        handlers,
    );
}

fn spawn_log_rotation(context: &pod::PodContext) {
    let pods = context.pod_store.clone();
    let running_containers = move || pods.running_containers();
    let rotation = runtime::logs::rotate_logs(
        context.config.clone(),
        context.runtime.clone(),
        running_containers,
    );
    context.tasks.spawn("log-rotation", rotation);
}

async fn spawn_explain_socket(context: &pod::PodContext) {
    let explainer = Explainer {
        pods: context.pod_store.clone(),
        recorder: context.recorder.clone(),
        volumes: context.volumes.clone(),
        allocator: context.allocator.clone(),
        devices: context.devices.clone(),
        dra: context.dra.clone(),
    };
    let handler = move |request| std::future::ready(explainer.answer(&request));
    let tasks = context.tasks.clone();
    blocking(move || component::console::serve(&tasks, SOCKET_PATH, handler)).await;
}

async fn spawn_server(
    context: &pod::PodContext,
    file_watcher: FileWatcher,
) -> Result<StatsProvider> {
    let stats = StatsProvider::new(
        &context.tasks,
        context.config.clone(),
        &context.machine,
        context.pod_store.clone(),
        context.runtime.clone(),
        context.volumes.clone(),
        context.cgroups.kubepods_path(),
    );
    let state = server::ServerState {
        tasks: context.tasks.clone(),
        config: context.config.clone(),
        pods: context.pod_store.clone(),
        runtime: context.runtime.clone(),
        stats: stats.clone(),
        file_watcher,
    };
    let connection = context.connection.clone();
    blocking(move || server::spawn(state, &connection)).await?;
    Ok(stats)
}

fn spawn_garbage_collection(context: &pod::PodContext, stats: StatsProvider) -> GarbageCollector {
    let garbage_collector = GarbageCollector {
        config: context.config.clone(),
        runtime: context.runtime.clone(),
        stats,
        pods: context.pod_store.clone(),
        recorder: context.recorder.clone(),
        image_records: Arc::default(),
        pull_records: context.images.pull_records(),
    };
    context
        .tasks
        .spawn("image-gc", garbage_collector.clone().run_image_gc());
    garbage_collector
}

fn spawn_shutdown_manager(
    context: &pod::PodContext,
    kill_requests: KillRequests,
    node_conditions: watch::Sender<NodeConditions>,
) {
    let shutdown = node::ShutdownManager {
        config: context.config.clone(),
        pods: context.pod_store.clone(),
        kill_requests,
        recorder: context.recorder.clone(),
        node_conditions,
    };
    shutdown.spawn(&context.tasks);
}

fn spawn_eviction_manager(
    context: &pod::PodContext,
    stats: StatsProvider,
    garbage_collector: GarbageCollector,
    kill_requests: KillRequests,
    node_conditions: watch::Sender<NodeConditions>,
) {
    let eviction_manager = EvictionManager {
        config: context.config.clone(),
        machine: context.machine.clone(),
        kubepods_cgroup: context.cgroups.kubepods_path(),
        stats,
        pods: context.pod_store.clone(),
        kill_requests,
        recorder: context.recorder.clone(),
        garbage_collector,
        node_conditions,
    };
    eviction_manager.spawn(&context.tasks);
}

/// Starts the tasks that maintain the Node's status, its lease and the iptables chains.
fn spawn_node_tasks(
    context: &pod::PodContext,
    object: &watch::Receiver<Option<Arc<Node>>>,
    node_conditions: watch::Receiver<NodeConditions>,
) {
    let pod::PodContext {
        tasks,
        config,
        machine,
        connection,
        ..
    } = context;
    let reporter = node::NodeStatusReporter {
        config: config.clone(),
        machine: machine.clone(),
        connection: connection.clone(),
        recorder: context.recorder.clone(),
        runtime: context.runtime.clone(),
        volumes: context.volumes.clone(),
        node_state: context.node_state.clone(),
        devices: context.devices.subscribe(),
        node_conditions,
        node: object.clone(),
        stalled_tasks: tasks.stalled(),
    };
    reporter.spawn(tasks);
    node::spawn_lease_renewal(
        tasks,
        connection.clone(),
        object.clone(),
        config.node_lease_duration_seconds,
    );
    if config.make_iptables_util_chains {
        tasks.spawn("iptables-chains", node::iptables::sync_chains());
    }
}
