//! One device plugin: its registration, its list of devices, and the calls to it.

use std::fs;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use tokio::time::{Instant, sleep};
use tonic::transport::Channel;
use tonic::{Code, Status};

use super::protocol::{DeviceList, Options, Registration, VERSION};
use super::{Devices, FOLDER};
use crate::grpc;

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_PAUSE: Duration = Duration::from_millis(200);
/// The API sets no limit on `Allocate`, in which a plugin may reset or program a device.
const ALLOCATION_TIMEOUT: Duration = Duration::from_secs(600);
/// How long the devices of a plugin that has gone stay in the node's capacity, as unhealthy.
const ABSENCE: Duration = Duration::from_secs(300);

pub(super) struct Plugin {
    resource: String,
    channel: Channel,
    /// As of its registration, so that a container can restart while the plugin is away.
    pub(super) options: Options,
}

impl Plugin {
    pub(super) async fn call<Answer: Message + Default + 'static>(
        &self,
        method: &str,
        request: impl Message + 'static,
    ) -> Result<Answer, String> {
        let limit = if method == "Allocate" {
            ALLOCATION_TIMEOUT
        } else {
            CALL_TIMEOUT
        };
        let answer = grpc::unary(&self.channel, path(method), request, limit).await;
        answer.map_err(|status| {
            format!(
                "{method} of the plugin for {} failed: {}",
                self.resource,
                status.message()
            )
        })
    }

    async fn connect(resource: &str, socket: PathBuf) -> Result<Self, String> {
        let channel = grpc::unix_channel(socket);
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        loop {
            match grpc::unary(&channel, path("GetDevicePluginOptions"), (), CALL_TIMEOUT).await {
                Ok(options) => {
                    return Ok(Self {
                        resource: resource.to_owned(),
                        channel,
                        options,
                    });
                }
                // A plugin may register a moment before it listens.
                Err(status) if status.code() == Code::Unavailable && Instant::now() < deadline => {
                    sleep(CONNECT_PAUSE).await
                }
                Err(status) => {
                    return Err(format!(
                        "failed to get device plugin options: {}",
                        crate::runtime::Error::from(status)
                    ));
                }
            }
        }
    }
}

impl Devices {
    /// A new `kubelet.sock`, or the loss of their own socket, is what makes plugins register again.
    pub(super) fn accept_registrations(&self) -> io::Result<()> {
        for entry in fs::read_dir(FOLDER).into_iter().flatten().flatten() {
            if entry.file_type()?.is_socket() {
                fs::remove_file(entry.path())?;
            }
        }
        let devices = self.clone();
        grpc::serve(
            &self.tasks,
            "device-registration",
            &Path::new(FOLDER).join("kubelet.sock"),
            move |call| {
                let devices = devices.clone();
                let register = move |Registration {
                                         version,
                                         endpoint,
                                         resource,
                                     }| {
                    let devices = devices.clone();
                    async move {
                        let socket = Path::new(FOLDER).join(endpoint);
                        devices
                            .register(&resource, &[version], socket)
                            .await
                            .map_err(Status::unknown)
                    }
                };
                async {
                    if call.method() == "/v1beta1.Registration/Register" {
                        call.answer_later(register).await
                    } else {
                        call.unknown()
                    }
                }
            },
        )
    }

