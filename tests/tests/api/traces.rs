//! The `tracing` setting, with a collector beside the control plane.

use std::sync::{Arc, Mutex};

use blackbox::*;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::trace::v1::Span;
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Request, Response, Status};

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<Span>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        for resource in request.into_inner().resource_spans {
            assert!(format!("{:?}", resource.resource).contains("kubelet"));
            let scopes = resource.scope_spans.into_iter();
            let spans = scopes.flat_map(|scope| scope.spans);
            self.0.lock().expect("no panic").extend(spans);
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

impl Collector {
    fn serve(&self) -> std::net::SocketAddr {
        let listener = std::net::TcpListener::bind((lab::HUB_IP, 0)).expect("a listener");
        listener.set_nonblocking(true).expect("a listener");
        let address = listener.local_addr().expect("a listener");
        let service = TraceServiceServer::new(self.clone());
        std::thread::spawn(move || {
            api::block_on(async {
                let incoming = TcpIncoming::from(
                    tokio::net::TcpListener::from_std(listener).expect("a listener"),
                );
                Server::builder()
                    .serve_with_incoming(service, incoming)
                    .await
            })
        });
        address
    }

    /// Each span of the traces that mention the pod, as `PARENT/NAME`.
    fn paths(&self, uid: &str) -> Vec<String> {
        let spans = self.0.lock().expect("no panic");
        let roots = spans
            .iter()
            .filter(|span| format!("{:?}", span.attributes).contains(uid));
        let traces: Vec<_> = roots.map(|root| &root.trace_id).collect();
        let own = spans.iter().filter(|span| traces.contains(&&span.trace_id));
        let path = |span: &Span| {
            let parent = spans.iter().find(|one| one.span_id == span.parent_span_id);
            format!("{}/{}", parent.map_or("", |parent| &parent.name), span.name)
        };
        own.map(path).collect()
    }
}

#[test]
fn a_pods_start_is_one_trace() {
    let test = Test::new();
    let collector = Collector::default();
    let endpoint = collector.serve();
    let node = Throwaway::ready(&format!(
        "tracing: {{endpoint: '{endpoint}', samplingRatePerMillion: 1000000}}"
    ));
    let pod = test.pod("traced", node.spec("")).until_ready();
    eventually("a trace", || !collector.paths(pod.uid()).is_empty());
    upstream_kubelet_fails("it has a trace for each sync", || {
        let expected = [
            "/startPod",
            "startPod/mountVolumes",
            "startPod/pullImageEarly",
            "createSandbox/run_podsandbox",
            "startContainer/create_container",
            "startContainer/start_container",
        ];
        eventually("the whole start", || {
            let paths = collector.paths(pod.uid());
            expected
                .iter()
                .all(|path| paths.iter().any(|one| one == path))
        });
    });
}
