//! The Pods API, which gives agents on the node its pods without the API server.

mod protobuf;
mod watcher;

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use component::Tasks;
use component::features::Gate;
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::watch;
use tonic::{Request, Response, Status};

use self::v1alpha1::pods_server::{Pods, PodsServer};
use self::v1alpha1::{
    GetPodRequest, GetPodResponse, ListPodsRequest, ListPodsResponse, WatchPodsEvent,
    WatchPodsRequest,
};
use crate::config::Config;
use crate::grpc;
use crate::pod_store::PodStore;
use crate::sources::PodSet;

grpc::generated_module!(v1alpha1, "pods/v1alpha1");

/// How long the first answer waits for listed pods to publish a status. One that is stuck must not hide the others.
const FIRST_STATUS_TIMEOUT: Duration = Duration::from_secs(10);

/// Starts serving, if the gate is on.
pub(crate) async fn serve_pods_api(
    tasks: &Tasks,
    config: &Config,
    pods: PodStore,
    sources: [watch::Receiver<PodSet>; 2],
) -> io::Result<()> {
    if !config.features.enabled(Gate::PodsAPI) {
        return Ok(());
    }
    let service = Service::default();
    let complete = service.pods.clone();
    tasks.spawn_finite("pods-api", async move {
        until_complete(&pods, sources).await;
        complete.get_or_init(|| pods);
    });
    let socket = config.root_dir.join("pods-api/pods-api.sock");
    grpc::serve(tasks, "pods-api", socket, PodsServer::new(service)).await
}

/// Waits until the store has the pods of every source. A client would take a missing pod for a deleted one.
async fn until_complete(pods: &PodStore, mut sources: [watch::Receiver<PodSet>; 2]) {
    for source in &mut sources {
        source.wait_for(|source| source.is_synced).await.ok();
    }
    let mut store = pods.subscribe();
    let published = store.wait_for(|store| {
        let is_in_store = |source: &PodSet| source.pods.keys().all(|uid| store.contains_key(uid));
        sources.iter().all(|source| is_in_store(&source.borrow()))
    });
    tokio::time::timeout(FIRST_STATUS_TIMEOUT, published)
        .await
        .ok();
}

#[derive(Default)]
struct Service {
    /// It is set once it is complete.
    pods: Arc<OnceLock<PodStore>>,
}

impl Service {
    fn pods(&self) -> Result<&PodStore, Status> {
        let initializing = || Status::failed_precondition("Kubelet is initializing");
        self.pods.get().ok_or_else(initializing)
    }
}

#[tonic::async_trait]
impl Pods for Service {
    type WatchPodsStream = BoxStream<'static, Result<WatchPodsEvent, Status>>;

    async fn list_pods(
        &self,
        _: Request<ListPodsRequest>,
    ) -> Result<Response<ListPodsResponse>, Status> {
        let snapshots = self.pods()?.all();
        let pods = snapshots
            .iter()
            .map(|it| protobuf::encode(&it.pod))
            .collect();
        Ok(Response::new(ListPodsResponse { pods }))
    }

    async fn get_pod(
        &self,
        request: Request<GetPodRequest>,
    ) -> Result<Response<GetPodResponse>, Status> {
        let uid = request.into_inner().pod_uid;
        let snapshot = self.pods()?.by_uid(&uid.as_str().into());
        let snapshot =
            snapshot.ok_or_else(|| Status::not_found(format!("pod with UID {uid} not found")))?;
        let pod = protobuf::encode(&snapshot.pod);
        Ok(Response::new(GetPodResponse { pod }))
    }

    async fn watch_pods(
        &self,
        _: Request<WatchPodsRequest>,
    ) -> Result<Response<Self::WatchPodsStream>, Status> {
        let events = watcher::events(self.pods()?).map(|(event_type, pod)| {
            Ok(WatchPodsEvent {
                r#type: event_type.into(),
                pod: pod.as_deref().map(protobuf::encode).unwrap_or_default(),
            })
        });
        Ok(Response::new(events.boxed()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_first_answer_waits_for_every_source_and_a_while_for_its_pods() {
        let store = PodStore::default();
        let source = watch::Sender::new(PodSet::default());
        let is_complete_within = async |time| {
            let sources = [source.subscribe(), source.subscribe()];
            timeout(time, until_complete(&store, sources)).await.is_ok()
        };
        assert!(!is_complete_within(100 * FIRST_STATUS_TIMEOUT).await);
        source.send_modify(|source| source.is_synced = true);
        assert!(is_complete_within(Duration::ZERO).await);
        source.send_modify(|source| source.pods = [("stuck".into(), Arc::default())].into());
        assert!(!is_complete_within(FIRST_STATUS_TIMEOUT / 2).await);
        assert!(is_complete_within(2 * FIRST_STATUS_TIMEOUT).await);
    }
}
