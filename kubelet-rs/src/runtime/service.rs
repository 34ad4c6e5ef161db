//! The edge between the kubelet and the container runtime: every call that we make, with its types.

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use tonic::Status;

use super::containerd::Download;
use super::cri;
use super::remote::RemoteRuntime;

pub(crate) type Reply<'a, T> = BoxFuture<'a, Result<T, Status>>;
pub(crate) type ContainerEvents = BoxStream<'static, Result<cri::ContainerEventResponse, Status>>;

/// A request that has one answer. [`super::Runtime::call`] takes any of them.
pub(crate) trait Request: Send + 'static {
    type Response;
    /// Upstream's label for the call in metrics.
    const OPERATION: &str;

    fn send(self, service: &dyn RuntimeService) -> Reply<'_, Self::Response>;
}

/// What a gRPC server answers to a call that it does not have.
fn unimplemented<T: Send + 'static>() -> Reply<'static, T> {
    std::future::ready(Err(Status::unimplemented("unknown method"))).boxed()
}

/// Each row is a call: the CRI service that has it, its method, its types, and its label in metrics.
macro_rules! calls {
    ($($client:ident.$method:ident($request:ident) -> $response:ident as $operation:literal;)*) => {
        /// A container runtime, with no deadlines and no metrics. [`super::Runtime`] adds those.
        pub(crate) trait RuntimeService: Send + Sync {
            $(fn $method(&self, _: cri::$request) -> Reply<'_, cri::$response> {
                unimplemented()
            })*

            fn get_container_events(&self) -> Reply<'_, ContainerEvents>;

            /// The layers that are being fetched. Only containerd can say.
            fn list_downloads(&self) -> Reply<'_, Vec<Download>> {
                unimplemented()
            }

            /// Deletes a container's task, unless its process runs. Only containerd has tasks.
            fn delete_task(&self, _container_id: String) -> Reply<'_, ()> {
                unimplemented()
            }
        }

        impl RuntimeService for RemoteRuntime {
            $(fn $method(&self, request: cri::$request) -> Reply<'_, cri::$response> {
                async move { Ok(self.$client().$method(request).await?.into_inner()) }.boxed()
            })*

            fn get_container_events(&self) -> Reply<'_, ContainerEvents> {
                let subscribe = async move {
                    let request = cri::GetEventsRequest {};
                    let events = self.containers().get_container_events(request).await?;
                    Ok(events.into_inner().boxed())
                };
                subscribe.boxed()
            }

            fn list_downloads(&self) -> Reply<'_, Vec<Download>> {
                super::containerd::list_downloads(&self.images).boxed()
            }

            fn delete_task(&self, container_id: String) -> Reply<'_, ()> {
                super::containerd::delete_task(&self.containers, container_id).boxed()
            }
        }

        $(impl Request for cri::$request {
            type Response = cri::$response;
            const OPERATION: &str = $operation;

            fn send(self, service: &dyn RuntimeService) -> Reply<'_, Self::Response> {
                service.$method(self)
            }
        })*
    };
}

calls! {
    containers.version(VersionRequest) -> VersionResponse as "version";
    containers.status(StatusRequest) -> StatusResponse as "status";
    containers.runtime_config(RuntimeConfigRequest) -> RuntimeConfigResponse as "runtime_config";
    containers.update_runtime_config(UpdateRuntimeConfigRequest) -> UpdateRuntimeConfigResponse as "update_runtime_config";

    containers.run_pod_sandbox(RunPodSandboxRequest) -> RunPodSandboxResponse as "run_podsandbox";
    containers.stop_pod_sandbox(StopPodSandboxRequest) -> StopPodSandboxResponse as "stop_podsandbox";
    containers.remove_pod_sandbox(RemovePodSandboxRequest) -> RemovePodSandboxResponse as "remove_podsandbox";
    containers.list_pod_sandbox(ListPodSandboxRequest) -> ListPodSandboxResponse as "list_podsandbox";
    containers.pod_sandbox_status(PodSandboxStatusRequest) -> PodSandboxStatusResponse as "podsandbox_status";

    containers.create_container(CreateContainerRequest) -> CreateContainerResponse as "create_container";
    containers.start_container(StartContainerRequest) -> StartContainerResponse as "start_container";
    containers.stop_container(StopContainerRequest) -> StopContainerResponse as "stop_container";
    containers.remove_container(RemoveContainerRequest) -> RemoveContainerResponse as "remove_container";
    containers.list_containers(ListContainersRequest) -> ListContainersResponse as "list_containers";
    containers.container_status(ContainerStatusRequest) -> ContainerStatusResponse as "container_status";
    containers.update_container_resources(UpdateContainerResourcesRequest) -> UpdateContainerResourcesResponse as "update_container";
    containers.reopen_container_log(ReopenContainerLogRequest) -> ReopenContainerLogResponse as "reopen_container_log";
    containers.container_stats(ContainerStatsRequest) -> ContainerStatsResponse as "container_stats";
    containers.list_container_stats(ListContainerStatsRequest) -> ListContainerStatsResponse as "list_container_stats";

    containers.exec_sync(ExecSyncRequest) -> ExecSyncResponse as "exec_sync";
    containers.exec(ExecRequest) -> ExecResponse as "exec";
    containers.attach(AttachRequest) -> AttachResponse as "attach";
    containers.port_forward(PortForwardRequest) -> PortForwardResponse as "port_forward";

    images.list_images(ListImagesRequest) -> ListImagesResponse as "list_images";
    images.image_status(ImageStatusRequest) -> ImageStatusResponse as "image_status";
    images.pull_image(PullImageRequest) -> PullImageResponse as "pull_image";
    images.remove_image(RemoveImageRequest) -> RemoveImageResponse as "remove_image";
    images.image_fs_info(ImageFsInfoRequest) -> ImageFsInfoResponse as "image_fs_info";
}
