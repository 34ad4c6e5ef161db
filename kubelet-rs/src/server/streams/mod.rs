//! Exec, attach and port-forward. The runtime gives a URL for each, and a session connects the client to that.

mod remote_command;
mod runtime_server;
mod session;
mod spdy;
mod splice;
mod websocket;

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::response::Response;

use self::session::Session;
use super::request::{HttpError, QueryParams, find_pod, find_running_container};
use super::state::ServerState;
use crate::runtime::cri;

type HandlerResult = Result<Response, HttpError>;

#[derive(Clone, Copy)]
struct StreamOptions {
    stdin: bool,
    stdout: bool,
    stderr: bool,
    tty: bool,
}

impl StreamOptions {
    fn of(query: &QueryParams) -> Result<Self, HttpError> {
        let [stdin, stdout, stderr, tty] =
            ["input", "output", "error", "tty"].map(|name| query.is_true(name));
        // With a TTY, stderr is merged into stdout.
        let stderr = stderr && !tty;
        if !(stdin || stdout || stderr) {
            return Err(HttpError::bad_request(
                "you must specify at least 1 of stdin, stdout, stderr",
            ));
        }
        Ok(Self {
            stdin,
            stdout,
            stderr,
            tty,
        })
    }
}

pub(super) async fn exec(
    state: State<Arc<ServerState>>,
    path: Path<String>,
    query: QueryParams,
    request: Request,
) -> HandlerResult {
    let options = StreamOptions::of(&query)?;
    let (pod, container) = find_running_container(&state.pods, &path)?;
    let container_id = container.id.clone();
    let cmd = query.all("command").map(str::to_owned).collect();
    let cri_request = cri::ExecRequest {
        container_id: container_id.to_string(),
        cmd,
        tty: options.tty,
        stdin: options.stdin,
        stdout: options.stdout,
        stderr: options.stderr,
    };
    let url = state.runtime.call(cri_request).await?.url;
    let session = Session::new(&state, "exec", &pod, url, request);
    session.remote_command(options).await
}

pub(super) async fn attach(
    state: State<Arc<ServerState>>,
    path: Path<String>,
    query: QueryParams,
    request: Request,
) -> HandlerResult {
    let options = StreamOptions::of(&query)?;
    let (pod, container) = find_running_container(&state.pods, &path)?;
    let cri_request = cri::AttachRequest {
        container_id: container.id.to_string(),
        stdin: options.stdin,
        tty: options.tty,
        stdout: options.stdout,
        stderr: options.stderr,
    };
    let url = state.runtime.call(cri_request).await?.url;
    let session = Session::new(&state, "attach", &pod, url, request);
    session.remote_command(options).await
}

pub(super) async fn port_forward(
    state: State<Arc<ServerState>>,
    path: Path<String>,
    query: QueryParams,
    request: Request,
) -> HandlerResult {
    let parse = |port: &str| match port.parse::<u16>() {
        Ok(port @ 1..) => Ok(i32::from(port)),
        _ => Err(HttpError::bad_request(format!("{port:?} is not a port"))),
    };
    let port = query
        .all("port")
        .flat_map(|ports| ports.split(','))
        .map(parse)
        .collect::<Result<_, _>>()?;
    let pod = find_pod(&state.pods, &path)?;
    let sandbox = pod
        .runtime_status
        .ready_sandbox()
        .ok_or_else(|| HttpError::internal("the pod has no running sandbox"))?;
    let cri_request = cri::PortForwardRequest {
        pod_sandbox_id: sandbox.id.to_string(),
        port,
    };
    let url = state.runtime.call(cri_request).await?.url;
    let session = Session::new(&state, "portforward", &pod, url, request);
    session.port_forward().await
}

/// `/run` runs a command and waits for it to exit. The command is in the query or in a form, and is split at spaces.
pub(super) async fn run(
    state: State<Arc<ServerState>>,
    path: Path<String>,
    query: QueryParams,
    form: String,
) -> HandlerResult {
    let form = QueryParams::parse(&form);
    let command = form
        .first("cmd")
        .or(query.first("cmd"))
        .ok_or_else(|| HttpError::bad_request("cmd is missing"))?;
    let (_, container) = find_running_container(&state.pods, &path)?;
    let container_id = container.id.clone();
    let cri_request = cri::ExecSyncRequest {
        container_id: container_id.to_string(),
        cmd: command.split(' ').map(str::to_owned).collect(),
        timeout: 0,
    };
    let response = state.runtime.call(cri_request).await?;
    if response.exit_code != 0 {
        let code = response.exit_code;
        let stderr = String::from_utf8_lossy(&response.stderr);
        return Err(HttpError::internal(format!(
            "command '{command}' exited with {code}: {stderr}"
        )));
    }
    Ok(Response::new(
        [response.stdout, response.stderr].concat().into(),
    ))
}
