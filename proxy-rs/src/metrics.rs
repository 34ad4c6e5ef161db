//! The proxy's metrics, under kube-proxy's names where it has them.

use std::sync::LazyLock;

use component::metrics::register;
use prometheus::{Gauge, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts};

pub(crate) static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

pub(crate) struct Metrics {
    pub sync_duration: Histogram,
    pub full_sync_duration: Histogram,
    pub partial_sync_duration: Histogram,
    pub programming_duration: Histogram,
    pub last_sync: Gauge,
    pub last_queued: Gauge,
    pub service_changes: IntCounter,
    pub endpoint_changes: IntCounter,
    pub iptables_failures: IntCounter,
    pub nftables_failures: IntCounter,
    pub conntrack_deletions: IntCounterVec,
    pub healthz_answers: IntCounterVec,
    pub livez_answers: IntCounterVec,
    pub repairs: IntCounter,
    pub unprogrammed_services: IntGauge,
    pub frontends_left_to_table: IntGauge,
}

impl Metrics {
    fn new() -> Self {
        let options = |name: &str, help: &str| Opts::new(name, help).namespace("kubeproxy");
        let counter = |name, help| register(IntCounter::with_opts(options(name, help)));
        let counters =
            |name, help, label| register(IntCounterVec::new(options(name, help), &[label]));
        let gauge = |name, help| register(IntGauge::with_opts(options(name, help)));
        let time = |name, help| register(Gauge::with_opts(options(name, help)));
        let histogram = |name, help, doublings| {
            let buckets = (0..doublings)
                .map(|power| 0.001 * f64::from(1 << power))
                .collect();
            register(Histogram::with_opts(
                HistogramOpts::from(options(name, help)).buckets(buckets),
            ))
        };
        Self {
            sync_duration: histogram(
                "sync_proxy_rules_duration_seconds",
                "Time to write rules.",
                15,
            ),
            full_sync_duration: histogram(
                "sync_full_proxy_rules_duration_seconds",
                "Time to write all rules.",
                15,
            ),
            partial_sync_duration: histogram(
                "sync_partial_proxy_rules_duration_seconds",
                "Time to write changes.",
                15,
            ),
            programming_duration: histogram(
                "network_programming_duration_seconds",
                "Time from the change of a pod or a Service to its rules.",
                19,
            ),
            last_sync: time(
                "sync_proxy_rules_last_timestamp_seconds",
                "When the rules were last up to date.",
            ),
            last_queued: time(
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
            iptables_failures: counter(
                "sync_proxy_rules_iptables_restore_failures_total",
                "Failed iptables writes.",
            ),
            nftables_failures: counter(
                "sync_proxy_rules_nftables_sync_failures_total",
                "Failed nftables writes.",
            ),
            conntrack_deletions: counters(
                "conntrack_reconciler_deleted_entries_total",
                "Stale conntrack entries that were removed.",
                "ip_family",
            ),
            healthz_answers: counters("proxy_healthz_total", "Answers from /healthz.", "code"),
            livez_answers: counters("proxy_livez_total", "Answers from /livez.", "code"),
            repairs: counter(
                "rule_repairs_total",
                "Times that all rules had to be written again.",
            ),
            unprogrammed_services: gauge(
                "unprogrammed_services",
                "Services with an address that is not served.",
            ),
            frontends_left_to_table: gauge(
                "ebpf_frontends_left_out",
                "Frontends that did not fit in the eBPF maps.",
            ),
        }
    }
}
