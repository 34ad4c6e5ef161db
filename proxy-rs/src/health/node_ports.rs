//! Health check node ports, which tell a load balancer whether this node has endpoints of a Service.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::response::IntoResponse;
use axum::{Json, Router};
use component::Tasks;
use serde_json::json;
use tokio::sync::watch;

use super::{Progress, listen_when_free, status};
use crate::frontends::{Address, Change, Frontend, Kind};
use crate::network::{Network, local_addresses};

pub(crate) struct NodePorts {
    tasks: Tasks,
    progress: Arc<Progress>,
    checks: HashMap<Address, Arc<Frontend>>,
    /// A server ends when its sender is dropped.
    servers: HashMap<SocketAddr, watch::Sender<Arc<Frontend>>>,
}

impl NodePorts {
    pub fn new(progress: Arc<Progress>, tasks: Tasks) -> Self {
        Self {
            tasks,
            progress,
            checks: HashMap::new(),
            servers: HashMap::new(),
        }
    }

    pub fn update(&mut self, network: &Network, changes: &[Change]) {
        let mut changed = false;
        for change in changes {
            changed |= self.checks.remove(&change.address).is_some();
            if let Some(check) = change
                .new
                .as_ref()
                .filter(|new| new.kind == Kind::HealthCheck)
            {
                self.checks.insert(change.address, check.clone());
                changed = true;
            }
        }
        if changed {
            self.refresh(network);
        }
    }

    /// Serves each check on the addresses that the node has now.
    pub fn refresh(&mut self, network: &Network) {
        let ips = if self.checks.is_empty() {
            Vec::new()
        } else {
            listening_addresses(network)
        };
        let mut old_servers = std::mem::take(&mut self.servers);
        for (address, check) in &self.checks {
            for ip in ips.iter().filter(|ip| address.family().has(**ip)) {
                let address = SocketAddr::new(*ip, address.port);
                let server = old_servers.remove(&address).unwrap_or_else(|| {
                    let (sender, check) = watch::channel(check.clone());
                    let server = serve(address, check, self.progress.clone());
                    self.tasks.spawn_finite("health-check-node-port", server);
                    sender
                });
                server.send_replace(check.clone());
                self.servers.insert(address, server);
            }
        }
    }
}

fn listening_addresses(network: &Network) -> Vec<IpAddr> {
    let local = local_addresses()
        .inspect_err(|error| tracing::warn!(%error, "cannot list the node's addresses"));
    let local = local.unwrap_or_default();
    let within = |range: &ipnet::IpNet| match range.prefix_len() {
        0 => vec![range.network()],
        _ => local
            .iter()
            .copied()
            .filter(|ip| range.contains(ip))
            .collect(),
    };
    let mut ips: Vec<_> = network.node_port_ranges.iter().flat_map(within).collect();
    ips.sort();
    ips.dedup();
    ips
}

async fn serve(
    address: SocketAddr,
    check: watch::Receiver<Arc<Frontend>>,
    progress: Arc<Progress>,
) {
    let ended =
        |mut check: watch::Receiver<_>| async move { while check.changed().await.is_ok() {} };
    let listener = tokio::select! {
        listener = listen_when_free(address, true) => listener,
        () = ended(check.clone()) => return,
    };
    let stop = ended(check.clone());
    let routes = Router::new()
        .fallback(move || std::future::ready(answer(&check.borrow(), progress.is_live())));
    if let Err(error) = axum::serve(listener, routes)
        .with_graceful_shutdown(stop)
        .await
    {
        tracing::warn!(%address, %error, "cannot serve a health check node port");
    }
}

fn answer(check: &Frontend, live: bool) -> axum::response::Response {
    let ((namespace, name), count) = (check.service.name.parts(), check.target.backends().len());
    let service = json!({"namespace": namespace, "name": name});
    let body = json!({"service": service, "localEndpoints": count, "serviceProxyHealthy": live});
    (
        status(live && count > 0),
        [("X-Load-Balancing-Endpoint-Weight", count.to_string())],
        Json(body),
    )
        .into_response()
}
