//! The kubelet's connections to the API server.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use blackbox::storage::with_volume;
use blackbox::*;

use crate::load_balancer::{LoadBalancer, set_api_server_url};

fn put_config_map(test: &Test, name: &str, value: &str) {
    let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {name: value}});
    api::apply(&test.namespace, &object);
}

#[test]
fn connections_that_go_silent_behind_a_load_balancer_are_given_up() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    let balancer = LoadBalancer::in_front_of(&node);
    test.pod("before", node.spec("")).until_ready();
    let silent = balancer.open();
    let silenced_at = jiff::Timestamp::now();
    assert_eq!(silent.len(), 1);
    silent.iter().for_each(|connection| connection.silence());
    let pod = test.pod("after", node.spec(""));
    within(seconds(45), "the kubelet to close them", || {
        silent.iter().all(|connection| !connection.is_open())
    });
    let taken_up_at = pod.until_ready()["status"]["startTime"].time();
    assert!(
        taken_up_at < silenced_at + seconds(45),
        "silent from {silenced_at} until {taken_up_at}"
    );
}

/// The API server allows 100 streams on a connection, so these watches need six besides that of requests.
#[test]
fn five_hundred_watches_share_few_connections_and_resume_without_a_list() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    let names: Vec<_> = (0..500).map(|number| format!("map-{number}")).collect();
    for name in &names {
        let noise: String = std::iter::repeat_with(fastrand::alphanumeric)
            .take(4000)
            .collect();
        put_config_map(&test, name, &noise);
    }
    let balancer = LoadBalancer::in_front_of(&node);
    let sources: Vec<_> = names
        .iter()
        .map(|name| json!({"configMap": {"name": name}}))
        .collect();
    let pod = test.pod(
        "many",
        node.spec(with_volume(json!({"projected": {"sources": sources}}), "")),
    );
    pod.until_ready();
    let until_all_watches_work = |round: &str| {
        let some = || names.iter().step_by(50);
        some().for_each(|name| put_config_map(&test, name, round));
        let files: Vec<_> = some().map(|name| format!("/v/{name}")).collect();
        eventually("the edits", || {
            pod.sh(&format!("cat {}", files.join(" "))) == round.repeat(10)
        });
    };
    until_all_watches_work("first");
    let connections = balancer.open();
    let before = balancer.bytes_received();
    assert_eq!(connections.len(), 7);

    connections.iter().for_each(|connection| connection.close());
    until_all_watches_work("second");
    eventually("as few connections", || balancer.open().len() <= 7);
    let bytes = balancer.bytes_received() - before;
    println!("{bytes} bytes to reconnect, of {before} to start");
    assert!(bytes < 500_000);
}

#[test]
fn an_api_server_with_only_http_1_works() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    let mut command = test.kubectl_command();
    command.args([
        "proxy",
        "--port=0",
        "--accept-hosts=.*",
        "--address",
        lab::HUB_IP,
    ]);
    let mut server = BackgroundProcess::start(command.stdout(Stdio::piped()));
    let mut greeting = String::new();
    BufReader::new(server.0.stdout.as_mut().unwrap())
        .read_line(&mut greeting)
        .unwrap();
    let address = greeting.split_whitespace().last().unwrap();
    set_api_server_url(&node, &format!("http://{address}"));

    put_config_map(&test, "settings", "old");
    let pod = test.pod(
        "plain",
        node.spec(with_volume("configMap: {name: settings}", "")),
    );
    pod.until_ready();
    put_config_map(&test, "settings", "new");
    eventually("the edit", || pod.sh("cat /v/settings") == "new");
}

#[test]
fn both_daemons_raise_their_limit_on_open_files_as_far_as_they_may() {
    let node = Throwaway::boot();
    for unit in ["kubelet", "kube-proxy"] {
        node.write(
            &format!("/run/systemd/system/{unit}.service.d/limit.conf"),
            "[Service]\nLimitNOFILE=1024:4096\nCapabilityBoundingSet=~CAP_SYS_RESOURCE\n",
        );
    }
    node.switch_kubelet(Daemon::Ours);
    node.join("");
    node.switch_proxy(Daemon::Ours, "nftables");
    for unit in ["kubelet", "kube-proxy"] {
        let limits = node.sh(&format!(
            "prlimit --pid $(systemctl show -P MainPID {unit}) --nofile --raw --noheadings --output SOFT,HARD"
        ));
        assert_eq!(limits, "4096 4096", "{unit}");
    }
}
