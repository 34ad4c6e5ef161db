//! `--offline-autonomy` on both daemons, for a node that loses its power while it is cut off.

use crate::storage::{create_bound_claim, local_volume_spec};
use crate::*;

const STORES: &str = "/var/lib/kubelet/kubelet-rs-offline /var/lib/proxy-rs/offline";
const PROXY_DROP_IN: &str = "/etc/systemd/system/kube-proxy.service.d/offline.conf";

/// Joins the node with our daemons, whatever the lab's are.
pub fn join(node: &Throwaway) {
    node.switch_kubelet(Daemon::Ours);
    node.add_kubelet_flags("--offline-autonomy");
    node.join("");
    node.until_ready();
    let command = "/usr/bin/kube-proxy --config=/etc/kubernetes/kube-proxy.yaml --offline-autonomy";
    node.write(
        PROXY_DROP_IN,
        format!("[Service]\nExecStart=\nExecStart={command}\n"),
    );
    node.sh("systemctl daemon-reload; systemctl add-wants multi-user.target kube-proxy");
    node.switch_proxy(Daemon::Ours, "");
}

/// The hub drops the API server's packets to the node until this is dropped, so the node's reboot changes nothing.
pub struct CutOff<'a>(&'a Node);

impl<'a> CutOff<'a> {
    pub fn begin(node: &'a Node) -> Self {
        change_rule(node, "add").ok();
        Self(node)
    }
}

impl Drop for CutOff<'_> {
    fn drop(&mut self) {
        change_rule(self.0, "del");
    }
}

fn change_rule(node: &Node, verb: &str) -> Output {
    let command = format!(
        "run ip rule {verb} to {} ipproto tcp sport 6443 blackhole",
        node.ip()
    );
    lab::run_script(&command.split(' ').collect::<Vec<_>>())
}

/// Leaves what a reboot does: no process, no mount of a volume, no rule, and nothing of ours in `/run`. Then starts `units`.
pub fn lose_all_but_the_disk(node: &Node, units: &str) {
    node.sh(&format!(
        "systemctl kill --signal KILL {units}; systemctl stop {units}
        kill -KILL $(ctr -n k8s.io tasks list | awk 'NR > 1 && $2 {{print $2}}')
        findmnt -rno TARGET | grep ^/var/lib/kubelet/pods/ | xargs -r umount
        nft flush ruleset
        rm -rf /run/kubelet-rs-offline /sys/fs/bpf/proxy-rs
        systemctl start {units}"
    ));
}

/// `cut_the_power` returns once the node is on its way up again.
pub fn check_return(node: &Node, cut_the_power: impl FnOnce()) {
    let test = Test::new();
    test.apply("{apiVersion: v1, kind: Secret, metadata: {name: keys}, stringData: {key: secret}}");
    test.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: words}, data: {word: hello}}");
    node.sh("mkdir -p /srv/disk /srv/out; echo kept >/srv/disk/file");
    let claim = create_bound_claim(&test, "disk", local_volume_spec(&node.name, "/srv/disk"));
    let service = test.expose("web", 8080);
    let doomed = test.pod("doomed", node.tolerant_spec(""));
    let script = "echo $WORD $(cat /keys/key) $(cat /disk/file) $WEB_SERVICE_HOST $(ls /var/run/secrets/*/*/token | wc -l) >/out/seen";
    let mounts =
        ["keys", "disk", "out"].map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
    let mut claim_volume = claim;
    claim_volume["name"] = "disk".into();
    let reader = test.pod("reader", node.tolerant_spec(json!({
        "automountServiceAccountToken": true,
        "volumes": [{"name": "keys", "secret": {"secretName": "keys"}}, claim_volume, {"name": "out", "hostPath": {"path": "/srv/out"}}],
        "containers": [{"sh": format!("{script}; {IDLE_SCRIPT}"), "imagePullPolicy": "Always", "volumeMounts": mounts,
            "env": [{"name": "WORD", "valueFrom": {"configMapKeyRef": {"name": "words", "key": "word"}}}]}],
    })));
    // Addresses are given in turn, so after a reboot the server cannot get the fourth again.
    let brief = test.pod("brief", node.spec(""));
    for pod in [&doomed, &reader, &brief] {
        pod.ip();
    }
    brief.delete();
    brief.until_gone();
    let server = test.pod(
        "web",
        node.tolerant_spec("{metadata: {labels: {app: web}}, containers: [{image: server}]}"),
    );
    let old_ip = server.ip();
    let uids = [&server, &doomed, &reader].map(|pod| pod.until_ready().uid().to_owned());
    let is_stored = |text: &str| {
        node.try_sh(&format!("grep -rqF -- '{text}' {STORES}"))
            .says_yes()
    };
    eventually("the stores to have it all", || {
        let mut pods = uids
            .iter()
            .map(|uid| format!(r#"{{"pod":{{"uid":"{uid}"}}}}"#));
        let has_image = |file: &str| {
            node.try_sh(&format!("grep -q 'imageID\":\"[a-z]' {file}"))
                .says_yes()
        };
        let files = node
            .try_sh(&format!("grep -rl '^{{\"pod\"' {STORES}"))
            .stdout;
        pods.all(|key| is_stored(&key))
            && files.lines().all(has_image)
            && is_stored(&format!(r#"["{}/web","{old_ip}"]"#, test.namespace))
    });
    assert_eq!(
        node.sh(&format!("stat -c '%U %a' {STORES} | sort -u")),
        "root 700"
    );
    node.sh("rm /srv/out/seen; sync");

    let cut_off = CutOff::begin(node);
    cut_the_power();
    let expected = format!("hello secret kept {} 1", service.ip());
    eventually("the pod to run with all that it had", || {
        node.try_sh("cat /srv/out/seen").stdout.trim() == expected
    });
    let serves = || node.try_sh(&format!("curl -fs -m 5 {service}")).success;
    eventually("the Service to lead to the pod's new address", serves);
    node.sh("systemctl restart kubelet");
    holds_for(
        seconds(14),
        "the Service outlasts the kubelet's restart",
        serves,
    );
    assert_eq!(
        reader.get().restarts("main"),
        0,
        "the API server has heard nothing"
    );

    doomed.delete_with_grace(0);
    drop(cut_off);
    reader.until("its second run", |pod| {
        pod.restarts("main") == 1 && pod.is("Ready")
    });
    server.until("a new address", |pod| {
        pod.is("Ready") && pod["status"]["podIP"] != old_ip.to_string()
    });
    node.until_pods_cleaned_up(&uids[1..2]);
    eventually("the Service, from the API server", serves);
    eventually("the deleted pod to leave the store", || {
        !is_stored(&uids[1])
    });

    node.sh(&format!(
        "sed -i s/--offline-autonomy// /etc/default/kubelet {PROXY_DROP_IN}
         systemctl daemon-reload; systemctl restart kubelet kube-proxy"
    ));
    eventually("the stores to be wiped", || {
        !STORES.split(' ').any(|store| node.exists(store))
    });
}
