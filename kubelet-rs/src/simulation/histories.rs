//! Property tests that put random pods through random sequences of events and faults. The invariants check every
//! call, and each test also checks the final state. The seed is fixed; set `PROPTEST_RNG_SEED` and `PROPTEST_CASES`
//! to explore further.

use std::collections::BTreeSet;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::faults::{Fault, Operation};
use super::invariants::{ContainerKind, container_kind};
use super::node::TestNode;
use super::runtime_service::READINESS_FILE;
use super::runtime_state::{Container, EventDelivery};
use crate::spec::{PodExt, container_statuses, resources};

const POD: &str = "web";
const CASES: u32 = 48;
/// Longer than any call's deadline, and than any back-off.
const MAX_WAIT_SECONDS: u32 = 310;

#[derive(Clone, Debug)]
enum Step {
    Exit(Index, i32),
    PassProbes(Index),
    FailLiveness(Index),
    IgnoreSignal(Index),
    EditImage(Index),
    /// The new memory limit, in MiB.
    Resize(Index, u32),
    AddEphemeralContainer,
    Delete(i64),
    Evict(i64),
    LoseSandbox,
    RemoveFromRuntime(Index),
    Inject(Operation, Fault),
    SetEvents(EventDelivery),
    EndEventStream,
    SetApiReachable(bool),
    /// The kubelet is down for this many seconds.
    RestartDaemon(u32),
}

/// Steps, each with the seconds until the next. Many gaps are shorter than a runtime call, so that steps happen
/// during calls.
type History = Vec<(Step, f64)>;

fn fault() -> impl Strategy<Value = Step> {
    use Operation::*;
    let operation = select(
        &[
            RunSandbox,
            StopSandbox,
            RemoveSandbox,
            Pull,
            Create,
            Start,
            Stop,
            Remove,
            Resize,
        ][..],
    );
    let fault = prop_oneof![
        3 => Just(Fault::Fails),
        3 => Just(Fault::FailsAfterEffect),
        2 => (1..20u64).prop_map(Fault::IsSlow),
        2 => prop_oneof![1..20u64, Just(300)].prop_map(Fault::AnswersLate),
        1 => Just(Fault::IsSlow(300)),
    ];
    prop_oneof![
        8 => (operation, fault).prop_map(|(operation, fault)| Step::Inject(operation, fault)),
        2 => select(&[List, Exec][..]).prop_map(|operation| Step::Inject(operation, Fault::Fails)),
    ]
}

fn history() -> impl Strategy<Value = History> {
    let index = any::<Index>;
    let step = prop_oneof![
        36 => (index(), select(&[0, 0, 1][..])).prop_map(|(index, code)| Step::Exit(index, code)),
        24 => index().prop_map(Step::PassProbes),
        4 => index().prop_map(Step::FailLiveness),
        4 => index().prop_map(Step::IgnoreSignal),
        4 => index().prop_map(Step::EditImage),
        8 => (index(), 32..256u32).prop_map(|(index, memory)| Step::Resize(index, memory)),
        3 => Just(Step::AddEphemeralContainer),
        1 => (0..60i64).prop_map(Step::Delete),
        1 => select(&[0, 5, 60][..]).prop_map(Step::Evict),
        4 => Just(Step::LoseSandbox),
        6 => index().prop_map(Step::RemoveFromRuntime),
        20 => fault(),
        4 => select(&[EventDelivery::Delivered, EventDelivery::Delivered, EventDelivery::Lost][..]).prop_map(Step::SetEvents),
        2 => Just(Step::EndEventStream),
        4 => prop::bool::weighted(0.7).prop_map(Step::SetApiReachable),
        10 => select(&[0, 0, 5, 60][..]).prop_map(Step::RestartDaemon),
    ];
    let tenths = prop_oneof![30 => 0..6u32, 30 => 6..50u32, 15 => 50..300u32, 1 => 3000..7000u32];
    prop::collection::vec(
        (step, tenths.prop_map(|tenths| f64::from(tenths) / 10.0)),
        0..50,
    )
}

