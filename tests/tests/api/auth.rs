//! Authentication and authorization of the kubelet's API.

use blackbox::{Node, Test, Throwaway, api, holds_for, seconds, upstream_kubelet_fails, within};

use crate::support::{CertificateSpec, KubeletClient, get, temp_file_with, token_for};

/// Every route, with the subresources that authorize it. The pod does not exist, so an authorized client gets 404.
const ROUTES: [(&str, &str, &[&str]); 20] = [
    ("GET", "/healthz", &["healthz", "proxy"]),
    ("GET", "/healthz/ping", &["healthz", "proxy"]),
    ("GET", "/pods", &["pods", "proxy"]),
    ("GET", "/runningpods/", &["pods", "proxy"]),
    ("GET", "/configz", &["configz", "proxy"]),
    ("GET", "/stats/summary", &["stats"]),
    ("GET", "/metrics", &["metrics"]),
    ("GET", "/metrics/cadvisor", &["metrics"]),
    ("GET", "/metrics/probes", &["metrics"]),
    ("GET", "/metrics/resource", &["metrics"]),
    ("GET", "/metrics/slis", &["metrics"]),
    ("GET", "/logs/", &["log"]),
    ("GET", "/logs/pods/", &["log"]),
    ("GET", "/containerLogs/a/b/c", &["proxy"]),
    ("POST", "/exec/a/b/c?command=true&output=1", &["proxy"]),
    ("POST", "/exec/a/b/uid/c?command=true&output=1", &["proxy"]),
    ("POST", "/attach/a/b/c?output=1", &["proxy"]),
    ("POST", "/portForward/a/b", &["proxy"]),
    ("POST", "/run/a/b/c?cmd=true", &["proxy"]),
    ("POST", "/checkpoint/a/b/c", &["checkpoint"]),
];

#[test]
fn every_route_refuses_unauthenticated_and_unauthorized_clients() {
    let test = Test::new();
    let node = Node::named("node1");
    let admin = |validity| CertificateSpec {
        user: "admin",
        group: "system:masters",
        validity,
    };
    let nobody = CertificateSpec {
        user: "nobody",
        group: "none",
        validity: -60..3600,
    };
    let files = [
        admin(-60..3600).signed_by_other_ca(),
        admin(-120..-60).signed_by_cluster_ca(),
        nobody.signed_by_cluster_ca(),
    ]
    .map(|pem| temp_file_with(&pem));
    let [foreign, expired, nobody] = files
        .each_ref()
        .map(|file| KubeletClient::anonymous().with(&["--cert", &file.path().to_string_lossy()]));
    let clients = [
        ("no credentials", KubeletClient::anonymous(), 401),
        ("a wrong token", KubeletClient::with_token("wrong"), 401),
        ("another authority's certificate", foreign, 401),
        ("an expired certificate", expired, 401),
        ("a certificate with no rights", nobody, 403),
        (
            "a token with no rights",
            KubeletClient::with_token(&test.kubectl(&["create", "token", "default"]).ok()),
            403,
        ),
    ];
    for (who, client, status) in clients {
        for (method, path, _) in ROUTES {
            assert_eq!(
                client.call(&node, method, path).status,
                status,
                "{method} {path} with {who}"
            );
        }
    }
    upstream_kubelet_fails(
        "it checks route by route, so it answers for paths that it lacks",
        || {
            assert_eq!(
                KubeletClient::anonymous()
                    .call(&node, "GET", "/no/such/route")
                    .status,
                401
            );
        },
    );
}

