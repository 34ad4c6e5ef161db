//! One of the two nodes, with its namespace and plugins, and what each step does there.

use std::collections::HashMap;
use std::sync::Mutex;

use blackbox::csi_driver::{CsiDriver, STAGE_UNSTAGE_VOLUME};
use blackbox::dra_driver::DraDriver;
use blackbox::{
    Daemon, Node, ObjectExt, Test, Throwaway, Value, api, device_plugin, env_number, json, lab,
};
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};

use crate::case::{Case, IMAGES, Step};
use crate::endpoint::{POD_HEADER, ProbeServer};
use crate::features::apply_container_defaults;
use crate::runtime::{Instance, Runtime};

/// Lifts upstream's rate limits and shortens its sync period, so that a batch settles soon.
const KUBELET_CONFIG: &str = "syncFrequency: 10s, kubeAPIQPS: 500, kubeAPIBurst: 1000, eventRecordQPS: 0, registryPullQPS: 0";

/// Reserves one CPU, and leaves nearly all of it allocatable.
const MANAGERS_CONFIG: &str =
    "cpuManagerPolicy: static, cpuManagerReconcilePeriod: 1s, kubeReserved: {cpu: 1m},
    memoryManagerPolicy: Static, evictionHard: {memory.available: 100Mi},
    reservedMemory: [{numaNode: 0, limits: {memory: 100Mi}}], topologyManagerPolicy: restricted";

/// The ephemeral container's script. It exits with 137 on SIGTERM too, since it may be killed with its target before it
/// is told to stop.
const DEBUGGER_SCRIPT: &str = "trap 'exit 137' TERM; sleep 86400 & wait";

const FIXTURES: &str = r#"
    {apiVersion: v1, kind: ConfigMap, metadata: {name: config}, data: {plain: "127.0.0.1 text\n", "1.odd-key": ""}, binaryData: {binary: Qf/+Qg==}}
    ---
    {apiVersion: v1, kind: Secret, metadata: {name: secret}, stringData: {plain: "127.0.0.1 secret", .hidden: "$(PLAIN)"}}
    ---
    {apiVersion: v1, kind: Service, metadata: {name: a-link}, spec: {ports: [{name: web-ui, port: 80}, {name: dns, port: 53, protocol: UDP}]}}
    ---
    {apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: $NAMESPACE}, handler: runc, overhead: {podFixed: {cpu: 3m, memory: 5Mi}}}"#;

pub(crate) fn boot(kubelet: Daemon) -> Throwaway {
    let has_managers = env_number("MANAGERS", 0) > 0;
    let managers = if has_managers { MANAGERS_CONFIG } else { "" };
    let node = Throwaway::with_kubelet(kubelet, &format!("{{{KUBELET_CONFIG}, {managers}}}"));
    node.write(
        "/var/lib/kubelet/seccomp/allow.json",
        r#"{"defaultAction": "SCMP_ACT_ALLOW"}"#,
    );
    node
}

pub(crate) struct Side<'a> {
    pub(crate) node: &'a Node,
    pub(crate) test: &'a Test,
    pub(crate) driver: CsiDriver<'a>,
    dra_driver: DraDriver<'a>,
    pub(crate) runtime: Runtime,
    pub(crate) probe_server: &'a ProbeServer,
    uids: Mutex<HashMap<usize, String>>,
}

/// Cases are numbered through the whole run. Both sides call a pod the same.
pub(crate) fn pod_name(number: usize) -> String {
    format!("case-{number:05}")
}

