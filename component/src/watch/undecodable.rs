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

pub(super) struct UnreadableObjects {
    kind: String,
    /// For each object, keyed by its metric labels: whether the object has been seen since the last list began.
    seen: BTreeMap<[String; 3], bool>,
}

impl UnreadableObjects {
    pub(super) fn new(kind: String) -> Self {
        Self {
            kind,
            seen: BTreeMap::new(),
        }
    }

    pub(super) fn insert(&mut self, object: &ObjectMeta, cause: &serde_json::Error) {
        let labels = self.labels(object);
        UNREADABLE_OBJECTS.with_label_values(&labels).set(1);
        if self.seen.insert(labels, true).is_none() {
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
        if !self.seen.is_empty()
            && let Some((labels, _)) = self.seen.remove_entry(&self.labels(object))
        {
            UNREADABLE_OBJECTS.remove_label_values(&labels).ok();
        }
    }

    pub(super) fn start_list(&mut self) {
        self.seen.values_mut().for_each(|seen| *seen = false);
    }

    pub(super) fn finish_list(&mut self) {
        for (labels, _) in self.seen.extract_if(.., |_, seen| !*seen) {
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

impl Drop for UnreadableObjects {
    fn drop(&mut self) {
        self.start_list();
        self.finish_list();
    }
}
