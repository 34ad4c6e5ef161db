//! Black-box tests of pods on the kubelet.

use blackbox::*;

#[test]
fn a_pod_runs_and_serves() {
    let test = Test::new();
    let node = Throwaway::ready("maxPods: 7");
    assert_eq!(node.get()["status"]["capacity"]["pods"], "7");
    let pod = test.pod("web", node.spec("containers: [{image: server}]"));
    let job = test.pod("job", "{restartPolicy: Never, containers: [{sh: 'echo hello; nslookup kubernetes.default.svc.cluster.local >/dev/null'}]}");
    assert_eq!(pod.http("/"), "web 172.30.0.1\n");
    assert_eq!(pod.sh("hostname"), "web");
    assert_eq!(pod.get()["status"]["podIPs"].items().len(), 2);
    job.until_phase("Succeeded");
    assert_eq!(job.logs("main"), "hello\n");
}
