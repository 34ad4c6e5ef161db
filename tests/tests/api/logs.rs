//! `kubectl logs`, and the rotation of log files.

use std::io::{BufRead, BufReader, Read};
use std::process::{ChildStdout, Stdio};

use blackbox::{
    Node, ObjectExt, Test, Throwaway, api, eventually, holds_for, seconds, upstream_kubelet_fails,
};

use crate::support::{BackgroundProcess, kubelet_pid};

/// `kubectl logs --follow`, which reads no faster than the test does.
fn follow(test: &Test, pod: &str) -> (BackgroundProcess, BufReader<ChildStdout>) {
    let mut kubectl = BackgroundProcess::start(
        test.kubectl_command()
            .args(["logs", "--follow", pod])
            .stdout(Stdio::piped()),
    );
    let output = BufReader::new(kubectl.0.stdout.take().expect("a pipe"));
    (kubectl, output)
}

#[test]
fn every_option_selects_what_it_should() {
    let test = Test::new();
    let pod = test.pod(
        "a",
        "{restartPolicy: Never, containers: [{sh: 'echo one; sleep 2; echo two; echo three'}]}",
    );
    pod.until_phase("Succeeded");
    let logs = |options: &[&str]| test.kubectl(&[&["logs", "a"], options].concat()).ok();
    assert_eq!(logs(&[]), "one\ntwo\nthree");
    assert_eq!(logs(&["--follow"]), "one\ntwo\nthree");
    assert_eq!(
        [
            logs(&["--tail=0"]),
            logs(&["--tail=2"]),
            logs(&["--tail=9"])
        ],
        ["", "two\nthree", "one\ntwo\nthree"]
    );
    assert_eq!(logs(&["--limit-bytes=6"]), "one\ntw");
    assert_eq!(logs(&["--since=1h", "--tail=1"]), "three");
    let stamped = logs(&["--timestamps", "--tail=2"]);
    let (time, rest) = stamped.split_once(' ').unwrap();
    assert!(
        time.len() == "2006-01-02T15:04:05.000000000Z".len() && rest.starts_with("two\n"),
        "{stamped}"
    );
    assert_eq!(logs(&["--since-time", time]), "two\nthree");
    eventually("the lines to grow old", || logs(&["--since=1s"]).is_empty());
}

#[test]
fn long_and_unfinished_lines_come_back_as_they_were_written() {
    let test = Test::new();
    let script = r#"echo first; head -c 3000000 /dev/zero | tr \\0 x; echo; printf unfinished"#;
    test.pod(
        "a",
        blackbox::json!({"restartPolicy": "Never", "containers": [{"sh": script}]}),
    )
    .until_phase("Succeeded");
    let ending = format!("{}\nunfinished", "x".repeat(3_000_000));
    assert!(test.kubectl(&["logs", "a"]).ok() == format!("first\n{ending}"));
    assert_eq!(
        test.kubectl(&["logs", "a", "--timestamps"])
            .ok()
            .matches("Z ")
            .count(),
        3
    );
    upstream_kubelet_fails("it counts the pieces of a long line as lines", || {
        assert!(test.kubectl(&["logs", "a", "--tail=2"]).ok() == ending);
    });
}

