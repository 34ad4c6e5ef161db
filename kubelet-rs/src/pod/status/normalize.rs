//! The API server drops empty lists and fractions of a second. A status that had them would never equal its stored
//! copy, so these functions drop them too.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

pub(super) fn unless_empty<T>(items: impl Iterator<Item = T>) -> Option<Vec<T>> {
    let mut items: Vec<_> = items.collect();
    items.shrink_to_fit();
    (!items.is_empty()).then_some(items)
}

pub(super) fn whole_seconds(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}
