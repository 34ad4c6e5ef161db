//! Serves unary calls on a Unix socket.

use std::convert::Infallible;
use std::io;
use std::path::Path;

use component::Tasks;
use futures::TryFutureExt;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::UnixStream;
use tonic::Status;

use super::authority;

type Reply = http::Response<tonic::body::Body>;

pub(crate) struct Call(http::Request<Incoming>);

impl Call {
    /// Such as `/v1beta1.Registration/Register`.
    pub(crate) fn method(&self) -> &str {
        self.0.uri().path()
    }

    pub(crate) async fn answer<Question, Answer>(
        self,
        with: impl Fn(Question) -> Result<Answer, Status>,
    ) -> Reply
    where
        Question: Message + Default + 'static,
        Answer: Message + 'static,
    {
        self.answer_later(|question| std::future::ready(with(question)))
            .await
    }

    pub(crate) async fn answer_later<Question, Answer, F>(
        self,
        with: impl Fn(Question) -> F,
    ) -> Reply
    where
        Question: Message + Default + 'static,
        Answer: Message + 'static,
        F: Future<Output = Result<Answer, Status>>,
    {
        let service = tower::service_fn(|request: tonic::Request<Question>| {
            with(request.into_inner()).map_ok(tonic::Response::new)
        });
        tonic::server::Grpc::new(tonic_prost::ProstCodec::default())
            .unary(service, self.0)
            .await
    }

    pub(crate) fn unknown(self) -> Reply {
        Status::unimplemented(format!("{} is not served", self.method())).into_http()
    }
}

/// Makes the socket anew, and serves it from a task of the given name.
pub(crate) fn serve<F>(
    tasks: &Tasks,
    task: &'static str,
    socket: &Path,
    route: impl Fn(Call) -> F + Clone + Send + Sync + 'static,
) -> io::Result<()>
where
    F: Future<Output = Reply> + Send + 'static,
{
    let listener = component::socket::listen(socket)?;
    let clients = component::socket::serve(listener, move |client| converse(client, route.clone()));
    tasks.spawn(task, clients);
    Ok(())
}

async fn converse<F>(client: UnixStream, route: impl Fn(Call) -> F)
where
    F: Future<Output = Reply> + Send + 'static,
{
    let (from_client, to_client) = client.into_split();
    let (to_server, stripped) = tokio_util::io::simplex::new(4096);
    let service = service_fn(|request| {
        let reply = route(Call(request));
        async { Ok::<_, Infallible>(reply.await) }
    });
    let connection = TokioIo::new(tokio::io::join(stripped, to_client));
    tokio::select! {
        _ = http2::Builder::new(TokioExecutor::new()).serve_connection(connection, service) => {}
        _ = authority::strip(tokio::io::BufReader::new(from_client), to_server) => {}
    }
}
