//! The same pods through bare CRI calls, which no kubelet can beat.

use std::time::Instant;

use anyhow::Result;
use blackbox::{BUSYBOX, IDLE, Node, api};
use futures::future::try_join_all;
use k8s_cri::v1::runtime_service_client::RuntimeServiceClient;
use k8s_cri::v1::*;
use tonic::transport::Channel;

type Runtime = RuntimeServiceClient<Channel>;

pub(crate) fn start_and_stop(node: &Node, rounds: u32) -> (Vec<f64>, Vec<f64>) {
    let runtime = take_over(node);
    (0..rounds).map(|number| api::block_on(round(runtime.clone(), number)).expect("the runtime to work")).unzip()
}

pub(crate) fn start_at_once(node: &Node, count: u32) -> f64 {
    let (runtime, begun) = (take_over(node), Instant::now());
    api::block_on(try_join_all((0..count).map(|number| start(runtime.clone(), number)))).expect("the runtime to work");
    begun.elapsed().as_secs_f64()
}

fn take_over(node: &Node) -> Runtime {
    node.sh("systemctl stop kubelet");
    let socket = format!("unix://{}", node.path("/run/containerd/containerd.sock"));
    api::block_on(Runtime::connect(socket)).expect("the runtime to listen")
}

async fn round(mut runtime: Runtime, number: u32) -> Result<(f64, f64)> {
    let begun = Instant::now();
    let (pod_sandbox_id, container_id) = start(runtime.clone(), number).await?;
    let started = begun.elapsed();

    tokio::time::sleep(started).await;
    let begun = Instant::now();
    runtime.stop_container(StopContainerRequest { container_id, timeout: 30 }).await?;
    runtime.stop_pod_sandbox(StopPodSandboxRequest { pod_sandbox_id: pod_sandbox_id.clone() }).await?;
    let stopped = begun.elapsed();
    runtime.remove_pod_sandbox(RemovePodSandboxRequest { pod_sandbox_id }).await?;
    Ok((started.as_secs_f64(), stopped.as_secs_f64()))
}

/// Returns the IDs of the sandbox and of the container.
async fn start(mut runtime: Runtime, number: u32) -> Result<(String, String)> {
    let name = || format!("floor-{number}");
    let sandbox = Some(PodSandboxConfig {
        metadata: Some(PodSandboxMetadata { name: name(), uid: name(), namespace: name(), attempt: 0 }),
        linux: Some(LinuxPodSandboxConfig { cgroup_parent: "/kubelet.slice".into(), ..Default::default() }),
        ..Default::default()
    });
    let config = Some(ContainerConfig {
        metadata: Some(ContainerMetadata { name: name(), attempt: 0 }),
        image: Some(ImageSpec { image: BUSYBOX.into(), ..Default::default() }),
        command: ["sh", "-c", IDLE].map(Into::into).into(),
        ..Default::default()
    });
    let request = RunPodSandboxRequest { config: sandbox.clone(), ..Default::default() };
    let pod_sandbox_id = runtime.run_pod_sandbox(request).await?.into_inner().pod_sandbox_id;
    let request = CreateContainerRequest { pod_sandbox_id: pod_sandbox_id.clone(), config, sandbox_config: sandbox };
    let container_id = runtime.create_container(request).await?.into_inner().container_id;
    runtime.start_container(StartContainerRequest { container_id: container_id.clone() }).await?;
    Ok((pod_sandbox_id, container_id))
}
