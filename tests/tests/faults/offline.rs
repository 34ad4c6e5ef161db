//! `--offline-autonomy`. `make test-vm` runs the same with a real power cut.

use blackbox::{Throwaway, offline};

#[test]
fn pods_and_services_come_back_without_the_api_server() {
    let node = Throwaway::boot();
    offline::join(&node);
    offline::check_return(&node, || {
        offline::lose_all_but_the_disk(&node, "kubelet kube-proxy")
    });
}
