//! Watches the API, and reduces each object to the model as it arrives.

use component::Connection;
use component::watch::{self, Config, Event};
use futures::{Stream, StreamExt};
use kube::Resource;

use crate::metrics::METRICS;
use crate::model::{Name, Node, Service, Slice, Update, Watched};

const OTHER_PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";
const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";

pub(crate) fn updates(connection: Connection, node_name: String) -> impl Stream<Item = Update> {
    let without = |label| Config::default().labels(&format!("!{label}"));
    let nodes = watch::all(
        connection.clone(),
        Config::default().fields(&format!("metadata.name={node_name}")),
    )
    .map(|event| Update::Node(reduce(event, |node| Some(Node::reduce(node)))));
    let services = watch::all(connection.clone(), without(OTHER_PROXY_LABEL))
        .inspect(|event| METRICS.service_changes.inc_by(is_change(event).into()))
        .map(|event| Update::Service(reduce(event, Service::reduce)));
    let slices = watch::all(connection, without(HEADLESS_LABEL))
        .inspect(|event| METRICS.endpoint_changes.inc_by(is_change(event).into()))
        .map(move |event| Update::Slice(reduce(event, |slice| Slice::reduce(slice, &node_name))));
    futures::stream::select_all([nodes.boxed(), services.boxed(), slices.boxed()]).inspect(|_| {
        METRICS
            .last_queued
            .set(jiff::Timestamp::now().as_duration().as_secs_f64())
    })
}

fn is_change<K>(event: &Event<K>) -> bool {
    !matches!(event, Event::Init | Event::InitDone)
}

fn reduce<K: Resource, T>(event: Event<K>, model: impl FnOnce(K) -> Option<T>) -> Watched<T> {
    match event {
        Event::Apply(object) | Event::InitApply(object) => {
            Watched::Object(Name::of(object.meta()), model(object))
        }
        Event::Delete(object) => Watched::Object(Name::of(object.meta()), None),
        Event::Init => Watched::ListBegins,
        Event::InitDone => Watched::ListEnds,
    }
}
