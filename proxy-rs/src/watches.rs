//! Watches the API, and reduces each object to the model as it arrives.

use component::Connection;
use component::watch::{self, Event, Selection};
use futures::{Stream, StreamExt};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Resource;

use crate::metrics::METRICS;
use crate::model::{Name, Node, Service, Slice, Update, Watched};

/// A Service with this label is another proxy's.
pub(crate) const SERVICE_SELECTOR: &str = "!service.kubernetes.io/service-proxy-name";
pub(crate) const SLICE_SELECTOR: &str = "!service.kubernetes.io/headless";

pub(crate) fn updates(connection: Connection, node_name: String) -> impl Stream<Item = Update> {
    let nodes =
        watch::all(connection.clone(), Selection::by_name(None, &node_name)).map(node_update);
    let services = watch::all(connection.clone(), Selection::by_labels(SERVICE_SELECTOR))
        .inspect(|event| METRICS.service_changes.inc_by(is_change(event).into()))
        .map(service_update);
    let slices = watch::all(connection, Selection::by_labels(SLICE_SELECTOR))
        .inspect(|event| METRICS.endpoint_changes.inc_by(is_change(event).into()))
        .map(move |event| slice_update(event, &node_name));
    futures::stream::select_all([nodes.boxed(), services.boxed(), slices.boxed()]).inspect(|_| {
        METRICS
            .last_queued
            .set(jiff::Timestamp::now().as_duration().as_secs_f64())
    })
}

pub(crate) fn node_update(event: Event<core::Node>) -> Update {
    Update::Node(reduce(event, |node| Some(Node::reduce(node))))
}

pub(crate) fn service_update(event: Event<core::Service>) -> Update {
    Update::Service(reduce(event, Service::reduce))
}

pub(crate) fn slice_update(event: Event<EndpointSlice>, node_name: &str) -> Update {
    Update::Slice(reduce(event, |slice| Slice::reduce(slice, node_name)))
}

fn is_change<K>(event: &Event<K>) -> bool {
    !matches!(event, Event::Init | Event::InitDone)
}

fn reduce<K: Resource, T>(event: Event<K>, model: impl FnOnce(K) -> Option<T>) -> Watched<T> {
    match event {
        Event::Apply(object) | Event::InitApply(object) => {
            Watched::Object(Name::of(object.meta()), model(object))
        }
        Event::Delete(object) => Watched::Object(Name::of(&object), None),
        Event::Unreadable(object) => Watched::Unreadable(Name::of(&object)),
        Event::Init => Watched::ListBegins,
        Event::InitDone => Watched::ListEnds,
    }
}
