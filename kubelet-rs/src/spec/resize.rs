//! A pod's resources as its spec and its status give them, which differ during a resize.

use k8s_openapi::api::core::v1::{Container, Pod, PodStatus, ResourceRequirements};
use nix::unistd::{SysconfVar, sysconf};

use super::pod::PodExt;
use super::resources;
use crate::quantity::{self, ResourceList};

pub(crate) const RESIZABLE_RESOURCES: [&str; 2] = ["cpu", "memory"];

/// Whether the resources in the pod's status may differ from those in its spec.
pub(crate) fn may_be_resizing(pod: &Pod) -> bool {
    let status = pod.pod_status();
    status.observed_generation != pod.metadata.generation
        || status
            .conditions
            .iter()
            .flatten()
            .any(|condition| condition.type_.starts_with("PodResize"))
}

/// A copy of the pod, with the resources of the pod as a whole and of its init and regular containers replaced.
pub(crate) fn with_resources(
    pod: &Pod,
    pod_level: Option<ResourceRequirements>,
    resources_of: impl Fn(&Container) -> Option<ResourceRequirements>,
) -> Pod {
    let mut pod = pod.clone();
    if let Some(spec) = &mut pod.spec {
        spec.resources = pod_level;
        for container in spec
            .init_containers
            .iter_mut()
            .flatten()
            .chain(&mut spec.containers)
        {
            container.resources = resources_of(container);
        }
    }
    pod
}

/// The pod's `status.allocatedResources`.
pub(crate) fn allocated_resources_status(allocated: &Pod) -> Option<ResourceList> {
    non_empty(resources::exact_pod_requests(allocated))
}

/// The pod's `status.resources`: what its cgroup has, overhead included.
pub(crate) fn resources_status(actuated: &Pod) -> ResourceRequirements {
    let pod_level = actuated.pod_spec().resources.as_ref();
    let is_shown = |name: &str| {
        RESIZABLE_RESOURCES.contains(&name) || resources::limit(pod_level, name).is_some()
    };
    let mut requests = resources::exact_pod_requests(actuated);
    requests.retain(|name, _| is_shown(name));
    let limited = resources::pod_limits(actuated).into_keys();
    let limits = limited
        .filter(|name| is_shown(name))
        .filter_map(|name| Some((name.clone(), resources::pod_limit(actuated, &name)?)));
    ResourceRequirements {
        requests: non_empty(requests),
        limits: non_empty(resources::to_resource_list(&limits.collect())),
        claims: None,
    }
}

/// The pod-level resources that a published `status.resources` stands for. `None` if the pod or the status has none.
pub(crate) fn published_pod_level_resources(
    pod: &Pod,
    published: &PodStatus,
) -> Option<ResourceRequirements> {
    let spec = pod.pod_spec().resources.as_ref()?;
    let status = published.resources.as_ref()?;
    let mut limits = pod_level_part(pod, spec.limits.as_ref(), status.limits.as_ref());
    for (name, shown) in limits.iter_mut().flatten() {
        let wanted = resources::limit(Some(spec), name).unwrap_or(0);
        if is_rounded(name, wanted, quantity::amount(name, shown)) {
            *shown = quantity::from_amount(name, wanted);
        }
    }
    Some(ResourceRequirements {
        requests: pod_level_part(pod, spec.requests.as_ref(), status.requests.as_ref()),
        limits,
        claims: None,
    })
}

/// Upstream's kubelet reads a limit back from the cgroup, which has whole pages, and under systemd whole percents.
fn is_rounded(resource: &str, wanted: i64, shown: i64) -> bool {
    const MILLICORES_PER_PERCENT: i64 = 10;
    let page_size = sysconf(SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(1);
    match resource {
        "cpu" => {
            shown % MILLICORES_PER_PERCENT == 0
                && (0..MILLICORES_PER_PERCENT).contains(&(shown - wanted))
        }
        _ => shown == wanted - wanted % page_size,
    }
}

/// The pod with the resources that the previous kubelet allocated, as its status shows them.
pub(crate) fn as_last_allocated(pod: &Pod) -> Pod {
    let allocated = |container: &Container| {
        let status = pod.container_status(&container.name)?;
        Some(ResourceRequirements {
            requests: status.allocated_resources.clone(),
            ..status.resources.clone()?
        })
    };
    let status = pod.pod_status();
    let spec = pod.pod_spec().resources.as_ref();
    let pod_level = published_pod_level_resources(pod, status).map(|actuated| {
        let in_spec = spec.and_then(|spec| spec.requests.as_ref());
        ResourceRequirements {
            requests: pod_level_part(pod, in_spec, status.allocated_resources.as_ref()),
            ..actuated
        }
    });
    with_resources(pod, pod_level.or(spec.cloned()), |container| {
        allocated(container).or(container.resources.clone())
    })
}

/// A status has totals with overhead, also for resources that only the containers name. This undoes both.
fn pod_level_part(
    pod: &Pod,
    in_spec: Option<&ResourceList>,
    totals: Option<&ResourceList>,
) -> Option<ResourceList> {
    let overhead = resources::thousandths(pod.pod_spec().overhead.as_ref());
    let amount = |name: &String| {
        let total = quantity::thousandths(totals?.get(name)?);
        let own = total.saturating_sub(overhead.get(name).copied().unwrap_or(0));
        Some((name.clone(), quantity::from_thousandths(name, own)))
    };
    non_empty(in_spec?.keys().filter_map(amount).collect())
}

fn non_empty(list: ResourceList) -> Option<ResourceList> {
    (!list.is_empty()).then_some(list)
}
