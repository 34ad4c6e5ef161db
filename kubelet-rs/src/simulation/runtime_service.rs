//! The fake runtime's CRI service.
//!
//! A container knows these commands: `test -e FILE`, `test ! -e FILE`, `sleep SECONDS`, `true` and `false`.

use std::collections::HashMap;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use jiff::Timestamp;
use tonic::Status;

use super::faults::Operation;
use super::invariants;
use super::runtime_state::{Container, EventDelivery, SIGKILL_EXIT_CODE, Sandbox};
use super::world::SharedWorld;
use crate::runtime::cri;
use crate::runtime::service::{ContainerEvents, ResponseFuture, RuntimeService};

/// The memory usage of every container.
pub(super) const WORKING_SET_BYTES: u64 = 10 << 20;
/// The file that readiness probes look for. Any other command that fails is a reason to kill its container.
pub(super) const READINESS_FILE: &str = "ready";

fn respond<T: Send + 'static>(outcome: Result<T, Status>) -> ResponseFuture<'static, T> {
    std::future::ready(outcome).boxed()
}

impl RuntimeService for SharedWorld {
    fn version(&self, _: cri::VersionRequest) -> ResponseFuture<'_, cri::VersionResponse> {
        let version = respond(Ok(cri::VersionResponse {
            runtime_name: "fake".to_owned(),
            ..Default::default()
        }));
        self.serve(Operation::Status, String::new(), version)
            .boxed()
    }

    fn update_runtime_config(
        &self,
        _: cri::UpdateRuntimeConfigRequest,
    ) -> ResponseFuture<'_, cri::UpdateRuntimeConfigResponse> {
        let done = respond(Ok(Default::default()));
        self.serve(Operation::Status, String::new(), done).boxed()
    }

    fn status(&self, _: cri::StatusRequest) -> ResponseFuture<'_, cri::StatusResponse> {
        let true_condition = |kind: &str| cri::RuntimeCondition {
            r#type: kind.to_owned(),
            status: true,
            ..Default::default()
        };
        let conditions = vec![
            true_condition("RuntimeReady"),
            true_condition("NetworkReady"),
        ];
        respond(Ok(cri::StatusResponse {
            status: Some(cri::RuntimeStatus { conditions }),
            ..Default::default()
        }))
    }

    fn get_container_events(&self) -> ResponseFuture<'_, ContainerEvents> {
        let runtime = &mut self.lock().runtime;
        if runtime.events == EventDelivery::Unimplemented {
            return respond(Err(Status::unimplemented("unknown method")));
        } else if runtime.events == EventDelivery::EndsAtOnce {
            runtime.subscriptions += 1;
            return respond(Ok(futures::stream::empty().boxed()));
        }
        let (sender, events) = futures::channel::mpsc::unbounded();
        runtime.subscribers.push(sender);
        respond(Ok(events.map(Ok).boxed()))
    }

    fn run_pod_sandbox(
        &self,
        request: cri::RunPodSandboxRequest,
    ) -> ResponseFuture<'_, cri::RunPodSandboxResponse> {
        let config = request.config.unwrap();
        let pod = config.metadata.clone().unwrap();
        self.check_invariant(|world| invariants::new_sandbox(world, &pod.uid));
        let effect = async move {
            let pod_sandbox_id = self.lock().runtime.run_sandbox(config)?;
            Ok(cri::RunPodSandboxResponse { pod_sandbox_id })
        };
        self.serve(Operation::RunSandbox, pod.name, effect).boxed()
    }

    fn stop_pod_sandbox(
        &self,
        request: cri::StopPodSandboxRequest,
    ) -> ResponseFuture<'_, cri::StopPodSandboxResponse> {
        let id = request.pod_sandbox_id;
        self.check_invariant(|world| invariants::removal(world, &id));
        let name = self.name_of(&id);
        let effect = async move {
            self.lock().runtime.stop_sandbox(&id)?;
            Ok(Default::default())
        };
        self.serve(Operation::StopSandbox, name, effect).boxed()
    }

    fn remove_pod_sandbox(
        &self,
        request: cri::RemovePodSandboxRequest,
    ) -> ResponseFuture<'_, cri::RemovePodSandboxResponse> {
        let id = request.pod_sandbox_id;
        self.check_invariant(|world| invariants::removal(world, &id));
        let name = self.name_of(&id);
        let effect = async move {
            self.lock().runtime.remove_sandbox(&id)?;
            Ok(Default::default())
        };
        self.serve(Operation::RemoveSandbox, name, effect).boxed()
    }

    fn list_pod_sandbox(
        &self,
        request: cri::ListPodSandboxRequest,
    ) -> ResponseFuture<'_, cri::ListPodSandboxResponse> {
        let selector = request.filter.unwrap_or_default().label_selector;
        let effect = async move {
            let world = self.lock();
            let present = world
                .runtime
                .sandboxes
                .iter()
                .filter(|sandbox| !sandbox.is_removed);
            let selected = present.filter(|sandbox| selects(&selector, &sandbox.config.labels));
            Ok(cri::ListPodSandboxResponse {
                items: selected.map(listed_sandbox).collect(),
            })
        };
        self.serve(Operation::List, String::new(), effect).boxed()
    }

    fn pod_sandbox_status(
        &self,
        request: cri::PodSandboxStatusRequest,
    ) -> ResponseFuture<'_, cri::PodSandboxStatusResponse> {
        let runtime = &mut self.lock().runtime;
        respond(runtime.sandbox(&request.pod_sandbox_id).map(|sandbox| {
            cri::PodSandboxStatusResponse {
                status: Some(sandbox_status(sandbox)),
                ..Default::default()
            }
        }))
    }

    fn create_container(
        &self,
        request: cri::CreateContainerRequest,
    ) -> ResponseFuture<'_, cri::CreateContainerResponse> {
        let config = request.config.unwrap();
        self.check_invariant(|world| {
            invariants::new_container(world, &request.pod_sandbox_id, &config)
        });
        let name = config.metadata.clone().unwrap().name;
        let effect = async move {
            let container_id = self
                .lock()
                .runtime
                .create_container(&request.pod_sandbox_id, config)?;
            Ok(cri::CreateContainerResponse { container_id })
        };
        self.serve(Operation::Create, name, effect).boxed()
    }

    fn start_container(
        &self,
        request: cri::StartContainerRequest,
    ) -> ResponseFuture<'_, cri::StartContainerResponse> {
        let name = self.name_of(&request.container_id);
        let effect = async move {
            self.lock().runtime.start_container(&request.container_id)?;
            Ok(Default::default())
        };
        self.serve(Operation::Start, name, effect).boxed()
    }

    fn stop_container(
        &self,
        request: cri::StopContainerRequest,
    ) -> ResponseFuture<'_, cri::StopContainerResponse> {
        let id = request.container_id;
        self.check_invariant(|world| invariants::stop(world, &id, request.timeout));
        let name = self.name_of(&id);
        let effect = async move {
            if request.timeout > 0 {
                self.lock().runtime.signal(&id)?;
                let grace = Duration::from_secs(request.timeout.unsigned_abs());
                tokio::time::timeout(grace, self.until_exit(&id)).await.ok();
            }
            self.lock().runtime.exit(&id, SIGKILL_EXIT_CODE);
            Ok(Default::default())
        };
        self.serve(Operation::Stop, name, effect).boxed()
    }

    fn remove_container(
        &self,
        request: cri::RemoveContainerRequest,
    ) -> ResponseFuture<'_, cri::RemoveContainerResponse> {
        let id = request.container_id;
        self.check_invariant(|world| invariants::removal(world, &id));
        let name = self.name_of(&id);
        let effect = async move {
            self.lock().runtime.remove_container(&id)?;
            Ok(Default::default())
        };
        self.serve(Operation::Remove, name, effect).boxed()
    }

    fn list_containers(
        &self,
        request: cri::ListContainersRequest,
    ) -> ResponseFuture<'_, cri::ListContainersResponse> {
        let selector = request.filter.unwrap_or_default().label_selector;
        let world = self.lock();
        let present = world
            .runtime
            .containers
            .iter()
            .filter(|container| !container.is_removed);
        let selected = present.filter(|container| selects(&selector, &container.config.labels));
        respond(Ok(cri::ListContainersResponse {
            containers: selected.map(listed_container).collect(),
        }))
    }

    fn container_status(
        &self,
        request: cri::ContainerStatusRequest,
    ) -> ResponseFuture<'_, cri::ContainerStatusResponse> {
        let runtime = &mut self.lock().runtime;
        respond(
            runtime
                .container(&request.container_id)
                .and_then(|container| {
                    if container.is_unreadable {
                        return Err(Status::unknown("the container is damaged"));
                    }
                    Ok(cri::ContainerStatusResponse {
                        status: Some(container_status(container)),
                        ..Default::default()
                    })
                }),
        )
    }

    fn update_container_resources(
        &self,
        request: cri::UpdateContainerResourcesRequest,
    ) -> ResponseFuture<'_, cri::UpdateContainerResourcesResponse> {
        let name = self.name_of(&request.container_id);
        let effect = async move {
            let resources = request.linux.unwrap();
            let mut world = self.lock();
            let container = world.runtime.container(&request.container_id)?;
            if resources.cpuset_cpus.is_empty() || resources.cpu_shares > 0 {
                container.memory_limit = resources.memory_limit_in_bytes;
            }
            if !resources.cpuset_cpus.is_empty() {
                container.cpuset = resources.cpuset_cpus;
            }
            Ok(Default::default())
        };
        self.serve(Operation::Resize, name, effect).boxed()
    }

    fn update_pod_sandbox_resources(
        &self,
        request: cri::UpdatePodSandboxResourcesRequest,
    ) -> ResponseFuture<'_, cri::UpdatePodSandboxResourcesResponse> {
        let name = self.name_of(&request.pod_sandbox_id);
        let effect = async { Ok(Default::default()) };
        self.serve(Operation::ResizeSandbox, name, effect).boxed()
    }

    fn container_stats(
        &self,
        _: cri::ContainerStatsRequest,
    ) -> ResponseFuture<'_, cri::ContainerStatsResponse> {
        let working_set_bytes = Some(cri::UInt64Value {
            value: WORKING_SET_BYTES,
        });
        let memory = Some(cri::MemoryUsage {
            working_set_bytes,
            ..Default::default()
        });
        respond(Ok(cri::ContainerStatsResponse {
            stats: Some(cri::ContainerStats {
                memory,
                ..Default::default()
            }),
        }))
    }

    fn exec_sync(
        &self,
        request: cri::ExecSyncRequest,
    ) -> ResponseFuture<'_, cri::ExecSyncResponse> {
        async move {
            let subject = request.cmd.last().unwrap().clone();
            let is_fatal_if_failed = subject != READINESS_FILE;
            let outcome = self
                .serve(Operation::Exec, subject, self.run_command(&request))
                .await;
            if let Ok(container) = self.lock().runtime.container(&request.container_id) {
                container.failed_probe_or_hook |= is_fatal_if_failed && !matches!(outcome, Ok(0));
            }
            Ok(cri::ExecSyncResponse {
                exit_code: outcome?,
                ..Default::default()
            })
        }
        .boxed()
    }

    fn image_status(
        &self,
        request: cri::ImageStatusRequest,
    ) -> ResponseFuture<'_, cri::ImageStatusResponse> {
        let id = request.image.unwrap().image;
        let is_present = self.lock().runtime.images.contains(&id);
        let image = is_present.then(|| cri::Image {
            id,
            ..Default::default()
        });
        respond(Ok(cri::ImageStatusResponse { image }))
    }

    /// The registry has every image whose name does not begin with "absent".
    fn pull_image(
        &self,
        request: cri::PullImageRequest,
    ) -> ResponseFuture<'_, cri::PullImageResponse> {
        self.lock().runtime.last_pull = request.image.clone();
        let image_ref = request.image.unwrap().image;
        let name = image_ref.clone();
        let effect = async move {
            if image_ref.starts_with("absent") {
                return Err(Status::not_found("no such image"));
            }
            self.lock().runtime.images.insert(image_ref.clone());
            Ok(cri::PullImageResponse { image_ref })
        };
        self.serve(Operation::Pull, name, effect).boxed()
    }
}

