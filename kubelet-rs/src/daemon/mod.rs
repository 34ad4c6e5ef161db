//! Starts the parts and connects them. Nothing is decided here.

pub(crate) mod pods;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use component::service::{self, Watchdog};
use component::{Connection, Tasks};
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

/// How long a stop waits for containers that are just being started.
const SETTLING: Duration = Duration::from_secs(5);

/// Runs the kubelet until it is told to stop, or one of its tasks ends. Pods keep running then.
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
    let threads = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()?;
    let outcome = threads.block_on(serve(config, machine));
    // A mount that hangs must not hold up the exit.
    threads.shutdown_background();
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

    let start = Box::pin(assemble(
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
    tokio::time::timeout(SETTLING, runtime.settle()).await.ok();
    outcome
}

/// Waits for the runtime, but never for the API server.
async fn assemble(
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
        devices: Devices::new(tasks.clone(), devices::load()?),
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
    context.devices.serve(root_dir, context.registry.clone())?;
    spawn_node_duties(&context, &node_object, strain.subscribe());
    let stats = spawn_server(&context, files)?;
    spawn_protection(&context, stats, orders, strain);
    let checkpoints = checkpoints::keep(root_dir.clone(), context.registry.clone(), sources);
    tasks.spawn("checkpoints", checkpoints);
    tasks.spawn(pod::SYNC_LOOP, supervisor);
    Ok(())
}

fn spawn_server(context: &pod::Context, watcher: FileWatcher) -> Result<Stats> {
    let (config, pods, runtime) = (
        context.config.clone(),
        context.registry.clone(),
        context.runtime.clone(),
    );
    let (tasks, logging) = (&context.tasks, pods.clone());
    tasks.spawn(
        "log-rotation",
        runtime::logs::rotate_logs(config.clone(), runtime.clone(), move || {
            logging.running_containers()
        }),
    );
    let explainer = Explainer {
        pods: pods.clone(),
        recorder: context.recorder.clone(),
        volumes: context.volumes.clone(),
    };
    component::console::serve(tasks, CONSOLE, move |question| {
        std::future::ready(explainer.answer(&question))
    });
    let stats = Stats::new(
        tasks,
        config.clone(),
        pods.clone(),
        runtime.clone(),
        context.volumes.clone(),
        context.cgroups.all_pods_path(),
    );
    server::spawn(
        server::Node {
            tasks: tasks.clone(),
            config,
            pods,
            runtime,
            stats: stats.clone(),
            watcher,
        },
        &context.connection,
    )?;
    Ok(stats)
}

fn spawn_protection(
    context: &pod::Context,
    stats: Stats,
    orders: Orders,
    strain: watch::Sender<Strain>,
) {
    let (config, pods, recorder) = (
        context.config.clone(),
        context.registry.clone(),
        context.recorder.clone(),
    );
    let collector = Collector {
        config: config.clone(),
        runtime: context.runtime.clone(),
        stats: stats.clone(),
        pods: pods.clone(),
        recorder: recorder.clone(),
        history: Arc::default(),
    };
    context.tasks.spawn("image-gc", collector.clone().run());
    node::Shutdown {
        config: config.clone(),
        pods: pods.clone(),
        orders: orders.clone(),
        recorder: recorder.clone(),
        strain: strain.clone(),
    }
    .spawn(&context.tasks);
    let (machine, all_pods_cgroup) = (context.machine.clone(), context.cgroups.all_pods_path());
    Evictor {
        config,
        machine,
        all_pods_cgroup,
        stats,
        pods,
        orders,
        recorder,
        collector,
        strain,
    }
    .spawn(&context.tasks);
}

fn spawn_node_duties(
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
