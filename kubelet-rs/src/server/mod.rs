//! The node's HTTP endpoints: health, the HTTPS API, the read-only port, and the Pods API.

mod auth;
mod checkpoint;
mod configz;
mod connection;
mod container_logs;
mod error;
mod health;
mod listener;
mod log_query;
mod metrics;
mod node_logs;
mod pods;
mod pods_api;
mod request;
mod request_metrics;
mod state;
mod streams;
mod tls;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::Path;
use axum::http::{StatusCode, header};
use axum::routing::{MethodRouter, any, get, post};
use axum::{Router, middleware};
use component::features::Gate;
use component::{ClientHandle, Tasks};

use self::error::Error;
pub(crate) use self::health::spawn_healthz;
pub(crate) use self::pods_api::serve_pods_api;
use self::request::QueryParams;
pub(crate) use self::state::ServerState;
use crate::config::{AuthorizationMode, Config};
use crate::identity::{ClientCaBundle, ServingCertificate, crypto_provider};

/// Loads what [`spawn`] and [`spawn_healthz`] do, and serves nothing. Blocks.
pub(crate) fn try_load(config: &Config) -> Result<(), Error> {
    let https_port = if config.enable_server { config.port } else { 0 };
    let addresses = [
        (config.healthz_bind_address, config.healthz_port),
        (config.address, config.read_only_port),
        (config.address, https_port),
    ];
    for (ip, port) in addresses.into_iter().filter(|(_, port)| *port != 0) {
        listener::try_address(SocketAddr::new(ip, port))?;
    }
    if config.enable_server {
        tls::cipher_suites(&config.tls_cipher_suites, crypto_provider().cipher_suites)?;
        tls::curves(&config.tls_curve_preferences, crypto_provider().kx_groups)?;
        ServingCertificate::try_load(config)?;
        if let Some(path) = &config.client_ca_file {
            ClientCaBundle::try_load(path)?;
        }
    }
    Ok(())
}

/// Starts the HTTPS API and the read-only port, if they are enabled. It reads the certificate files, and so blocks.
pub(crate) fn spawn(state: ServerState, connection: &ClientHandle) -> Result<(), Error> {
    let tasks = &state.tasks.clone();
    let config = state.config.clone();
    let state = Arc::new(state);
    if config.read_only_port != 0 {
        let address = SocketAddr::new(config.address, config.read_only_port);
        let routes = read_only_routes(tasks)
            .merge(debugging_routes(&config, false))
            .with_state(state.clone())
            .layer(middleware::from_fn_with_state(
                "readonly",
                request_metrics::record,
            ));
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
        ServingCertificate::start(tasks, &config, connection, &state.file_watcher)?,
    )?;
    let client_ca = config
        .client_ca_file
        .clone()
        .map(|path| ClientCaBundle::start(tasks, path, &state.file_watcher));
    let auth_filter =
        auth::AuthFilter::new(config.clone(), connection.clone(), client_ca.transpose()?);
    let routes = read_only_routes(tasks)
        .merge(debugging_routes(&config, config.enable_debugging_handlers))
        .route(
            "/configz",
            if_enabled(config.enable_debugging_handlers, get(configz::serve)),
        )
        .merge(checkpoint_routes(&config))
        .merge(zpages(&config))
        .with_state(state);
    // The filter wraps the whole router, so that no route can be added that bypasses it.
    let filtered = Router::new()
        .fallback_service(routes)
        .layer(middleware::from_fn_with_state(
            Arc::new(auth_filter),
            auth::filter,
        ))
        .layer(middleware::from_fn_with_state(
            "readwrite",
            request_metrics::record,
        ));
    listener::serve(
        tasks,
        "https-server",
        SocketAddr::new(config.address, config.port),
        Some(tls),
        filtered,
    )
}

fn read_only_routes(tasks: &Tasks) -> Router<Arc<ServerState>> {
    health::routes(tasks)
        .merge(metrics::routes())
        .route("/pods", only_get(get(pods::list)))
        .route("/pods/", only_get(get(pods::list)))
}

fn checkpoint_routes(config: &Config) -> Router<Arc<ServerState>> {
    if !config.enable_debugging_handlers || !config.features.enabled(Gate::ContainerCheckpoint) {
        return Router::new();
    }
    Router::new().route(
        "/checkpoint/{namespace}/{pod}/{container}",
        post(checkpoint::serve),
    )
}

fn zpages(config: &Config) -> Router<Arc<ServerState>> {
    if !config.enable_debugging_handlers {
        return Router::new();
    }
    // As upstream, `/statusz` lists only the paths that describe the daemon itself.
    let paths = ["/configz", "/healthz", "/metrics"];
    component::zpages::routes("kubelet", config.features, &config.flagz, &paths)
}

type Handler = MethodRouter<Arc<ServerState>>;

fn disabled(message: &'static str) -> Handler {
    any((StatusCode::METHOD_NOT_ALLOWED, message))
}

/// As upstream's `GETOnlyRestfulFilter`. By itself, axum would also answer HEAD.
fn only_get(handler: Handler) -> Handler {
    let refuse = async || (StatusCode::METHOD_NOT_ALLOWED, [(header::ALLOW, "GET")]);
    handler.head(refuse).fallback(refuse)
}

fn if_enabled(is_enabled: bool, handler: Handler) -> Handler {
    if is_enabled {
        handler
    } else {
        disabled("Debug endpoints are disabled.")
    }
}

fn debugging_routes(config: &Config, is_enabled: bool) -> Router<Arc<ServerState>> {
    let node_logs = if config.enable_system_log_handler {
        let may_query =
            config.enable_system_log_query && config.features.enabled(Gate::NodeLogQuery);
        only_get(get(
            async move |path: Option<Path<String>>, params: QueryParams| {
                if may_query && params.first("query").is_some() {
                    log_query::serve(&params).await
                } else {
                    node_logs::serve_file(path.as_ref().map_or("", |path| path)).await
                }
            },
        ))
    } else {
        disabled("logs endpoint is disabled.")
    };
    let routes: [(_, Handler); _] = [
        (
            "/containerLogs/{namespace}/{pod}/{container}",
            only_get(get(container_logs::serve)),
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
        ("/runningpods", only_get(get(pods::list_running))),
        ("/runningpods/", only_get(get(pods::list_running))),
        ("/logs", node_logs.clone()),
        ("/logs/", node_logs.clone()),
        ("/logs/{*path}", node_logs),
    ];
    routes
        .into_iter()
        .fold(Router::new(), |router, (path, handler)| {
            router.route(path, if_enabled(is_enabled, handler))
        })
}
