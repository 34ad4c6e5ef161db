//! `/healthz`. It covers the process and its tasks. The runtime's health is reported in the Node's conditions.

use std::fmt::Write;
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::middleware::map_request;
use axum::routing::get;
use component::Tasks;
use component::metrics::register;
use futures::FutureExt;
use prometheus::{IntCounterVec, IntGaugeVec, opts};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::error::Error;
use super::listener;
use super::request::QueryParams;
use crate::config::Config;

/// The names of upstream's checks. Each task with a heartbeat adds a check of its own.
const UPSTREAM_CHECKS: [&str; 3] = ["ping", "log", crate::pod::SYNC_LOOP];

static HEALTHCHECK: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    register(IntGaugeVec::new(
        opts!(
            "kubernetes_healthcheck",
            "The last result of a health check."
        ),
        &["name", "type"],
    ))
});
static HEALTHCHECKS_TOTAL: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let options = opts!(
        "kubernetes_healthchecks_total",
        "The results of all health checks."
    );
    register(IntCounterVec::new(options, &["name", "status", "type"]))
});

/// A start takes longer only if it waits for the runtime, which `/healthz` does not cover.
const MAX_WAIT_FOR_START: Duration = Duration::from_secs(5);

/// The first answers wait for `started`, since scripts take one as the sign that the other ports are open.
pub(crate) fn spawn_healthz(
    tasks: &Tasks,
    config: &Config,
    started: CancellationToken,
) -> Result<(), Error> {
    if config.healthz_port == 0 {
        return Ok(());
    }
    let address = SocketAddr::new(config.healthz_bind_address, config.healthz_port);
    let deadline = Instant::now() + MAX_WAIT_FOR_START;
    let wait_for_start = map_request(move |request: Request| {
        timeout_at(deadline, started.clone().cancelled_owned()).map(|_| request)
    });
    listener::serve(
        tasks,
        "healthz-server",
        address,
        None,
        routes(tasks).layer(wait_for_start),
    )
}

pub(super) fn routes<S: Clone + Send + Sync + 'static>(tasks: &Tasks) -> Router<S> {
    Router::new()
        .route("/healthz", get(all_checks))
        .route("/healthz/{check}", get(one_check))
        .with_state(tasks.clone())
}

/// Each check, and whether it passes.
fn checks(tasks: &Tasks) -> Vec<(&'static str, bool)> {
    let stalled = tasks.stalled().borrow().clone();
    let mut task_checks = tasks.names_with_heartbeat();
    task_checks.retain(|name| !UPSTREAM_CHECKS.contains(name));
    let names = UPSTREAM_CHECKS.into_iter().chain(task_checks);
    names.map(|name| (name, !stalled.contains(&name))).collect()
}

/// As upstream's `handleRootHealth`.
async fn all_checks(State(tasks): State<Tasks>, query: QueryParams) -> (StatusCode, String) {
    let mut lines = String::new();
    let mut is_healthy = true;
    for (name, passes) in checks(&tasks) {
        if query.all("exclude").any(|excluded| excluded == name) {
            writeln!(lines, "[+]{name} excluded: ok").ok();
            continue;
        }
        let (status, line) = if passes {
            ("success", format!("[+]{name} ok\n"))
        } else {
            ("error", format!("[-]{name} failed: it has stalled\n"))
        };
        HEALTHCHECK
            .with_label_values(&[name, "healthz"])
            .set(passes.into());
        HEALTHCHECKS_TOTAL
            .with_label_values(&[name, status, "healthz"])
            .inc();
        lines += &line;
        is_healthy &= passes;
    }
    if !is_healthy {
        (
            StatusCode::INTERNAL_SERVER_ERROR,
            lines + "healthz check failed\n",
        )
    } else if query.first("verbose").is_some() {
        (StatusCode::OK, lines + "healthz check passed\n")
    } else {
        (StatusCode::OK, "ok".to_owned())
    }
}

async fn one_check(
    State(tasks): State<Tasks>,
    Path(check): Path<String>,
) -> (StatusCode, &'static str) {
    match checks(&tasks).into_iter().find(|(name, _)| *name == check) {
        Some((_, true)) => (StatusCode::OK, "ok"),
        Some((_, false)) => (
            StatusCode::INTERNAL_SERVER_ERROR,
            "internal server error: it has stalled\n",
        ),
        None => (StatusCode::NOT_FOUND, "404 page not found\n"),
    }
}