impl<'a> Side<'a> {
    pub(crate) fn new(node: &'a Node, test: &'a Test, probe_server: &'a ProbeServer) -> Self {
        test.apply(FIXTURES);
        device_plugin::deploy(test, node);
        // Pull the images now. Otherwise whichever pod came first would have extra events.
        let images = IMAGES.iter().enumerate().map(
            |(index, image)| json!({"name": format!("c{index}"), "image": image, "sh": "true"}),
        );
        let spec = json!({"restartPolicy": "Never", "containers": Vec::from_iter(images)});
        test.pod("images", node.spec(spec)).until_phase("Succeeded");
        let settings = "{podInfoOnMount: true, fsGroupPolicy: File, volumeLifecycleModes: [Persistent, Ephemeral]}";
        let driver = CsiDriver::deploy(test, node, settings, &[STAGE_UNSTAGE_VOLUME]);
        let dra_driver = DraDriver::new(test, node);
        dra_driver.start("dra", "v1.DRAPlugin");
        Self {
            dra_driver,
            node,
            test,
            driver,
            runtime: Runtime::of(node),
            probe_server,
            uids: Mutex::default(),
        }
    }

    pub(crate) fn uid(&self, number: usize) -> String {
        self.uids.lock().expect("no panic under the lock")[&number].clone()
    }

    /// The key under which the probe server records the pod's requests.
    pub(crate) fn pod_key(&self, number: usize) -> String {
        format!("{}/{}", self.test.namespace, pod_name(number))
    }

    pub(crate) fn accepts(&self, manifest: &Value) -> bool {
        let params = PostParams {
            dry_run: true,
            ..Default::default()
        };
        let pods = self.pods();
        let pod = self.render_manifest(0, manifest);
        unless_refused(api::block_on(pods.create(&params, &pod))).is_some()
    }

    pub(crate) fn prepare(&self, number: usize, case: &Case) {
        if case.has_claim() {
            let source = "{fsType: ext4, volumeAttributes: {a: b}}";
            self.driver
                .create_claim(&pod_name(number), source, "mountOptions: [noatime]");
        }
    }

    /// A step that the API server refuses, or that is for something that does not run, does nothing.
    pub(crate) fn take_step(&self, number: usize, case: &Case, step: &Step) {
        let name = pod_name(number);
        let signal = |target: Option<&Instance>, signal: &str| {
            if let Some(target) = target.filter(|target| target.is_running) {
                self.node.try_sh(&format!("kill -{signal} {}", target.pid));
            }
        };
        let containers = || self.runtime.containers(&self.uid(number));
        let sandbox = || self.runtime.sandbox(&self.uid(number));
        match step {
            Step::Create => self.create(number, case),
            Step::CreateWhileDriverFails(method) => {
                self.driver.inject_fault(&format!("fail-{method}-{name}"));
                self.create(number, case);
            }
            Step::Nothing | Step::RestartKubelet => {}
            Step::Exit {
                container,
                succeeds,
            } => signal(
                containers().get(container),
                if *succeeds { "USR1" } else { "USR2" },
            ),
            Step::Kill { container } => signal(containers().get(container), "KILL"),
            Step::KillSandbox => signal(sandbox().as_ref(), "KILL"),
            Step::StopSandbox => sandbox()
                .iter()
                .for_each(|sandbox| self.runtime.stop_sandbox(&sandbox.id)),
            Step::FailLivenessOnce => self
                .probe_server
                .with_record(&self.pod_key(number), |record| {
                    record.failing_once = ["/live"].into()
                }),
            Step::SetReadiness(ready) => {
                self.probe_server
                    .with_record(&self.pod_key(number), |record| {
                        record.failing = (!ready).then_some("/ready").into_iter().collect();
                    })
            }
            Step::Resize(change) => self.patch(&name, Some("resize"), change),
            Step::Edit(change) => self.patch(&name, None, change),
            Step::AddEphemeralContainer(container) => {
                let mut container = container.clone();
                container["command"] = json!(["sh", "-c", DEBUGGER_SCRIPT]);
                apply_container_defaults(&mut container);
                self.patch(
                    &name,
                    Some("ephemeralcontainers"),
                    &json!({"spec": {"ephemeralContainers": [container]}}),
                );
            }
            Step::Delete { grace_seconds } => {
                api::delete("Pod", &self.test.namespace, &name, *grace_seconds)
            }
            Step::DeleteWhileDriverFails(method) => {
                self.driver.inject_fault(&format!("fail-{method}-{name}"));
                self.test.delete("Pod", &name);
            }
        }
    }