#[test]
fn each_subresource_authorizes_its_own_routes_and_no_others() {
    let test = Test::new();
    let node = Node::named("node1");
    let readers = [
        "healthz", "pods", "configz", "stats", "metrics", "log", "proxy",
    ]
    .map(|subresource| ("get", "GET", subresource));
    for (verb, its_method, subresource) in readers.into_iter().chain([("create", "POST", "proxy")])
    {
        let client = KubeletClient::with_token(&token_for(&test, verb, subresource));
        for (method, path, subresources) in ROUTES {
            let expected: &[u16] = if method == its_method && subresources.contains(&subresource) {
                &[200, 404]
            } else {
                &[403]
            };
            let reply = client.call(&node, method, path);
            assert!(
                expected.contains(&reply.status),
                "{method} {path} with {verb} on {subresource}: {reply:?}"
            );
        }
    }
}

#[test]
fn opening_a_stream_needs_create_whatever_the_method() {
    let test = Test::new();
    let node = Node::named("node1");
    let [reader, creator] =
        ["get", "create"].map(|verb| KubeletClient::with_token(&token_for(&test, verb, "proxy")));
    upstream_kubelet_fails(
        "it takes the verb from the method, so a WebSocket needs only `get`",
        || {
            for path in [
                "/exec/a/b/c?command=true&output=1",
                "/attach/a/b/c?output=1",
                "/portForward/a/b",
            ] {
                assert_eq!(
                    [&reader, &creator].map(|client| client.call(&node, "GET", path).status),
                    [403, 404],
                    "{path}"
                );
            }
        },
    );
}

#[test]
fn webhook_answers_are_cached_for_their_configured_ttls() {
    let node_with_cache_ttls = |token, authorized, unauthorized| {
        Throwaway::ready(&format!(
            "{{authentication: {{webhook: {{cacheTTL: {token}}}}},
              authorization: {{webhook: {{cacheAuthorizedTTL: {authorized}, cacheUnauthorizedTTL: {unauthorized}}}}}}}"
        ))
    };
    let test = Test::new();
    let short_authorized_ttl = node_with_cache_ttls("1h", "1s", "1h");
    let long_authorized_ttl = node_with_cache_ttls("1s", "1h", "1s");
    let client = KubeletClient::with_token(&token_for(&test, "get", "metrics"));
    let statuses = || {
        [&short_authorized_ttl, &long_authorized_ttl]
            .map(|node| client.call(node, "GET", "/metrics/slis").status)
    };
    // The timeout is below the default TTLs for tokens and for allowed requests, so the defaults would fail this.
    let settles_at = |what, expected| {
        within(seconds(60), what, || statuses() == expected);
        holds_for(seconds(3), what, || statuses() == expected);
    };
    settles_at("both to say yes", [200, 200]);
    let name = format!("{}-get-metrics", test.namespace);
    api::delete("ClusterRoleBinding", "", &name, None);
    settles_at("one to miss the right", [403, 200]);
    token_for(&test, "get", "metrics");
    settles_at("its no to outlast the right's return", [403, 200]);
    test.delete("ServiceAccount", &name);
    settles_at("the other to miss the account", [403, 401]);
}

#[test]
fn the_nodes_logs_are_confined_to_their_directory() {
    let test = Test::new();
    let node = Node::named("node1");
    let name = &test.namespace;
    node.sh(&format!(
        "cd /var/log; mkdir {name}; echo hello >{name}/file; ln -s $PWD/{name}/file {name}/in"
    ));
    node.sh(&format!("ln -s /etc/hostname /var/log/{name}/out"));
    assert!(get(&node, &format!("/logs/{name}/")).contains(r#"<a href="file">file</a>"#));
    assert_eq!(get(&node, &format!("/logs/{name}/in")), "hello\n");
    let leaks =
        |path: &str| KubeletClient::admin().call(&node, "GET", path).body.trim() == node.name;
    assert!(
        !leaks("/logs/../../etc/hostname")
            && !leaks("/logs/%2e%2e/%2e%2e/etc/hostname")
            && !leaks("/logs//etc/hostname")
    );
    upstream_kubelet_fails("it follows links anywhere", || {
        assert!(!leaks(&format!("/logs/{name}/out")))
    });
    node.sh(&format!("rm -r /var/log/{name}"));
}
