//! Container checkpoints. Only the virtual machines have CRIU, so here the runtime refuses each one.

use blackbox::{Node, Test};

use crate::support::{KubeletClient, token_for};

#[test]
fn a_checkpoint_of_a_running_container_is_asked_of_the_runtime() {
    let test = Test::new();
    let node = Node::named("node1");
    test.pod("a", node.spec("")).until_ready();
    let client = KubeletClient::with_token(&token_for(&test, "create", "checkpoint"));
    let call = |method, target: &str| {
        client.call(
            &node,
            method,
            &format!("/checkpoint/{}/{target}", test.namespace),
        )
    };
    for target in ["b/main", "a/other", "a/main?timeout=soon"] {
        assert_eq!(call("POST", target).status, 404, "{target}");
    }
    let reply = call("POST", "a/main?timeout=200");
    let failure = format!(
        "checkpointing of {}/a/main failed (rpc error",
        test.namespace
    );
    assert!(
        reply.status == 500 && reply.body.starts_with(&failure),
        "{reply:?}"
    );
    assert_eq!(node.sh("stat -c %a /var/lib/kubelet/checkpoints"), "700");
}