impl SharedWorld {
    /// The name of the container with this ID, or of the pod whose sandbox has it.
    fn name_of(&self, id: &str) -> String {
        let runtime = &mut self.lock().runtime;
        let container = runtime
            .container(id)
            .map(|container| container.name.clone());
        container
            .or_else(|_| {
                runtime
                    .sandbox(id)
                    .map(|sandbox| sandbox.metadata.name.clone())
            })
            .unwrap_or_default()
    }

    async fn until_exit(&self, id: &str) {
        let mut changes = self.lock().runtime.changes.subscribe();
        while self
            .lock()
            .runtime
            .running()
            .any(|container| container.id == id)
        {
            changes.changed().await.unwrap();
        }
    }

    async fn run_command(&self, request: &cri::ExecSyncRequest) -> Result<i32, Status> {
        let container = self
            .lock()
            .runtime
            .container(&request.container_id)?
            .clone();
        if !container.is_running() {
            return Err(Status::unknown("the container is not running"));
        }
        let words: Vec<_> = request.cmd.iter().map(String::as_str).collect();
        let succeeds = match words[..] {
            ["true"] => true,
            ["false"] => false,
            ["test", "-e", file] => container.files.contains(file),
            ["test", "!", "-e", file] => !container.files.contains(file),
            ["sleep", seconds] => {
                return self
                    .sleep_in(&container, seconds.parse().unwrap(), request.timeout)
                    .await;
            }
            _ => panic!("no such command: {words:?}"),
        };
        Ok(i32::from(!succeeds))
    }

