//! The invariants that every call to the fakes must satisfy. They are checked against what has really happened, and
//! not against the kubelet's own state.

use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use super::clock::seconds_since_start;
use super::runtime_state::Container;
use super::world::{SharedWorld, World};
use crate::runtime::{cri, labels};
use crate::spec::pod_fields::RestartAction;
use crate::spec::restart_rules::action_on_exit;
use crate::spec::{PodExt, container_statuses, is_sidecar, resources};

/// An instance that has run this long resets the back-off.
const BACKOFF_RESET_PERIOD: Duration = Duration::from_mins(10);
const MIN_GRACE_PERIOD_SECONDS: i64 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ContainerKind {
    Init,
    Sidecar,
    Regular,
    Ephemeral,
}

impl SharedWorld {
    pub(super) fn check_invariant(&self, invariant: impl FnOnce(&World) -> Result<()>) {
        let mut world = self.lock();
        if let Err(violation) = invariant(&world) {
            let now = seconds_since_start(world.clock.now());
            world.violations.push(format!("at {now} s: {violation}"));
        }
    }
}

pub(super) fn container_kind(pod: &Pod, name: &str) -> ContainerKind {
    match pod.init_containers().iter().find(|init| init.name == name) {
        Some(init) if is_sidecar(init) => ContainerKind::Sidecar,
        Some(_) => ContainerKind::Init,
        None if pod
            .init_and_regular_containers()
            .any(|container| container.name == name) =>
        {
            ContainerKind::Regular
        }
        None => ContainerKind::Ephemeral,
    }
}

/// Checks the status that the API server is about to store.
pub(super) fn status(world: &World, pod: &Pod) -> Result<()> {
    let before = world.api.pod(&pod.pod_uid());
    let rank = |pod: &Pod| match pod.pod_status().phase.as_deref() {
        None | Some("Pending") => 0,
        Some("Running") => 1,
        _ => 2,
    };
    let keeps_terminal_phase =
        !before.is_terminal() || pod.pod_status().phase == before.pod_status().phase;
    let mut init_statuses = pod.pod_status().init_container_statuses.iter().flatten();
    let is_initializing = init_statuses.any(|status| {
        status
            .state
            .as_ref()
            .is_some_and(|state| state.running.is_some())
    });
    ensure!(
        (rank(pod) >= rank(before) || is_initializing) && keeps_terminal_phase,
        "the phase went backwards"
    );
    for old in container_statuses(before.pod_status()) {
        let count = pod.container_status(&old.name).map(|new| new.restart_count);
        ensure!(
            count >= Some(old.restart_count),
            "the restart count of {} went down",
            old.name
        );
    }
    ensure!(
        !pod.is_terminal() || world.runtime.is_idle(&pod.pod_uid()),
        "a pod has ended, but still runs"
    );
    if pod.pod_status().phase.as_deref() == Some("Succeeded") {
        for container in &pod.pod_spec().containers {
            let last = instances(world, pod, &container.name).next_back();
            ensure!(
                last.is_some_and(Container::has_succeeded),
                "{} has not succeeded",
                container.name
            );
        }
    }
    Ok(())
}

/// Checks the kubelet's deletion of a pod's object.
pub(super) fn deletion(world: &World, uid: &str) -> Result<()> {
    let pod = world.api.pod(uid);
    ensure!(
        pod.metadata.deletion_timestamp.is_some(),
        "a pod goes that nobody deleted"
    );
    ensure!(
        pod.is_terminal() && world.runtime.is_idle(uid),
        "a pod goes before its end"
    );
    Ok(())
}

pub(super) fn new_sandbox(world: &World, uid: &str) -> Result<()> {
    ensure!(world.runtime.is_idle(uid), "a second sandbox is made");
    ensure!(
        !is_known_terminating(world, world.api.pod(uid)),
        "a pod that has to end gets a sandbox"
    );
    Ok(())
}

