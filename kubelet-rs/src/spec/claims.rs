//! Which ResourceClaims a pod uses, and which parts of them each container gets.

use k8s_openapi::api::core::v1::{Container, ContainerExtendedResourceRequest, Pod};

use super::pod::PodExt;

/// A ResourceClaim in the pod's namespace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PodClaim<'a> {
    pub(crate) name: &'a str,
    /// It was made from a template, so it must belong to the pod.
    pub(crate) must_check_owner: bool,
}

/// A container's use of a ResourceClaim.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ContainerClaim<'a> {
    pub(crate) claim_name: &'a str,
    /// `None` means all of the claim's requests.
    pub(crate) request: Option<&'a str>,
    /// The entry of `spec.resourceClaims`, or `None` for an extended resource.
    pub(crate) entry: Option<&'a str>,
}

/// The control plane has not made the claim from its template yet.
#[derive(Debug, thiserror::Error)]
#[error("pod {0:?}: ResourceClaim not created yet")]
pub(crate) struct ClaimNotCreated(String);

/// Each claim once, even if two entries name it.
pub(crate) fn of_pod(pod: &Pod) -> Result<Vec<PodClaim<'_>>, ClaimNotCreated> {
    let mut claims = Vec::new();
    for entry in pod.pod_spec().resource_claims.iter().flatten() {
        claims.extend(resolve(pod, &entry.name)?);
    }
    let extended = pod.pod_status().extended_resource_claim_status.as_ref();
    claims.extend(extended.map(|status| PodClaim {
        name: &status.resource_claim_name,
        must_check_owner: false,
    }));
    claims.sort_by_key(|claim| (claim.name, !claim.must_check_owner));
    claims.dedup_by_key(|claim| claim.name);
    Ok(claims)
}

pub(crate) fn of_container<'a>(
    pod: &'a Pod,
    container: &'a Container,
) -> Result<Vec<ContainerClaim<'a>>, ClaimNotCreated> {
    let mut claims = Vec::new();
    let resources = container.resources.iter();
    for used in resources.flat_map(|resources| resources.claims.iter().flatten()) {
        claims.extend(resolve(pod, &used.name)?.map(|claim| ContainerClaim {
            claim_name: claim.name,
            request: used.request.as_deref().filter(|name| !name.is_empty()),
            entry: Some(&used.name),
        }));
    }
    if let Some(status) = &pod.pod_status().extended_resource_claim_status {
        claims.extend(
            mappings(pod, &container.name).map(|mapping| ContainerClaim {
                claim_name: &status.resource_claim_name,
                request: Some(&mapping.request_name),
                entry: None,
            }),
        );
    }
    Ok(claims)
}

/// Whether the scheduler has met this container's request for an extended resource by a claim. It then takes nothing
/// from a device plugin or from the Node's allocatable.
pub(crate) fn serves_resource(pod: &Pod, container: &str, resource: &str) -> bool {
    mappings(pod, container).any(|mapping| mapping.resource_name == resource)
}

/// The pod without the requests that a claim serves, or `None` if it has none.
pub(crate) fn without_served_requests(pod: &Pod) -> Option<Pod> {
    pod.pod_status().extended_resource_claim_status.as_ref()?;
    let mut copy = pod.clone();
    let spec = copy.spec.as_mut()?;
    let init_containers = spec.init_containers.iter_mut().flatten();
    for container in init_containers.chain(&mut spec.containers) {
        let resources = container.resources.as_mut();
        if let Some(requests) = resources.and_then(|resources| resources.requests.as_mut()) {
            requests.retain(|resource, _| !serves_resource(pod, &container.name, resource));
        }
    }
    Some(copy)
}

fn mappings<'a>(
    pod: &'a Pod,
    container: &'a str,
) -> impl Iterator<Item = &'a ContainerExtendedResourceRequest> {
    let status = pod.pod_status().extended_resource_claim_status.iter();
    status
        .flat_map(|status| &status.request_mappings)
        .filter(move |mapping| mapping.container_name == container)
}

/// The claim behind an entry of `spec.resourceClaims`. `None` if the control plane has found that it needs none.
fn resolve<'a>(pod: &'a Pod, entry: &str) -> Result<Option<PodClaim<'a>>, ClaimNotCreated> {
    let mut entries = pod.pod_spec().resource_claims.iter().flatten();
    let entry_in_spec = entries.find(|known| known.name == entry);
    if let Some(name) = entry_in_spec.and_then(|entry| entry.resource_claim_name.as_deref()) {
        return Ok(Some(PodClaim {
            name,
            must_check_owner: false,
        }));
    }
    let mut statuses = pod.pod_status().resource_claim_statuses.iter().flatten();
    let status = statuses
        .find(|status| status.name == entry)
        .ok_or_else(|| ClaimNotCreated(pod.full_name()))?;
    Ok(status.resource_claim_name.as_deref().map(|name| PodClaim {
        name,
        must_check_owner: true,
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_claim_is_named_by_the_spec_or_by_the_status() {
        let mut pod: Pod = from_value(json!({
            "spec": {"containers": [], "resourceClaims": [
                {"name": "a", "resourceClaimName": "shared"},
                {"name": "again", "resourceClaimName": "shared"},
                {"name": "b", "resourceClaimTemplateName": "template"},
                {"name": "needless", "resourceClaimTemplateName": "template"},
            ]},
            "status": {
                "resourceClaimStatuses": [{"name": "b", "resourceClaimName": "own"}, {"name": "needless"}],
                "extendedResourceClaimStatus": {"resourceClaimName": "extended", "requestMappings": []},
            },
        }))
        .unwrap();
        let claims = of_pod(&pod).unwrap().into_iter();
        assert_eq!(
            Vec::from_iter(claims.map(|claim| (claim.name, claim.must_check_owner))),
            [("extended", false), ("own", true), ("shared", false)]
        );
        pod.status = None;
        assert!(of_pod(&pod).is_err());
    }
}