    async fn sleep_in(
        &self,
        container: &Container,
        seconds: u64,
        timeout: i64,
    ) -> Result<i32, Status> {
        let limit = Some(timeout.unsigned_abs()).filter(|limit| (1..seconds).contains(limit));
        let duration = Duration::from_secs(limit.unwrap_or(seconds));
        match tokio::time::timeout(duration, self.until_exit(&container.id)).await {
            Ok(()) => Ok(SIGKILL_EXIT_CODE),
            Err(_) if limit.is_some() => Err(Status::deadline_exceeded("timeout exceeded")),
            Err(_) => Ok(0),
        }
    }
}

fn selects(selector: &HashMap<String, String>, labels: &HashMap<String, String>) -> bool {
    selector
        .iter()
        .all(|(key, value)| labels.get(key) == Some(value))
}

fn nanoseconds(time: Timestamp) -> i64 {
    time.as_nanosecond().try_into().unwrap()
}

fn sandbox_state(sandbox: &Sandbox) -> i32 {
    if sandbox.is_ready() {
        cri::PodSandboxState::SandboxReady.into()
    } else {
        cri::PodSandboxState::SandboxNotready.into()
    }
}

fn listed_sandbox(sandbox: &Sandbox) -> cri::PodSandbox {
    cri::PodSandbox {
        id: sandbox.id.clone(),
        state: sandbox_state(sandbox),
        created_at: nanoseconds(sandbox.created_at),
        labels: sandbox.config.labels.clone(),
        annotations: sandbox.config.annotations.clone(),
        ..Default::default()
    }
}

