//! What users install, on machines that have no kubelet and cannot see the checkout. `make test-dist` runs it.

mod life_cycle;
mod old_nft;
mod publish;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use blackbox::*;

fn joins_and_runs_a_pod(node: &Throwaway, file: &Path, place: &str, unpack: &str) {
    let test = Test::new();
    node.sh("rm -f /usr/bin/kubelet /{etc,usr/lib}/systemd/system/kubelet.service; systemctl daemon-reload");
    node.write(place, fs::read(file).expect("the file to install"));
    node.sh(&format!("{unpack}; kubelet-rs install"));
    node.join("");
    test.pod("first", node.spec("")).until_ready();
    assert!(
        node.get()["status"]["nodeInfo"]["kubeletVersion"]
            .text()
            .contains('+')
    );
    assert!(
        node.try_sh("kubelet-rs uninstall")
            .stderr
            .contains("no other kubelet")
    );
    node.sh("kubeadm reset --force; kubelet-rs uninstall");
    let left = "find /etc/systemd /usr/local/lib /usr/bin -name kubelet -o -name kubelet.service";
    assert_eq!(node.sh(left), "");
}

/// Both machines boot first, since `cargo install` moves the program that the lab boots with out of the target directory.
#[test]
fn a_node_joins_from_the_deb_and_one_from_cargo_install() {
    let one = Throwaway::boot();
    let other = Throwaway::boot();
    // Cargo may need the network, which a thread loses when it enters the lab.
    from_cargo_install(&other);
    from_the_deb(&one);
}

/// The file of `make dist` whose name has this ending. It checks all checksums first.
fn package(ending: &str) -> PathBuf {
    let directory = lab::build_path("../dist");
    let mut sha256sum = Command::new("sha256sum");
    sha256sum
        .args(["--check", "SHA256SUMS"])
        .current_dir(&directory);
    let checked = run(&mut sha256sum, b"").ok();
    let mut names = checked.lines().filter_map(|line| line.strip_suffix(": OK"));
    directory.join(
        names
            .find(|name| name.ends_with(ending))
            .expect("a package"),
    )
}

fn deb() -> PathBuf {
    package(&format!("_{}.deb", lab::env_value("ARCHITECTURE")))
}

fn from_the_deb(node: &Throwaway) {
    let unpack = "dpkg --install /root/package.deb; source /usr/share/bash-completion/completions/kubelet-rs; proxy-rs check";
    joins_and_runs_a_pod(node, &deb(), "/root/package.deb", unpack);
}

fn from_cargo_install(node: &Throwaway) {
    let root = tempfile::tempdir().expect("a directory");
    let url = format!(
        "file://{}",
        lab::repository().canonicalize().expect("a path").display()
    );
    let install = [
        "install",
        "--debug",
        "--locked",
        "--git",
        &url,
        "kubelet-rs",
        "--root",
    ];
    run(Command::new("cargo").args(install).arg(root.path()), b"").ok();
    let place = "/usr/local/bin/kubelet-rs";
    joins_and_runs_a_pod(
        node,
        &root.path().join("bin/kubelet-rs"),
        place,
        &format!("chmod +x {place}"),
    );
}
