//! What the offline store has an entry for.

use kube::Resource;
use serde::{Deserialize, Serialize};

use crate::ids::PodUid;

/// This is also its form on disk.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Key {
    Pod {
        uid: PodUid,
    },
    /// Its value is null if the object does not exist.
    Object {
        kind: String,
        namespace: Option<String>,
        name: String,
    },
    /// A service account token that is bound to the pod.
    Token {
        pod: PodUid,
        audience: String,
    },
    /// The Services that the pods have variables for.
    Services,
}

impl Key {
    pub(crate) fn of<K: Resource<DynamicType = ()>>(namespace: Option<&str>, name: &str) -> Self {
        Self::Object {
            kind: K::kind(&()).into_owned(),
            namespace: namespace.map(str::to_owned),
            name: name.to_owned(),
        }
    }
}
