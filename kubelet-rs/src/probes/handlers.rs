//! Runs a probe once, with its `exec`, `httpGet`, `tcpSocket` or `grpc` handler.

use std::time::Duration;

use component::features::Gate;
use k8s_openapi::api::core::v1::{ExecAction, GRPCAction, HTTPGetAction, Probe, TCPSocketAction};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tonic::Code;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use super::http::{self, HttpGetRequest, InvalidAction};
use super::results::ProbeResult;
use super::target::{Address, AddressError, ProbeTarget};
use crate::spec::expand::expand;

const PROGRAM: &str = "kube-probe";
const MAX_OUTPUT_BYTES: usize = 10 << 10;

/// The result of one attempt, with the output for its event.
pub(super) enum Outcome {
    Success,
    /// A success that also causes a `ProbeWarning` event.
    Warning(String),
    Failure(String),
    Unknown(ProbeError),
}

/// Why a probe could not be run. This says nothing about the container's health.
#[derive(Debug, thiserror::Error)]
pub(super) enum ProbeError {
    #[error("missing probe handler")]
    MissingHandler,
    #[error(transparent)]
    Exec(crate::runtime::Error),
    #[error(transparent)]
    Address(#[from] AddressError),
    #[error(transparent)]
    HttpAction(#[from] InvalidAction),
    #[error(transparent)]
    ReadBody(http::Error),
    #[error(
        "context deadline exceeded (Client.Timeout or context cancellation while reading body)"
    )]
    ReadBodyTimeout,
    #[error(transparent)]
    GrpcEndpoint(tonic::transport::Error),
}

impl Outcome {
    pub(super) fn result(&self) -> ProbeResult {
        match self {
            Self::Success | Self::Warning(_) => ProbeResult::Success,
            Self::Failure(_) => ProbeResult::Failure,
            Self::Unknown(_) => ProbeResult::Unknown,
        }
    }
}

pub(super) async fn run(target: &ProbeTarget, probe: &Probe, timeout: Duration) -> Outcome {
    let Probe {
        exec,
        http_get,
        tcp_socket,
        grpc,
        // `Schedule` and `Prober` handle these.
        failure_threshold: _,
        initial_delay_seconds: _,
        period_seconds: _,
        success_threshold: _,
        termination_grace_period_seconds: _,
        timeout_seconds: _,
    } = probe;
    let outcome = match (exec, http_get, tcp_socket, grpc) {
        (Some(action), ..) => run_exec(target, action, timeout).await,
        (_, Some(action), ..) => run_http_get(target, action, timeout).await,
        (_, _, Some(action), _) => run_tcp_socket(target, action, timeout).await,
        (.., Some(action)) => Box::pin(run_grpc(target, action, timeout)).await,
        _ => Err(ProbeError::MissingHandler),
    };
    outcome.unwrap_or_else(Outcome::Unknown)
}

async fn run_exec(
    target: &ProbeTarget,
    ExecAction { command }: &ExecAction,
    timeout: Duration,
) -> Result<Outcome, ProbeError> {
    // As upstream's `ExpandContainerCommandOnlyStatic`: only variables with a literal value are expanded.
    let literal = |name: &str| {
        let variable = target
            .container
            .env
            .iter()
            .flatten()
            .rfind(|variable| variable.name == name)?;
        Some(variable.value.as_deref().unwrap_or_default())
    };
    let command: Vec<_> = command
        .iter()
        .flatten()
        .map(|word| expand(word, literal))
        .collect();
    match target
        .runtime
        .exec_sync(&target.container_id, command.clone(), Some(timeout))
        .await
    {
        Ok(reply) if reply.exit_code == 0 => Ok(Outcome::Success),
        Ok(reply) => {
            let output: Vec<u8> = reply
                .stdout
                .into_iter()
                .chain(reply.stderr)
                .take(MAX_OUTPUT_BYTES)
                .collect();
            Ok(Outcome::Failure(
                String::from_utf8_lossy(&output).into_owned(),
            ))
        }
        Err(error)
            if error.code == Code::DeadlineExceeded
                && target.features.enabled(Gate::ExecProbeTimeout) =>
        {
            Ok(Outcome::Failure(format!(
                "command timed out: {:?} timed out after {timeout:?}",
                command.join(" ")
            )))
        }
        Err(error) => Err(ProbeError::Exec(error)),
    }
}

