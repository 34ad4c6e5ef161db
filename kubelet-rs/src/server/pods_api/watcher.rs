//! The events of one watch. They are the difference between what the watcher has been told and the store, worked out
//! when it is ready for more. So nothing queues up for a slow watcher: it skips the states that it was too slow for.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::v1alpha1::EventType;
use crate::ids::PodUid;
use crate::pod_store::{PodSnapshot, PodStore};

type Event = (EventType, Option<Arc<Pod>>);
type Pods = BTreeMap<PodUid, Arc<Pod>>;

pub(super) fn events(store: &PodStore) -> impl Stream<Item = Event> + use<> {
    let mut store = store.subscribe();
    let told = pods_of(&store.borrow_and_update());
    let mut first = difference(&Pods::new(), &told);
    first.push((EventType::InitialSyncComplete, None));
    let later = stream::unfold((store, told), |(mut store, told)| async move {
        store.changed().await.ok()?;
        let current = pods_of(&store.borrow_and_update());
        Some((stream::iter(difference(&told, &current)), (store, current)))
    });
    stream::iter(first).chain(later.flatten())
}

fn pods_of(snapshots: &BTreeMap<PodUid, Arc<PodSnapshot>>) -> Pods {
    let pods = snapshots.iter();
    pods.map(|(uid, snapshot)| (uid.clone(), snapshot.pod.clone()))
        .collect()
}

/// Deletions come first, so that a pod is gone before another of its name is added.
fn difference(old: &Pods, new: &Pods) -> Vec<Event> {
    let deleted = old.iter().filter(|(uid, _)| !new.contains_key(*uid));
    let deleted = deleted.map(|(_, pod)| (EventType::Deleted, Some(identity(pod).into())));
    let changed = new.iter().filter_map(|(uid, pod)| {
        let event_type = match old.get(uid) {
            None => EventType::Added,
            Some(told) if Arc::ptr_eq(told, pod) || told == pod => return None,
            Some(_) => EventType::Modified,
        };
        Some((event_type, Some(pod.clone())))
    });
    deleted.chain(changed).collect()
}

/// As upstream, a deletion says only which pod it was.
fn identity(pod: &Pod) -> Pod {
    let metadata = ObjectMeta {
        name: pod.metadata.name.clone(),
        namespace: pod.metadata.namespace.clone(),
        uid: pod.metadata.uid.clone(),
        ..ObjectMeta::default()
    };
    Pod {
        metadata,
        ..Pod::default()
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::FutureExt;
    use serde_json::json;

    use super::*;
    use crate::spec::PodExt;

    fn publish(store: &PodStore, uid: &str, generation: i64) {
        let pod = json!({"metadata": {"uid": uid, "generation": generation}});
        store.publish(PodSnapshot {
            pod: serde_json::from_value(pod).unwrap(),
            runtime_status: Arc::default(),
            cgroup_path: None,
            resources_released: false,
            is_removed_from_source: false,
            next_retry_at: None,
        });
    }

    #[test]
    fn a_slow_watcher_gets_the_latest_state_of_each_pod() {
        let store = PodStore::default();
        publish(&store, "b", 1);
        publish(&store, "c", 1);
        let mut events = pin!(events(&store));
        let mut read_all = || {
            let ready = std::iter::from_fn(|| events.next().now_or_never().flatten());
            let describe = |(event_type, pod): Event| {
                let pod = pod.unwrap_or_default();
                let generation = pod.metadata.generation.unwrap_or_default();
                format!("{event_type:?} {}{generation}", pod.pod_uid())
            };
            ready.map(describe).collect::<Vec<_>>()
        };
        assert_eq!(
            read_all(),
            ["Added b1", "Added c1", "InitialSyncComplete 0"]
        );
        publish(&store, "b", 1);
        assert_eq!(read_all(), [""; 0]);
        (2..=1000).for_each(|generation| publish(&store, "b", generation));
        publish(&store, "a", 1);
        store.remove(&"c".into());
        assert_eq!(read_all(), ["Deleted c0", "Added a1", "Modified b1000"]);
    }
}
