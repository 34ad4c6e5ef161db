//! The rules, stated against what has really happened rather than against what the state believes.

use k8s_openapi::api::core::v1::PodStatus;

use super::node::{LONGEST_BACK_OFF, Node};
use crate::pod::plan::Action;
use crate::pod::state::{Chore, PodState, Policy, Role, StopTerms};
use crate::runtime::{Instance, labels};
use crate::spec::{PodExt, container_statuses};

pub(super) fn role(state: &PodState, name: &str) -> Role {
    state
        .slots
        .iter()
        .find(|slot| slot.spec.name == name)
        .unwrap()
        .role
}

pub(super) fn check_status(node: &Node, status: &PodStatus) {
    let rank = |status: &PodStatus| match status.phase.as_deref() {
        None | Some("Pending") => 0,
        Some("Running") => 1,
        _ => 2,
    };
    for earlier in [&node.state.status, node.api.pod_status()] {
        assert!(
            rank(status) >= rank(earlier) && (rank(earlier) < 2 || status.phase == earlier.phase),
            "the phase went backwards"
        );
        for (old, new) in container_statuses(earlier).zip(container_statuses(status)) {
            assert!(
                new.restart_count >= old.restart_count,
                "a restart count went down"
            );
        }
    }
    assert!(
        rank(status) < 2 || node.world.is_idle(),
        "a terminal pod still runs"
    );
    for container in container_statuses(status)
        .filter(|container| role(&node.state, &container.name) != Role::Init)
    {
        let runs = node
            .world
            .history(&container.name)
            .any(Instance::is_running);
        assert!(
            runs || !container.ready,
            "a container is ready that does not run"
        );
        let succeeded = node
            .world
            .history(&container.name)
            .next_back()
            .is_some_and(|run| run.has_exited() && run.exit_code == 0);
        assert!(
            status.phase.as_deref() != Some("Succeeded")
                || succeeded
                || role(&node.state, &container.name) == Role::Sidecar
        );
    }
    if let Some(sandbox) = node.world.sandboxes.last().filter(|sandbox| sandbox.ready) {
        assert_eq!(
            status.pod_ip,
            Some(sandbox.ips[0].to_string()),
            "the address is not published"
        );
    }
}

pub(super) fn check_action(node: &Node, action: &Action) {
    let running = node.world.running();
    match action {
        Action::Start {
            name,
            restart_count,
            ..
        } => check_start(node, name, *restart_count),
        // This only ends a stop that was waiting for its turn.
        Action::Stop { run, .. } if run.has_exited() && node.state.stops.contains_key(&run.id) => {}
        Action::Stop { run, terms, .. } => check_stop(node, run, *terms),
        Action::Chore(Chore::CreateSandbox) => {
            assert!(
                node.world.is_idle() && node.api.metadata.deletion_timestamp.is_none(),
                "a needless sandbox"
            );
        }
        Action::Chore(
            Chore::StopSandbox(id) | Chore::RemoveSandbox(id) | Chore::RemoveContainer(id),
        ) => {
            assert!(
                !running
                    .iter()
                    .any(|run| run.id == *id || run.sandbox_id == *id),
                "a container loses its grace period"
            );
        }
        Action::CancelStart { .. } | Action::Chore(Chore::Resize) => {}
    }
}

fn check_start(node: &Node, name: &str, restart_count: u32) {
    let (state, world) = (&node.state, &node.world);
    let sandbox = world.sandboxes.last().unwrap();
    assert!(
        sandbox.ready && node.api.metadata.deletion_timestamp.is_none() && !node.api.has_finished()
    );
    assert!(
        !world.history(name).any(Instance::is_running),
        "{name} would run twice"
    );
    assert_eq!(
        world.history(name).count(),
        restart_count as usize,
        "{name} is miscounted"
    );

    let here = |name| {
        world
            .history(name)
            .filter(|run| run.sandbox_id == sandbox.id)
            .collect::<Vec<_>>()
    };
    let has_succeeded = |name| {
        here(name)
            .iter()
            .any(|run| run.has_exited() && run.exit_code == 0)
    };
    for earlier in state.slots.iter().take_while(|slot| slot.spec.name != name) {
        match earlier.role {
            Role::Init => assert!(
                has_succeeded(&earlier.spec.name),
                "{name} starts before an init container is done"
            ),
            Role::Sidecar => assert!(
                !here(&earlier.spec.name).is_empty(),
                "{name} starts before a sidecar"
            ),
            _ => {}
        }
    }
    assert!(
        role(state, name) != Role::Init || !has_succeeded(name),
        "{name} runs again in one sandbox"
    );

    let Some(last) = world
        .history(name)
        .next_back()
        .filter(|last| !is_outdated(state, last))
    else {
        return;
    };
    if role(state, name) == Role::Regular {
        let may_restart = match state.policy() {
            Policy::Always => true,
            Policy::OnFailure => last.exit_code != 0 || node.doomed.contains(&last.id),
            Policy::Never => false,
        };
        assert!(may_restart, "{name} restarts against its policy");
    }
    let stored: i64 = last.annotations[labels::BACK_OFF_SECONDS].parse().unwrap();
    let was_stable = last.finished_at.duration_since(last.started_at) > LONGEST_BACK_OFF * 2;
    let waited = node.now.duration_since(last.finished_at).as_secs();
    assert!(
        [0, 10, 20, 40, 80, 160, 300].contains(&stored)
            && (stored == 0) == (last.restart_count == 0)
    );
    assert!(
        was_stable || waited >= stored || world.removed.contains(&last.id),
        "{name} restarts before its back-off ends"
    );
}

fn check_stop(node: &Node, run: &Instance, terms: StopTerms) {
    let state = &node.state;
    let is_in_lost_sandbox = !node
        .world
        .sandboxes
        .iter()
        .any(|sandbox| sandbox.id == run.sandbox_id && sandbox.ready);
    let is_deleted = node.api.metadata.deletion_timestamp.is_some();
    let main_work_is_over = !node
        .world
        .running()
        .iter()
        .any(|run| role(state, &run.name) != Role::Sidecar);
    let sidecar_is_done = role(state, &run.name) == Role::Sidecar
        && main_work_is_over
        && state.policy() != Policy::Always;
    let has_own_reason = node.doomed.contains(&run.id) || is_outdated(state, run);
    assert!(
        is_deleted || is_in_lost_sandbox || sidecar_is_done || has_own_reason,
        "{} is stopped for no reason",
        run.name
    );

    if terms.may_signal && !has_own_reason && role(state, &run.name) == Role::Sidecar {
        let later = state
            .slots
            .iter()
            .skip_while(|slot| slot.spec.name != run.name)
            .skip(1);
        let dependant = later
            .flat_map(|slot| node.world.history(&slot.spec.name))
            .find(|run| run.is_running());
        assert_eq!(
            dependant, None,
            "{} is stopped before a container that depends on it",
            run.name
        );
    }
    if let Some(grace) = node.api.metadata.deletion_grace_period_seconds {
        assert!(
            terms.deadline.duration_since(node.now).as_secs() <= grace,
            "the grace period is exceeded"
        );
    }
    assert!(
        state
            .stops
            .get(&run.id)
            .is_none_or(|stop| terms.deadline <= stop.terms.deadline),
        "a deadline moved back"
    );
}

fn is_outdated(state: &PodState, run: &Instance) -> bool {
    state
        .slots
        .iter()
        .any(|slot| slot.spec.name == run.name && slot.hash != run.hash)
}
