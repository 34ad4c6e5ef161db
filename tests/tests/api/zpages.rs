//! `/flagz` and `/statusz`, on both daemons.

use blackbox::{ObjectExt, Test, Throwaway, eventually, lab, upstream_kubelet_fails, yaml};

use crate::support::{KubeletClient, check_since, get, token_for};

fn accept(kind: &str) -> String {
    format!("Accept: application/json;g=config.k8s.io;v=v1beta1;as={kind}")
}

#[test]
fn both_daemons_show_their_flags_and_status() {
    let test = Test::new();
    let node = Throwaway::boot();
    node.add_kubelet_flags("--max-pods=77 --manifest-url-header=Authorization:hunter2");
    let gates = "featureGates: {ComponentFlagz: true, ComponentStatusz: true}";
    node.join(gates);

    let flagz = get(&node, "/flagz");
    let mut lines = flagz.lines();
    assert!(
        lines.any(|line| line.starts_with("max-pods") && line.ends_with("77")),
        "{flagz}"
    );
    upstream_kubelet_fails("it shows the headers", || {
        assert!(!flagz.contains("hunter2"))
    });

    let readers = ["configz", "statusz", "proxy"]
        .map(|subresource| KubeletClient::with_token(&token_for(&test, "get", subresource)));
    let status = |client: &KubeletClient| {
        ["/flagz", "/statusz"].map(|path| client.call(&node, "GET", path).status)
    };
    assert_eq!(
        readers.each_ref().map(status),
        [[200, 403], [403, 200], [403, 403]]
    );
    let [flagz_reader, statusz_reader, _] = &readers;
    let statusz = statusz_reader.call(&node, "GET", "/statusz").body;
    assert!(
        statusz.contains("kubelet statusz") && statusz.contains("Binary version"),
        "{statusz}"
    );

    check_since("1.36", || {
        let call = |client: &KubeletClient, path, kind| {
            client.with(&["-H", &accept(kind)]).call(&node, "GET", path)
        };
        assert_eq!(call(flagz_reader, "/flagz", "Statusz").status, 406);
        let flagz = yaml(&call(flagz_reader, "/flagz", "Flagz").body);
        assert_eq!(flagz["apiVersion"], "config.k8s.io/v1beta1");
        assert_eq!(flagz["flags"]["max-pods"], "77");
        let statusz = yaml(&call(statusz_reader, "/statusz", "Statusz").body);
        assert_eq!(statusz["metadata"]["name"], "kubelet");
        assert_eq!(statusz["emulationVersion"], lab::env_value("MINOR_VERSION"));
        assert!(
            statusz["paths"].items().contains(&"/healthz".into()),
            "{statusz}"
        );
    });

    node.switch_proxy(lab::proxy(), "iptables");
    let proxy = |path: &str| {
        node.try_sh(&format!("curl -fs 127.0.0.1:10249{path}"))
            .stdout
    };
    node.sh(&format!(
        "echo '{gates}' >>/etc/kubernetes/kube-proxy.yaml; systemctl restart kube-proxy"
    ));
    eventually("the proxy's status", || {
        proxy("/statusz").contains("kube-proxy statusz")
    });
    assert!(proxy("/flagz").contains("/etc/kubernetes/kube-proxy.yaml"));
}
