//! Starts the same pods through bare CRI calls. That is the lower bound for any kubelet, which the results call
//! `floor`.

use std::time::{Duration, Instant};

use anyhow::Result;
use blackbox::{BUSYBOX_IMAGE, IDLE_SCRIPT, Node, api};
use futures::future::try_join_all;
use k8s_cri::v1::runtime_service_client::RuntimeServiceClient;
use k8s_cri::v1::*;
use tonic::transport::Channel;

type Runtime = RuntimeServiceClient<Channel>;

struct Sandbox {
    id: String,
    config: PodSandboxConfig,
}

pub(crate) fn start_and_stop(
    node: &Node,
    init_containers: u32,
    rounds: u32,
) -> (Vec<f64>, Vec<f64>) {
    let runtime = stop_kubelet_and_connect(node);
    let round = |number| {
        api::block_on(round(runtime.clone(), number, init_containers)).expect("the runtime to work")
    };
    (0..rounds).map(round).unzip()
}

pub(crate) fn start_at_once(node: &Node, count: u32) -> f64 {
    let runtime = stop_kubelet_and_connect(node);
    let begun = Instant::now();
    api::block_on(try_join_all(
        (0..count).map(|number| start(runtime.clone(), number, 0)),
    ))
    .expect("the runtime to work");
    begun.elapsed().as_secs_f64()
}

fn stop_kubelet_and_connect(node: &Node) -> Runtime {
    node.sh("systemctl stop kubelet");
    let socket = format!(
        "unix://{}",
        node.path_on_host("/run/containerd/containerd.sock")
    );
    api::block_on(Runtime::connect(socket)).expect("the runtime to listen")
}

async fn round(mut runtime: Runtime, number: u32, init_containers: u32) -> Result<(f64, f64)> {
    let begun = Instant::now();
    let (pod_sandbox_id, container_id) = start(runtime.clone(), number, init_containers).await?;
    let started = begun.elapsed();

    tokio::time::sleep(started).await;
    let begun = Instant::now();
    runtime
        .stop_container(StopContainerRequest {
            container_id,
            timeout: 30,
        })
        .await?;
    runtime
        .stop_pod_sandbox(StopPodSandboxRequest {
            pod_sandbox_id: pod_sandbox_id.clone(),
        })
        .await?;
    let stopped = begun.elapsed();
    runtime
        .remove_pod_sandbox(RemovePodSandboxRequest { pod_sandbox_id })
        .await?;
    Ok((started.as_secs_f64(), stopped.as_secs_f64()))
}

/// Returns the IDs of the sandbox and of the last container.
async fn start(
    mut runtime: Runtime,
    number: u32,
    init_containers: u32,
) -> Result<(String, String)> {
    let name = || format!("floor-{init_containers}-{number}");
    let config = PodSandboxConfig {
        metadata: Some(PodSandboxMetadata {
            name: name(),
            uid: name(),
            namespace: name(),
            attempt: 0,
        }),
        linux: Some(LinuxPodSandboxConfig {
            cgroup_parent: "/kubelet.slice".into(),
            ..Default::default()
        }),
        ..Default::default()
    };
    let request = RunPodSandboxRequest {
        config: Some(config.clone()),
        ..Default::default()
    };
    let sandbox = Sandbox {
        id: runtime
            .run_pod_sandbox(request)
            .await?
            .into_inner()
            .pod_sandbox_id,
        config,
    };
    for number in 0..init_containers {
        let container_id =
            start_container(&mut runtime, &sandbox, format!("init-{number}"), "true").await?;
        until_exited(&mut runtime, container_id).await?;
    }
    let container_id = start_container(&mut runtime, &sandbox, "main".into(), IDLE_SCRIPT).await?;
    Ok((sandbox.id, container_id))
}

async fn start_container(
    runtime: &mut Runtime,
    sandbox: &Sandbox,
    name: String,
    script: &str,
) -> Result<String> {
    let config = Some(ContainerConfig {
        metadata: Some(ContainerMetadata { name, attempt: 0 }),
        image: Some(ImageSpec {
            image: BUSYBOX_IMAGE.into(),
            ..Default::default()
        }),
        command: ["sh", "-c", script].map(Into::into).into(),
        ..Default::default()
    });
    let pod_sandbox_id = sandbox.id.clone();
    let sandbox_config = Some(sandbox.config.clone());
    let request = CreateContainerRequest {
        pod_sandbox_id,
        config,
        sandbox_config,
    };
    let container_id = runtime
        .create_container(request)
        .await?
        .into_inner()
        .container_id;
    runtime
        .start_container(StartContainerRequest {
            container_id: container_id.clone(),
        })
        .await?;
    Ok(container_id)
}

async fn until_exited(runtime: &mut Runtime, container_id: String) -> Result<()> {
    loop {
        let request = ContainerStatusRequest {
            container_id: container_id.clone(),
            verbose: false,
        };
        let status = runtime.container_status(request).await?.into_inner().status;
        if status.is_some_and(|status| status.state() == ContainerState::ContainerExited) {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}
