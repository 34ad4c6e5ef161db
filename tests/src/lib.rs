//! The harness of the black-box tests. They run against a lab that is already up, and see only what a user can.
//!
//! ```text
//! let test = Test::new();
//! let pod = test.pod("web", "containers: [{sh: echo hello}]\nrestartPolicy: Never");
//! pod.until_phase("Succeeded");
//! assert_eq!(pod.logs("main"), "hello\n");
//! ```
//!
//! Everything blocks, and panics with the cause when it fails. API objects are plain JSON values.

mod absent;
pub mod api;
mod churn;
mod command;
pub mod driver;
mod expected_failure;
mod http;
mod knob;
pub mod lab;
mod load;
mod node;
mod pod;
mod prometheus;
mod resources;
mod spec;
pub mod storage;
mod test;
mod view;
mod wait;

pub use churn::Churn;
pub use command::{Background, Output, run};
pub use expected_failure::{assert_that, must_fail, upstream_kubelet_fails, upstream_proxy_fails};
pub use http::http_get;
pub use knob::knob;
pub use lab::Daemon;
pub use load::failures_during;
pub use node::{Node, Throwaway};
pub use pod::Pod;
pub use prometheus::{Prometheus, metric_sum};
pub use resources::{cgroup_tree, clean_up, hogs, resize, shutdown, widgets};
pub use serde_json::{Value, json};
pub use spec::{BUSYBOX, IDLE, SERVER, pod_manifest, yaml};
pub use test::Test;
pub use view::View;
pub use wait::{eventually, holds_for, patience, seconds, wait_for, within};
