//! A pod's total resource requests and limits, and its QoS class.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};

use super::container::is_sidecar;
use super::pod::PodExt;
use crate::quantity::{self, ResourceList};

/// By resource name, in the units of [`quantity::amount`].
pub(crate) type ResourceAmounts = BTreeMap<String, i64>;

/// Gives either the requests or the limits.
type AmountSelector = fn(&ResourceRequirements) -> ResourceAmounts;
const REQUESTS: AmountSelector = |resources| amounts(resources.requests.as_ref());
const LIMITS: AmountSelector = |resources| amounts(resources.limits.as_ref());

/// A QoS class. Classes sort from the highest to the lowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum QosClass {
    Guaranteed,
    Burstable,
    BestEffort,
}

pub(crate) fn request(resources: Option<&ResourceRequirements>, resource: &str) -> Option<i64> {
    quantity::amount_in_list(resources?.requests.as_ref(), resource).filter(|amount| *amount > 0)
}

pub(crate) fn limit(resources: Option<&ResourceRequirements>, resource: &str) -> Option<i64> {
    quantity::amount_in_list(resources?.limits.as_ref(), resource).filter(|amount| *amount > 0)
}

/// The pod's effective requests, including its overhead. As upstream's `PodRequests`.
pub(crate) fn pod_requests(pod: &Pod) -> ResourceAmounts {
    let mut total = pod_total(pod, REQUESTS);
    add(&mut total, &amounts(pod.pod_spec().overhead.as_ref()));
    total
}

/// As [`pod_requests`], with no fraction of a byte rounded up, for a status to show.
pub(crate) fn exact_pod_requests(pod: &Pod) -> ResourceList {
    let mut total = pod_total(pod, |resources| thousandths(resources.requests.as_ref()));
    add(&mut total, &thousandths(pod.pod_spec().overhead.as_ref()));
    let exact = |(name, total): (String, i64)| {
        let quantity = quantity::from_thousandths(&name, total);
        (name, quantity)
    };
    total.into_iter().map(exact).collect()
}

/// The containers' total requests, without pod-level requests or overhead.
pub(crate) fn container_requests(pod: &Pod) -> ResourceAmounts {
    container_total(pod, REQUESTS)
}

/// The sum of the limits that are set.
pub(crate) fn pod_limits(pod: &Pod) -> ResourceAmounts {
    pod_total(pod, LIMITS)
}

/// The pod's limit including overhead, if there is a pod-level limit or every container has a limit.
pub(crate) fn pod_limit(pod: &Pod, resource: &str) -> Option<i64> {
    let spec = pod.pod_spec();
    let is_limited = limit(spec.resources.as_ref(), resource).is_some()
        || pod
            .init_and_regular_containers()
            .all(|container| limit(container.resources.as_ref(), resource).is_some());
    let overhead = quantity::amount_in_list(spec.overhead.as_ref(), resource).unwrap_or(0);
    pod_limits(pod)
        .get(resource)
        .filter(|_| is_limited)
        .map(|limit| limit.saturating_add(overhead))
}

/// Prefers the class in the status, which the API server set at creation by the rules of its own release.
pub(crate) fn qos_class(pod: &Pod) -> QosClass {
    match pod.pod_status().qos_class.as_deref() {
        Some("Guaranteed") => QosClass::Guaranteed,
        Some("Burstable") => QosClass::Burstable,
        Some("BestEffort") => QosClass::BestEffort,
        _ => compute_qos(pod),
    }
}

/// As upstream's `ComputePodQOS`.
fn compute_qos(pod: &Pod) -> QosClass {
    let is_set = |resources: Option<&ResourceRequirements>| {
        ["cpu", "memory"].iter().any(|name| {
            request(resources, name)
                .or(limit(resources, name))
                .is_some()
        })
    };
    let is_guaranteed = |resources: Option<&ResourceRequirements>| {
        ["cpu", "memory"].iter().all(|name| {
            limit(resources, name).is_some_and(|limit| Some(limit) == request(resources, name))
        })
    };
    let requirements: Vec<_> = match pod.pod_spec().resources.as_ref() {
        pod_level if is_set(pod_level) => vec![pod_level],
        _ => pod
            .init_and_regular_containers()
            .map(|container| container.resources.as_ref())
            .collect(),
    };
    if !requirements.iter().copied().any(is_set) {
        QosClass::BestEffort
    } else if requirements.iter().copied().all(is_guaranteed) {
        QosClass::Guaranteed
    } else {
        QosClass::Burstable
    }
}