    pub(crate) fn clear_driver_faults(&self) {
        self.node
            .sh(&format!("rm -f {}/fail-*", self.driver.directory));
    }

    /// Deletes the events and the driver's log of calls. Each comparison reads them all, so old ones would slow a long
    /// run down.
    pub(crate) fn clear_batch_records(&self) {
        let events = Api::<Event>::namespaced(api::client(), &self.test.namespace);
        api::block_on(events.delete_collection(&Default::default(), &Default::default()))
            .expect("the API server to answer");
        self.node.sh(&format!(": >{}/calls", self.driver.directory));
    }

    fn create(&self, number: usize, case: &Case) {
        let pods = self.pods();
        let mut pod = self.render_manifest(number, &case.manifest());
        // A resource claim is reserved by the pod's UID, so such a pod is bound after it is created.
        let has_resource_claim = case.manifest()["spec"]["resourceClaims"].is_array();
        if has_resource_claim && let Some(spec) = &mut pod.spec {
            spec.node_name = None;
            spec.scheduler_name = Some("nobody".to_owned());
        }
        let created =
            api::block_on(pods.create(&PostParams::default(), &pod)).expect("a valid pod");
        let uid = created.metadata.uid.expect("a UID");
        self.uids
            .lock()
            .expect("no panic under the lock")
            .insert(number, uid);
        if has_resource_claim {
            let name = pod_name(number);
            self.dra_driver.allocate_and_bind(&name, &name);
        }
    }

    fn patch(&self, name: &str, subresource: Option<&str>, change: &Value) {
        let pods = self.pods();
        let params = PatchParams::default();
        let change = Patch::Strategic(change);
        unless_refused(match subresource {
            Some(part) => api::block_on(pods.patch_subresource(part, name, &params, &change)),
            None => api::block_on(pods.patch(name, &params, &change)),
        });
    }

    fn pods(&self) -> Api<Pod> {
        Api::namespaced(api::client(), &self.test.namespace)
    }

    /// Replaces the manifest's placeholders with this side's values, and binds the pod to its node.
    fn render_manifest(&self, number: usize, manifest: &Value) -> Pod {
        let port = (20_000 + number % 10_000).to_string();
        let text = manifest
            .to_string()
            .replace("\"$PORT\"", &port)
            .replace("$PORT", &port)
            .replace("$RESOURCE_CLAIM", &pod_name(number))
            .replace("$HUB", lab::HUB_IP)
            .replace(
                "$CLAIM",
                &blackbox::storage::volume_name(self.test, &pod_name(number)),
            )
            .replace("$NAMESPACE", &self.test.namespace);
        let mut pod: Value = serde_json::from_str(&text).expect("JSON");
        add_pod_header(
            &mut pod,
            &json!({"name": POD_HEADER, "value": self.pod_key(number)}),
        );
        pod["metadata"]["name"] = pod_name(number).into();
        pod["spec"]["nodeName"] = self.node.name.as_str().into();
        serde_json::from_value(pod).expect("a pod")
    }
}

fn add_pod_header(value: &mut Value, header: &Value) {
    if let Some(request) = value.get_mut("httpGet") {
        request["httpHeaders"] = [request["httpHeaders"].items(), std::slice::from_ref(header)]
            .concat()
            .into();
    }
    match value {
        Value::Object(fields) => fields
            .values_mut()
            .for_each(|field| add_pod_header(field, header)),
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| add_pod_header(item, header)),
        _ => {}
    }
}

fn unless_refused(answer: kube::Result<Pod>) -> Option<Pod> {
    match answer {
        Err(kube::Error::Api(status)) if [403, 422].contains(&status.code) => None,
        answer => Some(answer.expect("the API server to answer")),
    }
}
