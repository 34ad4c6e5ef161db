//! Wires up the parts that run pods. They reach the outside world only through [`Dependencies`] and the configured
//! directories, so the simulation can replace all of it.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use component::tasks::STALL_TIMEOUT;
use component::{ClientHandle, Tasks, blocking};
use futures::FutureExt;
use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::Node;
use tokio::sync::watch;

use crate::admission::Admission;
use crate::allocation::{self, Allocator, Policy};
use crate::clock::Clock;
use crate::config::Config;
use crate::devices::DeviceManager;
use crate::dra::{self, DraManager};
use crate::events::EventRecorder;
use crate::file_watch::FileWatcher;
use crate::machine::{Machine, NodeConditions};
use crate::pod::{self, Supervisor};
use crate::pod_store::{KillRequests, PodStore};
use crate::resources::cgroups::{CgroupBackend, CgroupManager};
use crate::resources::kernel_log::KernelLog;
use crate::runtime::{self, ImageManager, Runtime};
use crate::sources::PodSet;
use crate::sources::objects::ObjectCache;
use crate::sources::offline::{self, OfflineStore};
use crate::sources::services::ServiceCache;
use crate::volumes::{self, VolumeManager};
use crate::{node, sources};

const MILLICORES_PER_CORE: i64 = 1000;

/// Everything outside the process that the pods' tasks depend on.
pub(crate) struct Dependencies {
    pub(crate) tasks: Tasks,
    pub(crate) config: Arc<Config>,
    pub(crate) machine: Arc<Machine>,
    pub(crate) node_ips: watch::Receiver<Vec<IpAddr>>,
    pub(crate) clock: Clock,
    pub(crate) connection: ClientHandle,
    pub(crate) runtime: Runtime,
    pub(crate) images: ImageManager,
    pub(crate) cgroup_backend: Arc<dyn CgroupBackend>,
    pub(crate) devices: DeviceManager,
    pub(crate) file_watcher: FileWatcher,
    pub(crate) log_links_dir: PathBuf,
}

/// The supervisor, which does not run yet, and what the rest of the daemon shares with it.
pub(crate) struct PodSubsystem {
    /// To be spawned as [`pod::SYNC_LOOP`].
    pub(crate) supervisor: BoxFuture<'static, ()>,
    /// The API server's pods and the static pods.
    pub(super) pod_sources: [watch::Receiver<PodSet>; 2],
    pub(crate) context: Arc<pod::PodContext>,
    pub(super) node_object: watch::Receiver<Option<Arc<Node>>>,
    pub(super) node_conditions: watch::Sender<NodeConditions>,
    pub(crate) kill_requests: KillRequests,
}

