//! Reads a ResourceClaim from the API server, and checks that a pod may use it.

use std::time::Duration;

use component::api::{status_code, with_request_timeout};
use component::{Api, Backoff, Causes, ClientHandle};
use http::StatusCode;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;

use super::error::Error;
use super::state::{ClaimInfo, ClaimKey, Progress};
use crate::spec::PodExt;
use crate::spec::claims::PodClaim;

/// The node authorizer refuses a new pod's requests for a few milliseconds, which is not worth an event.
const FORBIDDEN_BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));
const FORBIDDEN_RETRIES: u32 = 5;
const SCHEDULING_GROUP: &str = "scheduling.k8s.io";

/// Returns the claim with its drivers, and with no pods or devices yet.
pub(super) async fn fetch(
    connection: &ClientHandle,
    pod: &Pod,
    wanted: PodClaim<'_>,
) -> Result<ClaimInfo, Error> {
    let get = async {
        let api = Api::<ResourceClaim>::namespaced(connection.client().await, pod.pod_namespace());
        let mut backoff = FORBIDDEN_BACKOFF;
        for _ in 0..FORBIDDEN_RETRIES {
            match api.get(wanted.name).await {
                Err(error) if status_code(&error) == Some(StatusCode::FORBIDDEN.as_u16()) => {}
                outcome => return outcome,
            }
            backoff.wait().await;
        }
        api.get(wanted.name).await
    };
    let claim = with_request_timeout(get)
        .await
        .map_err(|error| Error::Fetch {
            claim: wanted.name.to_owned(),
            cause: Causes(&error).to_string(),
        })?;
    check(pod, wanted, &claim)
}

fn check(pod: &Pod, wanted: PodClaim<'_>, claim: &ResourceClaim) -> Result<ClaimInfo, Error> {
    let name = wanted.name.to_owned();
    let uid = claim.metadata.uid.clone().unwrap_or_default();
    if wanted.must_check_owner && !is_owned_by(claim, pod) {
        return Err(Error::NotOwner {
            namespace: pod.pod_namespace().to_owned(),
            claim: name,
            pod: pod.pod_name().to_owned(),
        });
    }
    if !is_reserved_for(claim, pod) {
        return Err(Error::NotReserved {
            pod: pod.pod_name().to_owned(),
            pod_uid: pod.pod_uid().to_string(),
            claim: name,
            claim_uid: uid,
        });
    }
    let status = claim.status.as_ref();
    let Some(allocation) = status.and_then(|status| status.allocation.as_ref()) else {
        return Err(Error::NotAllocated { claim: name });
    };
    let devices = allocation.devices.iter();
    let results = devices.flat_map(|devices| devices.results.iter().flatten());
    let mut skipping = results
        .clone()
        .filter(|result| result.skip_node_operations.iter().flatten().count() > 0);
    if let Some(result) = skipping.next() {
        return Err(Error::SkipsNodeOperations {
            claim: name,
            driver: result.driver.clone(),
        });
    }
    Ok(ClaimInfo {
        key: ClaimKey::new(pod, &name),
        uid,
        pods: [].into(),
        devices: results
            .map(|result| (result.driver.clone(), Vec::new()))
            .collect(),
        progress: Progress::Unknown,
    })
}

fn is_owned_by(claim: &ResourceClaim, pod: &Pod) -> bool {
    let owners = claim.metadata.owner_references.iter().flatten();
    owners
        .filter(|owner| owner.controller == Some(true))
        .any(|owner| {
            let is_pod_group = owner.kind == "PodGroup"
                && owner.api_version.split('/').next() == Some(SCHEDULING_GROUP);
            owner.uid == pod.pod_uid() || (is_pod_group && is_member(pod, &owner.name))
        })
}

fn is_reserved_for(claim: &ResourceClaim, pod: &Pod) -> bool {
    let status = claim.status.iter();
    let mut consumers = status.flat_map(|status| status.reserved_for.iter().flatten());
    consumers.any(|consumer| {
        let is_pod_group = consumer.resource == "podgroups"
            && consumer.api_group.as_deref() == Some(SCHEDULING_GROUP);
        consumer.uid == pod.pod_uid() || (is_pod_group && is_member(pod, &consumer.name))
    })
}

fn is_member(pod: &Pod, pod_group: &str) -> bool {
    let group = pod.pod_spec().scheduling_group.as_ref();
    group.and_then(|group| group.pod_group_name.as_deref()) == Some(pod_group)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn outcome(owner: &Value, consumer: &Value, allocation: &Value) -> String {
        let pod = json!({"metadata": {"namespace": "ns", "name": "pod", "uid": "p"},
            "spec": {"containers": [], "schedulingGroup": {"podGroupName": "group"}}});
        let claim = json!({"metadata": {"uid": "u", "ownerReferences": [owner]}, "spec": {},
            "status": {"reservedFor": [consumer], "allocation": allocation}});
        let wanted = PodClaim {
            name: "c",
            must_check_owner: true,
        };
        match check(
            &from_value(pod).unwrap(),
            wanted,
            &from_value(claim).unwrap(),
        ) {
            Ok(info) => Vec::from_iter(info.devices.into_keys()).join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_claim_must_be_allocated_and_for_the_pod_or_its_group() {
        let pod = json!({"uid": "p", "controller": true});
        let group = |name| {
            json!({"uid": "g", "name": name, "controller": true, "kind": "PodGroup", "resource": "podgroups",
                "apiVersion": "scheduling.k8s.io/v1alpha2", "apiGroup": "scheduling.k8s.io"})
        };
        let two =
            json!({"devices": {"results": [{"driver": "b"}, {"driver": "a"}, {"driver": "b"}]}});
        assert_eq!(outcome(&pod, &pod, &two), "a b");
        assert_eq!(outcome(&group("group"), &group("group"), &two), "a b");
        assert!(outcome(&group("other"), &pod, &two).contains("Pod is not owner"));
        assert!(outcome(&json!({"uid": "p"}), &pod, &two).contains("Pod is not owner"));
        assert!(outcome(&pod, &group("other"), &two).contains("is not allowed to use"));
        assert!(outcome(&pod, &pod, &Value::Null).contains("not allocated"));
        let skipping =
            json!({"devices": {"results": [{"driver": "a", "skipNodeOperations": ["*"]}]}});
        assert!(outcome(&pod, &pod, &skipping).contains("skipNodeOperations"));
    }
}
