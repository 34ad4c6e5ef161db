//! Turns reports into Events as client-go's `EventCorrelator` does: it counts repeats, aggregates similar events and
//! filters spam.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Event, EventSource};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};

use super::report::Report;

/// The spam filter is a token bucket for each object and event type, which gains one token per interval.
const SPAM_BURST: f64 = 25.0;
const SPAM_REFILL_INTERVAL: SignedDuration = SignedDuration::from_mins(5);
/// Events that differ only in their message or container are aggregated once there are this many.
const MAX_SIMILAR_EVENTS: usize = 10;
/// Aggregation starts over after this long without a similar event.
const AGGREGATION_INTERVAL: SignedDuration = SignedDuration::from_mins(10);
const MAX_CACHE_ENTRIES: usize = 2048;
const MAX_MESSAGE_BYTES: usize = 10 << 10;
/// Leaves room for the timestamp suffix in an Event's name, which may have 253 characters.
const MAX_NAME_PREFIX_BYTES: usize = 230;

/// When full, it drops the least recently used half of its entries.
#[derive(Default)]
struct LruCache<T>(HashMap<u64, (Timestamp, T)>);

impl<T: Default> LruCache<T> {
    /// Returns the entry, which is created if it is missing, and the time since it was last used.
    fn touch(&mut self, key: u64, now: Timestamp) -> (&mut T, SignedDuration) {
        if self.0.len() >= MAX_CACHE_ENTRIES {
            let mut times: Vec<_> = self.0.values().map(|(last_used, _)| *last_used).collect();
            let median = *times.select_nth_unstable(MAX_CACHE_ENTRIES / 2).1;
            self.0.retain(|_, (last_used, _)| *last_used > median);
        }
        let (last_used, value) = self.0.entry(key).or_insert_with(|| (now, T::default()));
        let idle = now.duration_since(*last_used).max(SignedDuration::ZERO);
        *last_used = now;
        (value, idle)
    }
}

/// The repeats of one event.
#[derive(Default)]
struct EventSeries {
    first_seen: Timestamp,
    count: i32,
}

pub(super) struct Correlator {
    node_name: String,
    hasher: RandomState,
    tokens_spent: LruCache<f64>,
    /// The keys of the distinct events that share an object and a reason.
    similar: LruCache<Vec<u64>>,
    series: LruCache<EventSeries>,
}

impl Correlator {
    pub(super) fn new(node_name: &str) -> Self {
        Self {
            node_name: node_name.to_owned(),
            hasher: RandomState::new(),
            tokens_spent: LruCache::default(),
            similar: LruCache::default(),
            series: LruCache::default(),
        }
    }

    /// Returns the Event to create, or to update if its count is above one. None if the spam filter drops it.
    pub(super) fn correlate(&mut self, mut report: Report) -> Option<Event> {
        report
            .message
            .truncate(report.message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let object = &report.object;
        let spam_key = self
            .hasher
            .hash_one((&object.uid, &object.name, report.event_type));
        let aggregate_key = self.hasher.hash_one((spam_key, &report.reason));
        let mut event_key =
            self.hasher
                .hash_one((aggregate_key, &object.field_path, &report.message));

        let (similar, idle) = self.similar.touch(aggregate_key, report.at);
        if idle > AGGREGATION_INTERVAL {
            similar.clear();
        }
        if !similar.contains(&event_key) {
            if similar.len() + 1 < MAX_SIMILAR_EVENTS {
                similar.push(event_key);
            } else {
                event_key = aggregate_key;
                report
                    .message
                    .insert_str(0, "(combined from similar events): ");
            }
        }

        let (series, _) = self.series.touch(event_key, report.at);
        if series.count == 0 {
            series.first_seen = report.at;
        }
        series.count = series.count.saturating_add(1);

        let (spent, idle) = self.tokens_spent.touch(spam_key, report.at);
        *spent = (*spent - idle.div_duration_f64(SPAM_REFILL_INTERVAL)).max(0.0);
        if *spent + 1.0 > SPAM_BURST {
            return None;
        }
        *spent += 1.0;
        Some(event(&self.node_name, report, series))
    }
}

fn event(node_name: &str, report: Report, series: &EventSeries) -> Event {
    let name = report.object.name.as_deref().unwrap_or_default();
    let name = name[..name.floor_char_boundary(MAX_NAME_PREFIX_BYTES)].trim_end_matches(['-', '.']);
    Event {
        metadata: ObjectMeta {
            annotations: report.annotations,
            name: Some(format!("{name}.{:x}", series.first_seen.as_nanosecond())),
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
        type_: Some(report.event_type.as_str().to_owned()),
        reason: Some(report.reason),
        message: Some(report.message),
        count: Some(series.count),
        first_timestamp: Some(Time(series.first_seen)),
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
    use k8s_openapi::api::core::v1::ObjectReference;

    use super::*;
    use crate::events::EventType;

    fn report(message: &str, second: i64) -> Report {
        let object = ObjectReference {
            name: Some("web".into()),
            ..Default::default()
        };
        let at = Timestamp::from_second(second).unwrap();
        Report {
            object,
            event_type: EventType::Warning,
            reason: "Unhealthy".into(),
            message: message.into(),
            annotations: None,
            at,
        }
    }

    #[test]
    fn repeats_increase_the_count_of_one_event() {
        let mut correlator = Correlator::new("node");
        let first = correlator.correlate(report("same", 1)).unwrap();
        let second = correlator.correlate(report("same", 2)).unwrap();
        assert_eq!(second.metadata.name, first.metadata.name);
        assert_eq!(second.count, Some(2));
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
    fn events_over_the_spam_limit_are_dropped_but_counted() {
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
