//! `--offline-autonomy`. `make test-vm` runs the same with a real power cut.

use blackbox::{Throwaway, offline};

/// Leaves what a reboot does: no process, no mount of a volume, no rule, and nothing of ours in `/run`.
const LOSE_ALL_BUT_THE_DISK: &str = "
    systemctl kill --signal KILL kubelet kube-proxy; systemctl stop kubelet kube-proxy
    kill -KILL $(ctr -n k8s.io tasks list | awk 'NR > 1 {print $2}')
    findmnt -rno TARGET | grep ^/var/lib/kubelet/pods/ | xargs -r umount
    nft flush ruleset
    rm -r /run/kubelet-rs-offline
    systemctl start kubelet kube-proxy";

#[test]
fn pods_and_services_come_back_without_the_api_server() {
    let node = Throwaway::boot();
    offline::join(&node);
    offline::check_return(&node, || drop(node.sh(LOSE_ALL_BUT_THE_DISK)));
}
