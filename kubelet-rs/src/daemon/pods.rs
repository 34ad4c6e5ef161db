//! Connects the parts that run pods. They reach the world only through [`Edges`] and the configured folders.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use component::Connection;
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
use crate::sources::objects::Objects;
use crate::sources::services::Services;
use crate::volumes::{self, Volumes};
use crate::{node, sources};

pub(crate) struct Edges {
    pub(crate) config: Arc<Config>,
    pub(crate) machine: Arc<Machine>,
    pub(crate) node_ips: Vec<IpAddr>,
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
    pub(crate) supervisor: Supervisor,
    pub(super) context: Arc<pod::Context>,
    pub(super) node_object: watch::Receiver<Option<Arc<Node>>>,
    pub(super) strain: watch::Sender<Strain>,
    pub(crate) orders: Orders,
}

/// Waits for the runtime, but never for the API server.
pub(crate) async fn start(edges: Edges) -> Result<Pods> {
    let Edges {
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
    let node_object = node::watch_object(connection.clone(), &config.node_name);
    let api_pods = sources::api::watch_pods(connection.clone(), &config.node_name);
    let services = Services::watch(connection.clone());
    let facts = node::watch_facts(
        config.clone(),
        runtime.clone(),
        node_ips,
        node_object.clone(),
    )
    .await;
    let driver = node::cgroup_driver(&runtime, config.cgroup_driver).await;
    let cgroups =
        Cgroups::create_tiers(config.clone(), machine.clone(), driver, cgroup_tree).await?;
    let (inventory, runtime_news) = runtime::watch(runtime.clone()).await;
    let static_pods = sources::static_pods::watch_pods(config.clone(), &files, inventory.clone());

    let recorder = Recorder::spawn(
        connection.clone(),
        clock.clone(),
        &config.node_name,
        config.event_record_qps,
        config.event_burst,
    );
    let objects = Objects::new(connection.clone());
    let volumes = Volumes::new(volumes::Context {
        root_dir: config.root_dir.clone(),
        node_name: config.node_name.clone(),
        connection: connection.clone(),
        objects: objects.clone(),
        files,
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
    tokio::spawn(
        cgroups
            .clone()
            .follow_burstable_requests(admission.burstable_millicores()),
    );
    let originals = watch::Sender::default();
    tokio::spawn(sources::mirror::keep(
        connection.clone(),
        originals.subscribe(),
        api_pods.clone(),
        node_object.clone(),
    ));

    let cores = usize::try_from(machine.capacity["cpu"] / 1000)?;
    let context = Arc::new(pod::Context {
        config,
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
        sandbox_turns: pod::Turns::for_cores(cores),
    });
    let (orders, orders_given) = Orders::channel(context.registry.clone());
    let inputs = pod::Inputs {
        api_pods,
        static_pods,
        node: node_object.clone(),
        inventory,
        runtime_news,
        orders: orders_given,
    };
    let supervisor = Supervisor::new(context.clone(), inputs, admission, originals);
    Ok(Pods {
        supervisor,
        context,
        node_object,
        strain,
        orders,
    })
}
