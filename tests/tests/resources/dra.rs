//! Dynamic resource allocation, with the scheduler's own allocations and the Go driver in `tests/plugin`.

use blackbox::dra_driver::{DRIVER_NAME, DraDriver};
use blackbox::*;

/// Upstream tries again to prepare a claim only at the pod's next sync.
const CONFIG: &str =
    "{syncFrequency: 3s, featureGates: {DRAExtendedResource: true, ResourceHealthStatus: true}}";
pub(crate) const V1: &str = "v1.DRAPlugin";
pub(crate) const PREPARE: &str = "NodePrepareResources";
pub(crate) const UNPREPARE: &str = "NodeUnprepareResources";
/// Prints a container's CPUs, its NUMA nodes, its device and its claim.
pub(crate) const SHOW_ALLOCATION: &str =
    "echo $(awk '/(Cpus|Mems)_allowed_list/ {print $2}' /proc/1/status) $WIDGETS $DEVICE_a";

/// Joins the node with containerd 2. On the way, it checks that a kubelet which starts removes the node's slices.
pub(crate) fn set_up<'a>(test: &'a Test, node: &'a Throwaway) -> DraDriver<'a> {
    set_up_with(test, node, CONFIG)
}

fn set_up_with<'a>(test: &'a Test, node: &'a Throwaway, config: &str) -> DraDriver<'a> {
    node.switch_containerd("2");
    let driver = DraDriver::new(test, node);
    driver.publish_slice();
    node.join(config);
    node.until_ready();
    republish_slice(&driver);
    driver
}

/// With all three managers, the DRA driver and the device plugin.
pub(crate) fn set_up_managers<'a>(test: &'a Test, node: &'a Throwaway) -> DraDriver<'a> {
    // The plugin prefers c, which is on no NUMA node. With one node, only this policy overrules it.
    let config = crate::topology::settings().replace("single-numa-node", "restricted");
    let driver = set_up_with(test, node, &config);
    node.sh("cd /var/lib/kubelet/device-plugins; mkdir -p numa; echo 0 | tee numa/a >numa/b");
    device_plugin::deploy(test, node);
    driver.start("driver", V1);
    driver
}

/// A pod with an exclusive CPU, a device, and a claim of its own name.
pub(crate) fn pod_with_everything(driver: &DraDriver<'_>, name: &str) -> Pod {
    driver.create_claim(name);
    let spec = format!(
        "resourceClaims: [{{name: gpu, resourceClaimName: {name}}}]
containers: [{{resources: {{claims: [{{name: gpu}}], limits: {{cpu: 1, memory: 64Mi, {}: 1}}}}}}]",
        device_plugin::RESOURCE_NAME
    );
    driver.pod(name, &spec)
}

pub(crate) fn republish_slice(driver: &DraDriver<'_>) {
    eventually("the slice to be removed", || !driver.has_slice());
    driver.publish_slice();
}

/// The devices that CDI has given a container, each as `DEVICE=CLAIM`.
pub(crate) fn devices(pod: &Pod, container: &str) -> String {
    pod.until_ready();
    let script = "echo $(env | sed -n 's/^DEVICE_//p' | sort)";
    pod.try_sh(container, script).ok()
}

