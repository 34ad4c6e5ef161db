//! The Pods API, on the kubelet's socket.

use std::collections::BTreeMap;

use blackbox::{ObjectExt, Test, Throwaway, api, default_timeout, wait_for};
use prost::Message;
use tonic::client::Grpc;
use tonic::transport::Endpoint;
use tonic::{Code, Request, Status, Streaming};
use tonic_prost::ProstCodec;

use crate::support::{check_since, config_since};

const ADDED: i32 = 1;
const MODIFIED: i32 = 2;
const DELETED: i32 = 3;
const INITIAL_SYNC_COMPLETE: i32 = 4;

/// The responses of `ListPods` and `GetPod`, which look alike on the wire.
#[derive(Message)]
struct Pods {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<Pod>,
}

#[derive(Message)]
struct Event {
    #[prost(int32, tag = "1")]
    event_type: i32,
    #[prost(message, required, tag = "2")]
    pod: Pod,
}

#[derive(Message)]
struct Pod {
    #[prost(message, required, tag = "1")]
    metadata: ObjectMeta,
    #[prost(message, required, tag = "3")]
    status: PodStatus,
}

#[derive(Message)]
struct ObjectMeta {
    #[prost(string, tag = "5")]
    uid: String,
    #[prost(btree_map = "string, string", tag = "11")]
    labels: BTreeMap<String, String>,
}

#[derive(Message)]
struct PodStatus {
    #[prost(string, tag = "1")]
    phase: String,
}

/// Calls a method. A `String` is encoded as a message with that one field, and `()` as an empty one.
fn call<T: Message + Default + 'static>(
    socket: &str,
    method: &str,
    request: impl Message + 'static,
) -> Result<Streaming<T>, Status> {
    api::block_on(async {
        let endpoint = Endpoint::from_shared(format!("unix://{socket}")).expect("an address");
        let mut client = Grpc::new(endpoint.connect_lazy());
        client
            .ready()
            .await
            .map_err(|error| Status::from_error(error.into()))?;
        let path = format!("/v1alpha1.Pods/{method}").parse().expect("a path");
        let response = client.server_streaming(Request::new(request), path, ProstCodec::default());
        Ok(response.await?.into_inner())
    })
}

fn next<T>(responses: &mut Streaming<T>) -> T {
    let next =
        api::block_on(async { tokio::time::timeout(default_timeout(), responses.message()).await });
    next.expect("a response in time")
        .expect("no error")
        .expect("a response")
}

#[test]
fn pods_are_listed_got_and_watched() {
    let test = Test::new();
    let node = Throwaway::ready(config_since("1.36", "featureGates: {PodsAPI: true}"));
    let pod = test.pod("a", node.spec(""));
    let uid = pod.until_ready().uid().to_owned();
    check_since("1.36", || {
        let socket = node.path_on_host("/var/lib/kubelet/pods-api/pods-api.sock");
        let mut list = wait_for("a list", || call::<Pods>(&socket, "ListPods", ()).ok());
        assert!(
            next(&mut list)
                .pods
                .iter()
                .any(|pod| pod.metadata.uid == uid)
        );
        let get = |uid: &str| call::<Pods>(&socket, "GetPod", uid.to_owned());
        assert_eq!(
            next(&mut get(&uid).unwrap()).pods[0].status.phase,
            "Running"
        );
        assert_eq!(get("unknown").unwrap_err().code(), Code::NotFound);

        let _never_read = call::<Event>(&socket, "WatchPods", ()).unwrap();
        let mut watch = call::<Event>(&socket, "WatchPods", ()).unwrap();
        let mut next_of_pod = || loop {
            let event = next(&mut watch);
            if event.pod.metadata.uid == uid || event.event_type == INITIAL_SYNC_COMPLETE {
                break event;
            }
        };
        assert_eq!(next_of_pod().event_type, ADDED);
        assert_eq!(next_of_pod().event_type, INITIAL_SYNC_COMPLETE);
        pod.patch("metadata: {labels: {state: changed}}");
        while !next_of_pod().pod.metadata.labels.contains_key("state") {}
        pod.delete();
        let mut event_types = std::iter::repeat_with(|| next_of_pod().event_type);
        assert_eq!(event_types.find(|it| *it != MODIFIED), Some(DELETED));
    });
}