fn sandbox_status(sandbox: &Sandbox) -> cri::PodSandboxStatus {
    cri::PodSandboxStatus {
        id: sandbox.id.clone(),
        metadata: Some(sandbox.metadata.clone()),
        state: sandbox_state(sandbox),
        created_at: nanoseconds(sandbox.created_at),
        network: sandbox.ip.clone().map(|ip| cri::PodSandboxNetworkStatus {
            ip,
            ..Default::default()
        }),
        ..Default::default()
    }
}

fn listed_container(container: &Container) -> cri::Container {
    cri::Container {
        id: container.id.clone(),
        pod_sandbox_id: container.sandbox_id.clone(),
        state: container.state.into(),
        labels: container.config.labels.clone(),
        ..Default::default()
    }
}

fn container_status(container: &Container) -> cri::ContainerStatus {
    let reason = match container.state {
        _ if container.has_succeeded() => "Completed",
        cri::ContainerState::ContainerExited => "Error",
        _ => "",
    };
    cri::ContainerStatus {
        id: container.id.clone(),
        state: container.state.into(),
        created_at: nanoseconds(container.created_at),
        started_at: nanoseconds(container.started_at),
        finished_at: nanoseconds(container.finished_at),
        exit_code: container.exit_code,
        reason: reason.to_owned(),
        image: container.config.image.clone(),
        image_ref: container.image_name().to_owned(),
        labels: container.config.labels.clone(),
        annotations: container.config.annotations.clone(),
        ..Default::default()
    }
}

/// Ends containers' processes on time, whether or not the kubelet is running.
pub(super) async fn run_processes(world: SharedWorld) {
    let mut changes = world.lock().runtime.changes.subscribe();
    loop {
        let next = world.lock().runtime.end_due_processes();
        tokio::select! {
            _ = changes.changed() => {}
            () = tokio::time::sleep(next.unwrap_or_default()), if next.is_some() => {}
        }
    }
}
