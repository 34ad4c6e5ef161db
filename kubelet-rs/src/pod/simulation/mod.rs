//! Drives `plan` and `status` through random histories, and checks the rules that must hold in all of them.
//! The seed is fixed; `PROPTEST_RNG_SEED` with `PROPTEST_CASES` explores further.

mod node;
mod rules;
mod world;

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use self::node::{Node, Outcome};
use crate::spec::PodExt;

#[derive(Clone, Debug)]
enum Step {
    /// Indices wrap around what there is to choose from.
    FinishWork(usize, Outcome),
    Exit(usize, i32),
    PassProbes(usize),
    FailLiveness(usize),
    EditImage(usize),
    Delete(i64),
    LoseSandbox,
    RemoveFromRuntime(usize),
    ReachApiServer,
    RestartDaemon,
    Wait(i64),
}

fn step() -> impl Strategy<Value = Step> {
    let outcome = prop_oneof![8 => Just(Outcome::Succeeds), 1 => Just(Outcome::Fails), 1 => Just(Outcome::FailsHalfway)];
    prop_oneof![
        40 => (0..4usize, outcome).prop_map(|(index, outcome)| Step::FinishWork(index, outcome)),
        12 => (0..4usize, prop_oneof![2 => Just(0), 1 => Just(1)]).prop_map(|(index, code)| Step::Exit(index, code)),
        10 => (0..4usize).prop_map(Step::PassProbes),
        2 => (0..4usize).prop_map(Step::FailLiveness),
        2 => (0..4usize).prop_map(Step::EditImage),
        1 => (0..60i64).prop_map(Step::Delete),
        2 => Just(Step::LoseSandbox),
        4 => (0..4usize).prop_map(Step::RemoveFromRuntime),
        10 => Just(Step::ReachApiServer),
        5 => Just(Step::RestartDaemon),
        10 => prop_oneof![4 => 1..30i64, 1 => 300..900i64].prop_map(Step::Wait),
    ]
}

fn pod() -> impl Strategy<Value = Pod> {
    let containers = |count| prop::collection::vec(any::<[bool; 3]>(), count);
    let policy = prop::sample::select(&["Always", "OnFailure", "Never"][..]);
    (policy, containers(0..4), containers(1..3)).prop_map(|(policy, inits, regular)| {
        let container = |name: String, is_probed: bool, has_hook: bool| {
            let (probe, hook) = (is_probed.then(|| json!({})), has_hook.then(|| json!({"postStart": {}})));
            json!({"name": name, "image": "app:0", "startupProbe": probe, "readinessProbe": probe, "lifecycle": hook})
        };
        let inits = inits.iter().enumerate().map(|(index, [is_sidecar, is_probed, has_hook])| {
            let mut init = container(format!("init{index}"), *is_sidecar && *is_probed, *is_sidecar && *has_hook);
            init["restartPolicy"] = json!(is_sidecar.then_some("Always"));
            init
        });
        let regular = regular.iter().enumerate().map(|(index, [_, probed, hook])| container(format!("app{index}"), *probed, *hook));
        let spec = json!({"restartPolicy": policy, "initContainers": inits.collect::<Vec<_>>(), "containers": regular.collect::<Vec<_>>()});
        serde_json::from_value(json!({"metadata": {"name": "web", "uid": "1"}, "spec": spec})).unwrap()
    })
}

fn after(pod: Pod, history: Vec<Step>) -> Node {
    let mut node = Node::new(Arc::new(pod));
    history.into_iter().for_each(|step| node.take(step));
    node
}

fn config() -> ProptestConfig {
    let config = ProptestConfig {
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    if config.rng_seed == RngSeed::Random {
        ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            cases: 2000,
            ..config
        }
    } else {
        config
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_deleted_pod_always_ends_with_nothing_running(pod in pod(), history in prop::collection::vec(step(), 0..120)) {
        let mut node = after(pod, history);
        node.take(Step::Delete(30));
        node.settle();
        prop_assert!(node.api.has_finished() && node.world.is_idle(), "{:#?}", node.world);
    }

    #[test]
    fn a_pod_left_in_peace_becomes_ready_or_ends(pod in pod(), history in prop::collection::vec(step(), 0..120)) {
        let mut node = after(pod, history);
        node.settle();
        let is_well = |status: &k8s_openapi::api::core::v1::ContainerStatus| status.ready || status.state.as_ref().unwrap().terminated.is_some();
        let all_are_well = node.api.pod_status().container_statuses.iter().flatten().all(is_well);
        prop_assert!(node.api.has_finished() || all_are_well, "{:#?}", node.api.status);
    }

    #[test]
    fn a_restart_of_the_daemon_changes_nothing(pod in pod(), history in prop::collection::vec(step(), 0..120)) {
        let mut node = after(pod, history);
        // A new daemon retries a failed call at once, so let those retries come first.
        node.finish_all_work();
        node.take(Step::Wait(10));
        node.finish_all_work();
        node.take(Step::ReachApiServer);
        node.take(Step::RestartDaemon);
        prop_assert_eq!(&node.state.status, node.api.pod_status());
        prop_assert!(!node.touches_containers(), "{:?} in {:?}", node.work, node.world);
    }
}