#[test]
fn containers_get_their_requests_and_a_claim_is_unprepared_after_its_last_user() {
    let node = Throwaway::boot();
    let test = Test::new();
    let driver = set_up(&test, &node);
    driver.start("driver", V1);

    let own = driver.pod(
        "own",
        "resourceClaims: [{name: gpu, resourceClaimTemplateName: template}]
initContainers: [{name: init, sh: echo $DEVICE_a, resources: {claims: [{name: gpu, request: first}]}}]
containers:
- {name: all, resources: {claims: [{name: gpu}]}}
- {name: second, resources: {claims: [{name: gpu, request: second}]}}
- {name: none}",
    );
    let ready = own.until_ready();
    let claim = ready["status"]["resourceClaimStatuses"][0]["resourceClaimName"].text();
    assert_eq!(own.logs("init").trim(), claim);
    assert_eq!(devices(&own, "all"), format!("a={claim} b={claim}"));
    assert_eq!(devices(&own, "second"), format!("b={claim}"));
    assert_eq!(devices(&own, "none"), "");
    let holders = node.sh("/proc/$(pgrep -x plugin)/exe claims");
    let held = format!("own all {claim} {DRIVER_NAME} pool b");
    assert!(
        holders.contains(&held) && !holders.contains("own none"),
        "{holders}"
    );
    upstream_kubelet_fails_before("1.35", "it has no share IDs", || {
        assert_that(holders.contains(&format!("{held} share-1")), &holders);
    });

    let sharers = ["one", "two"].map(|name| driver.pod_with_claim(name, "shared"));
    for pod in &sharers {
        assert_eq!(devices(pod, "main"), "a=shared b=shared");
    }
    let in_use = format!("dra_resource_claims_in_use{{driver_name=\"{DRIVER_NAME}\"}} 2");
    assert!(node.metrics().contains(&in_use));
    // The scheduler has not seen this pod, so the claim is not reserved for it.
    driver.create_claim("unallocated");
    let spec = node.spec("resourceClaims: [{name: gpu, resourceClaimName: unallocated}]");
    let stranger = test.pod("stranger", spec);
    stranger.until_event("FailedPrepareDynamicResources", "is not allowed to use");
    assert!(!stranger.get().was_created("main"));

    sharers[0].delete();
    sharers[0].until_gone();
    assert_eq!(driver.prepared_claims(), [claim, "shared"]);
    for pod in [&sharers[1], &own] {
        pod.delete();
        pod.until_gone();
    }
    assert_eq!(driver.prepared_claims(), [""; 0]);
    assert_eq!(
        driver.calls(claim),
        [PREPARE, UNPREPARE].map(|method| format!("driver v1 {method}"))
    );

    driver.write(
        "devices",
        "container-0-request-0 x\ncontainer-9-request-0 y",
    );
    let resource = driver.extended_resource();
    let spec =
        format!("containers: [{{resources: {{limits: {{{resource}: 1}}}}}}, {{name: none}}]");
    let extended = driver.pod("extended", &spec);
    let ready = extended.until_ready();
    let claim = ready["status"]["extendedResourceClaimStatus"]["resourceClaimName"].text();
    assert_eq!(devices(&extended, "main"), format!("x={claim}"));
    assert_eq!(devices(&extended, "none"), "");
    extended.delete();
    extended.until_gone();
    assert_eq!(driver.prepared_claims(), [""; 0]);
}

fn devices_after_restart(pod: &Pod) -> String {
    let restarts = pod.get().restarts("main");
    pod.try_sh("main", "kill 1");
    pod.until("another run", |pod| {
        pod.restarts("main") > restarts && pod.is_running("main")
    });
    devices(pod, "main")
}

#[test]
fn claims_survive_a_switch_of_kubelet_both_ways_and_none_leaks() {
    let node = Throwaway::boot();
    let test = Test::new();
    let driver = set_up(&test, &node);
    driver.start("driver", V1);
    let mut holder = driver.pod_with_claim("first", "kept");
    holder.until_ready();
    for kubelet in [lab::kubelet().other(), lab::kubelet()] {
        let name = format!("gone-before-{}", kubelet.as_str());
        let gone = driver.pod_with_claim(&name, &name);
        gone.until_ready();
        node.sh("systemctl stop kubelet");
        gone.delete_with_grace(0);
        node.switch_kubelet(kubelet);
        republish_slice(&driver);

        // The new kubelet knows the holder's devices, and that it uses the claim, only from the checkpoint.
        assert_eq!(holder.get().restarts("main"), 0);
        assert_eq!(devices_after_restart(&holder), "a=kept b=kept");
        let next = driver.pod_with_claim(kubelet.as_str(), "kept");
        assert_eq!(devices(&next, "main"), "a=kept b=kept");
        holder.delete();
        holder.until_gone();
        holder = next;
        // Upstream looks for such claims once a minute.
        within(
            default_timeout() + seconds(60),
            "the deleted pod's claim to go",
            || driver.prepared_claims() == ["kept"],
        );
    }
    assert!(
        !driver
            .calls("kept")
            .iter()
            .any(|call| call.ends_with(UNPREPARE))
    );
    holder.delete();
    holder.until_gone();
    assert_eq!(driver.prepared_claims(), [""; 0]);
}