fn container(name: String, [is_probed, has_hooks, restarts_to_resize]: [bool; 3]) -> Value {
    let run = |command: &[&str]| json!({"exec": {"command": command}, "failureThreshold": 2});
    let mut container = json!({"name": name, "resources": resources(64)});
    if is_probed {
        container["startupProbe"] = run(&["test", "-e", "started"]);
        container["readinessProbe"] = run(&["test", "-e", READINESS_FILE]);
        container["livenessProbe"] = run(&["test", "!", "-e", "broken"]);
    }
    if has_hooks {
        container["lifecycle"] = json!({"postStart": {"exec": {"command": ["true"]}}, "preStop": {"sleep": {"seconds": 3}}});
    }
    if restarts_to_resize {
        container["resizePolicy"] =
            json!([{"resourceName": "memory", "restartPolicy": "RestartContainer"}]);
    }
    container
}

fn resources(mebibytes: u32) -> Value {
    let amounts = json!({"memory": format!("{mebibytes}Mi")});
    json!({"requests": amounts, "limits": amounts})
}

fn spec() -> impl Strategy<Value = String> {
    let inits = prop::collection::vec(any::<Option<[bool; 3]>>(), 0..4);
    let regular = prop::collection::vec(any::<[bool; 3]>(), 1..3);
    (
        select(&["Always", "OnFailure", "Never"][..]),
        inits,
        regular,
    )
        .prop_map(|(policy, inits, regular)| {
            // The API allows no restart for a resize in a pod that never restarts.
            let allowed = |[is_probed, has_hooks, restarts]: [bool; 3]| {
                [is_probed, has_hooks, restarts && policy != "Never"]
            };
            let inits = inits.into_iter().enumerate().map(|(index, sidecar)| {
                let mut init =
                    container(format!("init{index}"), allowed(sidecar.unwrap_or_default()));
                init["restartPolicy"] = json!(sidecar.map(|_| "Always"));
                init
            });
            let regular = regular.into_iter().enumerate();
            let regular =
                regular.map(|(index, traits)| container(format!("app{index}"), allowed(traits)));
            let inits: Vec<_> = inits.collect();
            let regular: Vec<_> = regular.collect();
            json!({"restartPolicy": policy, "initContainers": inits, "containers": regular})
                .to_string()
        })
}

fn pick<T>(items: impl IntoIterator<Item = T>, index: Index) -> Option<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    (!items.is_empty()).then(|| items.swap_remove(index.index(items.len())))
}

fn running(node: &TestNode) -> Vec<Container> {
    node.world().runtime.running().cloned().collect()
}

fn pass_probes(node: &TestNode, container: &str) {
    node.set_file(container, "started", true);
    node.set_file(container, READINESS_FILE, true);
}

fn apply_step(node: &mut TestNode, step: Step) {
    let any_running = |index| pick(running(node), index).map(|run| run.name).into_iter();
    match step {
        Step::Exit(index, code) => any_running(index).for_each(|name| node.exit(&name, code)),
        Step::PassProbes(index) => any_running(index).for_each(|name| pass_probes(node, &name)),
        Step::FailLiveness(index) => {
            any_running(index).for_each(|name| node.set_file(&name, "broken", true))
        }
        Step::IgnoreSignal(index) => {
            any_running(index).for_each(|name| node.shuts_down_in(&name, 3600))
        }
        Step::EditImage(index) => node.edit_pod(POD, |pod| {
            let container = pick(pod["spec"]["containers"].as_array_mut().unwrap(), index).unwrap();
            container["image"] = format!("{}0", container["image"].as_str().unwrap()).into();
        }),
        Step::Resize(index, mebibytes) => resize(node, index, mebibytes),
        Step::AddEphemeralContainer => node.edit_pod(POD, |pod| {
            let mut containers = pod["spec"]["ephemeralContainers"]
                .as_array()
                .cloned()
                .unwrap_or_default();
            containers
                .push(json!({"name": format!("debug{}", containers.len()), "image": "app:0"}));
            pod["spec"]["ephemeralContainers"] = containers.into();
        }),
        Step::Delete(grace) => node.delete_pod(POD, grace),
        Step::Evict(grace) => node.evict(POD, grace),
        Step::LoseSandbox => {
            let runtime = &mut node.world().runtime;
            if let Some(sandbox) = runtime
                .sandboxes
                .last()
                .filter(|sandbox| sandbox.is_ready())
                .cloned()
            {
                runtime.kill_sandbox(&sandbox.id).unwrap();
            }
        }
        Step::RemoveFromRuntime(index) => remove_published_instance(node, index),
        Step::Inject(operation, fault) => node.inject(operation, fault),
        Step::SetEvents(events) => node.world().runtime.events = events,
        Step::EndEventStream => node.world().runtime.subscribers.clear(),
        Step::SetApiReachable(is_reachable) => node.set_api_reachable(is_reachable),
        Step::RestartDaemon(run_history) => {
            node.kill_daemon();
            node.wait(run_history);
            node.start_daemon();
        }
    }
}