    /// The plugin replaces any earlier one for its resource.
    pub(crate) async fn register(
        &self,
        resource: &str,
        versions: &[String],
        socket: PathBuf,
    ) -> Result<(), String> {
        if !versions.iter().any(|version| version == VERSION) {
            return Err(format!(
                "the plugin for {resource} speaks {versions:?}, but {VERSION} is needed"
            ));
        } else if !is_extended_resource(resource) {
            return Err(format!(
                "{resource:?} is not the name of an extended resource, such as example.com/widget"
            ));
        }
        let plugin = Arc::new(Plugin::connect(resource, socket).await?);
        tracing::info!(resource, "a device plugin has registered");
        self.plugins
            .send_modify(|plugins| drop(plugins.insert(resource.to_owned(), plugin.clone())));
        let (devices, mut plugins) = (self.clone(), self.plugins.subscribe());
        self.tasks.spawn_finite("device-plugin", async move {
            let replaced = plugins.wait_for(|all| {
                all.get(&plugin.resource)
                    .is_none_or(|one| !Arc::ptr_eq(one, &plugin))
            });
            tokio::select! {
                biased;
                _ = async { replaced.await.is_ok() } => {}
                () = devices.follow(&plugin) => {}
            }
        });
        Ok(())
    }

    async fn follow(&self, plugin: &Plugin) {
        let resource = &plugin.resource;
        let error = self
            .follow_lists(plugin)
            .await
            .err()
            .unwrap_or_else(|| Status::ok("it ended its list of devices"));
        tracing::warn!(
            resource,
            cause = error.message(),
            "a device plugin has gone"
        );
        self.ledger.send_modify(|ledger| {
            let devices = ledger.devices.entry(resource.clone()).or_default();
            devices.iter_mut().for_each(|device| device.health.clear());
        });
        sleep(ABSENCE).await;
        self.ledger.send_modify(|ledger| {
            ledger
                .devices
                .get_mut(resource)
                .into_iter()
                .for_each(Vec::clear)
        });
        self.forget(resource).await;
    }

    /// Forgets a resource once the Node has shown it as 0 and no pod holds it, since its name may be put to other use.
    pub(super) async fn forget(&self, resource: &str) {
        sleep(ABSENCE).await;
        let mut changes = self.subscribe();
        while !self
            .ledger
            .send_if_modified(|ledger| ledger.forget(resource))
        {
            changes.changed().await.ok();
        }
        if let Err(problem) = self.save().await {
            tracing::warn!("{problem}");
        }
    }

    async fn follow_lists(&self, plugin: &Plugin) -> Result<(), Status> {
        let mut lists = grpc::subscribe(&plugin.channel, path("ListAndWatch")).await?;
        while let Some(DeviceList { mut devices }) = lists.message().await? {
            devices.sort_by(|one, other| one.id.cmp(&other.id));
            devices.dedup_by(|one, other| one.id == other.id);
            let is_new = self.ledger.send_if_modified(|ledger| {
                ledger
                    .devices
                    .insert(plugin.resource.clone(), devices.clone())
                    .is_none_or(|old| old != devices)
            });
            if is_new && let Err(problem) = self.save().await {
                tracing::warn!("{problem}");
            }
        }
        Ok(())
    }
}

fn path(method: &str) -> String {
    format!("/{VERSION}.DevicePlugin/{method}")
}

/// One name that the API server refuses would keep the node's whole status from being posted.
fn is_extended_resource(resource: &str) -> bool {
    let is_word = |word: &str, marks: &str| {
        let is_edge = |c: char| c.is_ascii_alphanumeric();
        word.starts_with(is_edge)
            && word.ends_with(is_edge)
            && word.chars().all(|c| is_edge(c) || marks.contains(c))
    };
    resource.split_once('/').is_some_and(|(domain, name)| {
        let is_domain = domain.len() <= 244
            && domain == domain.to_lowercase()
            && domain.split('.').all(|label| is_word(label, "-"));
        is_domain && !domain.ends_with("kubernetes.io") && name.len() <= 63 && is_word(name, "-_.")
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_extended_resources_can_be_registered() {
        assert!(
            ["nvidia.com/gpu", "a-b.example/Mig_1.5"]
                .into_iter()
                .all(super::is_extended_resource)
        );
        assert!(
            !["cpu", "kubernetes.io/x", "a/b/c", "A.com/x", "a..b/x", "a/"]
                .into_iter()
                .any(super::is_extended_resource)
        );
    }
}
