//! The pod resources API, which tells monitoring agents and CNI plugins which container has each device,
//! CPU and block of memory.

use std::io;
use std::path::Path;
use std::sync::LazyLock;

use component::metrics::counter_by;
use k8s_openapi::api::core::v1::Pod;
use prometheus::IntCounterVec;
use tokio::sync::watch;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use self::v1::pod_resources_lister_server as v1_server;
use self::v1::{
    AllocatableResourcesRequest, AllocatableResourcesResponse, ContainerDevices, ContainerMemory,
    ContainerResources, GetPodResourcesRequest, GetPodResourcesResponse, ListPodResourcesRequest,
    ListPodResourcesResponse, NumaNode, PodResources, TopologyInfo,
};
use self::v1alpha1::pod_resources_lister_server as v1alpha1_server;
use super::manager::DeviceManager;
use super::state::{DeviceState, NO_NUMA_NODE};
use crate::allocation::{Allocator, MemoryBlock};
use crate::dra::{ClaimInfo, DraManager};
use crate::grpc;
use crate::ids::PodUid;
use crate::pod_store::PodStore;
use crate::spec::PodExt;

grpc::generated_module!(v1, "v1");
grpc::generated_module!(v1alpha1, "v1alpha1");

type Counter = LazyLock<IntCounterVec>;
static REQUESTS: Counter =
    LazyLock::new(|| counter("requests_total", "Calls of the pod resources API."));
static LISTS: Counter = LazyLock::new(|| counter("requests_list", "Calls of List."));
static GETS: Counter = LazyLock::new(|| counter("requests_get", "Calls of Get."));
static FAILED_GETS: Counter = LazyLock::new(|| counter("errors_get", "Calls of Get that failed."));
static GETS_OF_ALLOCATABLE: Counter = LazyLock::new(|| {
    counter(
        "requests_get_allocatable",
        "Calls of GetAllocatableResources.",
    )
});

fn counter(suffix: &str, help: &str) -> IntCounterVec {
    let name = format!("kubelet_pod_resources_endpoint_{suffix}");
    counter_by(&name, help, &["server_api_version"])
}

fn count_request(of_method: &Counter, version: &str) {
    REQUESTS.with_label_values(&[version]).inc();
    of_method.with_label_values(&[version]).inc();
}

pub(super) async fn serve(
    manager: &DeviceManager,
    dra: &DraManager,
    root_dir: &Path,
    pods: PodStore,
    allocator: Allocator,
) -> io::Result<()> {
    let lister = Lister {
        state: manager.subscribe(),
        dra: dra.clone(),
        pods,
        allocator,
    };
    let routes = Routes::new(v1_server::PodResourcesListerServer::new(lister.clone()))
        .add_service(v1alpha1_server::PodResourcesListerServer::new(lister));
    let socket = root_dir.join("pod-resources/kubelet.sock");
    grpc::serve(&manager.tasks, "pod-resources", socket, routes).await
}

#[derive(Clone)]
struct Lister {
    state: watch::Receiver<DeviceState>,
    dra: DraManager,
    pods: PodStore,
    allocator: Allocator,
}

impl Lister {
    fn list_all(&self, version: &str) -> Response<ListPodResourcesResponse> {
        count_request(&LISTS, version);
        let pod_resources = self
            .pods
            .all()
            .into_iter()
            .filter(|snapshot| !snapshot.pod.is_terminal())
            .map(|snapshot| {
                pod_resources(
                    &snapshot.pod,
                    &self.state.borrow(),
                    &self.allocator,
                    &self.dra,
                )
            })
            .collect();
        Response::new(ListPodResourcesResponse { pod_resources })
    }
}

#[tonic::async_trait]
impl v1_server::PodResourcesLister for Lister {
    async fn list(
        &self,
        _: Request<ListPodResourcesRequest>,
    ) -> Result<Response<ListPodResourcesResponse>, Status> {
        Ok(self.list_all("v1"))
    }

    async fn get(
        &self,
        request: Request<GetPodResourcesRequest>,
    ) -> Result<Response<GetPodResourcesResponse>, Status> {
        count_request(&GETS, "v1");
        let GetPodResourcesRequest {
            pod_name,
            pod_namespace,
        } = request.into_inner();
        let snapshot = self.pods.by_name(&pod_namespace, &pod_name);
        // A pod that has ended holds nothing, and `List` leaves it out too.
        let Some(snapshot) = snapshot.filter(|snapshot| !snapshot.pod.is_terminal()) else {
            FAILED_GETS.with_label_values(&["v1"]).inc();
            return Err(Status::not_found(format!(
                "pod {pod_name} in namespace {pod_namespace} not found"
            )));
        };
        let pod_resources = Some(pod_resources(
            &snapshot.pod,
            &self.state.borrow(),
            &self.allocator,
            &self.dra,
        ));
        Ok(Response::new(GetPodResourcesResponse { pod_resources }))
    }

