//! What must hold of every call, stated against what has really happened and not against what the daemon believes.

use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use super::runtime_state::Container;
use super::world::{SharedWorld, World, age};
use crate::runtime::{cri, labels};
use crate::spec::{PodExt, container_statuses, demand, is_sidecar};

/// A run this long resets the back-off.
const STABLE_RUN: Duration = Duration::from_mins(10);
const SHORTEST_GRACE_SECONDS: i64 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Init,
    Sidecar,
    Regular,
    Ephemeral,
}

impl SharedWorld {
    pub(super) fn judge(&self, rule: impl FnOnce(&World) -> Result<()>) {
        let mut world = self.lock();
        if let Err(violation) = rule(&world) {
            let now = age(world.clock.now());
            world.violations.push(format!("at {now} s: {violation}"));
        }
    }
}

pub(super) fn role(pod: &Pod, name: &str) -> Role {
    match pod.init_containers().iter().find(|init| init.name == name) {
        Some(init) if is_sidecar(init) => Role::Sidecar,
        Some(_) => Role::Init,
        None if pod
            .declared_containers()
            .any(|container| container.name == name) =>
        {
            Role::Regular
        }
        None => Role::Ephemeral,
    }
}

/// The status that the API server is about to store.
pub(super) fn status(world: &World, pod: &Pod) -> Result<()> {
    let before = world.api.pod(pod.pod_uid());
    let rank = |pod: &Pod| match pod.pod_status().phase.as_deref() {
        None | Some("Pending") => 0,
        Some("Running") => 1,
        _ => 2,
    };
    let keeps_its_end =
        !before.has_finished() || pod.pod_status().phase == before.pod_status().phase;
    ensure!(
        rank(pod) >= rank(before) && keeps_its_end,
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
        !pod.has_finished() || world.runtime.is_idle(pod.pod_uid()),
        "a pod has ended, but still runs"
    );
    if pod.pod_status().phase.as_deref() == Some("Succeeded") {
        for container in &pod.pod_spec().containers {
            let last = runs(world, pod, &container.name).next_back();
            ensure!(
                last.is_some_and(Container::has_succeeded),
                "{} has not succeeded",
                container.name
            );
        }
    }
    Ok(())
}

/// The daemon removes a pod's object.
pub(super) fn deletion(world: &World, uid: &str) -> Result<()> {
    let pod = world.api.pod(uid);
    ensure!(
        pod.metadata.deletion_timestamp.is_some(),
        "a pod goes that nobody deleted"
    );
    ensure!(
        pod.has_finished() && world.runtime.is_idle(uid),
        "a pod goes before its end"
    );
    Ok(())
}

pub(super) fn new_sandbox(world: &World, uid: &str) -> Result<()> {
    ensure!(world.runtime.is_idle(uid), "a second sandbox is made");
    ensure!(
        !is_known_to_end(world, world.api.pod(uid)),
        "a pod that has to end gets a sandbox"
    );
    Ok(())
}

/// A sandbox is stopped, or a sandbox or container is removed.
pub(super) fn removal(world: &World, id: &str) -> Result<()> {
    let mut running = world.runtime.running();
    ensure!(
        !running.any(|run| run.id == id || run.sandbox_id == id),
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
        !is_known_to_end(world, pod),
        "{name} starts in a pod that has to end"
    );
    ensure!(
        !runs(world, pod, name).any(Container::is_running),
        "{name} would run twice"
    );
    ensure!(
        runs(world, pod, name).count() == *attempt as usize,
        "{name} is miscounted as run {attempt}"
    );
    if role(pod, name) == Role::Ephemeral {
        ensure!(*attempt == 0, "the ephemeral container {name} runs again");
        return Ok(());
    }
    init_order(world, pod, sandbox_id, name)?;
    match runs(world, pod, name).next_back() {
        Some(last) if !is_outdated(pod, last) => restart(world, pod, last),
        _ => Ok(()),
    }
}

