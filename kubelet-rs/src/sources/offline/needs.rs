//! Which entries of the offline store a pod needs in order to start.

use k8s_openapi::api::core::v1::{
    ConfigMap, PersistentVolume, PersistentVolumeClaim, Pod, Secret, Volume,
};
use k8s_openapi::api::node::v1::RuntimeClass;

use super::{Entries, Key, decode};
use crate::runtime::translate::environment::{self, ObjectKind};
use crate::spec::{PodExt, claim_name, pull_secret_names};

/// `entries` gives the volumes that the pod's claims are bound to.
pub(super) fn of_pod(pod: &Pod, entries: &Entries) -> Vec<Key> {
    let namespace = Some(pod.pod_namespace());
    let mut keys = vec![Key::Pod { uid: pod.pod_uid() }, Key::Services];
    let containers = pod.init_and_regular_containers();
    keys.extend(
        containers
            .flat_map(environment::references)
            .map(|(kind, name)| match kind {
                ObjectKind::ConfigMap => Key::of::<ConfigMap>(namespace, name),
                ObjectKind::Secret => Key::of::<Secret>(namespace, name),
            }),
    );
    keys.extend(pull_secret_names(pod).map(|name| Key::of::<Secret>(namespace, name)));
    let runtime_class = pod.pod_spec().runtime_class_name.iter();
    keys.extend(runtime_class.map(|name| Key::of::<RuntimeClass>(None, name)));
    for volume in pod.pod_spec().volumes.iter().flatten() {
        keys.extend(of_files(pod, volume));
        if let Some(name) = claim_name(pod.pod_name(), volume) {
            let claim = Key::of::<PersistentVolumeClaim>(namespace, &name);
            let bound = bound_volume(entries, &claim);
            keys.extend(bound.map(|name| Key::of::<PersistentVolume>(None, &name)));
            keys.push(claim);
        }
    }
    keys
}

fn of_files(pod: &Pod, volume: &Volume) -> Vec<Key> {
    let config_map = |name: &str| Key::of::<ConfigMap>(Some(pod.pod_namespace()), name);
    let secret = |name: &str| Key::of::<Secret>(Some(pod.pod_namespace()), name);
    let mut keys = Vec::new();
    keys.extend(volume.config_map.iter().map(|one| config_map(&one.name)));
    let secrets = volume.secret.iter().flat_map(|one| &one.secret_name);
    keys.extend(secrets.map(|name| secret(name)));
    for source in volume
        .projected
        .iter()
        .flat_map(|one| &one.sources)
        .flatten()
    {
        keys.extend(source.config_map.iter().map(|one| config_map(&one.name)));
        keys.extend(source.secret.iter().map(|one| secret(&one.name)));
        keys.extend(source.service_account_token.iter().map(|token| Key::Token {
            pod: pod.pod_uid(),
            audience: token.audience.clone().unwrap_or_default(),
        }));
    }
    keys
}

fn bound_volume(entries: &Entries, claim: &Key) -> Option<String> {
    let claim: PersistentVolumeClaim = decode(entries.get(claim)?)?;
    claim.spec?.volume_name
}
