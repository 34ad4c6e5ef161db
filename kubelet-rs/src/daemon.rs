//! Starts the parts and connects them. Nothing is decided here.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use component::Connection;
use component::service::{self, Watchdog};
use k8s_openapi::api::core::v1::Node;
use tokio::sync::watch;

use crate::admission::Admission;
use crate::config::Config;
use crate::devices::Devices;
use crate::events::Recorder;
use crate::explain::{CONSOLE, Explainer};
use crate::file_watch::FileWatcher;
use crate::machine::{Machine, Strain, addresses, host};
use crate::pod::{self, Supervisor};
use crate::registry::{Orders, Registry};
use crate::resources::cgroups::Cgroups;
use crate::resources::checkpoints;
use crate::resources::eviction::Evictor;
use crate::resources::garbage::Collector;
use crate::runtime::{self, Images, Runtime};
use crate::sources::objects::Objects;
use crate::sources::services::Services;
use crate::stats::Stats;
use crate::volumes::{self, Volumes};
use crate::{identity, node, server, sources};

/// How long a stop waits for containers that are just being started.
const SETTLING: Duration = Duration::from_secs(5);

/// Runs the kubelet until it is told to stop. Pods keep running then.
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
    let runtime = Runtime::new(
        &config.container_runtime_endpoint,
        &config.image_service_endpoint,
        config.runtime_request_timeout,
    );
    let images = Images::new(runtime.clone(), &config)?;
    let files = FileWatcher::start().context("cannot watch files")?;
    let connection = identity::connect(&config, &files)?;
    server::spawn_healthz(&config)?;
    service::notify_ready();

    let work = async {
        let mut watchdog = Watchdog::from_environment();
        let supervisor = tokio::select! {
            supervisor = Box::pin(assemble(config, machine, runtime.clone(), images, files, connection)) => supervisor?,
            () = async { loop { watchdog.feed().await } } => unreachable!("the loop never ends"),
        };
        supervisor.run(watchdog).await;
        Ok(())
    };
    let stop = async {
        service::stop_requested().await?;
        tokio::time::timeout(SETTLING, runtime.settle()).await.ok();
        Ok(())
    };
    tokio::select! {
        outcome = work => outcome,
        outcome = stop => outcome,
    }
}

/// Waits for the runtime, but never for the API server.
async fn assemble(
    config: Arc<Config>,
    machine: Arc<Machine>,
    runtime: Runtime,
    images: Images,
    files: FileWatcher,
    connection: Connection,
) -> Result<Supervisor> {
    let node_object = node::watch_object(connection.clone(), &config.node_name);
    let api_pods = sources::api::watch_pods(connection.clone(), &config.node_name);
    let services = Services::watch(connection.clone());
    let ips = addresses::find(&config).await?;
    let facts = node::watch_facts(config.clone(), runtime.clone(), ips, node_object.clone()).await;
    let driver = node::cgroup_driver(&runtime, config.cgroup_driver).await;
    let cgroups = Cgroups::create_tiers(config.clone(), machine.clone(), driver).await?;
    let (inventory, runtime_news) = runtime::watch(runtime.clone()).await;
    let static_pods = sources::static_pods::watch_pods(config.clone(), &files, inventory.clone());

    let recorder = Recorder::spawn(
        connection.clone(),
        &config.node_name,
        config.event_record_qps,
        config.event_burst,
    );
    let objects = Objects::new(connection.clone());
    let registry = Registry::default();
    let devices = Devices::start(&config.root_dir, registry.clone())?;
    let volumes = Volumes::new(volumes::Context {
        root_dir: config.root_dir.clone(),
        node_name: config.node_name.clone(),
        connection: connection.clone(),
        objects: objects.clone(),
        files: files.clone(),
        recorder: recorder.clone(),
        devices: devices.clone(),
        allocatable: machine.allocatable_quantities(),
    });
    let strain = watch::Sender::default();
    let admission = Admission::new(
        config.clone(),
        machine.clone(),
        strain.subscribe(),
        connection.is_standalone(),
    );
    let cores = usize::try_from(machine.capacity["cpu"] / 1000)?;
    let context = pod::Context {
        config,
        machine,
        facts,
        connection,
        objects,
        services,
        recorder,
        registry,
        runtime,
        images,
        volumes,
        cgroups,
        devices,
        sandbox_turns: pod::Turns::for_cores(cores),
    };

    spawn_node_duties(&context, &node_object, strain.subscribe());
    let stats = spawn_server(&context, files)?;
    let (orders, orders_given) = Orders::channel(context.registry.clone());
    spawn_protection(&context, stats, orders, strain);
    tokio::spawn(
        context
            .cgroups
            .clone()
            .follow_burstable_requests(admission.burstable_millicores()),
    );
    tokio::spawn(checkpoints::keep(
        context.config.root_dir.clone(),
        context.registry.clone(),
    ));
    let originals = watch::Sender::default();
    tokio::spawn(sources::mirror::keep(
        context.connection.clone(),
        originals.subscribe(),
        api_pods.clone(),
        node_object.clone(),
    ));
    let inputs = pod::Inputs {
        api_pods,
        static_pods,
        node: node_object,
        inventory,
        runtime_news,
        orders: orders_given,
    };
    Ok(Supervisor::new(
        Arc::new(context),
        inputs,
        admission,
        originals,
    ))
}

fn spawn_server(context: &pod::Context, watcher: FileWatcher) -> Result<Stats> {
    let (config, pods, runtime) = (
        context.config.clone(),
        context.registry.clone(),
        context.runtime.clone(),
    );
    let logging = pods.clone();
    tokio::spawn(runtime::logs::rotate_logs(
        config.clone(),
        runtime.clone(),
        move || logging.running_containers(),
    ));
    let explainer = Explainer {
        pods: pods.clone(),
        recorder: context.recorder.clone(),
        volumes: context.volumes.clone(),
    };
    component::console::serve(CONSOLE, move |question| {
        std::future::ready(explainer.answer(&question))
    });
    let stats = Stats::new(
        config.clone(),
        pods.clone(),
        runtime.clone(),
        context.volumes.clone(),
        context.cgroups.all_pods_path(),
    );
    server::spawn(
        server::Node {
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
    tokio::spawn(collector.clone().run());
    tokio::spawn(
        node::Shutdown {
            config: config.clone(),
            pods: pods.clone(),
            orders: orders.clone(),
            strain: strain.clone(),
        }
        .run(),
    );
    let (machine, all_pods_cgroup) = (context.machine.clone(), context.cgroups.all_pods_path());
    tokio::spawn(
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
        .run(),
    );
}

fn spawn_node_duties(
    context: &pod::Context,
    object: &watch::Receiver<Option<Arc<Node>>>,
    strain: watch::Receiver<Strain>,
) {
    let pod::Context {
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
    };
    tokio::spawn(reporter.run());
    tokio::spawn(node::keep_lease(
        connection.clone(),
        object.clone(),
        config.node_lease_duration_seconds,
    ));
    if config.make_iptables_util_chains {
        tokio::spawn(node::iptables::keep_chains());
    }
}
