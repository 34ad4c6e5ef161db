//! The node that a test drives. The test creates pods and lets time pass, and then checks the runtime calls and the
//! statuses. Times are in seconds.

use std::cell::Cell;
use std::path::Path;
use std::sync::{Arc, MutexGuard, Once};
use std::time::Duration;

use component::features::{Features, Release};
use component::{ClientHandle, Tasks};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::watch;

use super::clock::{WallClock, seconds_since_start};
use super::faults::{Fault, Operation};
use super::runtime_service::run_processes;
use super::runtime_state::{Container, ProcessBehavior};
use super::world::{SharedWorld, World};
use crate::clock::Clock;
use crate::config::Config;
use crate::daemon::pods::{self, Dependencies};
use crate::devices::{DeviceManager, DeviceState};
use crate::file_watch::FileWatcher;
use crate::machine::Machine;
use crate::node::NodeState;
use crate::pod_store::{KillRequest, KillRequests, PodKillReason};
use crate::runtime::{ImageManager, Runtime};
use crate::spec::{PodDirectory, PodExt};

/// The kubelet's watches reconnect within this time once the API server is reachable.
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(6);

thread_local!(static PANICS: Cell<usize> = const { Cell::new(0) });

pub(super) struct TestNode {
    /// Dropping it ends all of the daemon's tasks where they stand, as `kill -9` does.
    tokio_runtime: tokio::runtime::Runtime,
    kill_requests: Option<KillRequests>,
    node_state: Option<watch::Receiver<Arc<NodeState>>>,
    world: SharedWorld,
    config: Arc<Config>,
    machine: Arc<Machine>,
    dir: TempDir,
}

impl TestNode {
    /// Starts a kubelet on a node with two cores and 4 GiB for pods.
    pub(super) fn new() -> Self {
        Self::emulating(Release::default())
    }

    pub(super) fn emulating(release: Release) -> Self {
        Self::with(Config::for_test(&[]), |config, _| {
            config.features = Features::of(release)
        })
    }

    /// As `new`, with these settings. `change` has the last word on them and on the machine.
    pub(super) fn with(mut config: Config, change: impl FnOnce(&mut Config, &mut Machine)) -> Self {
        count_panics();
        fastrand::seed(1);
        let dir = TempDir::new().unwrap();
        config.node_name = "node".to_owned();
        config.root_dir = dir.path().to_owned();
        config.pod_logs_dir = dir.path().join("logs");
        config.resolv_conf = None;
        let mut machine = Machine::read(&config).unwrap();
        let amounts = [("cpu", 2000), ("memory", 4 << 30), ("pods", 110)];
        machine.capacity = amounts
            .map(|(name, amount)| (name.to_owned(), amount))
            .into();
        machine.allocatable = machine.capacity.clone();
        machine.thermal_paths = vec!["/sys/devices/system/cpu/cpu0/thermal_throttle".to_owned()];
        change(&mut config, &mut machine);
        let world = SharedWorld::new(WallClock::new());
        world.lock().api.put(
            "nodes",
            json!({"metadata": {"name": "node", "uid": "node-uid"}}),
        );
        let mut node = Self {
            tokio_runtime: new_tokio_runtime(&world),
            kill_requests: None,
            node_state: None,
            world,
            config: Arc::new(config),
            machine: Arc::new(machine),
            dir,
        };
        node.start_daemon();
        node
    }

    pub(super) fn start_daemon(&mut self) {
        let _entered = self.tokio_runtime.enter();
        let wall_clock = self.world().clock.clone();
        let world = Arc::new(self.world.clone());
        let runtime = Runtime::new(world.clone(), self.config.runtime_request_timeout);
        let tasks = Tasks::on_this_runtime();
        let dependencies = Dependencies {
            tasks: tasks.clone(),
            config: self.config.clone(),
            machine: self.machine.clone(),
            node_ips: watch::channel(vec![[192, 0, 2, 1].into()]).1,
            clock: Clock::new(move || wall_clock.now()),
            connection: ClientHandle::fixed(self.world.api_client()),
            images: ImageManager::new(runtime.clone(), &self.config).unwrap(),
            runtime,
            cgroup_backend: world,
            devices: DeviceManager::new(tasks.clone(), DeviceState::default()),
            file_watcher: FileWatcher::start(&tasks).unwrap(),
            log_links_dir: self.dir.path().to_owned(),
        };
        let pods = self
            .tokio_runtime
            .block_on(pods::start(dependencies))
            .unwrap();
        self.kill_requests = Some(pods.kill_requests);
        self.node_state = Some(pods.context.node_state.clone());
        tasks.spawn(crate::pod::SYNC_LOOP, pods.supervisor);
    }

