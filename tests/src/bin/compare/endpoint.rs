//! The HTTP server that pods' probes and hooks call. It runs in the hub, records their requests, and can be told to
//! fail them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use blackbox::{api, lab};

pub(crate) const PORT: u16 = 8099;
/// The header that carries the pod's `NAMESPACE/NAME`, since nothing else in a probe identifies the pod.
pub(crate) const POD_HEADER: &str = "x-pod";

#[derive(Default)]
pub(crate) struct PodRecord {
    /// The headers of the last request for each URI.
    pub(crate) requests: BTreeMap<String, BTreeMap<String, Vec<String>>>,
    pub(crate) failing: HashSet<&'static str>,
    pub(crate) failing_once: HashSet<&'static str>,
}

#[derive(Clone, Default)]
pub(crate) struct ProbeServer(Arc<Mutex<HashMap<String, PodRecord>>>);

impl ProbeServer {
    pub(crate) fn start() -> Self {
        let probe_server = Self::default();
        let routes = axum::Router::new()
            .fallback(answer)
            .with_state(probe_server.clone());
        lab::enter_network();
        let listener = TcpListener::bind((lab::HUB_IP, PORT)).expect("a free port");
        listener.set_nonblocking(true).expect("a socket");
        api::block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener).expect("a socket");
            tokio::spawn(axum::serve(listener, routes).into_future());
        });
        probe_server
    }

    pub(crate) fn with_record<T>(&self, pod: &str, action: impl FnOnce(&mut PodRecord) -> T) -> T {
        action(self.records().entry(pod.into()).or_default())
    }

    fn records(&self) -> MutexGuard<'_, HashMap<String, PodRecord>> {
        self.0.lock().expect("no panic under the lock")
    }
}

async fn answer(State(probe_server): State<ProbeServer>, request: Request) -> Response {
    let mut headers = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in request.headers() {
        let value = String::from_utf8_lossy(value.as_bytes()).into_owned();
        headers.entry(name.to_string()).or_default().push(value);
    }
    let pod = headers.remove(POD_HEADER).unwrap_or_default().concat();
    let path = request.uri().path();
    let fails = probe_server.with_record(&pod, |record| {
        record.requests.insert(request.uri().to_string(), headers);
        record.failing_once.remove(path) || record.failing.contains(path)
    });
    match path {
        "/redirect" => Redirect::temporary("/redirected").into_response(),
        _ if fails || path == "/fail" => {
            (StatusCode::INTERNAL_SERVER_ERROR, "unwell").into_response()
        }
        _ => StatusCode::OK.into_response(),
    }
}