#[test]
fn a_pod_with_a_claim_an_exclusive_cpu_and_an_aligned_device_survives_switches_and_frees_it_all() {
    let node = Throwaway::boot();
    let test = Test::new();
    let driver = set_up_managers(&test, &node);
    let mut uids = Vec::new();
    // Each pod gets what the one before it had, so that must have been freed.
    for next in [lab::kubelet().other(), lab::kubelet()] {
        let name = format!("for-{}", next.as_str());
        let pod = pod_with_everything(&driver, &name);
        let expected = format!("1 0 b {name}");
        assert_eq!(pod.sh(SHOW_ALLOCATION), expected);
        uids.push(pod.get().uid().to_owned());
        if next == Daemon::Upstream {
            let holders = node.sh("kubelet topology");
            assert!(
                holders.contains(&format!("widget=b claim:{name}=a,b")),
                "{holders}"
            );
        }

        node.switch_kubelet(next);
        republish_slice(&driver);
        device_plugin::until_registered(&node);
        assert_eq!(pod.get().restarts("main"), 0);
        assert_eq!(pod.sh(SHOW_ALLOCATION), expected);
        // A new container has only the checkpoints to go by.
        devices_after_restart(&pod);
        assert_eq!(pod.sh(SHOW_ALLOCATION), expected);
        pod.delete();
        pod.until_gone();
        assert_eq!(driver.prepared_claims(), [""; 0]);
    }
    upstream_kubelet_fails("it frees memory and devices only for the next pod", || {
        let files = "*_manager_state device-plugins/kubelet_internal_checkpoint";
        eventually("the checkpoints to forget the pods", || {
            let content = node.sh(&format!("cd /var/lib/kubelet; cat {files}"));
            !uids.iter().any(|uid| content.contains(uid))
        });
    });
}

#[test]
fn health_is_shown_through_a_drivers_upgrade_and_its_slice_goes_when_it_dies() {
    let node = Throwaway::boot();
    let test = Test::new();
    let driver = set_up(&test, &node);
    driver.write("health", "a HEALTHY 0\nb UNHEALTHY 2 too hot");
    let old = driver.start("old", "v1beta1.DRAPlugin, v1alpha1.DRAResourceHealth");
    // Upstream 1.34 shows only a claim that has the name of its entry, and 1.35 only one from a template.
    let pod = if lab::env_value("MINOR_VERSION") == "1.34" {
        driver.pod_with_claim("pod", "gpu")
    } else {
        let spec = "{resourceClaims: [{name: gpu, resourceClaimTemplateName: template}],
            containers: [{resources: {claims: [{name: gpu}]}}]}";
        driver.pod("pod", spec)
    };
    let ready = pod.until_ready();
    let generated = &ready["status"]["resourceClaimStatuses"][0]["resourceClaimName"];
    let claim = generated.as_str().unwrap_or("gpu");
    let until_health = |expected: [&str; 2]| {
        pod.until(&format!("{expected:?}"), |pod| {
            let status = &pod["status"]["containerStatuses"][0]["allocatedResourcesStatus"][0];
            let healths = status["resources"]
                .items()
                .iter()
                .map(|device| device["health"].text());
            status["name"] == "claim:gpu" && healths.eq(expected)
        })
    };
    let shown = until_health(["Healthy", "Unhealthy"]);
    let sick =
        &shown["status"]["containerStatuses"][0]["allocatedResourcesStatus"][0]["resources"][1];
    let uid = &test.get("ResourceClaim", claim)["metadata"]["uid"];
    assert_eq!(
        sick["resourceID"],
        format!("{DRIVER_NAME}/device={}-b", uid.text())
    );
    let has_messages = lab::env_value("MINOR_VERSION") >= "1.36";
    assert_eq!(sick["message"].as_str(), has_messages.then_some("too hot"));
    driver.write("health", "a UNHEALTHY 0");
    until_health(["Unhealthy", "Unknown"]);

    let new = driver.start("new", "v1.DRAPlugin, v1.DRAResourceHealth");
    // The old copy serves pods until the new one is connected, which is a moment after it has registered.
    let mut attempts = 0..;
    eventually("the new copy to be preferred", || {
        let name = format!("probe-{}", attempts.next().unwrap());
        driver.pod_with_claim(&name, &name).until_ready();
        driver.calls(&name) == [format!("new v1 {PREPARE}")]
    });
    old.delete();
    old.until_gone();
    driver.write("health", "a HEALTHY 0\nb HEALTHY 0");
    upstream_kubelet_fails_before("1.37", "it lacks the v1 health service", || {
        until_health(["Healthy", "Healthy"]);
    });

    // A driver that is killed leaves its sockets behind.
    assert!(driver.has_slice());
    let killed_at = std::time::Instant::now();
    node.sh("kill -KILL $(pgrep -x plugin)");
    new.until_phase("Failed");
    within(default_timeout() + seconds(30), "the slice to go", || {
        !driver.has_slice()
    });
    assert!(killed_at.elapsed() >= seconds(30));
    until_health(["Unknown", "Unknown"]);
    driver.start("third", V1);
    pod.delete();
    pod.until_gone();
    assert_eq!(
        driver.calls(claim),
        [
            format!("old v1beta1 {PREPARE}"),
            format!("third v1 {UNPREPARE}")
        ]
    );
}