    async fn get_allocatable_resources(
        &self,
        _: Request<AllocatableResourcesRequest>,
    ) -> Result<Response<AllocatableResourcesResponse>, Status> {
        count_request(&GETS_OF_ALLOCATABLE, "v1");
        let devices = allocatable_devices(&self.state.borrow());
        Ok(Response::new(AllocatableResourcesResponse {
            devices,
            cpu_ids: self
                .allocator
                .allocatable_cpus()
                .into_iter()
                .map(i64::from)
                .collect(),
            memory: container_memory(self.allocator.allocatable_memory()),
        }))
    }
}

#[tonic::async_trait]
impl v1alpha1_server::PodResourcesLister for Lister {
    async fn list(
        &self,
        _: Request<ListPodResourcesRequest>,
    ) -> Result<Response<ListPodResourcesResponse>, Status> {
        Ok(self.list_all("v1alpha1"))
    }
}

fn pod_resources(
    pod: &Pod,
    state: &DeviceState,
    allocator: &Allocator,
    dra: &DraManager,
) -> PodResources {
    let containers = pod.sidecar_and_regular_containers().map(|container| {
        let held = allocator.container(&pod.pod_uid(), &container.name);
        let claims = dra.container_claims(pod, container);
        ContainerResources {
            cpu_ids: held.cpus.into_iter().map(i64::from).collect(),
            memory: container_memory(held.memory),
            name: container.name.clone(),
            devices: allocated_devices(state, &pod.pod_uid(), &container.name),
            dynamic_resources: claims.into_iter().map(dynamic_resource).collect(),
        }
    });
    PodResources {
        name: pod.pod_name().to_owned(),
        namespace: pod.pod_namespace().to_owned(),
        containers: containers.collect(),
    }
}

fn container_memory(blocks: Vec<MemoryBlock>) -> Vec<ContainerMemory> {
    let convert = |block: MemoryBlock| {
        let nodes = block.nodes.nodes().map(|id| NumaNode { id: id.into() });
        ContainerMemory {
            memory_type: block.resource,
            size: block.size,
            topology: Some(TopologyInfo {
                nodes: nodes.collect(),
            }),
        }
    };
    blocks.into_iter().map(convert).collect()
}

fn dynamic_resource(claim: ClaimInfo) -> v1::DynamicResource {
    let mut claim_resources = Vec::new();
    for (driver, devices) in claim.devices {
        claim_resources.extend(devices.into_iter().map(|device| {
            let cdi_ids = device.cdi_device_ids.into_iter();
            v1::ClaimResource {
                cdi_devices: cdi_ids.map(|name| v1::CdiDevice { name }).collect(),
                driver_name: driver.clone(),
                pool_name: device.pool_name,
                device_name: device.device_name,
                share_id: device.share_id,
            }
        }));
    }
    v1::DynamicResource {
        claim_name: claim.key.name,
        claim_namespace: claim.key.namespace,
        claim_resources,
    }
}

fn allocated_devices(
    state: &DeviceState,
    pod_uid: &PodUid,
    container: &str,
) -> Vec<ContainerDevices> {
    let allocations = state
        .allocations
        .iter()
        .filter(|(key, _)| key.pod_uid == *pod_uid && key.container == container);
    let mut devices = Vec::new();
    for (key, allocation) in allocations {
        for (numa_node, ids) in &allocation.ids_by_numa_node {
            devices.extend(
                ids.iter()
                    .map(|id| single_device(&key.resource, id, *numa_node)),
            );
        }
    }
    devices
}

fn allocatable_devices(state: &DeviceState) -> Vec<ContainerDevices> {
    let mut devices = Vec::new();
    for resource in state.devices.keys() {
        for device in state.healthy(resource) {
            for numa_node in device.numa_nodes() {
                devices.push(single_device(resource, &device.id, numa_node));
            }
        }
    }
    devices
}

fn single_device(resource: &str, id: &str, numa_node: i64) -> ContainerDevices {
    let topology = (numa_node != NO_NUMA_NODE).then(|| TopologyInfo {
        nodes: vec![NumaNode { id: numa_node }],
    });
    ContainerDevices {
        resource_name: resource.to_owned(),
        device_ids: vec![id.to_owned()],
        topology,
    }
}
