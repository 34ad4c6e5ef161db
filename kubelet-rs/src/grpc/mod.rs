//! gRPC clients and servers on Unix sockets.

mod authority;
mod client;
mod server;

pub(crate) use self::client::{code_name, connect_once, unix_channel, with_timeout};
pub(crate) use self::server::serve;

/// Declares a module with the code that `build.rs` generated for a protobuf package.
macro_rules! generated_module {
    ($module:ident, $package:literal) => {
        #[allow(
            dead_code,
            unused_qualifications,
            clippy::all,
            clippy::allow_attributes_without_reason,
            reason = "generated code"
        )]
        pub(crate) mod $module {
            include!(concat!(env!("OUT_DIR"), "/", $package, ".rs"));
        }
    };
}
pub(crate) use generated_module;

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::time::Duration;

    use tonic::{Code, Status};
    use tonic_health::pb::HealthCheckRequest;
    use tonic_health::pb::health_client::HealthClient;

    use super::*;

    /// Serves a service that always fails with `status`, and returns what a client of it gets.
    async fn received(status: Status) -> Status {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("socket");
        let service = tower::service_fn(move |_| {
            std::future::ready(Ok::<_, Infallible>(status.clone().into_http()))
        });
        let tasks = component::Tasks::on_this_runtime();
        serve(&tasks, "test", socket.clone(), service)
            .await
            .unwrap();
        let mut client = HealthClient::new(unix_channel(socket));
        let request = HealthCheckRequest::default();
        with_timeout(Duration::from_secs(60), request, |request| {
            client.check(request)
        })
        .await
        .unwrap_err()
    }

    #[tokio::test]
    async fn a_long_error_message_is_not_lost() {
        let status = received(Status::not_found("x".repeat(100_000))).await;
        assert_eq!(status.code(), Code::NotFound);
        assert_eq!(status.message().len(), 100_000);
    }

    #[tokio::test]
    async fn an_unimplemented_method_is_named() {
        let status = received(Status::unimplemented("")).await;
        assert_eq!(status.code(), Code::Unimplemented);
        assert_eq!(
            status.message(),
            "/grpc.health.v1.Health/Check is not served"
        );
    }
}
