//! What users install, on machines that have no kubelet and cannot see the checkout. `make test-dist` runs it.

use std::fs;
use std::path::Path;
use std::process::Command;

use blackbox::*;

fn joins_and_runs_a_pod(file: &Path, place: &str, unpack: &str) {
    let (test, node) = (Test::new(), Throwaway::boot());
    node.sh("rm -f /usr/bin/kubelet /{etc,usr/lib}/systemd/system/kubelet.service; systemctl daemon-reload");
    node.write(place, fs::read(file).expect("the file to install"));
    node.sh(&format!("{unpack}; kubelet-rs install"));
    node.join("");
    test.pod("first", node.spec("")).until_ready();
    assert!(node.get()["status"]["nodeInfo"]["kubeletVersion"].text().contains('+'));
    assert!(node.try_sh("kubelet-rs uninstall").stderr.contains("no other kubelet"));
}

#[test]
fn from_the_deb() {
    let folder = lab::built("../dist");
    let checked = run(Command::new("sha256sum").args(["--check", "SHA256SUMS"]).current_dir(&folder), b"").ok();
    let deb = checked.lines().filter_map(|line| line.strip_suffix(": OK")).find(|name| name.ends_with(".deb")).unwrap();
    let unpack =
        "dpkg --install /root/package.deb; source /usr/share/bash-completion/completions/kubelet-rs; proxy-rs check";
    joins_and_runs_a_pod(&folder.join(deb), "/root/package.deb", unpack);
}

#[test]
fn from_cargo_install() {
    let (root, url) =
        (tempfile::tempdir().unwrap(), format!("file://{}", lab::repository().canonicalize().unwrap().display()));
    let mut cargo = Command::new("cargo");
    run(cargo.args(["install", "--debug", "--locked", "--git", &url, "kubelet-rs", "--root"]).arg(root.path()), b"")
        .ok();
    let place = "/usr/local/bin/kubelet-rs";
    joins_and_runs_a_pod(&root.path().join("bin/kubelet-rs"), place, &format!("chmod +x {place}"));
}
