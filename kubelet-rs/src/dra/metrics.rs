//! Upstream's three metrics of DRA.

use std::sync::LazyLock;
use std::time::Duration;

use component::metrics::register;
use prometheus::{HistogramVec, IntGaugeVec, histogram_opts, opts};

use super::state::{ClaimState, Progress};
use crate::grpc::code_name;

const ANY_DRIVER: &str = "<any>";

static OPERATIONS: LazyLock<HistogramVec> = LazyLock::new(|| {
    histogram(
        "dra_operations_duration_seconds",
        "Time to prepare or unprepare all claims of a pod.",
        &["is_error", "operation_name"],
    )
});

static CALLS: LazyLock<HistogramVec> = LazyLock::new(|| {
    histogram(
        "dra_grpc_operations_duration_seconds",
        "Time of calls to DRA drivers.",
        &["driver_name", "grpc_status_code", "method_name"],
    )
});

static CLAIMS_IN_USE: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help = "Prepared claims by driver, and under <any> in all.";
    register(IntGaugeVec::new(
        opts!("dra_resource_claims_in_use", help),
        &["driver_name"],
    ))
});

/// Has 15 buckets, from 0.1 s to 40 s.
fn histogram(name: &str, help: &str, labels: &[&str]) -> HistogramVec {
    let buckets = (0..15).map(|step| 0.1 * 400_f64.powf(f64::from(step) / 14.0));
    let options = histogram_opts!(name, help, buckets.collect());
    register(HistogramVec::new(options, labels))
}

pub(super) fn record_operation(name: &str, is_error: bool, duration: Duration) {
    OPERATIONS
        .with_label_values(&[is_error.to_string().as_str(), name])
        .observe(duration.as_secs_f64());
}

pub(super) fn record_call(driver: &str, path: &str, code: tonic::Code, duration: Duration) {
    let code = code_name(code);
    CALLS
        .with_label_values(&[driver, code.as_str(), path])
        .observe(duration.as_secs_f64());
}

/// A claim from the checkpoint counts too, since its pods go on using it.
pub(super) fn record_claims_in_use(state: &ClaimState) {
    CLAIMS_IN_USE.reset();
    let total = CLAIMS_IN_USE.with_label_values(&[ANY_DRIVER]);
    let claims = state.claims.values();
    for info in claims.filter(|info| !matches!(info.progress, Progress::Pending(_))) {
        total.inc();
        for driver in info.devices.keys() {
            CLAIMS_IN_USE.with_label_values(&[driver]).inc();
        }
    }
}
