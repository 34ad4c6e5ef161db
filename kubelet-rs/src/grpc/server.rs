//! Serves generated services on a Unix socket.

use std::convert::Infallible;
use std::io;
use std::path::PathBuf;

use component::{Tasks, blocking};
use futures::TryFutureExt;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixStream;
use tonic::{Code, Status};
use tower::{Service, ServiceExt};

use super::authority;

/// The size of the pipe between the `:authority` filter and the HTTP/2 server.
const PIPE_BYTES: usize = 4096;

type Request = http::Request<Incoming>;
type Response = http::Response<tonic::body::Body>;

/// Replaces any existing socket, and serves the new one from a task called `task_name`.
pub(crate) async fn serve<S>(
    tasks: &Tasks,
    task_name: &'static str,
    socket: PathBuf,
    service: S,
) -> io::Result<()>
where
    S: Service<Request, Response = Response, Error = Infallible> + Clone + Send + Sync + 'static,
    S::Future: Send,
{
    let listener = blocking(move || component::unix_socket::listen(&socket)).await?;
    let server = component::unix_socket::serve(listener, move |client| {
        serve_connection(client, service.clone())
    });
    tasks.spawn(task_name, server);
    Ok(())
}

async fn serve_connection<S>(client: UnixStream, service: S)
where
    S: Service<Request, Response = Response, Error = Infallible> + Clone + Send + 'static,
    S::Future: Send,
{
    let (from_client, to_client) = client.into_split();
    let (to_server, from_filter) = tokio_util::io::simplex::new(PIPE_BYTES);
    let service = service_fn(move |request: Request| {
        let uri = request.uri().clone();
        let response = service.clone().oneshot(request);
        response.map_ok(move |response| name_unimplemented_method(response, uri.path()))
    });
    let connection = TokioIo::new(tokio::io::join(from_filter, to_client));
    tokio::select! {
        _ = http2::Builder::new(TokioExecutor::new()).serve_connection(connection, service) => {}
        _ = authority::strip(tokio::io::BufReader::new(from_client), to_server) => {}
    }
}

/// Generated servers refuse an unknown method without a message.
fn name_unimplemented_method(response: Response, method: &str) -> Response {
    match Status::from_header_map(response.headers()) {
        Some(status) if status.code() == Code::Unimplemented && status.message().is_empty() => {
            Status::unimplemented(format!("{method} is not served")).into_http()
        }
        _ => response,
    }
}