/// Checks the stop of a sandbox, or the removal of a sandbox or a container.
pub(super) fn removal(world: &World, id: &str) -> Result<()> {
    let mut running = world.runtime.running();
    ensure!(
        !running.any(|instance| instance.id == id || instance.sandbox_id == id),
        "a container loses its grace period with {id}"
    );
    Ok(())
}

pub(super) fn new_container(
    world: &World,
    sandbox_id: &str,
    config: &cri::ContainerConfig,
) -> Result<()> {
    let pod = world.api.pod(&config.labels[labels::POD_UID]);
    let cri::ContainerMetadata { name, attempt } = config.metadata.as_ref().unwrap();
    ensure!(
        !is_known_terminating(world, pod),
        "{name} starts in a pod that has to end"
    );
    ensure!(
        !instances(world, pod, name).any(Container::is_running),
        "{name} would run twice"
    );
    ensure!(
        instances(world, pod, name).count() == *attempt as usize,
        "{name} is miscounted as run {attempt}"
    );
    if container_kind(pod, name) == ContainerKind::Ephemeral {
        ensure!(*attempt == 0, "the ephemeral container {name} runs again");
        return Ok(());
    }
    let all_restarted_at = restart_of_all(world, pod);
    let is_superseded = |instance: &Container| Some(instance.created_at) < all_restarted_at;
    let uid = pod.pod_uid();
    let mut running = world.runtime.running();
    ensure!(
        !running.any(|other| other.pod_uid == uid
            && is_superseded(other)
            && container_kind(pod, &other.name) != ContainerKind::Ephemeral),
        "{name} starts while all containers are being stopped"
    );
    init_order(world, pod, sandbox_id, name)?;
    match instances(world, pod, name).next_back() {
        Some(last) if is_superseded(last) => Ok(()),
        Some(last) if !is_outdated(pod, last) => restart(world, pod, last),
        _ => Ok(()),
    }
}

/// When a container last exited with a code for which its rules restart all containers.
fn restart_of_all(world: &World, pod: &Pod) -> Option<Timestamp> {
    let exits = pod.init_and_regular_containers().flat_map(|spec| {
        instances(world, pod, &spec.name).filter(|instance| {
            let action = action_on_exit(spec, instance.exit_code);
            !instance.is_running() && action == Some(RestartAction::RestartAllContainers)
        })
    });
    exits.map(|instance| instance.finished_at).max()
}

fn init_order(world: &World, pod: &Pod, sandbox_id: &str, name: &str) -> Result<()> {
    let since = restart_of_all(world, pod);
    let instances_here = |name| {
        instances(world, pod, name).filter(|instance| {
            instance.sandbox_id == sandbox_id && Some(instance.created_at) >= since
        })
    };
    let has_succeeded = |name| instances_here(name).any(Container::has_succeeded);
    for earlier in pod
        .init_containers()
        .iter()
        .take_while(|init| init.name != name)
    {
        if is_sidecar(earlier) {
            ensure!(
                instances_here(&earlier.name).count() > 0,
                "{name} starts before the sidecar {}",
                earlier.name
            );
        } else {
            ensure!(
                has_succeeded(&earlier.name),
                "{name} starts before {} is done",
                earlier.name
            );
        }
    }
    ensure!(
        container_kind(pod, name) != ContainerKind::Init || !has_succeeded(name),
        "{name} runs again in one sandbox"
    );
    Ok(())
}

