//! Starts one instance of a container: pulls its image, builds its configuration, creates and starts it, and runs its
//! `postStart` hook.

use std::collections::BTreeMap;
use std::sync::Arc;

use component::features::Release;
use futures::FutureExt;
use k8s_openapi::api::core::v1::Container;
use tokio_util::sync::CancellationToken;

use super::Executor;
use super::error::CreateContainerConfigError;
use super::hook::Hook;
use super::image::{PullSandbox, WantedImage};
use super::image_volumes::record_image_mounts;
use crate::admission;
use crate::ids::ContainerId;
use crate::pod::counters;
use crate::pod::state::StartFailure;
use crate::runtime::translate::{self, RunContainerOptions};
use crate::runtime::{SandboxStatus, cri};
use crate::slow_warning::warn_while_slow;
use crate::sources::inputs::InputChanges;
use crate::spec::PodExt;
use crate::spec::api_values::{EventReason, WaitingReason};
use crate::traces::Span;
use crate::volumes::{ContainerMounts, PodVolumes};

pub(in crate::pod) struct StartRequest {
    pub(in crate::pod) container: Arc<Container>,
    pub(in crate::pod) sandbox: SandboxStatus,
    pub(in crate::pod) restart_count: u32,
    pub(in crate::pod) backoff_seconds: i64,
    pub(in crate::pod) all_restarted_at: Option<jiff::Timestamp>,
    pub(in crate::pod) target: Option<EphemeralTarget>,
    pub(in crate::pod) volumes: PodVolumes,
}

/// The container that an ephemeral container names in `targetContainerName`.
pub(in crate::pod) struct EphemeralTarget {
    pub(in crate::pod) name: String,
    /// `None` if it has never run.
    pub(in crate::pod) container_id: Option<ContainerId>,
}

pub(in crate::pod) enum StartOutcome {
    StartedOrCancelled,
    Failed {
        failure: StartFailure,
        /// When any of these futures resolves, the start is worth retrying at once.
        retry_on: InputChanges,
    },
    /// The container runs, but has to be killed.
    PostStartHookFailed {
        container_id: ContainerId,
    },
}

impl From<CreateContainerConfigError> for StartFailure {
    fn from(error: CreateContainerConfigError) -> Self {
        Self::new(WaitingReason::CreateContainerConfigError, error.to_string())
    }
}

impl Executor {
    /// `cancel` interrupts everything but `CreateContainer` and `StartContainer`, whose outcome has to be known.
    pub(in crate::pod) async fn start_container(
        &self,
        start: StartRequest,
        cancel: CancellationToken,
    ) -> StartOutcome {
        let container = &start.container;
        counters::count_start(&self.pod, &container.name);
        let mut retry_on = InputChanges::new();
        let preparation = Box::pin(self.create_request(&start, &mut retry_on));
        let started = match cancel.run_until_cancelled(preparation).await {
            None => return StartOutcome::StartedOrCancelled,
            Some(Err(failure)) => Err(failure),
            Some(Ok(request)) => {
                let calls = self.create_and_start(&container.name, request);
                self.context.runtime.track_creation(calls).await
            }
        };
        let container_id = match started {
            Ok(container_id) => container_id,
            Err(failure) => {
                self.record_failed_start(&container.name, &failure);
                return StartOutcome::Failed { failure, retry_on };
            }
        };
        let hook = self.run_hook(Hook::PostStart, container, &container_id);
        match cancel.run_until_cancelled(hook).await {
            Some(false) => StartOutcome::PostStartHookFailed { container_id },
            Some(true) | None => StartOutcome::StartedOrCancelled,
        }
    }

    /// An image error has had an event with its details already, so this one gives only the reason.
    fn record_failed_start(&self, name: &str, failure: &StartFailure) {
        Span::current().fail(&failure.message);
        counters::count_failed_start(&self.pod, name, failure.reason);
        let detail = if failure.reason.is_image_error() {
            failure.reason.as_str()
        } else {
            &failure.message
        };
        self.container_warning(name, EventReason::Failed, format!("Error: {detail}"));
    }

    async fn create_request(
        &self,
        start: &StartRequest,
        retry_on: &mut InputChanges,
    ) -> Result<cri::CreateContainerRequest, StartFailure> {
        // Admission has not checked a pod that was adopted, nor an ephemeral container that was added later.
        if let Some(message) = admission::unsupported_field(&self.pod, self.context.config.features)
        {
            return Err(CreateContainerConfigError::UnsupportedField(message).into());
        }
        let sandbox = &start.sandbox;
        let (sandbox_config, _dns_warnings) = self
            .sandbox_config(sandbox.attempt)
            .await
            .map_err(CreateContainerConfigError::from)?;
        let pull_sandbox = PullSandbox {
            config: &sandbox_config,
            runtime_handler: &sandbox.runtime_handler,
        };
        let volume_images = self
            .ensure_volume_images(&start.container, pull_sandbox, retry_on)
            .await?;
        let wanted = WantedImage::of(&start.container);
        let image = self.ensure_image(wanted, pull_sandbox, retry_on).await?;
        let config = self
            .container_config(start, image, &volume_images, retry_on)
            .await?;
        Ok(cri::CreateContainerRequest {
            pod_sandbox_id: sandbox.id.to_string(),
            config: Some(config),
            sandbox_config: Some(sandbox_config),
        })
    }