/// Waits for the runtime, but never for the API server.
pub(crate) async fn start(dependencies: Dependencies) -> Result<PodSubsystem> {
    let Dependencies {
        tasks,
        config,
        machine,
        node_ips,
        clock,
        connection,
        runtime,
        images,
        cgroup_backend,
        devices,
        file_watcher,
        log_links_dir,
    } = dependencies;
    let root_dir = config.root_dir.clone();
    let claims = blocking(move || dra::read_checkpoint(&root_dir)).await?;
    let dra = DraManager::new(tasks.clone(), &config, connection.clone(), claims);
    let node_object = node::watch_node(&tasks, connection.clone(), &config.node_name);
    let offline = blocking({
        let config = config.clone();
        move || OfflineStore::open(&config)
    })
    .await;
    let api_pods = sources::api::watch_pods(
        &tasks,
        connection.clone(),
        &config.node_name,
        offline.clone(),
    );
    let services = ServiceCache::watch(&tasks, connection.clone(), offline.clone());
    if config.offline_autonomy {
        let services = services.clone();
        let keep = offline::keep_on_disk(
            offline.clone(),
            offline::directory(&config.root_dir),
            api_pods.clone(),
            move |pods| services.remember_for(pods),
        );
        tasks.spawn("offline-store", keep);
    }
    if let Some(records) = images.pull_records() {
        tasks.spawn("pull-intents", records.settle_abandoned_pulls());
    }
    let first_ips = node_ips.borrow().clone();
    let initial_node_state = node::initial_node_state(&config, &runtime, first_ips).await;
    let driver = node::cgroup_driver(&runtime, config.cgroup_driver).await;
    let cgroups =
        CgroupManager::create_qos_cgroups(config.clone(), machine.clone(), driver, cgroup_backend)
            .await?;
    let runtime::Pleg {
        events: runtime_events,
        mut first_relist,
        health_error: relist_error,
    } = runtime::start_pleg(&tasks, runtime.clone()).await;
    let state_watcher = node::NodeStateWatcher {
        config: config.clone(),
        runtime: runtime.clone(),
        node: node_object.clone(),
        host_ips: node_ips,
        relist_error,
    };
    let node_state = state_watcher.spawn(&tasks, initial_node_state);

    let recorder = EventRecorder::spawn(
        &tasks,
        connection.clone(),
        clock.clone(),
        &config,
        node_object.clone(),
    );
    let objects = ObjectCache::new(tasks.clone(), connection.clone(), offline.clone());
    let pod_store = PodStore::default();
    let (kill_requests, kill_request_receiver) = KillRequests::channel(pod_store.clone());
    let volumes = VolumeManager::new(volumes::Context {
        tasks: tasks.clone(),
        root_dir: config.root_dir.clone(),
        mounter_path: config.mounter_path.clone(),
        node_name: config.node_name.clone(),
        connection: connection.clone(),
        objects: objects.clone(),
        offline: offline.clone(),
        recorder: recorder.clone(),
        allocatable: machine.allocatable_quantities(),
        features: config.features,
        enable_controller_attach_detach: config.enable_controller_attach_detach,
        kill_requests: kill_requests.clone(),
    })
    .await;
    let allocator = start_allocator(&tasks, &config, &machine, &runtime, &pod_store).await?;
    let node_conditions = watch::Sender::default();
    let admission = Admission::new(
        config.clone(),
        machine.clone(),
        node_conditions.subscribe(),
        connection.is_standalone(),
        allocator.clone(),
        devices.clone(),
    );
    tasks.spawn(
        "qos-cgroups",
        cgroups.clone().sync_qos_cgroups(admission.qos_requests()),
    );
    let mirrored_pods = watch::Sender::default();
    tasks.spawn(
        "mirror-pods",
        sources::mirror::sync_mirror_pods(
            connection.clone(),
            mirrored_pods.subscribe(),
            api_pods.clone(),
            node_object.clone(),
        ),
    );

    let cores = usize::try_from(machine.capacity["cpu"] / MILLICORES_PER_CORE)?;
    let context = Arc::new(pod::PodContext {
        tasks: tasks.clone(),
        config: config.clone(),
        machine,
        clock,
        log_links_dir,
        node_state,
        connection,
        objects,
        offline,
        services,
        recorder,
        pod_store,
        runtime,
        images,
        volumes,
        cgroups,
        kernel_log: KernelLog::open(),
        devices,
        allocator,
        dra,
        sandbox_limiter: pod::SandboxLimiter::for_cores(cores),
    });
    let (static_pods_sender, static_pods) = watch::channel(PodSet::default());
    let pod_sources = [api_pods.clone(), static_pods.clone()];
    let supervisor_context = context.clone();
    let node = node_object.clone();
    let heartbeat = tasks.heartbeat(pod::SYNC_LOOP, STALL_TIMEOUT);
    // The supervisor cannot tell running pods from new ones until the runtime has been listed.
    let supervisor = async move {
        let listed = async {
            let listed = first_relist.wait_for(Option::is_some).await;
            listed.ok()?.as_deref().cloned()
        };
        let first_listing = async {
            tokio::select! {
                biased;
                runtime_pods = listed => runtime_pods,
                never = pod::report_waiting_for_runtime(&supervisor_context, api_pods.clone()) => match never {},
            }
        };
        let Some(runtime_pods) = heartbeat.wait(first_listing).await else {
            return;
        };
        // Frees the channel's copy of the list.
        drop(first_relist);
        sources::static_pods::watch_pods(
            &tasks,
            config,
            &file_watcher,
            runtime_pods.clone(),
            static_pods_sender,
        )
        .await;
        let inputs = pod::SupervisorInputs {
            api_pods,
            static_pods,
            node,
            runtime_pods,
            runtime_events,
            kill_requests: kill_request_receiver,
        };
        let supervisor = Supervisor::new(supervisor_context, inputs, admission, mirrored_pods);
        supervisor.run(heartbeat).await;
    };
    Ok(PodSubsystem {
        supervisor: supervisor.boxed(),
        pod_sources,
        context,
        node_object,
        node_conditions,
        kill_requests,
    })
}

async fn start_allocator(
    tasks: &Tasks,
    config: &Arc<Config>,
    machine: &Arc<Machine>,
    runtime: &Runtime,
    pods: &PodStore,
) -> Result<Allocator> {
    let load = {
        let config = config.clone();
        let machine = machine.clone();
        move || Policy::load(&config, &machine)
    };
    let allocator = Allocator::new(blocking(load).await?, config.root_dir.clone());
    allocator.restore(runtime).await;
    if allocator.pins() {
        let retry_delay = config.cpu_manager_reconcile_period;
        let sync = allocation::sync_cpusets(
            allocator.clone(),
            pods.clone(),
            runtime.clone(),
            retry_delay,
        );
        tasks.spawn("cpusets", sync);
    }
    Ok(allocator)
}
