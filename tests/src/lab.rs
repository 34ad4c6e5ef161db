//! The running lab: its script, its network and its registries.

use std::cell::Cell;
use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Once};

use nix::sched::{CloneFlags, setns};
use serde_json::Value;

use crate::{Output, TEST_SERVER_IMAGE, run};

/// The address of the control plane, and of the tests themselves, as nodes and pods see it.
pub const HUB_IP: &str = "172.30.0.1";
pub const HUB_IP6: &str = "fd00:30::1";
/// Needs no credentials. Nodes use it as the mirror of every other registry.
pub const PUBLIC_REGISTRY: &str = "172.30.0.1:5000";
/// Needs credentials. It serves only images whose names start with its address.
pub const PRIVATE_REGISTRY: &str = "172.30.0.1:5001";
pub const PRIVATE_USER: &str = "lab";
pub const PRIVATE_PASSWORD: &str = "secret";

/// Which implementation of the kubelet or the proxy runs.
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

    fn selected_for(role: &str) -> Self {
        if read_state_file(role).trim() == "ours" {
            Self::Ours
        } else {
            Self::Upstream
        }
    }
}

/// Which kubelet the shared nodes run.
pub fn kubelet() -> Daemon {
    Daemon::selected_for("kubelet")
}

/// Which proxy the shared nodes run.
pub fn proxy() -> Daemon {
    Daemon::selected_for("proxy")
}

pub fn dual_stack() -> bool {
    Path::new("/proc/sys/net/ipv6").exists()
}

pub fn repository() -> &'static Path {
    // Read at run time. With `env!`, checkouts that share a target directory would get each other's path.
    static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
        Path::new(&std::env::var_os("CARGO_MANIFEST_DIR").expect("to be run by cargo")).join("..")
    });
    &ROOT
}

/// Runs `tests/lab/lab`.
pub fn run_script(arguments: &[&str]) -> Output {
    run(command().args(arguments), b"")
}

/// `tests/lab/lab`, for a caller that sets variables or input.
pub fn command() -> Command {
    Command::new(repository().join("tests/lab/lab"))
}

/// A variable that `lab env` prints, such as `BUILT`, `TOOLS`, `STATE` or `KUBECONFIG`.
pub fn env_value(name: &str) -> &'static str {
    static VARIABLES: LazyLock<HashMap<String, String>> = LazyLock::new(|| {
        let lines = run_script(&["env"]).ok();
        lines
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    });
    &VARIABLES[name]
}

/// The path of a program that cargo has built. Our daemons come from the build of `LAB_PROFILE`, and other programs
/// from the debug build.
pub fn build_path(name: &str) -> PathBuf {
    let directory = match name {
        "kubelet-rs" | "proxy-rs" => env_value("OUR_DAEMONS"),
        _ => env_value("BUILT"),
    };
    Path::new(directory).join(name)
}

pub(crate) fn read_state_file(file: &str) -> String {
    let path = Path::new(env_value("STATE")).join(file);
    fs::read_to_string(&path)
        .unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

/// Moves this thread into the hub's network namespace, which threads and programs that it starts later inherit. Later
/// calls on a thread do nothing, so that a thread that has since entered a node's namespace stays there.
pub fn enter_network() {
    thread_local!(static ENTERED: Cell<bool> = const { Cell::new(false) });
    if ENTERED.replace(true) {
        return;
    }
    let hub = File::open(Path::new("/run/netns").join(env_value("HUB")))
        .expect("no lab is running: use `make test`, or `tests/lab/lab up`");
    setns(hub, CloneFlags::CLONE_NEWNET).expect("entering the lab needs root");
}

/// Makes an image of a directory. `config` has OCI's keys, such as `Cmd` and `User`.
pub fn push_image(directory: &Path, config: &Value, image: &str) {
    run_script(&[
        "push",
        &directory.to_string_lossy(),
        &config.to_string(),
        image,
    ])
    .ok();
}

/// Pushes a busybox image with this `config`. A different `config` gives a different image ID.
pub fn push_busybox(config: &Value, image: &str) {
    push_image(
        &Path::new(env_value("BASE_IMAGES")).join("busybox"),
        config,
        image,
    );
}

/// Makes an image of busybox and a program, which is its entry point.
pub fn push_program(program: &Path, image: &str) {
    run_script(&["push-program", &program.to_string_lossy(), image]).ok();
}

/// Pushes [`TEST_SERVER_IMAGE`]. `api::apply` calls this for any object that names the image.
pub fn push_test_server() {
    static PUSHED: Once = Once::new();
    PUSHED.call_once(|| {
        push_program(
            &build_path("testserver"),
            &format!("library/{TEST_SERVER_IMAGE}"),
        )
    });
}

/// The archive that `make image` writes, for this machine's architecture and this lab's build of the proxy.
pub fn proxy_image() -> &'static [u8] {
    static ARCHIVE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let archive = tempfile::NamedTempFile::new().expect("a temporary file");
        let binary = build_path("proxy-rs");
        let mut command = Command::new(repository().join("proxy-rs/image/archive"));
        command.arg(archive.path()).arg(format!(
            "{}={}",
            env_value("ARCHITECTURE"),
            binary.display()
        ));
        run(&mut command, b"").ok();
        fs::read(archive).expect("the archive")
    });
    &ARCHIVE
}

/// Pushes `plugin:1` and `postgres:1`.
pub fn push_storage_images() {
    static PUSHED: Once = Once::new();
    PUSHED.call_once(|| {
        run_script(&["push-storage"]).ok();
    });
}