fn restart(world: &World, pod: &Pod, last: &Container) -> Result<()> {
    let name = &last.name;
    let spec = pod
        .init_and_regular_containers()
        .find(|spec| spec.name == *name)
        .unwrap();
    let policy_allows = match spec.restart_policy.as_deref().unwrap_or(policy(pod)) {
        _ if action_on_exit(spec, last.exit_code).is_some() => true,
        "Always" => true,
        "OnFailure" => {
            last.exit_code != 0 || last.failed_probe_or_hook || has_lost_its_sandbox(world, last)
        }
        _ => false,
    };
    ensure!(
        policy_allows || container_kind(pod, name) != ContainerKind::Regular,
        "{name} restarts against its policy"
    );

    let back_off: i64 = last.config.annotations[labels::BACK_OFF_SECONDS].parse()?;
    let is_first = last.config.metadata.as_ref().unwrap().attempt == 0;
    ensure!(
        [0, 10, 20, 40, 80, 160, 300].contains(&back_off),
        "{name} has a back-off of {back_off} s"
    );
    ensure!(
        (back_off == 0) == is_first || restart_of_all(world, pod).is_some(),
        "only the first restart of {name} may come at once"
    );
    let was_stable = last.finished_at > last.started_at + BACKOFF_RESET_PERIOD;
    // A clock that was set back cuts a back-off short.
    let has_waited =
        !(0..back_off).contains(&world.clock.now().duration_since(last.finished_at).as_secs());
    // After a kill for a failed probe, the back-off counts from the exit of the previous instance.
    let instances = world
        .runtime
        .containers
        .iter()
        .filter(|instance| instance.pod_uid == last.pod_uid && instance.name == *name);
    let before = instances
        .take_while(|instance| instance.id != last.id)
        .last();
    let has_waited_since_previous = last.failed_probe_or_hook
        && before.is_some_and(|instance| {
            last.finished_at
                .duration_since(instance.finished_at)
                .as_secs()
                >= back_off
        });
    ensure!(
        has_waited
            || has_waited_since_previous
            || was_stable
            || last.is_removed
            || was_resized(world, last),
        "{name} restarts before its back-off ends"
    );
    Ok(())
}

/// Whether the pod has asked for another memory limit since the instance was created.
fn was_resized(world: &World, instance: &Container) -> bool {
    let linux = instance.config.linux.as_ref().unwrap();
    let first_limit = linux.resources.as_ref().unwrap().memory_limit_in_bytes;
    let versions = world
        .api
        .pod_versions
        .iter()
        .filter(|(_, pod)| instance.pod_uid == pod.pod_uid());
    let before = versions
        .clone()
        .rfind(|(time, _)| *time < instance.created_at);
    let since = before
        .into_iter()
        .chain(versions.filter(|(time, _)| *time >= instance.created_at));
    let mut specs = since.flat_map(|(_, pod)| pod.init_and_regular_containers());
    specs.any(|spec| {
        spec.name == instance.name
            && resources::limit(spec.resources.as_ref(), "memory").unwrap_or(0) != first_limit
    })
}

fn has_lost_its_sandbox(world: &World, instance: &Container) -> bool {
    let mut sandboxes = world.runtime.sandboxes_of(&instance.pod_uid);
    sandboxes.any(|sandbox| {
        sandbox.id == instance.sandbox_id
            && sandbox
                .ended_at
                .is_some_and(|end| end <= instance.finished_at)
    })
}

pub(super) fn stop(world: &World, id: &str, grace_seconds: i64) -> Result<()> {
    let Some(instance) = world.runtime.running().find(|instance| instance.id == id) else {
        return Ok(());
    };
    let pod = world.api.pod(&instance.pod_uid);
    let name = &instance.name;
    if let Some(allowed) = pod
        .metadata
        .deletion_grace_period_seconds
        .filter(|_| is_known_terminating(world, pod))
    {
        ensure!(
            grace_seconds <= allowed.max(MIN_GRACE_PERIOD_SECONDS),
            "{name} gets {grace_seconds} s of grace"
        );
    }
    let is_superseded = Some(instance.created_at) < restart_of_all(world, pod);
    if instance.failed_probe_or_hook || is_outdated(pod, instance) || is_superseded {
        return Ok(());
    }
    let Some(deadline) = kill_deadline(world, pod, instance) else {
        anyhow::bail!("{name} is stopped for no reason");
    };
    if container_kind(pod, name) == ContainerKind::Sidecar && world.clock.now() < deadline {
        let inits = pod
            .init_containers()
            .iter()
            .skip_while(|init| init.name != *name)
            .skip(1);
        for dependant in inits.chain(&pod.pod_spec().containers) {
            let still_runs = instances(world, pod, &dependant.name).any(Container::is_running);
            ensure!(
                !still_runs,
                "the sidecar {name} is stopped before {}",
                dependant.name
            );
        }
    }
    Ok(())
}

