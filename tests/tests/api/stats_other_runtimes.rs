//! Stats of containers whose cgroups are not where runc puts them.

use blackbox::*;

use crate::support::get_json;

fn stats(node: &Node, pod: &str) -> Option<Value> {
    let summary = get_json(node, "/stats/summary");
    summary["pods"]
        .items()
        .iter()
        .find(|stats| stats["podRef"]["name"] == pod)
        .cloned()
}

#[test]
fn containers_in_a_child_cgroup_or_outside_the_pod_cgroup_have_stats() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    // Move the processes into a child cgroup, as crun does.
    let uid = test
        .pod("nested", node.spec(""))
        .until_ready()
        .uid()
        .replace('-', "_");
    node.sh(&format!(
        "for scope in $(find /sys/fs/cgroup -path '*{uid}*.scope' | grep -E '^/sys/fs/cgroup/(memory|kubepods)'); do
          mkdir -p $scope/container; while read -r pid <$scope/cgroup.procs; do echo $pid >$scope/container/cgroup.procs; done
        done"
    ));
    eventually("its network's figures", || {
        stats(&node, "nested").is_some_and(|pod| {
            pod["network"]["rxBytes"].is_u64() && pod["process_stats"]["process_count"] == 2
        })
    });

    // Put the container's cgroup outside the pod's. Under gVisor or Kata, the pod's cgroup has no child for it either.
    let runc = r#"#!/bin/sh
        bundle=$(echo "$*" | sed -n 's/.* create .*--bundle \([^ ]*\).*/\1/p')
        [ -z "$bundle" ] || sed -i 's/"cgroupsPath":"[^:]*/"cgroupsPath":"elsewhere.slice/' "$bundle/config.json"
        exec /usr/sbin/real-runc "$@""#;
    node.sh("mv /usr/sbin/runc /usr/sbin/real-runc");
    node.write("/usr/sbin/runc", runc);
    node.sh("chmod +x /usr/sbin/runc");
    let id = test
        .pod("elsewhere", node.spec(""))
        .until_ready()
        .container_id("main")
        .to_owned();
    assert!(
        node.sh(&format!(
            "find /sys/fs/cgroup -name '*{id}*' 2>/dev/null || true"
        ))
        .contains("elsewhere.slice")
    );
    eventually("its container's figures", || {
        stats(&node, "elsewhere")
            .is_some_and(|pod| pod["containers"][0]["memory"]["workingSetBytes"].as_u64() > Some(0))
    });
}
