//! The proxy's metrics, under kube-proxy's names where it has them.

use std::sync::LazyLock;

use component::metrics::register;
use prometheus::{Gauge, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts};

/// Each further bucket of a sync's duration is twice the one before.
const FIRST_BUCKET_SECONDS: f64 = 0.001;
/// Up to 16 seconds.
const SYNC_BUCKETS: u32 = 15;

pub(crate) static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

pub(crate) struct Metrics {
    pub sync_duration: Histogram,
    pub full_sync_duration: Histogram,
    pub partial_sync_duration: Histogram,
    pub network_programming_duration: Histogram,
    pub last_sync_timestamp: Gauge,
    pub last_queued_timestamp: Gauge,
    pub service_changes: IntCounter,
    pub endpoint_changes: IntCounter,
    pub iptables_restore_failures: IntCounter,
    pub nftables_sync_failures: IntCounter,
    pub conntrack_deleted_entries: IntCounterVec,
    pub healthz_responses: IntCounterVec,
    pub livez_responses: IntCounterVec,
    pub rule_repairs: IntCounter,
    pub unprogrammed_services: IntGauge,
    pub ebpf_frontends_left_out: IntGauge,
    pub ebpf_programs_unavailable: IntGauge,
}

impl Metrics {
    fn new() -> Self {
        let options = |name: &str, help: &str| Opts::new(name, help).namespace("kubeproxy");
        let counter = |name, help| register(IntCounter::with_opts(options(name, help)));
        let counter_vec =
            |name, help, label| register(IntCounterVec::new(options(name, help), &[label]));
        let gauge = |name, help| register(IntGauge::with_opts(options(name, help)));
        let timestamp = |name, help| register(Gauge::with_opts(options(name, help)));
        let histogram = |name, help, buckets| {
            register(Histogram::with_opts(
                HistogramOpts::from(options(name, help)).buckets(buckets),
            ))
        };
        Self {
            sync_duration: histogram(
                "sync_proxy_rules_duration_seconds",
                "Time to write rules.",
                sync_buckets(),
            ),
            full_sync_duration: histogram(
                "sync_full_proxy_rules_duration_seconds",
                "Time to write all rules.",
                sync_buckets(),
            ),
            partial_sync_duration: histogram(
                "sync_partial_proxy_rules_duration_seconds",
                "Time to write changes.",
                sync_buckets(),
            ),
            network_programming_duration: histogram(
                "network_programming_duration_seconds",
                "Time from the change of a pod or a Service to its rules.",
                programming_buckets(),
            ),
            last_sync_timestamp: timestamp(
                "sync_proxy_rules_last_timestamp_seconds",
                "When the rules were last up to date.",
            ),
            last_queued_timestamp: timestamp(
                "sync_proxy_rules_last_queued_timestamp_seconds",
                "When a change last arrived.",
            ),
            service_changes: counter(
                "sync_proxy_rules_service_changes_total",
                "Changes to Services.",
            ),
            endpoint_changes: counter(
                "sync_proxy_rules_endpoint_changes_total",
                "Changes to EndpointSlices.",
            ),
            iptables_restore_failures: counter(
                "sync_proxy_rules_iptables_restore_failures_total",
                "Failed iptables writes.",
            ),
            nftables_sync_failures: counter(
                "sync_proxy_rules_nftables_sync_failures_total",
                "Failed nftables writes.",
            ),
            conntrack_deleted_entries: counter_vec(
                "conntrack_reconciler_deleted_entries_total",
                "Stale conntrack entries that were removed.",
                "ip_family",
            ),
            healthz_responses: counter_vec("proxy_healthz_total", "Answers from /healthz.", "code"),
            livez_responses: counter_vec("proxy_livez_total", "Answers from /livez.", "code"),
            rule_repairs: counter(
                "rule_repairs_total",
                "Times that all rules had to be written again, or the socket programs attached again.",
            ),
            unprogrammed_services: gauge(
                "unprogrammed_services",
                "Services with an address that is not served.",
            ),
            ebpf_programs_unavailable: gauge(
                "ebpf_programs_unavailable",
                "1 if the mode is ebpf but nftables serves alone.",
            ),
            ebpf_frontends_left_out: gauge(
                "ebpf_frontends_left_out",
                "Frontends that did not fit in the eBPF maps.",
            ),
        }
    }
}

fn sync_buckets() -> Vec<f64> {
    let bucket = |power| FIRST_BUCKET_SECONDS * f64::from(1 << power);
    (0..SYNC_BUCKETS).map(bucket).collect()
}

/// kube-proxy's, so that the histograms of both proxies can be summed.
fn programming_buckets() -> Vec<f64> {
    let seconds = (1..60)
        .chain((60..120).step_by(5))
        .chain((120..=300).step_by(30));
    [0.25, 0.5]
        .into_iter()
        .chain(seconds.map(f64::from))
        .collect()
}