    pub(super) fn kill_daemon(&mut self) {
        self.tokio_runtime = new_tokio_runtime(&self.world);
        self.kill_requests = None;
    }

    /// Restarts the daemon with changed settings, or on a changed machine.
    pub(super) fn reconfigure(&mut self, change: impl FnOnce(&mut Config, &mut Machine)) {
        self.kill_daemon();
        change(
            Arc::make_mut(&mut self.config),
            Arc::make_mut(&mut self.machine),
        );
        self.start_daemon();
    }

    pub(super) fn restart_daemon(&mut self) {
        self.kill_daemon();
        self.start_daemon();
    }

    /// Lets time pass. The kubelet runs only during this call, which fails if an invariant is violated or a task
    /// panics.
    #[track_caller]
    pub(super) fn wait(&self, seconds: impl Into<f64>) {
        let duration = Duration::from_millis((seconds.into() * 1000.0).round() as u64);
        let panics = PANICS.get();
        self.tokio_runtime
            .block_on(async { tokio::time::sleep(duration).await });
        assert_eq!(PANICS.get(), panics, "a task panicked\n{}", self.call_log());
        let violations = self.world().violations.join("\n");
        assert!(violations.is_empty(), "{violations}\n{}", self.call_log());
    }

    pub(super) fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock()
    }

    pub(super) fn root_dir(&self) -> &Path {
        &self.config.root_dir
    }

    pub(super) fn pod_dir(&self, uid: &str) -> PodDirectory {
        PodDirectory::new(&self.config.root_dir, &uid.into())
    }

    /// The inputs of the Node's status. The receiver shows a change if there was one since the kubelet started.
    pub(super) fn node_state(&self) -> &watch::Receiver<Arc<NodeState>> {
        self.node_state.as_ref().unwrap()
    }

    /// Takes the spec in YAML or JSON. Its containers get the image `app:0`, which is present, unless they name one.
    pub(super) fn create_pod(&self, name: &str, spec: &str) {
        self.create_pod_with_uid(name, name, spec);
    }

    pub(super) fn create_pod_with_uid(&self, name: &str, uid: &str, spec: &str) {
        let mut pod = json!({
            "metadata": {"name": name, "namespace": "default", "uid": uid, "generation": 1},
            "spec": {"nodeName": "node", "restartPolicy": "Always", "terminationGracePeriodSeconds": 30},
            "status": {"phase": "Pending"},
        });
        component::document::merge(&mut pod["spec"], serde_saphyr::from_str(spec).unwrap());
        for list in ["initContainers", "containers"] {
            let containers = pod["spec"].get_mut(list).and_then(Value::as_array_mut);
            for container in containers
                .into_iter()
                .flatten()
                .filter(|container| container["image"].is_null())
            {
                container["image"] = "app:0".into();
            }
        }
        let mut world = self.world();
        pod["metadata"]["creationTimestamp"] = json!(world.clock.now());
        world.api.put("pods", pod);
    }

    /// Does nothing to a pod that is gone.
    pub(super) fn edit_pod(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let api = &mut self.world().api;
        let Some(mut pod) = api.get("pods", name).cloned() else {
            return;
        };
        edit(&mut pod);
        pod["metadata"]["generation"] =
            (pod["metadata"]["generation"].as_i64().unwrap() + 1).into();
        api.put("pods", pod);
    }

    /// Deletes as the API server does: a grace period can only shrink, and a pod that has finished or gets no grace
    /// period is removed at once.
    pub(super) fn delete_pod(&self, name: &str, grace_seconds: i64) {
        let pod = self.pod(name);
        let grace_seconds = grace_seconds.min(
            pod.metadata
                .deletion_grace_period_seconds
                .unwrap_or(i64::MAX),
        );
        let deadline = self.allow_kill(name, grace_seconds);
        self.edit_pod(name, |pod| {
            pod["metadata"]["deletionTimestamp"] = json!(deadline);
            pod["metadata"]["deletionGracePeriodSeconds"] = grace_seconds.into();
        });
        if grace_seconds == 0 || pod.is_terminal() {
            self.world().api.remove("pods", name);
        }
    }

    /// Sends the kill request that the eviction manager would send.
    pub(super) fn evict(&self, name: &str, grace_seconds: i64) {
        let own_grace = self
            .pod(name)
            .pod_spec()
            .termination_grace_period_seconds
            .unwrap();
        self.allow_kill(name, grace_seconds.min(own_grace));
        let request = KillRequest {
            reason: PodKillReason::Eviction,
            annotations: None,
            message: "The node was low on resource: memory.".to_owned(),
            max_grace_seconds: Some(grace_seconds),
            is_disruption: true,
        };
        let kill_requests = self.kill_requests.clone().unwrap();
        let uid = name.to_owned();
        self.tokio_runtime.spawn(async move {
            kill_requests
                .kill_and_wait(&uid.into(), request, Duration::ZERO)
                .await
        });
    }

    /// Tells the invariants that the pod has to stop, and returns when its grace period ends.
    pub(super) fn allow_kill(&self, uid: &str, grace_seconds: i64) -> Timestamp {
        let mut world = self.world();
        let deadline = world.clock.now() + Duration::from_secs(grace_seconds.unsigned_abs());
        let earliest = world
            .kill_deadlines
            .entry(uid.to_owned())
            .or_insert(deadline);
        *earliest = deadline.min(*earliest);
        deadline
    }

    pub(super) fn set_api_reachable(&self, is_reachable: bool) {
        let mut world = self.world();
        world.api.set_reachable(is_reachable);
        world.faults.may_be_stale_until = if is_reachable {
            world.clock.now() + MAX_RECONNECT_DELAY
        } else {
            Timestamp::MAX
        };
    }

    pub(super) fn inject(&self, operation: Operation, fault: Fault) {
        self.world().faults.pending.push((operation, fault));
    }

    /// From its next start on, the container exits with `code` after `seconds`.
    pub(super) fn exits_after(&self, container: &str, seconds: u64, code: i32) {
        self.set_behavior(container, |behavior| {
            behavior.exit = Some((Duration::from_secs(seconds), code))
        });
    }

    /// The container exits this many seconds after it is signalled.
    pub(super) fn shuts_down_in(&self, container: &str, seconds: u64) {
        self.set_behavior(container, |behavior| {
            behavior.shutdown_delay = Duration::from_secs(seconds)
        });
    }

    pub(super) fn set_behavior(&self, container: &str, change: impl FnOnce(&mut ProcessBehavior)) {
        change(
            self.world()
                .runtime
                .behaviors
                .entry(container.to_owned())
                .or_default(),
        );
    }

    #[track_caller]
    pub(super) fn running(&self, container: &str) -> Container {
        let found = self
            .world()
            .runtime
            .running()
            .find(|instance| instance.name == container)
            .cloned();
        found.unwrap_or_else(|| panic!("{container} does not run\n{}", self.call_log()))
    }

    #[track_caller]
    pub(super) fn exit(&self, container: &str, code: i32) {
        let id = self.running(container).id;
        self.world().runtime.exit(&id, code);
    }

    /// Makes or removes a file in the running container, for its probes.
    #[track_caller]
    pub(super) fn set_file(&self, container: &str, file: &str, exists: bool) {
        let id = self.running(container).id;
        let mut world = self.world();
        let files = &mut world.runtime.container(&id).unwrap().files;
        files.retain(|other| other != file);
        files.extend(exists.then(|| file.to_owned()));
    }

    /// When each call of this operation on `subject` reached the runtime.
    pub(super) fn call_times(&self, operation: Operation, subject: &str) -> Vec<f64> {
        let world = self.world();
        let calls = world
            .faults
            .calls
            .iter()
            .filter(|call| call.operation == operation && call.subject == subject);
        calls.map(|call| seconds_since_start(call.at)).collect()
    }

    /// When each instance of the container exited, and its exit code.
    pub(super) fn exits(&self, container: &str) -> Vec<(f64, i32)> {
        let world = self.world();
        let instances = world
            .runtime
            .containers
            .iter()
            .filter(|instance| instance.name == container);
        let ended = instances.filter(|instance| instance.finished_at != Timestamp::default());
        ended
            .map(|instance| {
                (
                    seconds_since_start(instance.finished_at),
                    instance.exit_code,
                )
            })
            .collect()
    }

    /// The pod's last version in the API, even if it has been deleted.
    pub(super) fn pod(&self, name: &str) -> Arc<Pod> {
        self.world().api.pod(name).clone()
    }

    pub(super) fn phase(&self, pod: &str) -> String {
        self.pod(pod).pod_status().phase.clone().unwrap()
    }

    #[track_caller]
    pub(super) fn container_status(&self, pod: &str, container: &str) -> ContainerStatus {
        self.pod(pod)
            .container_status(container)
            .expect("a status")
            .clone()
    }

    /// When a version of the pod in the API first passed `check`.
    pub(super) fn first_shown(&self, name: &str, check: impl Fn(&Pod) -> bool) -> Option<f64> {
        let world = self.world();
        let mut versions = world.api.pod_versions.iter();
        versions
            .find(|(_, pod)| pod.pod_uid() == name && check(pod))
            .map(|(time, _)| seconds_since_start(*time))
    }

    pub(super) fn has_event(&self, reason: &str) -> bool {
        !self.event_messages(reason).is_empty()
    }

    pub(super) fn event_messages(&self, reason: &str) -> Vec<String> {
        let world = self.world();
        let events = world
            .api
            .all("events")
            .filter(|event| event["reason"] == reason);
        events
            .map(|event| event["message"].as_str().unwrap().to_owned())
            .collect()
    }

    /// Everything that the API and the node still have of a pod.
    pub(super) fn remains_of(&self, name: &str) -> Vec<String> {
        let world = self.world();
        let object = world.api.get("pods", name).map(|_| "its object".to_owned());
        let sandboxes = world
            .runtime
            .sandboxes_of(name)
            .filter(|sandbox| !sandbox.is_removed);
        let cgroups = world
            .cgroups
            .keys()
            .filter(|path| path.ends_with(&format!("/pod{name}")));
        let dirs = [
            self.pod_dir(name).path().to_owned(),
            self.config
                .pod_logs_dir
                .join(format!("default_{name}_{name}")),
        ];
        let dirs = dirs.iter().filter(|dir| dir.exists());
        object
            .into_iter()
            .chain(sandboxes.map(|sandbox| sandbox.id.clone()))
            .chain(cgroups.cloned())
            .chain(dirs.map(|dir| dir.display().to_string()))
            .collect()
    }

    /// The runtime calls so far, except for execs, for the message of a failing test.
    pub(super) fn call_log(&self) -> String {
        let world = self.world();
        let calls = world
            .faults
            .calls
            .iter()
            .filter(|call| call.operation != Operation::Exec);
        let lines: Vec<_> = calls
            .map(|call| {
                format!(
                    "{:9.3} {:?} {}",
                    seconds_since_start(call.at),
                    call.operation,
                    call.subject
                )
            })
            .collect();
        lines.join("\n")
    }
}

/// The tokio runtime's clock jumps to the next timer whenever no task can run, but never during a blocking call.
fn new_tokio_runtime(world: &SharedWorld) -> tokio::runtime::Runtime {
    let tokio_runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .start_paused(true)
        .max_blocking_threads(1)
        .build()
        .unwrap();
    world.lock().clock.follow(tokio_runtime.handle());
    tokio_runtime.spawn(run_processes(world.clone()));
    tokio_runtime
}

/// Counts panics, which a test would otherwise miss because the kubelet recovers from them. Its tasks run on the
/// test's own thread.
fn count_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICS.set(PANICS.get() + 1);
            report(panic);
        }));
    });
}