fn resize(node: &TestNode, index: Index, mebibytes: u32) {
    let pod = node.pod(POD);
    let resizable = pod
        .init_and_regular_containers()
        .filter(|container| container_kind(&pod, &container.name) != ContainerKind::Init);
    let resized = pick(resizable, index).unwrap();
    let list = if container_kind(&pod, &resized.name) == ContainerKind::Sidecar {
        "initContainers"
    } else {
        "containers"
    };
    node.edit_pod(POD, |pod| {
        let mut containers = pod["spec"][list].as_array_mut().unwrap().iter_mut();
        containers
            .find(|container| container["name"] == *resized.name)
            .unwrap()["resources"] = resources(mebibytes);
    });
}

/// Removes only an instance whose exit is in the published status. A restarted kubelet could not know of one that
/// neither the runtime nor the API server records.
fn remove_published_instance(node: &TestNode, index: Index) {
    let pod = node.pod(POD);
    let states = container_statuses(pod.pod_status()).filter_map(|status| status.state.as_ref());
    let ended = states.filter_map(|state| state.terminated.as_ref()?.container_id.as_ref());
    if let Some(id) = pick(ended, index) {
        // It may have been removed before.
        node.world()
            .runtime
            .remove_container(id.trim_start_matches("fake://"))
            .ok();
    }
}

fn run_history(spec: &str, history: History) -> TestNode {
    let mut node = TestNode::new();
    node.world().faults.latency = Duration::from_millis(100);
    node.create_pod(POD, spec);
    node.wait(0.5);
    for (step, seconds) in history {
        apply_step(&mut node, step);
        node.wait(seconds);
    }
    node
}

/// From here on every call works at once, and every container ends when it is asked to.
fn end_faults(node: &TestNode) {
    node.set_api_reachable(true);
    let mut world = node.world();
    world.faults.pending.clear();
    world.faults.latency = Duration::ZERO;
    world.runtime.events = EventDelivery::Delivered;
    world.runtime.behaviors.clear();
}

/// Whether the pod has finished, or all of its containers run as the spec says and the status shows it.
fn is_settled(node: &TestNode) -> bool {
    let pod = node.pod(POD);
    let world = node.world();
    if pod.is_terminal() || world.api.get("pods", POD).is_none() {
        return world.runtime.is_idle(POD);
    }
    let last_instance = |name: &str| world.runtime.started(POD).rfind(|run| run.name == name);
    let is_as_specified = pod.init_and_regular_containers().all(|spec| {
        let (Some(run), Some(status)) =
            (last_instance(&spec.name), pod.container_status(&spec.name))
        else {
            return false;
        };
        if !run.is_running() {
            return status
                .state
                .as_ref()
                .is_some_and(|state| state.terminated.is_some());
        }
        status.ready
            && status.container_id == Some(format!("fake://{}", run.id))
            && status.resources == spec.resources
            && spec.image.as_deref() == Some(run.image_name())
            && resources::limit(spec.resources.as_ref(), "memory") == Some(run.memory_limit)
    });
    let mut ephemeral = pod.pod_spec().ephemeral_containers.iter().flatten();
    let sandbox = world
        .runtime
        .sandboxes
        .last()
        .filter(|sandbox| sandbox.is_ready());
    is_as_specified
        && ephemeral.all(|spec| last_instance(&spec.name).is_some())
        && sandbox.is_some_and(|sandbox| sandbox.ip == pod.pod_status().pod_ip)
        && pod.pod_status().observed_generation == pod.metadata.generation
        && pod.metadata.deletion_timestamp.is_none()
}

