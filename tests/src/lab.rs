//! The running lab: its script, its network and its registries.

use std::cell::Cell;
use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Once};

use nix::sched::{CloneFlags, setns};
use serde_json::Value;

use crate::{Output, SERVER, run};

/// The address of the control plane, and of the tests themselves, as nodes and pods see it.
pub const HUB_IP: &str = "172.30.0.1";
pub const HUB_IP6: &str = "fd00:30::1";
/// Nodes ask this registry for the images of every other.
pub const OPEN_REGISTRY: &str = "172.30.0.1:5000";
/// Push to it, and pull from it, by names that start with it.
pub const PRIVATE_REGISTRY: &str = "172.30.0.1:5001";
pub const PRIVATE_USER: &str = "lab";
pub const PRIVATE_PASSWORD: &str = "secret";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Daemon {
    Ours,
    Upstream,
}

impl Daemon {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ours => "ours",
            Self::Upstream => "upstream",
        }
    }

    pub fn other(self) -> Self {
        match self {
            Self::Ours => Self::Upstream,
            Self::Upstream => Self::Ours,
        }
    }

    fn chosen(role: &str) -> Self {
        if state(role).trim() == "ours" {
            Self::Ours
        } else {
            Self::Upstream
        }
    }
}

/// Which kubelet the shared nodes run.
pub fn kubelet() -> Daemon {
    Daemon::chosen("kubelet")
}

/// Which proxy the shared nodes run.
pub fn proxy() -> Daemon {
    Daemon::chosen("proxy")
}

pub fn dual_stack() -> bool {
    Path::new("/proc/sys/net/ipv6").exists()
}

pub fn repository() -> &'static Path {
    // Not `env!`: checkouts that share a target folder would get each other's path.
    static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
        Path::new(&std::env::var_os("CARGO_MANIFEST_DIR").expect("to be run by cargo")).join("..")
    });
    &ROOT
}

/// Runs `tests/lab/lab`.
pub fn script(arguments: &[&str]) -> Output {
    run(command().args(arguments), b"")
}

/// `tests/lab/lab`, for a caller that sets variables or input.
pub fn command() -> Command {
    Command::new(repository().join("tests/lab/lab"))
}

/// A line of `lab env`, such as `BUILT`, `TOOLS`, `STATE` or `KUBECONFIG`.
pub fn setting(name: &str) -> &'static str {
    static SETTINGS: LazyLock<HashMap<String, String>> = LazyLock::new(|| {
        let lines = script(&["env"]).ok();
        lines
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    });
    &SETTINGS[name]
}

/// A program that cargo has built. Our daemons are those of `LAB_PROFILE`, and the others of the debug build.
pub fn built(name: &str) -> PathBuf {
    let folder = match name {
        "kubelet-rs" | "proxy-rs" => setting("OUR_DAEMONS"),
        _ => setting("BUILT"),
    };
    Path::new(folder).join(name)
}

pub(crate) fn state(file: &str) -> String {
    let path = Path::new(setting("STATE")).join(file);
    fs::read_to_string(&path)
        .unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

/// Moves this thread into the lab's network, and with it the threads and programs that it starts later.
/// Only a thread's first call acts, so that one that has gone on to a node's network stays there.
pub fn enter() {
    thread_local!(static ENTERED: Cell<bool> = const { Cell::new(false) });
    if ENTERED.replace(true) {
        return;
    }
    let hub = File::open(Path::new("/run/netns").join(setting("HUB")))
        .expect("no lab is running: use `make test`, or `tests/lab/lab up`");
    setns(hub, CloneFlags::CLONE_NEWNET).expect("entering the lab needs root");
}

/// Makes an image of a folder. `config` has OCI's keys, such as `Cmd` and `User`.
pub fn push(folder: &Path, config: &Value, image: &str) {
    script(&[
        "push",
        &folder.to_string_lossy(),
        &config.to_string(),
        image,
    ])
    .ok();
}

/// Makes an image of busybox. Images that differ in `config` are different images to a node.
pub fn push_busybox(config: &Value, image: &str) {
    push(
        &Path::new(setting("BASE_IMAGES")).join("busybox"),
        config,
        image,
    );
}

/// Makes an image of busybox and a program, which is its entry point.
pub fn push_program(program: &Path, image: &str) {
    script(&["push-program", &program.to_string_lossy(), image]).ok();
}

/// Pushes [`SERVER`]. A pod or manifest that names it does so by itself.
pub fn push_server() {
    static PUSHED: Once = Once::new();
    PUSHED.call_once(|| push_program(&built("testserver"), &format!("library/{SERVER}")));
}

/// Pushes `plugin:1` and `postgres:1`.
pub fn push_storage() {
    static PUSHED: Once = Once::new();
    PUSHED.call_once(|| {
        script(&["push-storage"]).ok();
    });
}
