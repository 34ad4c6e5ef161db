//! The pod resources API, from which exporters learn who holds each device.

use std::io;
use std::path::Path;

use k8s_openapi::api::core::v1::Pod;
use tonic::Status;

use super::Devices;
use super::ledger::{ANYWHERE, Ledger};
use super::protocol::{
    Allocatable, ContainerResources, DeviceGroup, NumaNode, PodList, PodName, PodResources,
    Topology,
};
use crate::grpc;
use crate::registry::Registry;
use crate::spec::PodExt;

impl Devices {
    pub(super) fn serve_pod_resources(&self, root_dir: &Path, pods: Registry) -> io::Result<()> {
        let ledger = self.ledger.clone();
        grpc::serve(
            &self.tasks,
            "pod-resources",
            &root_dir.join("pod-resources/kubelet.sock"),
            move |call| {
                let (ledger, pods) = (ledger.clone(), pods.clone());
                async move {
                    let list = |(): ()| {
                        let active = pods
                            .all()
                            .into_iter()
                            .filter(|snapshot| !snapshot.pod.has_finished());
                        Ok(PodList {
                            pods: active
                                .map(|snapshot| held_by(&snapshot.pod, &ledger.borrow()))
                                .collect(),
                        })
                    };
                    // On the wire, a list of one is the answer's single field.
                    let get = |PodName { name, namespace }| match pods.by_name(&namespace, &name) {
                        Some(snapshot) => Ok(PodList {
                            pods: vec![held_by(&snapshot.pod, &ledger.borrow())],
                        }),
                        None => Err(Status::not_found(format!(
                            "pod {name} in namespace {namespace} not found"
                        ))),
                    };
                    match call.method() {
                        // The older version has the same fields, as far as it goes.
                        "/v1.PodResourcesLister/List" | "/v1alpha1.PodResourcesLister/List" => {
                            call.answer(list).await
                        }
                        "/v1.PodResourcesLister/Get" => call.answer(get).await,
                        "/v1.PodResourcesLister/GetAllocatableResources" => {
                            call.answer(|(): ()| Ok(allocatable(&ledger.borrow())))
                                .await
                        }
                        _ => call.unknown(),
                    }
                }
            },
        )
    }
}

fn held_by(pod: &Pod, ledger: &Ledger) -> PodResources {
    let containers = pod.lasting_containers().map(|container| {
        let own = ledger.holdings.iter().filter(|(holder, _)| {
            holder.pod_uid == pod.pod_uid() && holder.container == container.name
        });
        let groups = own.flat_map(|(holder, holding)| {
            holding
                .by_numa_node
                .iter()
                .flat_map(|(node, ids)| ids.iter().map(|id| group(&holder.resource, id, *node)))
        });
        ContainerResources {
            name: container.name.clone(),
            devices: groups.collect(),
        }
    });
    PodResources {
        name: pod.pod_name().to_owned(),
        namespace: pod.pod_namespace().to_owned(),
        containers: containers.collect(),
    }
}

fn allocatable(ledger: &Ledger) -> Allocatable {
    let groups = ledger.devices.keys().flat_map(|resource| {
        ledger.healthy(resource).flat_map(|device| {
            device
                .numa_nodes()
                .into_iter()
                .map(|node| group(resource, &device.id, node))
        })
    });
    Allocatable {
        devices: groups.collect(),
    }
}

fn group(resource: &str, id: &str, numa_node: i64) -> DeviceGroup {
    let topology = (numa_node != ANYWHERE).then(|| Topology {
        nodes: vec![NumaNode { id: numa_node }],
    });
    DeviceGroup {
        resource: resource.to_owned(),
        ids: vec![id.to_owned()],
        topology,
    }
}
