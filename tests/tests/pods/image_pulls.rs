//! Pull policies, errors and back-off, and how pulls share the network.

use blackbox::*;

use crate::support::{output_lines, run_once_pod, until_waiting};

fn push_echo_image(word: &str, image: &str) {
    lab::push_busybox(&json!({"Cmd": ["echo", word]}), image);
}

#[test]
fn the_pull_policy_decides_whether_a_moved_tag_is_followed() {
    let test = Test::new();
    let image = format!("{}/app:1", test.namespace);
    let run = |name: &str, image: &str, policy: &str| {
        run_once_pod(
            &test,
            name,
            json!({"containers": [{"image": image, "imagePullPolicy": policy}]}),
        )
    };
    push_echo_image("old", &image);
    until_waiting(
        &run("absent", &format!("{image}0"), "Never"),
        "ErrImageNeverPull",
    );

    let first = run("first", &image, "IfNotPresent");
    assert_eq!(output_lines(&first), ["old"]);
    first.until_event("Pulling", &image);
    first.until_event("Pulled", "Successfully pulled");

    push_echo_image("new", &image);
    let present = run("present", &image, "IfNotPresent");
    let never = run("never", &image, "Never");
    assert_eq!(
        [output_lines(&present), output_lines(&never)],
        [["old"], ["old"]]
    );
    present.until_event("Pulled", "already present");
    assert_eq!(output_lines(&run("always", &image, "Always")), ["new"]);
    assert_eq!(
        output_lines(&run(
            "pinned",
            first.get().container("main")["imageID"].text(),
            "Always"
        )),
        ["old"]
    );
}

#[test]
fn a_failed_pull_backs_off_and_is_tried_again() {
    let test = Test::new();
    let image = format!("{}/late:1", test.namespace);
    let pod = run_once_pod(&test, "early", json!({"containers": [{"image": image}]}));
    assert!(until_waiting(&pod, "ErrImagePull").contains("not found"));
    assert!(until_waiting(&pod, "ImagePullBackOff").starts_with("Back-off pulling image"));
    pod.until_event("BackOff", &image);
    assert_eq!(pod.get().phase(), "Pending");
    push_echo_image("here", &image);
    assert_eq!(output_lines(&pod), ["here"]);
}

#[test]
fn an_invalid_image_name_is_reported_and_can_be_corrected() {
    let test = Test::new();
    let pod = test.pod(
        "typo",
        json!({"containers": [{"image": "No Such:Name", "sh": IDLE_SCRIPT}]}),
    );
    until_waiting(&pod, "InvalidImageName");
    pod.patch(&format!(
        "spec: {{containers: [{{name: main, image: '{BUSYBOX_IMAGE}'}}]}}"
    ));
    pod.until_ready();
}

fn start(test: &Test, node: &Node, images: &[String]) -> Vec<Pod> {
    let pod = |(number, image)| {
        test.pod(
            &format!("pod{number}"),
            node.spec(json!({"containers": [{"image": image}]})),
        )
    };
    images.iter().enumerate().map(pod).collect()
}

#[test]
fn parallel_pulls_are_bounded_and_hold_up_no_other_pod() {
    let test = Test::new();
    let node = Throwaway::ready("{serializeImagePulls: false, maxParallelImagePulls: 2}");
    test.pod("warm", node.spec("")).until_ready();
    let registry = SlowRegistry::for_node(&node);
    let mut pods = start(
        &test,
        &node,
        &["one", "two"].map(|name| registry.image(name)),
    );
    // Until a pull is needed, the third could take its place.
    for pod in &pods {
        pod.until_event("Pulling", "");
    }
    eventually("two pulls", || registry.pulls().len() >= 2);
    let third = json!({"containers": [{"image": registry.image("three")}]});
    pods.push(test.pod("third", node.spec(third)));
    pods[2].until_event("Pulling", "");
    test.pod("bystander", node.spec("")).until_ready();
    holds_for(seconds(2), "no third pull", || registry.pulls().len() == 2);
    registry.release();
    for pod in pods {
        pod.until_ready();
    }
}

#[test]
fn pods_that_want_the_same_image_share_one_pull() {
    let test = Test::new();
    let node = Throwaway::ready("serializeImagePulls: false");
    let registry = SlowRegistry::for_node(&node);
    let pods = start(&test, &node, &vec![registry.image("popular"); 3]);
    for pod in &pods {
        pod.until_event("Pulling", "");
    }
    registry.release();
    for pod in &pods {
        pod.until_ready();
    }
    upstream_kubelet_fails("each pod pulls for itself", || {
        assert_eq!(registry.pulls(), ["popular"])
    });
}
