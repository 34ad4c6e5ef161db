//! What a whole pod asks of the node, and the quality of service that follows from it.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};

use super::{PodExt, is_sidecar};
use crate::quantity::{self, ResourceList};

/// By resource name, in the units of [`quantity::amount`].
pub(crate) type Amounts = BTreeMap<String, i64>;

type Side = fn(&ResourceRequirements) -> Option<&ResourceList>;
const REQUESTS: Side = |resources| resources.requests.as_ref();
const LIMITS: Side = |resources| resources.limits.as_ref();

/// The best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Qos {
    Guaranteed,
    Burstable,
    BestEffort,
}

pub(crate) fn request(resources: Option<&ResourceRequirements>, resource: &str) -> Option<i64> {
    quantity::amount_in(resources.and_then(REQUESTS), resource).filter(|amount| *amount > 0)
}

pub(crate) fn limit(resources: Option<&ResourceRequirements>, resource: &str) -> Option<i64> {
    quantity::amount_in(resources.and_then(LIMITS), resource).filter(|amount| *amount > 0)
}

pub(crate) fn requests(pod: &Pod) -> Amounts {
    let mut total = peak(pod, REQUESTS);
    add(&mut total, &amounts(pod.pod_spec().overhead.as_ref()));
    total
}

/// Without the pod's own requests and its overhead.
pub(crate) fn container_requests(pod: &Pod) -> Amounts {
    container_peak(pod, REQUESTS)
}

/// The sum of the limits that are set.
pub(crate) fn limits(pod: &Pod) -> Amounts {
    peak(pod, LIMITS)
}

/// The pod's limit, if it has one of its own or every container has one.
pub(crate) fn pod_limit(pod: &Pod, resource: &str) -> Option<i64> {
    let spec = pod.pod_spec();
    let is_limited = limit(spec.resources.as_ref(), resource).is_some()
        || pod
            .declared_containers()
            .all(|container| limit(container.resources.as_ref(), resource).is_some());
    let overhead = quantity::amount_in(spec.overhead.as_ref(), resource).unwrap_or(0);
    limits(pod)
        .get(resource)
        .filter(|_| is_limited)
        .map(|limit| limit.saturating_add(overhead))
}

/// The API server decides it once, by the rules of its own release.
pub(crate) fn qos(pod: &Pod) -> Qos {
    match pod.pod_status().qos_class.as_deref() {
        Some("Guaranteed") => Qos::Guaranteed,
        Some("Burstable") => Qos::Burstable,
        Some("BestEffort") => Qos::BestEffort,
        _ => qos_by_spec(pod),
    }
}

fn qos_by_spec(pod: &Pod) -> Qos {
    let is_set = |resources: Option<&ResourceRequirements>| {
        ["cpu", "memory"].iter().any(|name| {
            request(resources, name)
                .or(limit(resources, name))
                .is_some()
        })
    };
    let is_fixed = |resources: Option<&ResourceRequirements>| {
        ["cpu", "memory"]
            .iter()
            .all(|name| limit(resources, name).is_some_and(|l| Some(l) == request(resources, name)))
    };
    let parts: Vec<_> = match pod.pod_spec().resources.as_ref() {
        whole if is_set(whole) => vec![whole],
        _ => pod
            .declared_containers()
            .map(|container| container.resources.as_ref())
            .collect(),
    };
    if !parts.iter().copied().any(is_set) {
        Qos::BestEffort
    } else if parts.iter().copied().all(is_fixed) {
        Qos::Guaranteed
    } else {
        Qos::Burstable
    }
}

pub(crate) fn amounts(list: Option<&ResourceList>) -> Amounts {
    list.into_iter()
        .flatten()
        .map(|(name, amount)| (name.clone(), quantity::amount(name, amount)))
        .collect()
}

pub(crate) fn add(total: &mut Amounts, more: &Amounts) {
    for (name, amount) in more {
        let sum = total.entry(name.clone()).or_default();
        *sum = sum.saturating_add(*amount);
    }
}

/// The most that runs at one time: an init container with the sidecars before it, or all sidecars with all regular
/// containers. Pod-level resources replace that sum.
fn peak(pod: &Pod, side: Side) -> Amounts {
    let mut peak = container_peak(pod, side);
    peak.extend(amounts(pod.pod_spec().resources.as_ref().and_then(side)));
    peak
}

fn container_peak(pod: &Pod, side: Side) -> Amounts {
    let of = |container: &Container| amounts(container.resources.as_ref().and_then(side));
    let (mut peak, mut running) = (Amounts::new(), Amounts::new());
    let mut raise = |stage: Amounts| {
        for (name, amount) in stage {
            let highest = peak.entry(name).or_default();
            *highest = amount.max(*highest);
        }
    };
    for container in pod.init_containers() {
        let mut stage = of(container);
        add(&mut stage, &running);
        if is_sidecar(container) {
            running = stage.clone();
        }
        raise(stage);
    }
    pod.pod_spec()
        .containers
        .iter()
        .for_each(|container| add(&mut running, &of(container)));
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

    fn asking(cpu: &str) -> Value {
        json!({"name": "c", "resources": {"requests": {"cpu": cpu}}})
    }

    #[test]
    fn an_init_container_counts_with_the_sidecars_before_it() {
        let mut sidecar = asking("100m");
        sidecar["restartPolicy"] = json!("Always");
        let spec = |inits| json!({"initContainers": inits, "containers": [asking("200m")], "overhead": {"cpu": "5m"}});
        assert_eq!(
            requests(&pod(spec(json!([sidecar, asking("1")]))))["cpu"],
            1105
        );
        assert_eq!(
            requests(&pod(spec(json!([asking("1"), sidecar]))))["cpu"],
            1005
        );
        assert_eq!(requests(&pod(spec(json!([sidecar]))))["cpu"], 305);
    }

    #[test]
    fn quality_of_service_and_limits_need_every_container_or_the_pod_itself() {
        let both = json!({"cpu": "1", "memory": "1Gi"});
        let fixed = json!({"requests": both, "limits": both});
        let (guaranteed, bare) = (
            json!({"name": "c", "resources": fixed}),
            json!({"name": "c"}),
        );
        let cases = [
            (json!({"containers": [bare]}), Qos::BestEffort, None),
            (
                json!({"containers": [guaranteed, guaranteed]}),
                Qos::Guaranteed,
                Some(2000),
            ),
            (
                json!({"containers": [guaranteed, bare]}),
                Qos::Burstable,
                None,
            ),
            (
                json!({"containers": [bare], "resources": fixed}),
                Qos::Guaranteed,
                Some(1000),
            ),
        ];
        for (spec, class, cpu_limit) in cases {
            let pod = pod(spec);
            assert_eq!((qos(&pod), pod_limit(&pod, "cpu")), (class, cpu_limit));
        }
    }
}
