//! Named switches, which every kind of probe can read: as `/check/NAME`, a gRPC service, or the file `/tmp/NAME`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

#[derive(Clone)]
pub(crate) struct Switches {
    grpc: HealthReporter,
    tcp: Arc<Mutex<Option<TcpListener>>>,
}

pub(crate) fn file(name: &str) -> PathBuf {
    Path::new("/tmp").join(name)
}

impl Switches {
    pub(crate) fn new(grpc: HealthReporter) -> Self {
        Self {
            grpc,
            tcp: Arc::default(),
        }
    }

    pub(crate) async fn set(&self, name: &str, on: bool) -> Result<()> {
        match (file(name).exists(), on) {
            (false, true) => fs::write(file(name), "")?,
            (true, false) => fs::remove_file(file(name))?,
            _ => return Ok(()),
        }
        self.grpc
            .set_service_status(
                name,
                if on {
                    ServingStatus::Serving
                } else {
                    ServingStatus::NotServing
                },
            )
            .await;
        if name == "tcp" {
            // Nothing accepts these connections. The listen backlog holds more of them than any test's probes make.
            *self.tcp.lock().await = if on {
                Some(TcpListener::bind(crate::address(crate::SWITCHED_TCP_PORT)).await?)
            } else {
                None
            };
        }
        Ok(())
    }
}