/// If all containers in the instance's sandbox have to stop, the earliest time at which their grace period can end.
fn kill_deadline(world: &World, pod: &Pod, instance: &Container) -> Option<Timestamp> {
    let uid = pod.pod_uid();
    let spec = pod.pod_spec();
    let seconds = |count: i64| Duration::from_secs(count.unsigned_abs());
    let sandbox_died = world
        .runtime
        .sandboxes_of(&uid)
        .find(|sandbox| sandbox.id == instance.sandbox_id)?
        .ended_at;
    let active_deadline = spec
        .active_deadline_seconds
        .zip(pod.metadata.creation_timestamp.as_ref());
    let active_deadline = active_deadline.map(|(limit, created)| created.0 + seconds(limit));
    let causes = [sandbox_died, active_deadline, completed_at(world, pod)]
        .into_iter()
        .flatten();
    let past_causes = causes.filter(|time| *time <= world.clock.now());
    let grace = seconds(spec.termination_grace_period_seconds.unwrap());
    past_causes
        .map(|time| time + grace)
        .chain(world.kill_deadlines.get(&*uid).copied())
        .min()
}

/// When the last init or regular container exited, if the pod's restart policy lets it complete.
fn completed_at(world: &World, pod: &Pod) -> Option<Timestamp> {
    let is_work = |instance: &&Container| {
        matches!(
            container_kind(pod, &instance.name),
            ContainerKind::Init | ContainerKind::Regular
        )
    };
    let uid = pod.pod_uid();
    let work = || world.runtime.started(&uid).filter(is_work);
    let is_over = policy(pod) != "Always" && !work().any(Container::is_running);
    work()
        .map(|instance| instance.finished_at)
        .max()
        .filter(|_| is_over)
}

/// Whether the kubelet must know that the pod is terminating: it has finished, or it was deleted earlier and no fault
/// can have hidden that.
fn is_known_terminating(world: &World, pod: &Pod) -> bool {
    let now = world.clock.now();
    let mut earlier = world
        .api
        .pod_versions
        .iter()
        .filter(|(time, _)| *time < now);
    let was_deleted = earlier.any(|(_, old)| {
        old.pod_uid() == pod.pod_uid()
            && old.metadata.deletion_timestamp.is_some()
            && old.metadata.deletion_grace_period_seconds
                == pod.metadata.deletion_grace_period_seconds
    });
    pod.is_terminal() || (was_deleted && now > world.faults.may_be_stale_until)
}

fn instances<'a>(
    world: &'a World,
    pod: &'a Pod,
    name: &'a str,
) -> impl DoubleEndedIterator<Item = &'a Container> {
    world
        .runtime
        .started(pod.metadata.uid.as_deref().unwrap_or_default())
        .filter(move |instance| instance.name == name)
}

fn policy(pod: &Pod) -> &str {
    pod.pod_spec().restart_policy.as_deref().unwrap()
}

fn is_outdated(pod: &Pod, instance: &Container) -> bool {
    let mut specs = pod
        .init_and_regular_containers()
        .filter(|spec| spec.name == instance.name);
    specs.any(|spec| {
        let restarts_to_resize = spec
            .resize_policy
            .iter()
            .flatten()
            .any(|policy| policy.restart_policy == "RestartContainer");
        let memory_limit = resources::limit(spec.resources.as_ref(), "memory").unwrap_or(0);
        spec.image.as_deref() != Some(instance.image_name())
            || (restarts_to_resize && memory_limit != instance.memory_limit)
    })
}
