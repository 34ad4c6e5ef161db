//! Debian's Prometheus, beside the control plane.

use std::net::{SocketAddr, TcpListener};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::missing_value::required;
use crate::{ObjectExt, Value, json, lab, run};

pub struct Prometheus {
    process: Child,
    address: SocketAddr,
    _directory: TempDir,
}

impl Prometheus {
    /// `prometheus` or `promtool`.
    pub fn program(name: &str) -> Command {
        Command::new(format!("{}/usr/bin/{name}", lab::env_value("PROMETHEUS")))
    }

    pub fn scraping(jobs: &[Value]) -> Self {
        lab::enter_network();
        let address = TcpListener::bind("127.0.0.1:0")
            .and_then(|free| free.local_addr())
            .expect("a free port");
        let directory = tempfile::tempdir().expect("a temporary directory");
        let config = json!({"global": {"scrape_interval": "5s"}, "scrape_configs": jobs});
        std::fs::write(directory.path().join("config"), config.to_string())
            .expect("room for a file");
        let mut command = Self::program("prometheus");
        command
            .args([
                "--config.file=config",
                &format!("--web.listen-address={address}"),
            ])
            .current_dir(directory.path());
        let process = command
            .arg("--storage.tsdb.path=data")
            .stderr(Stdio::null())
            .spawn()
            .expect("Prometheus");
        Self {
            process,
            address,
            _directory: directory,
        }
    }

    /// Runs an instant query. The result is empty while Prometheus is starting.
    pub fn query(&self, expression: &str) -> Vec<Value> {
        let mut promtool = Self::program("promtool");
        promtool.args([
            "query",
            "instant",
            "--format=json",
            &format!("http://{}", self.address),
            expression,
        ]);
        serde_json::from_str::<Value>(&run(&mut promtool, b"").stdout)
            .unwrap_or_default()
            .items()
            .to_vec()
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

/// The sum of a metric's series in Prometheus' text format. A metric with no series counts as missing, not as zero.
#[track_caller]
pub fn metric_sum(page: &str, name: &str) -> f64 {
    let series = page.lines().filter(|line| {
        line.strip_prefix(name)
            .is_some_and(|rest| rest.starts_with([' ', '{']))
    });
    let values = series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
    let sum = values.reduce(|sum, value| sum + value);
    required(sum, format_args!("the metric {name}"))
}
