//! The programs of a release or of the checkout, and how the manual installs them.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use blackbox::{Node, ObjectExt, lab, run};

pub static RELEASES: LazyLock<Vec<Build>> = LazyLock::new(|| {
    let script = lab::repository().join("tests/upgrade/build-releases");
    let directories = run(&mut Command::new(script), b"").ok();
    directories.lines().map(Build::released).collect()
});

pub static CURRENT: LazyLock<Build> = LazyLock::new(|| Build {
    kubelet: Program::read(&lab::build_path("kubelet-rs")),
    proxy: Program::read(&lab::build_path("proxy-rs")),
    proxy_unit: read(&lab::repository().join("systemd/proxy-rs.service")),
    is_release: false,
});

pub struct Build {
    kubelet: Program,
    proxy: Program,
    proxy_unit: Vec<u8>,
    is_release: bool,
}

struct Program {
    content: Vec<u8>,
    checksum: String,
}

impl Program {
    fn read(path: &Path) -> Self {
        let content = read(path);
        let checksum = run(&mut Command::new("cksum"), &content).ok();
        Self { content, checksum }
    }
}

fn read(path: &Path) -> Vec<u8> {
    fs::read(path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

impl Build {
    fn released(directory: &str) -> Self {
        let directory = Path::new(directory);
        Self {
            kubelet: Program::read(&directory.join("kubelet-rs")),
            proxy: Program::read(&directory.join("proxy-rs")),
            proxy_unit: read(&directory.join("proxy-rs.service")),
            is_release: true,
        }
    }

    pub fn assert_differs_from(&self, other: &Self) {
        assert_ne!(self.kubelet.checksum, other.kubelet.checksum);
        assert_ne!(self.proxy.checksum, other.proxy.checksum);
    }

    /// The first installation and an upgrade are the same steps. `kubelet-rs install` brings its own drop-in.
    pub fn install(&self, node: &Node) {
        self.install_kubelet(node);
        node.write("/usr/bin/proxy-rs", &self.proxy.content);
        node.write("/etc/systemd/system/proxy-rs.service", &self.proxy_unit);
        node.sh("chmod +x /usr/bin/proxy-rs; systemctl daemon-reload; systemctl restart proxy-rs");
    }

    pub fn install_kubelet(&self, node: &Node) {
        node.write("/usr/bin/kubelet-rs", &self.kubelet.content);
        node.sh("chmod +x /usr/bin/kubelet-rs; kubelet-rs install");
        self.assert_version(node.get()["status"]["nodeInfo"]["kubeletVersion"].text());
    }

    /// Checks that both units run these very programs, and have not crashed.
    pub fn assert_running(&self, node: &Node) {
        for (unit, program) in [("kubelet", &self.kubelet), ("proxy-rs", &self.proxy)] {
            let running = format!("/proc/$(systemctl show -P MainPID {unit})/exe");
            let checksum = node.sh(&format!("cksum <{running}"));
            assert_eq!(checksum, program.checksum, "the program of {unit}");
            let crashes = node.sh(&format!("systemctl show -P NRestarts {unit}"));
            assert_eq!(crashes, "0", "{}", node.journal(unit));
        }
        self.assert_version(&node.sh("proxy-rs --version"));
        self.assert_version(node.get()["status"]["nodeInfo"]["kubeletVersion"].text());
    }

    /// `build-releases` adds the commit to a release's version, so this shows if cargo has mixed up the two builds.
    fn assert_version(&self, version: &str) {
        let (_, ours) = version.split_once("+rs.").expect("one of our versions");
        let is_current = ours == env!("CARGO_PKG_VERSION");
        assert_ne!(is_current, self.is_release, "the wrong build: {version}");
    }
}
