//! Watches Services, EndpointSlices and the Node, and converts each object to the model as it arrives.

use component::ClientHandle;
use component::watch::{self, Event, Selector};
use futures::{Stream, StreamExt};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1 as discovery;
use kube::Resource;

use crate::metrics::METRICS;
use crate::model::{EndpointSlice, NamespacedName, Node, ObjectEvent, Service, WatchEvent};

/// A Service with this label belongs to another proxy.
pub(crate) const SERVICE_SELECTOR: &str = "!service.kubernetes.io/service-proxy-name";
pub(crate) const ENDPOINT_SLICE_SELECTOR: &str = "!service.kubernetes.io/headless";

pub(crate) fn events(client: ClientHandle, node_name: String) -> impl Stream<Item = ObjectEvent> {
    let nodes = watch::all(client.clone(), Selector::by_name(None, &node_name)).map(node_event);
    let services = watch::all(client.clone(), Selector::by_labels(SERVICE_SELECTOR))
        .inspect(|event| METRICS.service_changes.inc_by(is_change(event).into()))
        .map(service_event);
    let slices = watch::all(client, Selector::by_labels(ENDPOINT_SLICE_SELECTOR))
        .inspect(|event| METRICS.endpoint_changes.inc_by(is_change(event).into()))
        .map(move |event| endpoint_slice_event(event, &node_name));
    futures::stream::select_all([nodes.boxed(), services.boxed(), slices.boxed()]).inspect(|_| {
        METRICS
            .last_queued_timestamp
            .set(jiff::Timestamp::now().as_duration().as_secs_f64())
    })
}

pub(crate) fn node_event(event: Event<core::Node>) -> ObjectEvent {
    ObjectEvent::Node(convert(event, |node| Some(Node::from_api(node))))
}

pub(crate) fn service_event(event: Event<core::Service>) -> ObjectEvent {
    ObjectEvent::Service(convert(event, Service::from_api))
}

pub(crate) fn endpoint_slice_event(
    event: Event<discovery::EndpointSlice>,
    node_name: &str,
) -> ObjectEvent {
    ObjectEvent::EndpointSlice(convert(event, |slice| {
        EndpointSlice::from_api(slice, node_name)
    }))
}

fn is_change<K>(event: &Event<K>) -> bool {
    !matches!(event, Event::Init | Event::InitDone)
}

fn convert<K: Resource, T>(
    event: Event<K>,
    from_api: impl FnOnce(K) -> Option<T>,
) -> WatchEvent<T> {
    match event {
        Event::Apply(object) | Event::InitApply(object) => {
            WatchEvent::Object(NamespacedName::of(object.meta()), from_api(object))
        }
        Event::Delete(object) => WatchEvent::Object(NamespacedName::of(&object), None),
        Event::Undecodable(object) => WatchEvent::Undecodable(NamespacedName::of(&object)),
        Event::Init => WatchEvent::ListStarted,
        Event::InitDone => WatchEvent::ListFinished,
    }
}