async fn run_http_get(
    target: &ProbeTarget,
    action: &HTTPGetAction,
    timeout: Duration,
) -> Result<Outcome, ProbeError> {
    let get = HttpGetRequest::new(target, action, PROGRAM)?;
    let deadline = Instant::now() + timeout;
    let reply = match timeout_at(deadline, get.send())
        .await
        .unwrap_or(Err(http::Error::TimedOut))
    {
        Ok(reply) => reply,
        Err(error) => return Ok(Outcome::Failure(format!("Get \"{}\": {error}", get.url))),
    };
    let status = reply.status();
    // As upstream's `DoHTTPProbe`: a body that cannot be read says nothing about the container.
    let body = timeout_at(deadline, reply.body())
        .await
        .map_err(|_| ProbeError::ReadBodyTimeout)?
        .map_err(ProbeError::ReadBody)?;
    Ok(if status.is_success() {
        Outcome::Success
    } else if status.is_redirection() {
        Outcome::Warning(format!("Probe terminated redirects, Response body: {body}"))
    } else {
        // The body is left out, because it may hold secrets and many users can read events.
        Outcome::Failure(format!(
            "HTTP probe failed with statuscode: {}",
            status.as_u16()
        ))
    })
}

async fn run_tcp_socket(
    target: &ProbeTarget,
    TCPSocketAction { host, port }: &TCPSocketAction,
    timeout: Duration,
) -> Result<Outcome, ProbeError> {
    let address = Address::new(target, host.as_deref(), port)?;
    let connect = TcpStream::connect((address.host.as_str(), address.port));
    Ok(match tokio::time::timeout(timeout, connect).await {
        Ok(Ok(_)) => Outcome::Success,
        Ok(Err(error)) => Outcome::Failure(http::Error::Connect(address, error).to_string()),
        Err(_) => Outcome::Failure(format!("dial tcp {address}: i/o timeout")),
    })
}

async fn run_grpc(
    target: &ProbeTarget,
    GRPCAction {
        port,
        service,
        // Admission refuses all but plain text.
        mode: _,
    }: &GRPCAction,
    timeout: Duration,
) -> Result<Outcome, ProbeError> {
    let address = Address::new(target, None, &IntOrString::Int(*port))?;
    let endpoint = tonic::transport::Endpoint::from_shared(format!("http://{address}"))
        .and_then(|endpoint| endpoint.user_agent(target.user_agent(PROGRAM)));
    let channel = endpoint.map_err(ProbeError::GrpcEndpoint)?.connect_lazy();
    let mut client = HealthClient::new(channel).max_decoding_message_size(MAX_OUTPUT_BYTES);
    let check = client.check(HealthCheckRequest {
        service: service.clone().unwrap_or_default(),
    });
    let output = match tokio::time::timeout(timeout, check).await {
        Ok(Ok(reply)) => match reply.get_ref().status() {
            ServingStatus::Serving => return Ok(Outcome::Success),
            status => format!(
                "service unhealthy (responded with {:?})",
                status.as_str_name()
            ),
        },
        Ok(Err(status)) if status.code() == Code::Unimplemented => {
            "error: this server does not implement the grpc health protocol (grpc.health.v1.Health)"
                .to_owned()
        }
        Ok(Err(status)) => format!(
            "error: health rpc probe failed: {}",
            crate::runtime::Error::from(status)
        ),
        Err(_) => format!("timeout: health rpc did not complete within {timeout:?}"),
    };
    Ok(Outcome::Failure(output))
}