/// Lets every probe pass and every init container succeed, and returns whether the pod settles. That may take one
/// back-off for each container.
fn settles(node: &TestNode) -> bool {
    const ROUND_SECONDS: u32 = 5;
    const MAX_BACKOFFS: u32 = 8;
    (0..MAX_BACKOFFS * MAX_WAIT_SECONDS / ROUND_SECONDS).any(|_| {
        for run in running(node) {
            pass_probes(node, &run.name);
            if container_kind(&node.pod(POD), &run.name) == ContainerKind::Init {
                node.exit(&run.name, 0);
            }
        }
        node.wait(ROUND_SECONDS);
        is_settled(node)
    })
}

fn differences(path: &str, old: &Value, new: &Value) -> Vec<String> {
    match (old, new) {
        _ if old == new => Vec::new(),
        (Value::Object(olds), Value::Object(news)) => {
            let keys: BTreeSet<_> = olds.keys().chain(news.keys()).collect();
            let of_key = |key| differences(&format!("{path}.{key}"), &old[key], &new[key]);
            keys.into_iter().flat_map(of_key).collect()
        }
        (Value::Array(olds), Value::Array(news)) if olds.len() == news.len() => {
            let of_item =
                |index| differences(&format!("{path}[{index}]"), &old[index], &new[index]);
            (0..olds.len()).flat_map(of_item).collect()
        }
        _ => vec![format!("{path} was {old}, and is {new}")],
    }
}

fn config() -> ProptestConfig {
    let config = ProptestConfig {
        failure_persistence: None,
        max_shrink_time: 15_000,
        ..ProptestConfig::default()
    };
    if config.rng_seed != RngSeed::Random {
        return config;
    }
    ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: CASES,
        ..config
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_deleted_pod_always_ends_and_leaves_nothing(spec in spec(), history in history()) {
        let node = run_history(&spec, history);
        node.delete_pod(POD, 30);
        end_faults(&node);
        let is_gone = (0..MAX_WAIT_SECONDS).any(|_| {
            node.wait(2);
            node.remains_of(POD).is_empty()
        });
        prop_assert!(is_gone, "{:?}\n{}", node.remains_of(POD), node.call_log());
    }

    #[test]
    fn without_faults_a_pod_runs_as_specified_or_finishes(spec in spec(), history in history()) {
        let node = run_history(&spec, history);
        end_faults(&node);
        prop_assert!(settles(&node), "{}\n{}", json!(node.pod(POD).status), node.call_log());
    }

    #[test]
    fn a_restart_of_the_daemon_changes_nothing(spec in spec(), history in history()) {
        let mut node = run_history(&spec, history);
        end_faults(&node);
        node.wait(MAX_WAIT_SECONDS);
        // Freeze the wall clock, so that no back-off ends while the calls in progress finish.
        node.world().clock.freeze();
        node.wait(60);
        let before = node.pod(POD);
        // As upstream, a restarted kubelet does not know of a failed pull until it has tried the pull itself.
        prop_assume!(!json!(before.status).to_string().contains("ImagePullBackOff"));
        let calls_before = node.world().faults.calls.len();
        node.kill_daemon();
        node.world().clock.freeze();
        node.start_daemon();
        node.wait(5);

        let changes = differences("", &json!(before.status), &json!(node.pod(POD).status));
        prop_assert!(changes.is_empty(), "{:#?}\n{}", changes, node.call_log());
        let calls = node.world().faults.calls[calls_before..].to_vec();
        let mut operations = calls.iter().map(|call| call.operation);
        let changes_containers = operations.any(|operation| match operation {
            Operation::Exec | Operation::StopSandbox => false,
            // The old task of a finished pod may have left dead containers for the pod's deletion to remove.
            Operation::Remove | Operation::RemoveSandbox => !before.is_terminal(),
            _ => true,
        });
        prop_assert!(!changes_containers, "{:?}\n{}", calls, node.call_log());
    }
}
