//! One run of a probe, by any of its four means.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ExecAction, GRPCAction, HTTPGetAction, Probe, TCPSocketAction};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tonic::Code;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use super::Target;
use super::http::{self, Address, Get};
use crate::spec::expand::expand;

const USER_AGENT: &str = "kube-probe/1.34";
const LONGEST_OUTPUT: usize = 10 << 10;

pub(super) enum Outcome {
    Passed,
    /// Passed, with something to tell.
    Warning(String),
    Failed(String),
    /// The probe could not be made, which says nothing about the container.
    Unknown(String),
}

impl Outcome {
    pub(super) fn passed(&self) -> Option<bool> {
        match self {
            Self::Passed | Self::Warning(_) => Some(true),
            Self::Failed(_) => Some(false),
            Self::Unknown(_) => None,
        }
    }
}

pub(super) async fn run(target: &Target, probe: &Probe, timeout: Duration) -> Outcome {
    let Probe {
        exec,
        http_get,
        tcp_socket,
        grpc,
        // The schedule's.
        failure_threshold: _,
        initial_delay_seconds: _,
        period_seconds: _,
        success_threshold: _,
        termination_grace_period_seconds: _,
        timeout_seconds: _,
    } = probe;
    let outcome = match (exec, http_get, tcp_socket, grpc) {
        (Some(action), ..) => by_exec(target, action, timeout).await,
        (_, Some(action), ..) => by_http(target, action, timeout).await,
        (_, _, Some(action), _) => by_tcp(target, action, timeout).await,
        (.., Some(action)) => Box::pin(by_grpc(target, action, timeout)).await,
        _ => Err("missing probe handler".to_owned()),
    };
    outcome.unwrap_or_else(Outcome::Unknown)
}

async fn by_exec(
    target: &Target,
    ExecAction { command }: &ExecAction,
    timeout: Duration,
) -> Result<Outcome, String> {
    // As upstream, only variables with a literal value are known here.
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
        Ok(reply) if reply.exit_code == 0 => Ok(Outcome::Passed),
        Ok(reply) => {
            let output: Vec<u8> = reply
                .stdout
                .into_iter()
                .chain(reply.stderr)
                .take(LONGEST_OUTPUT)
                .collect();
            Ok(Outcome::Failed(
                String::from_utf8_lossy(&output).into_owned(),
            ))
        }
        Err(error) if error.code == Code::DeadlineExceeded => Ok(Outcome::Failed(format!(
            "command timed out: {:?} timed out after {timeout:?}",
            command.join(" ")
        ))),
        Err(error) => Err(error.to_string()),
    }
}

async fn by_http(
    target: &Target,
    action: &HTTPGetAction,
    timeout: Duration,
) -> Result<Outcome, String> {
    let get = Get::new(target, action, USER_AGENT)?;
    let deadline = Instant::now() + timeout;
    let reply = match timeout_at(deadline, get.send())
        .await
        .unwrap_or(Err(http::Error::TimedOut))
    {
        Ok(reply) => reply,
        Err(error) => return Ok(Outcome::Failed(format!("Get \"{}\": {error}", get.url))),
    };
    let status = reply.status();
    // As upstream's `DoHTTPProbe`: a body that cannot be read says nothing about the container.
    let body = match timeout_at(deadline, reply.body()).await {
        Ok(body) => body.map_err(|error| error.to_string())?,
        Err(_) => return Err(
            "context deadline exceeded (Client.Timeout or context cancellation while reading body)"
                .to_owned(),
        ),
    };
    Ok(if status.is_success() {
        Outcome::Passed
    } else if status.is_redirection() {
        Outcome::Warning(format!("Probe terminated redirects, Response body: {body}"))
    } else {
        // The body could hold anything, and an event is widely readable.
        Outcome::Failed(format!(
            "HTTP probe failed with statuscode: {}",
            status.as_u16()
        ))
    })
}

async fn by_tcp(
    target: &Target,
    TCPSocketAction { host, port }: &TCPSocketAction,
    timeout: Duration,
) -> Result<Outcome, String> {
    let address = Address::new(target, host.as_deref(), port)?;
    Ok(
        match tokio::time::timeout(
            timeout,
            TcpStream::connect((address.host.as_str(), address.port)),
        )
        .await
        {
            Ok(Ok(_)) => Outcome::Passed,
            Ok(Err(error)) => Outcome::Failed(http::Error::Connect(address, error).to_string()),
            Err(_) => Outcome::Failed(format!("dial tcp {address}: i/o timeout")),
        },
    )
}

async fn by_grpc(
    target: &Target,
    GRPCAction { port, service }: &GRPCAction,
    timeout: Duration,
) -> Result<Outcome, String> {
    use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
    let address = Address::new(target, None, &IntOrString::Int(*port))?;
    let endpoint = tonic::transport::Endpoint::from_shared(format!("http://{address}"))
        .and_then(|to| to.user_agent(USER_AGENT));
    let channel = endpoint.map_err(|error| error.to_string())?.connect_lazy();
    let mut client = HealthClient::new(channel).max_decoding_message_size(LONGEST_OUTPUT);
    let check = client.check(HealthCheckRequest {
        service: service.clone().unwrap_or_default(),
    });
    let problem = match tokio::time::timeout(timeout, check).await {
        Ok(Ok(reply)) => match reply.get_ref().status() {
            ServingStatus::Serving => return Ok(Outcome::Passed),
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
    Ok(Outcome::Failed(problem))
}
