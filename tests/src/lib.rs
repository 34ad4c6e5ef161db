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

pub mod api;
mod churn;
mod command;
pub mod csi_driver;
pub mod dra_driver;
mod env_var;
mod expected_failure;
mod http;
mod k3s;
pub mod lab;
mod load;
mod missing_value;
mod node;
mod object_ext;
pub mod offline;
mod pod;
mod prometheus;
mod resources;
mod slow_registry;
mod spec;
pub mod storage;
mod test;
mod wait;

pub use churn::PodChurn;
pub use command::{BackgroundProcess, Output, run};
pub use env_var::env_number;
pub use expected_failure::{
    assert_that, must_fail, upstream_kubelet_fails, upstream_kubelet_fails_before,
    upstream_proxy_fails,
};
pub use http::http_get;
pub use k3s::K3sNode;
pub use lab::Daemon;
pub use load::failures_during;
pub use node::{Node, Throwaway};
pub use object_ext::ObjectExt;
pub use pod::Pod;
pub use prometheus::{Prometheus, metric_sum};
pub use resources::{
    cgroup_tree, device_plugin, eviction, garbage_collection, memory, resize, shutdown, topology,
};
pub use serde_json::{Value, json};
pub use slow_registry::SlowRegistry;
pub use spec::{BUSYBOX_IMAGE, IDLE_SCRIPT, TEST_SERVER_IMAGE, pod_manifest, yaml};
pub use test::Test;
pub use wait::{
    default_timeout, eventually, holds_for, seconds, wait_for, wait_for_prerequisite, within,
};
