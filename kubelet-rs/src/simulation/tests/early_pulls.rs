//! Pulls that begin before their containers are due.

use crate::simulation::faults::{Fault, Operation::*};
use crate::simulation::node::TestNode;

const THREE_IMAGES: &str = "{initContainers: [{name: init, image: 'init:1'}],
    containers: [{name: one, image: 'one:1'}, {name: two, image: 'two:1'}]}";

/// Each pull takes this long.
fn node(seconds: u64) -> TestNode {
    let node = TestNode::new();
    let slow = (Pull, Fault::IsSlow(seconds));
    node.world().faults.persistent.push(slow);
    node.exits_after("init", 5, 0);
    node
}

#[test]
fn images_are_pulled_in_order_beside_the_sandbox_and_the_init_container_with_the_usual_events() {
    let node = node(2);
    node.inject(RunSandbox, Fault::IsSlow(1));
    node.create_pod("web", THREE_IMAGES);
    node.wait(20);
    let pulls = ["init:1", "one:1", "two:1"].map(|image| node.call_times(Pull, image));
    assert_eq!(pulls.map(|times| times[times.len() - 1]), [0.0, 2.0, 4.0]);
    assert_eq!(node.call_times(Start, "two"), [7.0]);
    assert_eq!(node.event_messages("Pulling").len(), 3);
    let pulled = node.event_messages("Pulled");
    assert_eq!(pulled.len(), 3);
    assert!(pulled.iter().all(|one| one.starts_with("Successfully")));

    node.exit("two", 1);
    node.wait(1);
    assert!(node.event_messages("Pulled").concat().contains("already"));
}

#[test]
fn a_needed_pull_stops_another_pods_early_one_which_then_goes_on() {
    let node = node(100);
    let spec = "{initContainers: [{name: slow}], containers: [{name: main, image: 'early:1'}]}";
    node.create_pod("patient", spec);
    node.wait(10);
    node.create_pod("urgent", "containers: [{name: first, image: 'first:1'}]");
    node.wait(10);
    node.create_pod("next", "containers: [{name: second, image: 'second:1'}]");
    node.wait(300);
    assert_eq!(node.call_times(Start, "first"), [110.0]);
    assert_eq!(node.call_times(Start, "second"), [210.0]);
    assert_eq!(node.call_times(Pull, "early:1"), [0.0, 210.0]);
}

#[test]
fn an_early_pull_that_fails_is_silent_and_costs_no_back_off() {
    let node = node(0);
    node.inject(Pull, Fault::Fails);
    let spec = "{initContainers: [{name: init}], containers: [{name: main, image: 'late:1'}]}";
    node.create_pod("web", spec);
    node.wait(10);
    assert_eq!(node.call_times(Pull, "late:1"), [0.0, 5.0]);
    assert_eq!(node.call_times(Start, "main"), [5.0]);
    assert!(!node.has_event("Failed") && !node.has_event("BackOff"));
}

#[test]
fn never_pulls_nothing_always_asks_again_and_a_deletion_ends_an_early_pull() {
    let node = node(1);
    let spec = "{initContainers: [{name: init}], containers: [
        {name: always, image: 'always:1', imagePullPolicy: Always}, {name: never, image: 'never:1', imagePullPolicy: Never}]}";
    node.create_pod("web", spec);
    node.wait(10);
    assert_eq!(node.call_times(Pull, "always:1"), [0.0, 5.0]);
    assert!(node.call_times(Pull, "never:1").is_empty());

    node.create_pod("brief", THREE_IMAGES);
    node.wait(1.5);
    node.delete_pod("brief", 30);
    node.wait(10);
    let images = &node.world().runtime.images;
    assert!(images.contains("init:1") && !images.contains("one:1") && !images.contains("two:1"));
}

#[test]
fn an_image_that_arrives_while_its_early_pull_waits_is_used() {
    let node = node(100);
    node.create_pod("other", "containers: [{name: first, image: 'first:1'}]");
    let spec = "{initContainers: [{name: init}], containers: [{name: main, image: 'late:1'}]}";
    node.create_pod("web", spec);
    node.wait(2);
    node.world().runtime.images.insert("late:1".to_owned());
    node.wait(10);
    assert_eq!(node.call_times(Start, "main"), [5.0]);
}

#[test]
fn early_pulls_do_not_use_up_the_rate_limit_ahead_of_a_needed_one() {
    let mut node = node(0);
    node.reconfigure(|config, _| {
        config.serialize_image_pulls = false;
        (config.registry_pull_qps, config.registry_burst) = (1, 1);
    });
    let containers = (0..20).map(|index| format!("{{name: c{index}, image: 'early:{index}'}}"));
    let containers = containers.collect::<Vec<_>>().join(", ");
    let spec = format!("{{initContainers: [{{name: slow}}], containers: [{containers}]}}");
    node.create_pod("patient", &spec);
    node.wait(0.5);
    node.create_pod("urgent", "containers: [{name: first, image: 'first:1'}]");
    node.wait(30);
    let [start] = node.call_times(Start, "first")[..] else {
        panic!("one start")
    };
    assert!(start <= 2.0, "{start}");
    assert_eq!(node.call_times(Pull, "early:19").len(), 1);
}
