//! Upgrading and removing the package of a node that has been switched.

use std::fs;
use std::path::Path;
use std::process::Command;

use blackbox::*;

use crate::{deb, package};

struct PackageManager {
    /// The same version again counts as an upgrade.
    upgrade: &'static str,
    remove: &'static str,
}

#[test]
fn with_dpkg() {
    let node = Throwaway::with_kubelet(Daemon::Upstream, "");
    let dpkg = PackageManager {
        upgrade: "dpkg --install /root/package",
        remove: "dpkg --remove kubelet-rs",
    };
    check_life_cycle(&node, &deb(), &dpkg);
}

#[test]
fn with_rpm() {
    let node = Throwaway::with_kubelet(Daemon::Upstream, "");
    let rpm_files = format!("{}/rpm", lab::env_value("CACHE"));
    let mut copy = Command::new("cp");
    copy.args(["-a", "usr", &node.path_on_host("/")]);
    run(copy.current_dir(rpm_files), b"").ok();
    // rpm does not know what Debian has installed.
    let rpm = PackageManager {
        upgrade: "rpm --upgrade --replacepkgs --nodeps /root/package",
        remove: "rpm --erase kubelet-rs",
    };
    let file = package(&format!(".{}.rpm", std::env::consts::ARCH));
    check_life_cycle(&node, &file, &rpm);
}

fn check_life_cycle(node: &Node, file: &Path, manager: &PackageManager) {
    let test = Test::new();
    let pod = test.pod("steady", node.spec(""));
    let before = pod.until_ready();
    let running = || node.sh("readlink /proc/$(systemctl show -P MainPID kubelet)/exe");
    node.write("/root/package", fs::read(file).expect("the package"));
    node.sh(manager.upgrade);
    assert!(running().starts_with("/opt/lab/"), "{}", running());

    // A byte more makes this an older build.
    node.sh("echo >>/usr/bin/kubelet-rs; kubelet-rs install");
    node.sh(manager.upgrade);
    node.sh("cmp /usr/bin/kubelet-rs /proc/$(systemctl show -P MainPID kubelet)/exe");

    node.write(
        "/etc/systemd/system/proxy-rs.service",
        "[Service]\nExecStart=sleep infinity\n",
    );
    node.sh("systemctl daemon-reload; systemctl start proxy-rs");
    let refused = node.try_sh(manager.remove);
    assert!(
        !refused.success && refused.stderr.contains("proxy-rs serves"),
        "{refused:?}"
    );
    node.sh("kubelet-rs pods; systemctl stop proxy-rs");

    node.sh(manager.remove);
    test.pod("later", node.spec("")).until_ready();
    assert!(running().starts_with("/opt/lab/"), "{}", running());
    assert_eq!(node.sh("find /etc /usr -name '*kubelet-rs*'"), "");
    assert_eq!(pod.get().container_id("main"), before.container_id("main"));
}