#[test]
fn the_previous_log_is_kept_and_a_missing_log_is_explained() {
    let test = Test::new();
    let pod = test.pod(
        "a",
        "
        volumes: [{name: state, emptyDir: {}}]
        containers:
        - idle: 'if mkdir /state/ran 2>/dev/null; then echo first >&2; exit 1; fi; echo second'
          volumeMounts: [{name: state, mountPath: /state}]
        - {name: steady}
        - {name: stuck, image: no-such-image}",
    );
    pod.until("a second run", |pod| {
        pod.restarts("main") == 1 && pod.is_running("main") && pod.is_running("steady")
    });
    let logs = |options: &[&str]| test.kubectl(&[&["logs", "a", "-c"], options].concat());
    eventually("the second run's line", || logs(&["main"]).ok() == "second");
    assert_eq!(logs(&["main", "--previous"]).ok(), "first");
    let error = logs(&["steady", "--previous"]).stderr;
    assert!(
        error.contains(r#"previous terminated container "steady" in pod "a" not found"#),
        "{error}"
    );
    let error = logs(&["stuck"]).stderr;
    assert!(
        error.contains(r#"container "stuck" in pod "a" is waiting to start"#),
        "{error}"
    );
}

#[test]
fn following_shows_lines_as_they_come_and_ends_with_the_container() {
    let test = Test::new();
    let pod = test.pod(
        "a",
        "{restartPolicy: Never, containers: [{sh: 'mkfifo /go; echo one; cat /go; echo three'}]}",
    );
    pod.until_ready();
    let (_kubectl, output) = follow(&test, "a");
    let mut lines = output.lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "one");
    pod.try_sh("main", "echo two >/go");
    assert_eq!(lines.collect::<Vec<_>>(), ["two", "three"]);
}

#[test]
fn rotation_bounds_the_files_and_a_follower_misses_no_line() {
    let test = Test::new();
    let node = Throwaway::ready(
        "{containerLogMaxSize: 20Ki, containerLogMaxFiles: 4, containerLogMonitorInterval: 3s}",
    );
    let script = "mkfifo /go; echo 0; cat /go; n=1; until [ -e /stop ]; do seq $n $((n+199)); n=$((n+200)); sleep 0.1; done";
    let pod = test.pod(
        "a",
        node.spec(format!("containers: [{{idle: '{script}; echo end'}}]")),
    );
    pod.until_ready();
    let (_kubectl, output) = follow(&test, "a");
    let mut lines = output.lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "0");
    let reader =
        std::thread::spawn(move || lines.take_while(|line| line != "end").collect::<Vec<_>>());
    pod.sh(": >/go");

    let files = || node.sh(&format!("ls /var/log/pods/{}_a_*/main", test.namespace));
    let oldest = blackbox::wait_for("a compressed file", || {
        files()
            .lines()
            .find(|name| name.ends_with(".gz"))
            .map(String::from)
    });
    eventually("the oldest file to go", || !files().contains(&oldest));
    pod.sh("touch /stop");
    eventually("the follower to reach the end", || reader.is_finished());
    // The files change until the last lines have been rotated, if they are enough for that.
    eventually("a log within its limit", || {
        node.try_sh("[ $(stat -c %s /var/log/pods/*/main/0.log) -lt 20480 ]")
            .success
    });
    eventually("four files, two of them compressed", || {
        let files = files();
        (files.lines().count(), files.matches(".gz").count()) == (4, 2)
    });
    node.sh("gzip --test /var/log/pods/*/main/*.gz");

    let lines = reader.join().unwrap();
    let gap = lines
        .iter()
        .zip(1..)
        .find(|(line, number)| **line != number.to_string());
    // Upstream may lose the lines around a rotation, but does not every time.
    if blackbox::lab::kubelet() == blackbox::Daemon::Ours {
        assert_eq!(gap, None);
    }
    assert!(lines.len() > 1000);
}

#[test]
fn a_large_log_and_a_reader_that_stalls_cost_no_memory() {
    let test = Test::new();
    let node = Throwaway::ready("containerLogMaxSize: 1Gi");
    let spec = "{restartPolicy: Never, containers: [{sh: 'head -c 50000000 /dev/zero'}]}";
    test.pod("a", node.spec(spec)).until_phase("Succeeded");
    test.kubectl(&["logs", "a", "--limit-bytes=1000000"]).ok();
    let limit = heap_kibibytes(&node) + 20_000;
    let (_kubectl, mut output) = follow(&test, "a");
    output.read_exact(&mut [0]).unwrap();
    holds_for(seconds(3), "little memory while the reader stalls", || {
        heap_kibibytes(&node) < limit
    });
    assert_eq!(
        std::io::copy(&mut output, &mut std::io::sink()).unwrap(),
        49_999_999
    );
    assert!(heap_kibibytes(&node) < limit);
}

fn heap_kibibytes(node: &Node) -> u64 {
    node.sh(&format!(
        "awk '/RssAnon/ {{print $2}}' /proc/{}/status",
        kubelet_pid(node)
    ))
    .parse()
    .expect("a number")
}

#[test]
fn a_services_log_can_be_queried_from_the_journal_or_its_file() {
    let node = Throwaway::ready("{enableSystemLogQuery: true, featureGates: {NodeLogQuery: true}}");
    node.sh(
        "systemd-run --unit=talker --description=fruit sh -c 'echo apple; echo banana; echo cherry; sleep 600'
        mkdir /var/log/quiet; echo from-file >/var/log/quiet/quiet.log",
    );
    let query = |query: &str| {
        api::get_raw(&format!(
            "/api/v1/nodes/{}/proxy/logs/?query={query}",
            node.name
        ))
    };
    eventually("the service's lines", || query("talker").contains("cherry"));
    let fruit = |filter: &str| {
        let answer = query(&format!("talker&{filter}"));
        ["apple", "banana", "cherry"].map(|word| answer.contains(word))
    };

    assert_eq!(fruit("tailLines=2"), [false, true, true]);
    assert_eq!(fruit("pattern=b.n.na"), [false, true, false]);
    assert_eq!(fruit("sinceTime=2100-01-01T00:00:00Z"), [false; 3]);
    assert_eq!(
        [query("quiet"), query("quiet/quiet.log")],
        ["from-file\n"; 2]
    );
    assert_eq!(query("absent").trim(), "log not found for absent");
}
