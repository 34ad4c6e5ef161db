//! Every call that the kubelet makes to the container runtime, as a trait that tests can fake.

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use tonic::Status;

use super::containerd::{self, ContentStatus};
use super::cri;
use super::remote::RemoteRuntime;

pub(crate) type ResponseFuture<'a, T> = BoxFuture<'a, Result<T, Status>>;
pub(crate) type ContainerEvents = BoxStream<'static, Result<cri::ContainerEventResponse, Status>>;

/// The request of a unary CRI call. [`super::Runtime::call`] takes any of them.
pub(crate) trait Request: Send + 'static {
    type Response;
    /// The call's `operation_type` in metrics, as upstream names it.
    const OPERATION: &str;

    fn send(self, service: &dyn RuntimeService) -> ResponseFuture<'_, Self::Response>;
}

/// The response of a gRPC server to a method that it does not implement.
fn unimplemented<T: Send + 'static>() -> ResponseFuture<'static, T> {
    std::future::ready(Err(Status::unimplemented("unknown method"))).boxed()
}

/// Each row is a call: the CRI service that has it, its method, its types, and its label in metrics.
macro_rules! calls {
    ($($client:ident.$method:ident($request:ident) -> $response:ident as $operation:literal;)*) => {
        /// A container runtime, with no timeouts and no metrics. [`super::Runtime`] adds those.
        pub(crate) trait RuntimeService: Send + Sync {
            $(fn $method(&self, _: cri::$request) -> ResponseFuture<'_, cri::$response> {
                unimplemented()
            })*

            fn get_container_events(&self) -> ResponseFuture<'_, ContainerEvents>;

            /// The image layers that are being downloaded. Only containerd implements this.
            fn list_content_statuses(&self) -> ResponseFuture<'_, Vec<ContentStatus>> {
                unimplemented()
            }

            /// Deletes a container's task, unless its process is running. Only containerd implements this.
            fn delete_task(&self, _container_id: String) -> ResponseFuture<'_, ()> {
                unimplemented()
            }
        }

        impl RuntimeService for RemoteRuntime {
            $(fn $method(&self, request: cri::$request) -> ResponseFuture<'_, cri::$response> {
                async move { Ok(self.$client().$method(request).await?.into_inner()) }.boxed()
            })*

            fn get_container_events(&self) -> ResponseFuture<'_, ContainerEvents> {
                let subscribe = async move {
                    let request = cri::GetEventsRequest {};
                    let events = self.runtime_service().get_container_events(request).await?;
                    Ok(events.into_inner().boxed())
                };
                subscribe.boxed()
            }

            fn list_content_statuses(&self) -> ResponseFuture<'_, Vec<ContentStatus>> {
                containerd::list_content_statuses(self.image_channel.clone()).boxed()
            }

            fn delete_task(&self, container_id: String) -> ResponseFuture<'_, ()> {
                containerd::delete_task(self.runtime_channel.clone(), container_id).boxed()
            }
        }

        $(impl Request for cri::$request {
            type Response = cri::$response;
            const OPERATION: &str = $operation;

            fn send(self, service: &dyn RuntimeService) -> ResponseFuture<'_, Self::Response> {
                service.$method(self)
            }
        })*
    };
}

calls! {
    runtime_service.version(VersionRequest) -> VersionResponse as "version";
    runtime_service.status(StatusRequest) -> StatusResponse as "status";
    runtime_service.runtime_config(RuntimeConfigRequest) -> RuntimeConfigResponse as "runtime_config";
    runtime_service.update_runtime_config(UpdateRuntimeConfigRequest) -> UpdateRuntimeConfigResponse as "update_runtime_config";

    runtime_service.run_pod_sandbox(RunPodSandboxRequest) -> RunPodSandboxResponse as "run_podsandbox";
    runtime_service.stop_pod_sandbox(StopPodSandboxRequest) -> StopPodSandboxResponse as "stop_podsandbox";
    runtime_service.remove_pod_sandbox(RemovePodSandboxRequest) -> RemovePodSandboxResponse as "remove_podsandbox";
    runtime_service.list_pod_sandbox(ListPodSandboxRequest) -> ListPodSandboxResponse as "list_podsandbox";
    runtime_service.pod_sandbox_status(PodSandboxStatusRequest) -> PodSandboxStatusResponse as "podsandbox_status";
    runtime_service.update_pod_sandbox_resources(UpdatePodSandboxResourcesRequest) -> UpdatePodSandboxResourcesResponse as "update_podsandbox_resources";

    runtime_service.create_container(CreateContainerRequest) -> CreateContainerResponse as "create_container";
    runtime_service.start_container(StartContainerRequest) -> StartContainerResponse as "start_container";
    runtime_service.stop_container(StopContainerRequest) -> StopContainerResponse as "stop_container";
    runtime_service.remove_container(RemoveContainerRequest) -> RemoveContainerResponse as "remove_container";
    runtime_service.list_containers(ListContainersRequest) -> ListContainersResponse as "list_containers";
    runtime_service.container_status(ContainerStatusRequest) -> ContainerStatusResponse as "container_status";
    runtime_service.update_container_resources(UpdateContainerResourcesRequest) -> UpdateContainerResourcesResponse as "update_container";
    runtime_service.reopen_container_log(ReopenContainerLogRequest) -> ReopenContainerLogResponse as "reopen_container_log";
    runtime_service.checkpoint_container(CheckpointContainerRequest) -> CheckpointContainerResponse as "checkpoint_container";
    runtime_service.container_stats(ContainerStatsRequest) -> ContainerStatsResponse as "container_stats";
    runtime_service.list_container_stats(ListContainerStatsRequest) -> ListContainerStatsResponse as "list_container_stats";

    runtime_service.exec_sync(ExecSyncRequest) -> ExecSyncResponse as "exec_sync";
    runtime_service.exec(ExecRequest) -> ExecResponse as "exec";
    runtime_service.attach(AttachRequest) -> AttachResponse as "attach";
    runtime_service.port_forward(PortForwardRequest) -> PortForwardResponse as "port_forward";

    image_service.list_images(ListImagesRequest) -> ListImagesResponse as "list_images";
    image_service.image_status(ImageStatusRequest) -> ImageStatusResponse as "image_status";
    image_service.pull_image(PullImageRequest) -> PullImageResponse as "pull_image";
    image_service.remove_image(RemoveImageRequest) -> RemoveImageResponse as "remove_image";
    image_service.image_fs_info(ImageFsInfoRequest) -> ImageFsInfoResponse as "image_fs_info";
}
