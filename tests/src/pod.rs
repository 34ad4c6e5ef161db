//! A pod, and every version of it that the API server has published.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use futures::StreamExt;
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::{Value, json};
use tokio::task::AbortHandle;

use crate::missing_value::discard_if_incomplete;
use crate::wait::{MIN_POLL_INTERVAL, default_timeout, poll_or_fail, wait_for_prerequisite};
use crate::{Node, ObjectExt, Output, api, eventually, wait_for, yaml};

const TEST_SERVER_HTTP_PORT: u16 = 8080;

/// The versions of a namespace's pods, with the time at which each arrived.
#[derive(Default)]
pub(crate) struct PodHistory {
    versions: Mutex<Vec<(Instant, Arc<Value>)>>,
    recorder: OnceLock<AbortHandle>,
}

impl PodHistory {
    pub(crate) fn record(namespace: &str) -> Arc<Self> {
        let history = Arc::new(Self::default());
        let pods = api::dynamic_api("Pod", namespace);
        let writer = history.clone();
        api::block_on(async {
            let mut events = watcher(pods, watcher::Config::default())
                .default_backoff()
                .boxed();
            while !matches!(events.next().await, Some(Ok(watcher::Event::InitDone))) {}
            let task = tokio::spawn(events.touched_objects().for_each(move |pod| {
                writer
                    .versions()
                    .extend(pod.map(|pod| (Instant::now(), Arc::new(json!(pod)))));
                async {}
            }));
            history.recorder.get_or_init(|| task.abort_handle());
        });
        history
    }

    pub(crate) fn stop(&self) {
        self.recorder.get().inspect(|task| task.abort());
    }

    pub(crate) fn await_version(&self, pod: &Value) {
        wait_for_prerequisite("the watch's copy of a new pod", || {
            let versions = self.versions();
            versions
                .iter()
                .any(|(_, seen)| resource_version(seen) >= resource_version(pod))
                .then_some(())
        });
    }

    fn versions(&self) -> MutexGuard<'_, Vec<(Instant, Arc<Value>)>> {
        self.versions.lock().expect("no panic under the lock")
    }
}

fn resource_version(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"]
        .text()
        .parse()
        .unwrap_or_default()
}

/// A handle on a pod by name. The pod need not exist yet.
#[derive(Clone)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    history: Arc<PodHistory>,
}