fn init_order(world: &World, pod: &Pod, sandbox_id: &str, name: &str) -> Result<()> {
    let runs_here = |name| runs(world, pod, name).filter(|run| run.sandbox_id == sandbox_id);
    let has_succeeded = |name| runs_here(name).any(Container::has_succeeded);
    for earlier in pod
        .init_containers()
        .iter()
        .take_while(|init| init.name != name)
    {
        if is_sidecar(earlier) {
            ensure!(
                runs_here(&earlier.name).count() > 0,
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
        role(pod, name) != Role::Init || !has_succeeded(name),
        "{name} runs again in one sandbox"
    );
    Ok(())
}

fn restart(world: &World, pod: &Pod, last: &Container) -> Result<()> {
    let name = &last.name;
    let policy_allows = match policy(pod) {
        "Always" => true,
        "OnFailure" => {
            last.exit_code != 0 || last.deserves_a_stop || has_lost_its_sandbox(world, last)
        }
        _ => false,
    };
    ensure!(
        policy_allows || role(pod, name) != Role::Regular,
        "{name} restarts against its policy"
    );

    let back_off: i64 = last.config.annotations[labels::BACK_OFF_SECONDS].parse()?;
    let is_first = last.config.metadata.as_ref().unwrap().attempt == 0;
    ensure!(
        [0, 10, 20, 40, 80, 160, 300].contains(&back_off),
        "{name} has a back-off of {back_off} s"
    );
    ensure!(
        (back_off == 0) == is_first,
        "only the first restart of {name} may come at once"
    );
    let was_stable = last.finished_at > last.started_at + STABLE_RUN;
    // A clock that was set back cuts a back-off short.
    let has_waited =
        !(0..back_off).contains(&world.clock.now().duration_since(last.finished_at).as_secs());
    // After a probe's verdict, the back-off counts from the end of the run before.
    let runs = world
        .runtime
        .containers
        .iter()
        .filter(|run| run.pod_uid == last.pod_uid && run.name == *name);
    let before = runs.take_while(|run| run.id != last.id).last();
    let is_served = last.deserves_a_stop
        && before.is_some_and(|run| {
            last.finished_at.duration_since(run.finished_at).as_secs() >= back_off
        });
    ensure!(
        has_waited || is_served || was_stable || last.is_removed || was_resized(world, last),
        "{name} restarts before its back-off ends"
    );
    Ok(())
}

/// Since the run was made, its pod has asked for another memory limit than the run was made with.
fn was_resized(world: &World, run: &Container) -> bool {
    let linux = run.config.linux.as_ref().unwrap();
    let first_limit = linux.resources.as_ref().unwrap().memory_limit_in_bytes;
    let versions = world
        .api
        .pod_versions
        .iter()
        .filter(|(_, pod)| pod.pod_uid() == run.pod_uid);
    let before = versions.clone().rfind(|(time, _)| *time < run.created_at);
    let since = before
        .into_iter()
        .chain(versions.filter(|(time, _)| *time >= run.created_at));
    let mut specs = since.flat_map(|(_, pod)| pod.declared_containers());
    specs.any(|spec| {
        spec.name == run.name
            && demand::limit(spec.resources.as_ref(), "memory").unwrap_or(0) != first_limit
    })
}

fn has_lost_its_sandbox(world: &World, run: &Container) -> bool {
    let mut sandboxes = world.runtime.sandboxes_of(&run.pod_uid);
    sandboxes.any(|sandbox| {
        sandbox.id == run.sandbox_id && sandbox.ended_at.is_some_and(|end| end <= run.finished_at)
    })
}

pub(super) fn stop(world: &World, id: &str, grace_seconds: i64) -> Result<()> {
    let Some(run) = world.runtime.running().find(|run| run.id == id) else {
        return Ok(());
    };
    let pod = world.api.pod(&run.pod_uid);
    let name = &run.name;
    if let Some(allowed) = pod
        .metadata
        .deletion_grace_period_seconds
        .filter(|_| is_known_to_end(world, pod))
    {
        ensure!(
            grace_seconds <= allowed.max(SHORTEST_GRACE_SECONDS),
            "{name} gets {grace_seconds} s of grace"
        );
    }
    if run.deserves_a_stop || is_outdated(pod, run) {
        return Ok(());
    }
    let Some(deadline) = kill_deadline(world, pod, run) else {
        anyhow::bail!("{name} is stopped for no reason");
    };
    if role(pod, name) == Role::Sidecar && world.clock.now() < deadline {
        let inits = pod
            .init_containers()
            .iter()
            .skip_while(|init| init.name != *name)
            .skip(1);
        for dependant in inits.chain(&pod.pod_spec().containers) {
            let still_runs = runs(world, pod, &dependant.name).any(Container::is_running);
            ensure!(
                !still_runs,
                "the sidecar {name} is stopped before {}",
                dependant.name
            );
        }
    }
    Ok(())
}

/// If all containers in the run's sandbox have to stop, the earliest time at which their grace can be over.
fn kill_deadline(world: &World, pod: &Pod, run: &Container) -> Option<Timestamp> {
    let uid = pod.pod_uid();
    let spec = pod.pod_spec();
    let seconds = |count: i64| Duration::from_secs(count.unsigned_abs());
    let sandbox_died = world
        .runtime
        .sandboxes_of(uid)
        .find(|sandbox| sandbox.id == run.sandbox_id)?
        .ended_at;
    let active_deadline = spec
        .active_deadline_seconds
        .zip(pod.metadata.creation_timestamp.as_ref());
    let active_deadline = active_deadline.map(|(limit, created)| created.0 + seconds(limit));
    let causes = [sandbox_died, active_deadline, work_ended(world, pod)]
        .into_iter()
        .flatten();
    let past_causes = causes.filter(|time| *time <= world.clock.now());
    let grace = seconds(spec.termination_grace_period_seconds.unwrap());
    past_causes
        .map(|time| time + grace)
        .chain(world.kill_deadlines.get(uid).copied())
        .min()
}

/// When the last init or regular container of a pod that does not always restart them has exited.
fn work_ended(world: &World, pod: &Pod) -> Option<Timestamp> {
    let is_work = |run: &&Container| matches!(role(pod, &run.name), Role::Init | Role::Regular);
    let work = || world.runtime.started(pod.pod_uid()).filter(is_work);
    let is_over = policy(pod) != "Always" && !work().any(Container::is_running);
    work().map(|run| run.finished_at).max().filter(|_| is_over)
}

/// It has ended, or was deleted before this instant and no fault can have kept that from the daemon.
fn is_known_to_end(world: &World, pod: &Pod) -> bool {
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
    pod.has_finished() || (was_deleted && now > world.faults.blind_until)
}

fn runs<'a>(
    world: &'a World,
    pod: &'a Pod,
    name: &'a str,
) -> impl DoubleEndedIterator<Item = &'a Container> {
    world
        .runtime
        .started(pod.pod_uid())
        .filter(move |run| run.name == name)
}

fn policy(pod: &Pod) -> &str {
    pod.pod_spec().restart_policy.as_deref().unwrap()
}

fn is_outdated(pod: &Pod, run: &Container) -> bool {
    let mut specs = pod
        .declared_containers()
        .filter(|spec| spec.name == run.name);
    specs.any(|spec| {
        let restarts_to_resize = spec
            .resize_policy
            .iter()
            .flatten()
            .any(|policy| policy.restart_policy == "RestartContainer");
        let memory_limit = demand::limit(spec.resources.as_ref(), "memory").unwrap_or(0);
        spec.image.as_deref() != Some(run.image_name())
            || (restarts_to_resize && memory_limit != run.memory_limit)
    })
}
