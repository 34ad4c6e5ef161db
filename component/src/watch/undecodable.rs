//! Reports, in the log and in a metric, the objects of one watch that cannot be decoded.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use kube::api::ObjectMeta;
use prometheus::{IntGaugeVec, opts};

use crate::metrics::register;

static UNREADABLE_OBJECTS: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let options = opts!(
        "rest_client_unreadable_objects",
        "API objects that exist but cannot be decoded."
    );
    register(IntGaugeVec::new(options, &["kind", "namespace", "name"]))
});

pub(super) struct UndecodableObjects {
    kind: String,
    /// For each object, keyed by its metric labels: whether the object has been seen since the last list began.
    seen_since_list: BTreeMap<[String; 3], bool>,
}

impl UndecodableObjects {
    pub(super) fn new(kind: String) -> Self {
        Self {
            kind,
            seen_since_list: BTreeMap::new(),
        }
    }

    pub(super) fn insert(&mut self, object: &ObjectMeta, cause: &serde_json::Error) {
        let labels = self.labels(object);
        UNREADABLE_OBJECTS.with_label_values(&labels).set(1);
        if self.seen_since_list.insert(labels, true).is_none() {
            tracing::error!(
                kind = self.kind,
                namespace = object.namespace,
                name = object.name,
                error = cause.to_string(),
                "cannot decode an object; going on with what is known of it"
            );
        }
    }

    pub(super) fn remove(&mut self, object: &ObjectMeta) {
        if !self.seen_since_list.is_empty()
            && let Some((labels, _)) = self.seen_since_list.remove_entry(&self.labels(object))
        {
            UNREADABLE_OBJECTS.remove_label_values(&labels).ok();
        }
    }

    pub(super) fn start_list(&mut self) {
        self.seen_since_list
            .values_mut()
            .for_each(|seen| *seen = false);
    }

    pub(super) fn finish_list(&mut self) {
        for (labels, _) in self.seen_since_list.extract_if(.., |_, seen| !*seen) {
            UNREADABLE_OBJECTS.remove_label_values(&labels).ok();
        }
    }

    fn labels(&self, object: &ObjectMeta) -> [String; 3] {
        [
            self.kind.clone(),
            object.namespace.clone().unwrap_or_default(),
            object.name.clone().unwrap_or_default(),
        ]
    }
}

impl Drop for UndecodableObjects {
    fn drop(&mut self) {
        self.start_list();
        self.finish_list();
    }
}
