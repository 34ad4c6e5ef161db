//! `/healthz`. It covers the process and its tasks. The runtime's health is reported in the Node's conditions.

use std::fmt::Write;
use std::net::SocketAddr;
use std::sync::LazyLock;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use component::Tasks;
use component::metrics::register;
use prometheus::{IntCounterVec, IntGaugeVec, opts};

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

pub(crate) fn spawn_healthz(tasks: &Tasks, config: &Config) -> Result<(), Error> {
    if config.healthz_port == 0 {
        return Ok(());
    }
    let address = SocketAddr::new(config.healthz_bind_address, config.healthz_port);
    listener::serve(tasks, "healthz-server", address, None, routes(tasks))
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
