//! Runs the DRA driver of `tests/plugin` as a pod, and publishes its ResourceSlice for it.

use crate::{Node, ObjectExt, Pod, Test, Value, api, eventually, json, lab, yaml};

pub const DRIVER_NAME: &str = "dra.example.com";
/// The directory through which tests steer the driver: see `tests/plugin/dra.go`.
const DIRECTORY: &str = "/var/lib/kubelet/plugins/dra.example.com";
const DEVICE_COUNT: usize = 16;

/// The driver on one node. Each claim asks for the requests `first` and `second`, and gets the devices `a` and `b`.
pub struct DraDriver<'a> {
    pub test: &'a Test,
    pub node: &'a Node,
}

impl<'a> DraDriver<'a> {
    /// Creates a DeviceClass and the ResourceClaimTemplate `template`, but starts no copy of the driver.
    pub fn new(test: &'a Test, node: &'a Node) -> Self {
        let driver = Self { test, node };
        test.apply(json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": test.namespace},
            "spec": {"extendedResourceName": driver.extended_resource()},
        }));
        test.apply(json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": "template"},
            "spec": {"spec": driver.claim_spec()},
        }));
        node.sh("mkdir -p /etc/cdi");
        driver.write("devices", "first a\nsecond b share-1");
        driver
    }

    /// The extended resource that the scheduler serves with a claim of this class.
    pub fn extended_resource(&self) -> String {
        format!("example.com/{}", self.test.namespace)
    }

    fn claim_spec(&self) -> Value {
        let request =
            |name| json!({"name": name, "exactly": {"deviceClassName": self.test.namespace}});
        json!({"devices": {"requests": [request("first"), request("second")]}})
    }

    pub fn create_claim(&self, name: &str) -> Value {
        self.test.apply(json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name},
            "spec": self.claim_spec(),
        }))
    }

    /// A kubelet that starts removes the slice, so wait for that before publishing it again.
    pub fn publish_slice(&self) {
        let name = &self.test.namespace;
        let devices = (0..DEVICE_COUNT).map(|index| json!({"name": format!("device-{index}")}));
        self.test.apply(json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": name},
            "spec": {"driver": DRIVER_NAME, "nodeName": self.node.name, "devices": Vec::from_iter(devices),
                "pool": {"name": name, "generation": 1, "resourceSliceCount": 1}},
        }));
    }

    pub fn has_slice(&self) -> bool {
        self.test
            .get("ResourceSlice", &self.test.namespace)
            .is_object()
    }

    /// Starts a copy that serves these services, such as `v1.DRAPlugin`, and waits until it has registered.
    pub fn start(&self, copy: &str, services: &str) -> Pod {
        lab::push_storage_images();
        let spec = format!(
            "{{restartPolicy: Never,
              volumes: [{{name: k, hostPath: {{path: /var/lib/kubelet}}}}, {{name: c, hostPath: {{path: /etc/cdi}}}}],
              containers: [{{image: 'plugin:1', args: [dra, {DRIVER_NAME}, {copy}, {services}],
                volumeMounts: [{{name: k, mountPath: /var/lib/kubelet}}, {{name: c, mountPath: /etc/cdi}}]}}]}}"
        );
        let pod = self.test.pod(copy, self.node.spec(spec));
        pod.until_ready();
        eventually("the driver to register", || {
            pod.logs("main").contains("registered: true")
        });
        pod
    }

    /// A pod that the scheduler sends to this node, since that is what allocates and reserves its claims.
    pub fn pod(&self, name: &str, spec: &str) -> Pod {
        let mut spec = yaml(spec);
        spec["nodeName"] = Value::Null;
        spec["nodeSelector"] = json!({"kubernetes.io/hostname": self.node.name});
        spec["tolerations"] = json!([{"operator": "Exists"}]);
        self.test.pod(name, spec)
    }

    /// Creates a claim unless it exists, and a pod that uses all of it as `gpu`.
    pub fn pod_with_claim(&self, name: &str, claim: &str) -> Pod {
        self.create_claim(claim);
        let spec = format!(
            "{{resourceClaims: [{{name: gpu, resourceClaimName: {claim}}}],
              containers: [{{resources: {{claims: [{{name: gpu}}]}}}}]}}"
        );
        self.pod(name, &spec)
    }

    /// Does what the scheduler would for an unbound pod, in an order that leaves the kubelet nothing to wait for.
    pub fn allocate_and_bind(&self, pod: &str, claim: &str) {
        let result = |request| json!({"request": request, "driver": DRIVER_NAME, "pool": self.test.namespace, "device": format!("{claim}-{request}")});
        let consumer =
            json!({"resource": "pods", "name": pod, "uid": self.test.get("Pod", pod).uid()});
        let status = json!({"allocation": {"devices": {"results": [result("first"), result("second")]}}, "reservedFor": [consumer]});
        self.create_claim(claim);
        self.test.patch(
            "ResourceClaim",
            &format!("{claim}/status"),
            json!({"status": status}),
        );
        let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod}, "target": {"name": self.node.name}});
        let pods = kube::Api::<k8s_openapi::api::core::v1::Pod>::namespaced(
            api::client(),
            &self.test.namespace,
        );
        let params = kube::api::PostParams::default();
        let bound: kube::Result<Value> =
            api::block_on(pods.create_subresource("binding", pod, &params, &binding));
        bound.expect("the pod to be bound");
    }

    pub fn write(&self, file: &str, content: &str) {
        self.node.write(&format!("{DIRECTORY}/{file}"), content);
    }

    pub fn remove(&self, file: &str) {
        self.node.sh(&format!("rm {DIRECTORY}/{file}"));
    }

    /// The calls for a claim, each as `COPY VERSION METHOD`.
    pub fn calls(&self, claim: &str) -> Vec<String> {
        let log = self
            .node
            .sh(&format!("touch {DIRECTORY}/calls; cat {DIRECTORY}/calls"));
        let calls = log
            .lines()
            .filter_map(|line| line.strip_suffix(&format!(" {claim}")));
        let shorten = |call: &str| {
            call.replace("/k8s.io.kubelet.pkg.apis.dra.", "")
                .replace(".DRAPlugin/", " ")
        };
        calls.map(shorten).collect()
    }

    #[track_caller]
    pub fn until_called(&self, claim: &str, method: &str) {
        eventually(&format!("{method} for {claim}"), || {
            self.calls(claim).iter().any(|call| call.ends_with(method))
        });
    }

    /// The claims that are prepared, by the CDI specs that the driver has written for them.
    pub fn prepared_claims(&self) -> Vec<String> {
        let specs = self.node.sh(&format!(
            "cat /etc/cdi/{DRIVER_NAME}-*.json 2>/dev/null || true"
        ));
        let specs = serde_json::Deserializer::from_str(&specs).into_iter::<Value>();
        let claim_of = |spec: Value| {
            let variable = spec["devices"][0]["containerEdits"]["env"][0].text();
            variable.split_once('=').expect("a variable").1.to_owned()
        };
        let mut claims: Vec<_> = specs.map(|spec| claim_of(spec.expect("JSON"))).collect();
        claims.sort();
        claims
    }
}
