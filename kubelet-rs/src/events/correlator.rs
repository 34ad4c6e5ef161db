//! Turns reports into events as upstream does: repeats are counted, similar ones combined, and floods cut off.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};

use super::Severity;

const BURST: f64 = 25.0;
const REFILL: SignedDuration = SignedDuration::from_mins(5);
const SIMILAR_MESSAGES: usize = 10;
const SIMILAR_WINDOW: SignedDuration = SignedDuration::from_mins(10);
const REMEMBERED: usize = 2048;
const LONGEST_MESSAGE: usize = 10 << 10;

pub(super) struct Report {
    pub(super) object: ObjectReference,
    pub(super) severity: Severity,
    pub(super) reason: String,
    pub(super) message: String,
    pub(super) at: Timestamp,
}

/// Forgets its older half when full.
#[derive(Default)]
struct Recent<T>(HashMap<u64, (Timestamp, T)>);

impl<T: Default> Recent<T> {
    /// The entry, and the time since it was last touched.
    fn touch(&mut self, key: u64, now: Timestamp) -> (&mut T, SignedDuration) {
        if self.0.len() >= REMEMBERED {
            let mut times: Vec<_> = self.0.values().map(|(touched, _)| *touched).collect();
            let median = *times.select_nth_unstable(REMEMBERED / 2).1;
            self.0.retain(|_, (touched, _)| *touched > median);
        }
        let (touched, value) = self.0.entry(key).or_insert_with(|| (now, T::default()));
        (
            value,
            now.duration_since(std::mem::replace(touched, now))
                .max(SignedDuration::ZERO),
        )
    }
}

#[derive(Default)]
struct Series {
    first: Timestamp,
    count: i32,
}

pub(super) struct Correlator {
    node_name: String,
    hasher: RandomState,
    tokens_spent: Recent<f64>,
    similar: Recent<Vec<u64>>,
    series: Recent<Series>,
}

impl Correlator {
    pub(super) fn new(node_name: &str) -> Self {
        let (tokens_spent, similar, series) = Default::default();
        Self {
            node_name: node_name.to_owned(),
            hasher: RandomState::new(),
            tokens_spent,
            similar,
            series,
        }
    }

    /// The event to create or, if its count is above one, to update. None while its object is over its rate.
    pub(super) fn correlate(&mut self, mut report: Report) -> Option<Event> {
        report
            .message
            .truncate(report.message.floor_char_boundary(LONGEST_MESSAGE));
        let object =
            self.hasher
                .hash_one((&report.object.uid, &report.object.name, report.severity));
        let kind = self.hasher.hash_one((object, &report.reason));
        let mut key = self
            .hasher
            .hash_one((kind, &report.object.field_path, &report.message));

        let (messages, idle) = self.similar.touch(kind, report.at);
        if idle > SIMILAR_WINDOW {
            messages.clear();
        }
        if !messages.contains(&key) {
            if messages.len() + 1 < SIMILAR_MESSAGES {
                messages.push(key);
            } else {
                key = kind;
                report
                    .message
                    .insert_str(0, "(combined from similar events): ");
            }
        }

        let (series, _) = self.series.touch(key, report.at);
        if series.count == 0 {
            series.first = report.at;
        }
        series.count = series.count.saturating_add(1);

        let (spent, idle) = self.tokens_spent.touch(object, report.at);
        *spent = (*spent - idle.div_duration_f64(REFILL)).max(0.0);
        (*spent + 1.0 <= BURST).then(|| {
            *spent += 1.0;
            event(&self.node_name, report, series)
        })
    }
}

fn event(node_name: &str, report: Report, series: &Series) -> Event {
    let name = report.object.name.as_deref().unwrap_or_default();
    let name = name[..name.floor_char_boundary(230)].trim_end_matches(['-', '.']);
    Event {
        metadata: ObjectMeta {
            name: Some(format!("{name}.{:x}", series.first.as_nanosecond())),
            namespace: Some(
                report
                    .object
                    .namespace
                    .clone()
                    .unwrap_or_else(|| "default".to_owned()),
            ),
            ..Default::default()
        },
        involved_object: report.object,
        type_: Some(format!("{:?}", report.severity)),
        reason: Some(report.reason),
        message: Some(report.message),
        count: Some(series.count),
        first_timestamp: Some(Time(series.first)),
        last_timestamp: Some(Time(report.at)),
        source: Some(EventSource {
            component: Some("kubelet".into()),
            host: Some(node_name.to_owned()),
        }),
        reporting_component: Some("kubelet".into()),
        reporting_instance: Some(node_name.to_owned()),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(message: &str, second: i64) -> Report {
        let object = ObjectReference {
            name: Some("web".into()),
            ..Default::default()
        };
        let at = Timestamp::from_second(second).unwrap();
        Report {
            object,
            severity: Severity::Warning,
            reason: "Unhealthy".into(),
            message: message.into(),
            at,
        }
    }

    #[test]
    fn repeats_count_up_one_event() {
        let mut correlator = Correlator::new("node");
        let [first, second] =
            [1, 2].map(|second| correlator.correlate(report("same", second)).unwrap());
        assert_eq!(
            (second.metadata.name, second.count),
            (first.metadata.name, Some(2))
        );
    }

    #[test]
    fn the_tenth_similar_message_is_combined() {
        let mut correlator = Correlator::new("node");
        let events: Vec<_> = (1..=11)
            .map(|n| correlator.correlate(report(&n.to_string(), n)).unwrap())
            .collect();
        assert_eq!(events[8].message.as_deref(), Some("9"));
        assert_eq!(
            events[10].message.as_deref(),
            Some("(combined from similar events): 11")
        );
        assert_eq!(events[10].count, Some(2));
    }

    #[test]
    fn a_flood_is_cut_off_but_still_counted() {
        let mut correlator = Correlator::new("node");
        assert_eq!(
            (0..100)
                .filter_map(|_| correlator.correlate(report("same", 0)))
                .count(),
            25
        );
        assert_eq!(
            correlator.correlate(report("same", 301)).unwrap().count,
            Some(101)
        );
    }
}
