//! Images that are mounted as volumes.

use blackbox::lab::{PRIVATE_PASSWORD, PRIVATE_REGISTRY, PRIVATE_USER};
use blackbox::*;

use crate::support::until_waiting;

const GATES: &str = "featureGates: {ImageVolume: true, KubeletEnsureSecretPulledImages: true}";

fn mounting(image: &str, policy: &str) -> Value {
    json!({
        "volumes": [{"name": "data", "image": {"reference": image, "pullPolicy": policy}}],
        "containers": [{"volumeMounts": [{"name": "data", "mountPath": "/data"}]}],
    })
}

#[test]
fn an_image_volume_is_pulled_like_a_containers_image_and_kept_while_it_is_mounted() {
    let test = Test::new();
    let node = Throwaway::boot();
    node.switch_containerd("2");
    node.join(GATES);
    let [image, unused] = ["data", "unused"].map(|name| {
        let directory = tempfile::tempdir().expect("a directory");
        std::fs::write(directory.path().join("greeting"), name).expect("a file");
        std::fs::create_dir(directory.path().join("part")).expect("a directory");
        std::fs::write(directory.path().join("part/greeting"), "part").expect("a file");
        let image = format!("{PRIVATE_REGISTRY}/{}/{name}:1", test.namespace);
        lab::push_image(directory.path(), &json!({}), &image);
        image
    });
    let login = json!({"auths": {PRIVATE_REGISTRY: {"username": PRIVATE_USER, "password": PRIVATE_PASSWORD}}});
    test.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "login"},
        "type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": login.to_string()}}));
    let with_login = |image: &str| {
        let mut spec = mounting(image, "IfNotPresent");
        spec["imagePullSecrets"] = json!([{"name": "login"}]);
        node.spec(spec)
    };

    let mut spec = with_login(&image);
    let unmounted = json!({"name": "unmounted", "image": {"reference": "absent:1"}});
    spec["volumes"]
        .as_array_mut()
        .expect("a list")
        .push(unmounted);
    let owner = test.pod("owner", spec);
    let brief = test.pod("brief", with_login(&unused));
    owner.until_ready();
    assert_eq!(owner.sh("cat /data/greeting"), "data");
    assert!(
        owner
            .sh("touch /data/new 2>&1 || true")
            .contains("Read-only")
    );
    let pulled = owner.until_event("Pulled", &image);
    assert_eq!(pulled["involvedObject"]["fieldPath"], Value::Null);
    brief.until_ready();
    eventually("the mounts to be counted", || {
        metric_sum(
            &node.metrics(),
            "kubelet_image_volume_mounted_succeed_total",
        ) == 2.0
    });
    brief.delete();

    let stranger = test.pod("stranger", node.spec(mounting(&image, "IfNotPresent")));
    let never = test.pod("never", node.spec(mounting(&image, "Never")));
    let mut spec = with_login(&image);
    spec["containers"][0]["volumeMounts"][0]["subPath"] = "part".into();
    let part = test.pod("part", spec);
    assert!(until_waiting(&never, "ErrImageNeverPull").contains(&image));
    assert!(
        until_waiting(&stranger, "ImagePullBackOff")
            .contains(&format!("Back-off pulling image {image:?}"))
    );
    stranger.until_event("BackOff", &image);
    let runtime = node.get()["status"]["nodeInfo"]["containerRuntimeVersion"].take();
    if runtime.text().contains("2.1.") {
        upstream_kubelet_fails("it lets containerd 2.1 mount the whole image", || {
            let message = until_waiting(&part, "CreateContainerConfigError");
            assert_that(message.contains("needs containerd 2.2"), &message);
        });
    } else {
        assert_eq!(part.sh("cat /data/greeting"), "part");
    }

    let images = || node.sh("ctr -n k8s.io images list -q");
    node.until_pods_cleaned_up(&[brief.history()[0].uid()]);
    node.reconfigure_kubelet(
        "{imageGCHighThresholdPercent: 1, imageGCLowThresholdPercent: 0, imageMinimumGCAge: 1s}",
    );
    upstream_kubelet_fails(
        "after a restart it waits five minutes before it first collects images",
        || {
            eventually("the unused image to go", || !images().contains(&unused));
        },
    );
    holds_for(seconds(2), "the mounted image to stay", || {
        images().contains(&image)
    });
}

#[test]
fn an_image_volume_is_refused_on_a_runtime_that_cannot_mount_it() {
    let test = Test::new();
    let node = Throwaway::boot();
    node.switch_containerd("1.6");
    node.join(GATES);
    let pod = test.pod("old", node.spec(mounting(BUSYBOX_IMAGE, "IfNotPresent")));
    pod.until_event("Failed", "");
    upstream_kubelet_fails("it sends the runtime a mount with no source", || {
        let message = until_waiting(&pod, "CreateContainerConfigError");
        assert_that(message.contains("needs containerd 2.1"), &message);
    });
}
