//! The node's HTTP endpoints: health, the HTTPS API, and the read-only port.

mod auth;
mod connection;
mod container_logs;
mod figures;
mod health;
mod listener;
mod node_logs;
mod request;
mod streams;
mod tls;
mod views;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::http::StatusCode;
use axum::routing::{MethodRouter, any, get, post};
use axum::{Router, middleware};
use component::{Connection, Tasks};
pub(crate) use health::spawn_healthz;
use request::Failure;

use crate::config::{AuthorizationMode, Config};
use crate::file_watch::FileWatcher;
use crate::identity::{self, ClientAuthorities, ServingCertificate};
use crate::registry::Registry;
use crate::runtime::Runtime;
use crate::stats::Stats;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot listen on {address}")]
    Listen {
        address: SocketAddr,
        source: std::io::Error,
    },
    #[error(transparent)]
    Identity(#[from] identity::Error),
    #[error(
        "tlsCipherSuites names no suite that is offered; those are ECDHE with AES-GCM or ChaCha20, and TLS 1.3's"
    )]
    NoCipherSuite,
    #[error("cannot set up TLS")]
    Tls(#[from] rustls::Error),
}

/// What the handlers read.
pub(crate) struct Node {
    pub(crate) tasks: Tasks,
    pub(crate) config: Arc<Config>,
    pub(crate) pods: Registry,
    pub(crate) runtime: Runtime,
    pub(crate) stats: Stats,
    pub(crate) watcher: FileWatcher,
}

/// Starts the HTTPS API and the read-only port, as far as they are enabled.
pub(crate) fn spawn(node: Node, connection: &Connection) -> Result<(), Error> {
    let tasks = &node.tasks.clone();
    let (config, node) = (node.config.clone(), Arc::new(node));
    if config.read_only_port != 0 {
        let address = SocketAddr::new(config.address, config.read_only_port);
        let routes = read_only_routes(tasks).with_state(node.clone());
        listener::serve(tasks, "read-only-server", address, None, routes)?;
    }
    if !config.enable_server {
        return Ok(());
    }
    if config.anonymous_auth && config.authorization_mode == AuthorizationMode::AlwaysAllow {
        tracing::warn!(
            config.port,
            "anyone who reaches this port can run commands in pods; set --anonymous-auth=false"
        );
    }
    let tls = tls::acceptor(
        &config,
        ServingCertificate::start(tasks, &config, connection, &node.watcher)?,
    )?;
    let authorities = config
        .client_ca_file
        .clone()
        .map(|path| ClientAuthorities::start(tasks, path, &node.watcher));
    let guard = auth::Guard::new(config.clone(), connection.clone(), authorities.transpose()?);
    // Around the router rather than in it, so that no route can be added outside the check.
    let routes = read_only_routes(tasks)
        .merge(debugging_routes(&config))
        .with_state(node);
    let guarded = Router::new()
        .fallback_service(routes)
        .layer(middleware::from_fn_with_state(Arc::new(guard), auth::check));
    listener::serve(
        tasks,
        "https-server",
        SocketAddr::new(config.address, config.port),
        Some(tls),
        guarded,
    )
}

fn read_only_routes(tasks: &Tasks) -> Router<Arc<Node>> {
    health::routes(tasks)
        .merge(figures::routes())
        .route("/pods", get(views::pods))
        .route("/pods/", get(views::pods))
}

fn debugging_routes(config: &Config) -> Router<Arc<Node>> {
    let disabled = |what| any((StatusCode::METHOD_NOT_ALLOWED, what));
    let node_logs = if config.enable_system_log_handler {
        get(node_logs::serve)
    } else {
        disabled("logs endpoint is disabled.")
    };
    let routes: [(_, MethodRouter<_>); _] = [
        (
            "/containerLogs/{namespace}/{pod}/{container}",
            get(container_logs::serve),
        ),
        ("/exec/{*container}", get(streams::exec).post(streams::exec)),
        (
            "/attach/{*container}",
            get(streams::attach).post(streams::attach),
        ),
        (
            "/portForward/{*pod}",
            get(streams::port_forward).post(streams::port_forward),
        ),
        ("/run/{*container}", post(streams::run)),
        ("/runningpods", get(views::running_pods)),
        ("/runningpods/", get(views::running_pods)),
        ("/configz", get(views::configuration)),
        ("/logs", node_logs.clone()),
        ("/logs/", node_logs.clone()),
        ("/logs/{*path}", node_logs),
    ];
    routes
        .into_iter()
        .fold(Router::new(), |router, (path, handler)| {
            router.route(
                path,
                if config.enable_debugging_handlers {
                    handler
                } else {
                    disabled("Debug endpoints are disabled.")
                },
            )
        })
}