impl Pod {
    pub(crate) fn new(namespace: &str, name: &str, history: &Arc<PodHistory>) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
            history: history.clone(),
        }
    }

    /// The pod as it is now, or null if there is none.
    pub fn get(&self) -> Value {
        api::get("Pod", &self.namespace, &self.name)
    }

    /// Every version so far under this name, oldest first, with the time at which it was seen.
    pub fn timeline(&self) -> Vec<(Instant, Value)> {
        self.history
            .versions()
            .iter()
            .filter(|(_, pod)| pod.name() == self.name)
            .map(|(time, pod)| (*time, Value::clone(pod)))
            .collect()
    }

    pub fn history(&self) -> Vec<Value> {
        self.timeline().into_iter().map(|(_, pod)| pod).collect()
    }

    /// Returns the first version, from the current one on, that passes the check. No version is skipped.
    #[track_caller]
    pub fn until(&self, what: &str, check: impl Fn(&Value) -> bool) -> Value {
        self.within(default_timeout(), what, check)
    }

    #[track_caller]
    pub fn within(&self, timeout: Duration, what: &str, check: impl Fn(&Value) -> bool) -> Value {
        let attempt = self.version_scanner(self.current_resource_version(), check);
        poll_or_fail(
            timeout,
            MIN_POLL_INTERVAL,
            &format!("pod {}: {what}", self.name),
            attempt,
        )
    }

    fn current_resource_version(&self) -> u64 {
        api::current_resource_version("Pod", &self.namespace, &self.name)
    }

    /// Returns a closure that finds a version which passes the check. Each call of it scans only the versions that have
    /// arrived since the last call, so polling is cheap.
    fn version_scanner(
        &self,
        since: u64,
        check: impl Fn(&Value) -> bool,
    ) -> impl FnMut() -> Option<Value> {
        let mut scanned = 0;
        move || {
            let new_versions = self.history.versions()[scanned..].to_vec();
            scanned += new_versions.len();
            new_versions
                .iter()
                .map(|(_, pod)| &**pod)
                .filter(|pod| pod.name() == self.name && resource_version(pod) >= since)
                .find_map(|pod| discard_if_incomplete(|| check(pod).then(|| pod.clone())))
        }
    }

    /// As [`Self::until`], but past versions count too.
    #[track_caller]
    pub fn until_seen(&self, what: &str, check: impl Fn(&Value) -> bool) -> Value {
        let attempt = self.version_scanner(0, check);
        poll_or_fail(
            default_timeout(),
            MIN_POLL_INTERVAL,
            &format!("pod {}: {what}", self.name),
            attempt,
        )
    }

    #[track_caller]
    pub fn until_ready(&self) -> Value {
        self.until("ready", |pod| pod.is("Ready"))
    }

    /// Fails at once if the pod ends in another phase.
    #[track_caller]
    pub fn until_phase(&self, phase: &str) -> Value {
        let pod = self.until(phase, |pod| {
            [phase, "Succeeded", "Failed"].contains(&pod.phase())
        });
        assert_eq!(pod.phase(), phase, "the phase of {}", self.name);
        pod
    }

    /// Waits until the pod is deleted. It must have existed, so that a misspelt name cannot pass.
    #[track_caller]
    pub fn until_gone(&self) {
        wait_for_prerequisite(
            &format!("a pod called {}", self.name),
            self.version_scanner(0, |_| true),
        );
        eventually(&format!("pod {} to go", self.name), || self.get().is_null());
    }

    /// Asks for deletion with the pod's own grace period, and does not wait.
    pub fn delete(&self) {
        api::delete("Pod", &self.namespace, &self.name, None);
    }

    pub fn delete_with_grace(&self, seconds: u32) {
        api::delete("Pod", &self.namespace, &self.name, Some(seconds));
    }

    #[track_caller]
    pub fn patch(&self, change: &str) -> Value {
        api::patch("Pod", &self.namespace, &self.name, &yaml(change))
    }

    pub fn events(&self) -> Vec<Value> {
        let mut events = api::list("Event", &self.namespace, "");
        events.retain(|event| event["involvedObject"]["name"] == *self.name);
        events
    }

    /// Waits for an event with this reason, and this text in its message.
    #[track_caller]
    pub fn until_event(&self, reason: &str, text: &str) -> Value {
        wait_for(
            &format!("pod {}: an event {reason} with {text:?}", self.name),
            || {
                self.events().into_iter().find(|event| {
                    event["reason"] == reason && event["message"].text().contains(text)
                })
            },
        )
    }

    pub fn node(&self) -> Node {
        Node::named(self.get()["spec"]["nodeName"].text())
    }

    /// Waits for the pod's first address.
    #[track_caller]
    pub fn ip(&self) -> IpAddr {
        let pod = self.until("an address", |pod| pod["status"]["podIP"].is_string());
        pod["status"]["podIP"]
            .text()
            .parse()
            .expect("an IP address")
    }

    /// Fetches a path from the test server in this pod, once that listens.
    #[track_caller]
    pub fn http(&self, path: &str) -> String {
        let address = SocketAddr::new(self.ip(), TEST_SERVER_HTTP_PORT);
        wait_for_prerequisite(&format!("an answer from {address}{path}"), || {
            crate::http_get(address, path).ok()
        })
    }

    /// Runs a script in the container `main`, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh("main", script).ok()
    }

    /// Runs a script in a container, once that runs. It asks the runtime, so the kubelet may be down.
    #[track_caller]
    pub fn try_sh(&self, container: &str, script: &str) -> Output {
        let running = self.version_scanner(self.current_resource_version(), |pod| {
            pod.is_running(container)
        });
        let pod = wait_for_prerequisite(
            &format!("a running {container} in pod {}", self.name),
            running,
        );
        Node::named(pod["spec"]["nodeName"].text()).exec(pod.container_id(container), script)
    }

    /// What the container's latest run has printed so far, from the node's log directory.
    #[track_caller]
    pub fn logs(&self, container: &str) -> String {
        let pod = self.get();
        // Panics for a misspelt container name, whose log would otherwise read as empty.
        pod.container(container);
        let uid = pod["metadata"]["annotations"]["kubernetes.io/config.mirror"]
            .as_str()
            .unwrap_or(pod.uid());
        let directory = format!(
            "/var/log/pods/{}_{}_{uid}/{container}",
            self.namespace, self.name
        );
        let log = self
            .node()
            .try_sh(&format!("cat $(ls -v {directory}/*.log | tail -n 1)"))
            .stdout;
        let records = log
            .lines()
            .map(|line| line.splitn(3, ' ').last().unwrap_or_default());
        records
            .flat_map(|record| {
                [
                    record.get(2..).unwrap_or_default(),
                    if record.starts_with('F') { "\n" } else { "" },
                ]
            })
            .collect()
    }
}