    async fn container_config(
        &self,
        start: &StartRequest,
        image: cri::Image,
        volume_images: &BTreeMap<String, cri::ImageSpec>,
        retry_on: &mut InputChanges,
    ) -> Result<cri::ContainerConfig, CreateContainerConfigError> {
        let context = &self.context;
        let container = &start.container;
        let mut device_changes = context.devices.subscribe();
        let device_options = context
            .devices
            .container_run_options(&self.pod, container)
            .await;
        let mut device_options = device_options.inspect_err(|_| {
            let changed = async move { device_changes.changed().await.unwrap_or_default() };
            retry_on.push(changed.boxed());
        })?;
        // As upstream orders them: the claims' devices come before those of device plugins.
        let claimed = context.dra.cdi_devices(&self.pod, container)?.into_iter();
        let claimed = claimed.map(|name| cri::CdiDevice { name });
        device_options.cdi_devices.splice(..0, claimed);
        let environment = self
            .environment(container, &start.volumes, &device_options, retry_on)
            .await?;

        let node_state = context.node_state();
        let recursive_read_only = node_state
            .runtime
            .handler_features(&start.sandbox.runtime_handler)
            .recursive_read_only_mounts;
        let mounts = start.volumes.container_mounts(
            container,
            environment.variables(),
            volume_images,
            recursive_read_only,
        );
        let warn_of_slow_mounts = |elapsed| {
            let message =
                format!("The container's mounts are still being prepared after {elapsed}");
            self.container_warning(&container.name, EventReason::FailedMount, message);
        };
        let ContainerMounts {
            mut mounts,
            devices,
        } = warn_while_slow(mounts, warn_of_slow_mounts).await?;
        let files = self
            .prepare_files(
                container,
                start.restart_count,
                start.volumes.cleanup_guard(),
            )
            .await?;
        mounts.extend(files.mounts);
        let target_container_id = start.target.as_ref().map(EphemeralTarget::id).transpose()?;
        let allocator = &context.allocator;
        allocator.release_init_memory(&self.pod, &container.name);
        allocator.write_checkpoints().await?;
        let options = RunContainerOptions {
            pinning: allocator.pinning(&self.pod.pod_uid(), &container.name),
            restart_count: files.restart_count,
            back_off_seconds: start.backoff_seconds,
            all_restarted_at: start.all_restarted_at,
            target_container_id,
            id_mapping: self.user_id_mapping().await?,
            volume_gids: start.volumes.supplemental_groups(),
            image,
            environment,
            mounts,
            devices,
            device_options,
        };
        Ok(translate::container_config(
            &self.pod,
            container,
            context.host(&node_state),
            options,
        )?)
    }

    /// Returns the ID of the new container.
    async fn create_and_start(
        &self,
        name: &str,
        request: cri::CreateContainerRequest,
    ) -> Result<ContainerId, StartFailure> {
        let runtime = &self.context.runtime;
        let log_file = request
            .config
            .as_ref()
            .map(|config| config.log_path.clone())
            .unwrap_or_default();
        let mounts = request.config.iter().flat_map(|config| &config.mounts);
        let image_mounts = mounts.filter(|mount| mount.image.is_some()).count();
        let binary_variables = request
            .config
            .as_ref()
            .map(binary_variables)
            .unwrap_or_default();
        let created = runtime.create_container(request).await;
        record_image_mounts(image_mounts, created.as_ref().err());
        let id = created.map_err(|error| creation_failure(error.message, &binary_variables))?;
        let [created_message, started_message] =
            if self.context.config.features.release == Release::V1_34 {
                [
                    format!("Created container: {name}"),
                    format!("Started container {name}"),
                ]
            } else {
                ["Container created", "Container started"].map(String::from)
            };
        self.container_event(name, EventReason::Created, created_message);
        self.link_log(name, &id, &log_file).await;
        let started = runtime.start_container(&id).await;
        started.map_err(|error| {
            // As upstream's `recordContainerEvent`: without the ID, repeated failures are counted as one event.
            StartFailure::new(
                WaitingReason::RunContainerError,
                error.message.replace(&*id, name),
            )
        })?;
        self.container_event(name, EventReason::Started, started_message);
        Ok(id)
    }
}

fn binary_variables(config: &cri::ContainerConfig) -> Vec<String> {
    let variables = config.envs.iter();
    variables
        .filter(|variable| str::from_utf8(&variable.value).is_err())
        .map(|variable| variable.key.clone())
        .collect()
}

/// A runtime whose CRI has variables as text refuses the whole request, without saying which field is at fault.
fn creation_failure(mut message: String, binary_variables: &[String]) -> StartFailure {
    if message.contains("invalid UTF-8") && !binary_variables.is_empty() {
        let names = binary_variables.join(", ");
        message = format!(
            "the container runtime takes only UTF-8 in variables, so mount {names} as a file: {message}"
        );
    }
    StartFailure::new(WaitingReason::CreateContainerError, message)
}

impl EphemeralTarget {
    fn id(&self) -> Result<ContainerId, CreateContainerConfigError> {
        self.container_id
            .clone()
            .ok_or_else(|| CreateContainerConfigError::TargetNotFound {
                name: self.name.clone(),
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runtimes_refusal_of_bytes_names_the_variable() {
        let envs = [("TEXT", &b"a"[..]), ("RAW", b"\xff")].map(|(key, value)| cri::KeyValue {
            key: key.into(),
            value: value.into(),
        });
        let names = binary_variables(&cri::ContainerConfig {
            envs: envs.into(),
            ..Default::default()
        });
        let message = |cause: &str| creation_failure(cause.into(), &names).message;
        assert!(message("string field contains invalid UTF-8").contains("mount RAW as a file"));
        assert_eq!(message("no space left"), "no space left");
    }
}
