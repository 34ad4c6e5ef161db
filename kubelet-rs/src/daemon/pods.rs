//! Wires up the parts that run pods. They reach the outside world only through [`Edges`] and the configured
//! directories, so the simulation can replace all of it.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use component::tasks::STALL_LIMIT;
use component::{Connection, Tasks};
use futures::FutureExt;
use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::Node;
use tokio::sync::watch;

use crate::admission::Admission;
use crate::clock::Clock;
use crate::config::Config;
use crate::devices::Devices;
use crate::events::Recorder;
use crate::file_watch::FileWatcher;
use crate::machine::{Machine, Strain};
use crate::pod::{self, Supervisor};
use crate::registry::{Orders, Registry};
use crate::resources::cgroups::{Cgroups, Tree};
use crate::runtime::{self, Images, Runtime};
use crate::sources::PodSet;
use crate::sources::objects::Objects;
use crate::sources::services::Services;
use crate::volumes::{self, Volumes};
use crate::{node, sources};

const MILLICORES_PER_CORE: i64 = 1000;

/// Everything outside the process that the pods' tasks depend on.
pub(crate) struct Edges {
    pub(crate) tasks: Tasks,
    pub(crate) config: Arc<Config>,
    pub(crate) machine: Arc<Machine>,
    pub(crate) node_ips: watch::Receiver<Vec<IpAddr>>,
    pub(crate) clock: Clock,
    pub(crate) connection: Connection,
    pub(crate) runtime: Runtime,
    pub(crate) images: Images,
    pub(crate) cgroup_tree: Arc<dyn Tree>,
    pub(crate) devices: Devices,
    pub(crate) files: FileWatcher,
    pub(crate) log_links_dir: PathBuf,
}

/// The supervisor, which does not run yet, and what the rest of the daemon shares with it.
pub(crate) struct Pods {
    /// To be spawned as [`pod::SYNC_LOOP`].
    pub(crate) supervisor: BoxFuture<'static, ()>,
    /// The API server's pods and the static pods.
    pub(super) sources: [watch::Receiver<PodSet>; 2],
    pub(crate) context: Arc<pod::Context>,
    pub(super) node_object: watch::Receiver<Option<Arc<Node>>>,
    pub(super) strain: watch::Sender<Strain>,
    pub(crate) orders: Orders,
}

/// Waits for the runtime, but never for the API server.
pub(crate) async fn start(edges: Edges) -> Result<Pods> {
    let Edges {
        tasks,
        config,
        machine,
        node_ips,
        clock,
        connection,
        runtime,
        images,
        cgroup_tree,
        devices,
        files,
        log_links_dir,
    } = edges;
    let node_object = node::watch_object(&tasks, connection.clone(), &config.node_name);
    let api_pods = sources::api::watch_pods(&tasks, connection.clone(), &config.node_name);
    let services = Services::watch(&tasks, connection.clone());
    let first_ips = node_ips.borrow().clone();
    let first_facts = node::first_facts(&config, &runtime, first_ips).await;
    let driver = node::cgroup_driver(&runtime, config.cgroup_driver).await;
    let cgroups =
        Cgroups::create_tiers(config.clone(), machine.clone(), driver, cgroup_tree).await?;
    let runtime::Watch {
        news: runtime_events,
        mut first_inventory,
        problem: listing_problem,
    } = runtime::watch(&tasks, runtime.clone()).await;
    let facts_watcher = node::FactsWatcher {
        config: config.clone(),
        runtime: runtime.clone(),
        node: node_object.clone(),
        own_ips: node_ips,
        listing_problem,
    };
    let facts = facts_watcher.spawn(&tasks, first_facts);

    let recorder = Recorder::spawn(
        &tasks,
        connection.clone(),
        clock.clone(),
        &config.node_name,
        config.event_record_qps,
        config.event_burst,
    );
    let objects = Objects::new(tasks.clone(), connection.clone());
    let volumes = Volumes::new(volumes::Context {
        tasks: tasks.clone(),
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
    tasks.spawn(
        "qos-cgroups",
        cgroups
            .clone()
            .follow_burstable_requests(admission.burstable_millicores()),
    );
    let mirrored_pods = watch::Sender::default();
    tasks.spawn(
        "mirror-pods",
        sources::mirror::keep(
            connection.clone(),
            mirrored_pods.subscribe(),
            api_pods.clone(),
            node_object.clone(),
        ),
    );

    let cores = usize::try_from(machine.capacity["cpu"] / MILLICORES_PER_CORE)?;
    let context = Arc::new(pod::Context {
        tasks: tasks.clone(),
        config: config.clone(),
        machine,
        clock,
        log_links_dir,
        facts,
        connection,
        objects,
        services,
        recorder,
        registry: Registry::default(),
        runtime,
        images,
        volumes,
        cgroups,
        devices,
        sandbox_limiter: pod::SandboxLimiter::for_cores(cores),
    });
    let (orders, kill_requests) = Orders::channel(context.registry.clone());
    let (static_pods_sender, static_pods) = watch::channel(PodSet::default());
    let sources = [api_pods.clone(), static_pods.clone()];
    let supervisor_context = context.clone();
    let node = node_object.clone();
    let heartbeat = tasks.heartbeat(pod::SYNC_LOOP, STALL_LIMIT);
    // The supervisor cannot tell running pods from new ones until the runtime has been listed.
    let supervisor = async move {
        let listed = async {
            let listed = first_inventory.wait_for(Option::is_some).await;
            listed.ok()?.as_deref().cloned()
        };
        let first_listing = async {
            tokio::select! {
                biased;
                inventory = listed => inventory,
                never = pod::report_waiting_for_runtime(&supervisor_context, api_pods.clone()) => match never {},
            }
        };
        let Some(inventory) = heartbeat.wait(first_listing).await else {
            return;
        };
        // Frees the channel's copy of the inventory.
        drop(first_inventory);
        sources::static_pods::watch_pods(
            &tasks,
            config,
            &files,
            inventory.clone(),
            static_pods_sender,
        )
        .await;
        let inputs = pod::SupervisorInputs {
            api_pods,
            static_pods,
            node,
            inventory,
            runtime_events,
            kill_requests,
        };
        let supervisor = Supervisor::new(supervisor_context, inputs, admission, mirrored_pods);
        supervisor.run(heartbeat).await;
    };
    Ok(Pods {
        supervisor: supervisor.boxed(),
        sources,
        context,
        node_object,
        strain,
        orders,
    })
}
