//! A CRI client for a node's runtime.

use std::collections::{BTreeMap, HashMap};

use blackbox::{Node, Value, api};
use k8s_cri::v1::runtime_service_client::RuntimeServiceClient;
use k8s_cri::v1::*;
use tonic::transport::Channel;

pub(crate) struct Runtime(RuntimeServiceClient<Channel>);

/// A container or a sandbox.
pub(crate) struct Instance {
    pub(crate) id: String,
    pub(crate) is_running: bool,
    /// Its first process, in the node's PID namespace.
    pub(crate) pid: u64,
    /// The CRI configuration that the kubelet sent.
    pub(crate) config: Value,
}

impl Instance {
    fn new(id: String, is_running: bool, details: &HashMap<String, String>) -> Option<Self> {
        let mut info: Value = serde_json::from_str(details.get("info")?).ok()?;
        Some(Self {
            id,
            is_running,
            pid: info["pid"].as_u64().unwrap_or_default(),
            config: info["config"].take(),
        })
    }
}

fn of_pod(uid: &str) -> HashMap<String, String> {
    [("io.kubernetes.pod.uid".into(), uid.into())].into()
}

impl Runtime {
    pub(crate) fn of(node: &Node) -> Self {
        let socket = format!(
            "unix://{}",
            node.path_on_host("/run/containerd/containerd.sock")
        );
        Self(api::block_on(RuntimeServiceClient::connect(socket)).expect("the runtime to listen"))
    }

    /// The pod's latest sandbox.
    pub(crate) fn sandbox(&self, uid: &str) -> Option<Instance> {
        let mut client = self.0.clone();
        let filter = Some(PodSandboxFilter {
            label_selector: of_pod(uid),
            ..Default::default()
        });
        let list = api::block_on(client.list_pod_sandbox(ListPodSandboxRequest { filter }))
            .expect("a list");
        let latest = list
            .into_inner()
            .items
            .into_iter()
            .max_by_key(|sandbox| sandbox.created_at)?;
        let request = PodSandboxStatusRequest {
            pod_sandbox_id: latest.id.clone(),
            verbose: true,
        };
        // It may have been removed meanwhile.
        let status = api::block_on(client.pod_sandbox_status(request)).ok()?;
        let is_running = latest.state() == PodSandboxState::SandboxReady;
        Instance::new(latest.id, is_running, &status.get_ref().info)
    }

    /// The latest run of each of the pod's containers, by name.
    pub(crate) fn containers(&self, uid: &str) -> BTreeMap<String, Instance> {
        let mut client = self.0.clone();
        let filter = Some(ContainerFilter {
            label_selector: of_pod(uid),
            ..Default::default()
        });
        let list = api::block_on(client.list_containers(ListContainersRequest { filter }))
            .expect("a list");
        let mut runs = list.into_inner().containers;
        runs.sort_by_key(|run| run.created_at);
        let latest: BTreeMap<_, _> = runs
            .into_iter()
            .filter_map(|run| Some((run.metadata.clone()?.name, run)))
            .collect();
        let inspect = |(name, run): (String, Container)| {
            let request = ContainerStatusRequest {
                container_id: run.id.clone(),
                verbose: true,
            };
            let status = api::block_on(client.container_status(request)).ok()?;
            let is_running = run.state() == ContainerState::ContainerRunning;
            Some((
                name,
                Instance::new(run.id, is_running, &status.get_ref().info)?,
            ))
        };
        latest.into_iter().filter_map(inspect).collect()
    }

    /// As `crictl stopp`.
    pub(crate) fn stop_sandbox(&self, id: &str) {
        let request = StopPodSandboxRequest {
            pod_sandbox_id: id.into(),
        };
        // Retry, since the kubelet may make the same call at once, and containerd can then fail one of the two.
        blackbox::eventually("the sandbox to stop", || {
            api::block_on(self.0.clone().stop_pod_sandbox(request.clone())).is_ok()
        });
    }
}
