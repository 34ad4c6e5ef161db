//! The Prometheus endpoints whose series are computed at each scrape.

mod cadvisor;
mod kubelet;
mod resource;

use std::collections::BTreeMap;

use jiff::Timestamp;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

/// A metric's name and help text. By convention, a name that ends in `_total` is a counter, and any other is a gauge.
type Descriptor = (&'static str, &'static str);

/// Collects samples by metric name.
#[derive(Default)]
struct MetricFamilies(BTreeMap<&'static str, MetricFamily>);

impl MetricFamilies {
    fn add(
        &mut self,
        (name, help): Descriptor,
        labels: &[(&str, &str)],
        value: f64,
        time: Option<Timestamp>,
    ) {
        let is_counter = name.ends_with("_total") && name != "container_fs_inodes_total";
        let mut metric = Metric::from_label(labels.iter().map(label).collect());
        if is_counter {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
        }
        metric.set_timestamp_ms(time.map_or(0, Timestamp::as_millisecond));
        let family = self.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(name.to_owned());
            family.set_help(help.to_owned());
            family.set_field_type(if is_counter {
                MetricType::COUNTER
            } else {
                MetricType::GAUGE
            });
            family
        });
        family.mut_metric().push(metric);
    }

    fn finish(self) -> Vec<MetricFamily> {
        self.0.into_values().collect()
    }
}

fn label(&(name, value): &(&str, &str)) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.to_owned());
    pair.set_value(value.to_owned());
    pair
}

fn seconds_since_epoch(time: Timestamp) -> f64 {
    time.as_duration().as_secs_f64()
}