pub(crate) fn amounts(list: Option<&ResourceList>) -> ResourceAmounts {
    list.into_iter()
        .flatten()
        .map(|(name, amount)| (name.clone(), quantity::amount(name, amount)))
        .collect()
}

pub(crate) fn thousandths(list: Option<&ResourceList>) -> BTreeMap<String, i64> {
    list.into_iter()
        .flatten()
        .map(|(name, amount)| (name.clone(), quantity::thousandths(amount)))
        .collect()
}

pub(crate) fn to_resource_list(amounts: &ResourceAmounts) -> ResourceList {
    amounts
        .iter()
        .map(|(name, amount)| (name.clone(), quantity::from_amount(name, *amount)))
        .collect()
}

pub(crate) fn add(total: &mut ResourceAmounts, more: &ResourceAmounts) {
    for (name, amount) in more {
        let sum = total.entry(name.clone()).or_default();
        *sum = sum.saturating_add(*amount);
    }
}

/// The containers' total, except for resources that are set at pod level.
fn pod_total(pod: &Pod, select: AmountSelector) -> ResourceAmounts {
    let mut total = container_total(pod, select);
    total.extend(pod.pod_spec().resources.iter().flat_map(select));
    total
}

/// The most that the containers need at one time: either an init container plus the sidecars started before it, or all
/// sidecars plus all regular containers.
fn container_total(pod: &Pod, select: AmountSelector) -> ResourceAmounts {
    let amounts_of =
        |container: &Container| container.resources.as_ref().map(select).unwrap_or_default();
    let mut peak = ResourceAmounts::new();
    let mut running = ResourceAmounts::new();
    let mut raise = |stage: ResourceAmounts| {
        for (name, amount) in stage {
            let highest = peak.entry(name).or_default();
            *highest = amount.max(*highest);
        }
    };
    for container in pod.init_containers() {
        let mut stage = amounts_of(container);
        add(&mut stage, &running);
        if is_sidecar(container) {
            running = stage.clone();
        }
        raise(stage);
    }
    for container in &pod.pod_spec().containers {
        add(&mut running, &amounts_of(container));
    }
    raise(running);
    peak
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn pod(spec: Value) -> Pod {
        from_value(json!({"spec": spec})).unwrap()
    }

    fn requesting(cpu: &str) -> Value {
        json!({"name": "c", "resources": {"requests": {"cpu": cpu}}})
    }

    #[test]
    fn an_init_container_counts_with_the_sidecars_before_it() {
        let mut sidecar = requesting("100m");
        sidecar["restartPolicy"] = json!("Always");
        let spec = |inits| json!({"initContainers": inits, "containers": [requesting("200m")], "overhead": {"cpu": "5m"}});
        assert_eq!(
            pod_requests(&pod(spec(json!([sidecar, requesting("1")]))))["cpu"],
            1105
        );
        assert_eq!(
            pod_requests(&pod(spec(json!([requesting("1"), sidecar]))))["cpu"],
            1005
        );
        assert_eq!(pod_requests(&pod(spec(json!([sidecar]))))["cpu"], 305);
    }

    #[test]
    fn qos_and_limits_come_from_all_containers_or_the_pod_level() {
        let both = json!({"cpu": "1", "memory": "1Gi"});
        let fixed = json!({"requests": both, "limits": both});
        let guaranteed = json!({"name": "c", "resources": fixed});
        let bare = json!({"name": "c"});
        let cases = [
            (json!({"containers": [bare]}), QosClass::BestEffort, None),
            (
                json!({"containers": [guaranteed, guaranteed]}),
                QosClass::Guaranteed,
                Some(2000),
            ),
            (
                json!({"containers": [guaranteed, bare]}),
                QosClass::Burstable,
                None,
            ),
            (
                json!({"containers": [bare], "resources": fixed}),
                QosClass::Guaranteed,
                Some(1000),
            ),
        ];
        for (spec, class, cpu_limit) in cases {
            let pod = pod(spec);
            assert_eq!(qos_class(&pod), class);
            assert_eq!(pod_limit(&pod, "cpu"), cpu_limit);
        }
    }
}
