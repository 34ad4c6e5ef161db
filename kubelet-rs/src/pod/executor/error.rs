//! The errors of the executor's actions. Their texts appear in events and in the pod's status.

use std::io;
use std::path::PathBuf;

use crate::probes::http;
use crate::resources::cgroups;
use crate::runtime::translate::{self, environment};
use crate::sources::inputs::RuntimeClassError;
use crate::sources::objects::ObjectReadError;
use crate::sources::services::ServicesNotListed;
use crate::{allocation, devices, dra, runtime, volumes};

#[derive(Debug, thiserror::Error)]
pub(super) enum CreateSandboxError {
    #[error("cannot allocate devices: {0}")]
    AllocateDevices(devices::Error),
    #[error(transparent)]
    Checkpoint(#[from] allocation::WriteError),
    #[error(transparent)]
    RuntimeClass(#[from] RuntimeClassError),
    #[error("spec.hostUsers is false, but the container runtime does not support user namespaces")]
    UserNamespacesUnsupported,
    #[error("cannot create {}: {cause}", path.display())]
    CreateDirectory { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Cgroup(#[from] cgroups::Error),
    #[error(transparent)]
    Config(#[from] SandboxConfigError),
    #[error(transparent)]
    Runtime(#[from] runtime::Error),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum SandboxConfigError {
    #[error("cannot read {}: {cause}", path.display())]
    ReadResolvConf { path: PathBuf, cause: io::Error },
    #[error("cannot give the pod a user namespace: {0}")]
    AllocateUserNamespace(io::Error),
    #[error(transparent)]
    Hostname(#[from] translate::FqdnTooLongError),
}

/// The causes of the waiting reason with this name.
#[derive(Debug, thiserror::Error)]
pub(super) enum CreateContainerConfigError {
    /// Holds admission's message, which names the field.
    #[error("{0}")]
    UnsupportedField(String),
    #[error(transparent)]
    Sandbox(#[from] SandboxConfigError),
    #[error(transparent)]
    Devices(#[from] devices::Error),
    #[error(transparent)]
    Checkpoint(#[from] allocation::WriteError),
    #[error(transparent)]
    Claims(#[from] dra::Error),
    #[error(transparent)]
    ConfigMapOrSecret(#[from] ObjectReadError),
    #[error(transparent)]
    Services(#[from] ServicesNotListed),
    #[error(transparent)]
    Environment(#[from] environment::Error),
    #[error("couldn't parse env file: {0}")]
    ReadEnvFile(volumes::Error),
    #[error("the container's env files are larger than {max_mib} MiB together")]
    EnvFilesTooLarge { max_mib: usize },
    #[error(transparent)]
    Mounts(#[from] volumes::Error),
    #[error(
        "cannot mount volume {volume:?}: {feature} needs containerd {}.{} or later, and this node has {version}",
        needed.0,
        needed.1
    )]
    ContainerdTooOld {
        volume: String,
        feature: &'static str,
        needed: (u32, u32),
        version: String,
    },
    #[error("cannot prepare the files in {}: {cause}", pod_dir.display())]
    PrepareFiles { pod_dir: PathBuf, cause: io::Error },
    #[error("unable to find target container {name}")]
    TargetNotFound { name: String },
    #[error(transparent)]
    Translate(#[from] translate::ContainerConfigError),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum HookError {
    #[error("a hook must be exec, httpGet or sleep")]
    UnsupportedHandler,
    #[error(transparent)]
    Exec(#[from] runtime::Error),
    #[error("its command exited with {0}")]
    ExitCode(i32),
    #[error(transparent)]
    InvalidHttpGet(#[from] http::InvalidAction),
    #[error("Get \"{url}\": {cause}")]
    HttpGet { url: String, cause: http::Error },
}

#[derive(Debug, thiserror::Error)]
pub(super) enum ResizeError {
    #[error("attempting to set pod memory limit ({limit}) below current usage ({usage})")]
    PodLimitBelowUsage { limit: i64, usage: u64 },
    #[error("failed to notify runtime for UpdatePodSandboxResources; resize rejected: {0}")]
    RejectedByRuntime(runtime::Error),
    #[error(transparent)]
    Cgroup(#[from] cgroups::Error),
    #[error(
        "attempting to set container {name:?} memory limit ({limit}) below current usage ({usage})"
    )]
    LimitBelowUsage {
        name: String,
        limit: i64,
        usage: u64,
    },
    #[error(transparent)]
    Runtime(#[from] runtime::Error),
}

/// The log line names what could not be removed.
#[derive(Debug, thiserror::Error)]
pub(super) enum RemoveError {
    #[error(transparent)]
    Runtime(#[from] runtime::Error),
    #[error(transparent)]
    Cgroup(#[from] cgroups::Error),
    #[error(transparent)]
    PodDirectory(#[from] volumes::Error),
    #[error(transparent)]
    File(#[from] io::Error),
}
