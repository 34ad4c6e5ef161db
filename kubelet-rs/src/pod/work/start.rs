//! Starts one run of a container: image, configuration, creation, start and hook.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::FutureExt;
use k8s_openapi::api::core::v1::Container;
use tokio_util::sync::CancellationToken;

use super::Worker;
use crate::admission;
use crate::overdue::with_reminders;
use crate::pod::state::Obstacle;
use crate::runtime::translate::environment::{self, Environment, Kind, Referenced};
use crate::runtime::translate::{self, Equipment, Run};
use crate::runtime::{Sandbox, cri};
use crate::sources::inputs::Changes;
use crate::volumes::{ContainerMounts, PodVolumes};

pub(in crate::pod) struct Start {
    pub(in crate::pod) container: Arc<Container>,
    pub(in crate::pod) sandbox: Sandbox,
    pub(in crate::pod) restart_count: u32,
    pub(in crate::pod) back_off_seconds: i64,
    /// The ID of an ephemeral container's target, or its name if it has never run.
    pub(in crate::pod) target: Option<Result<String, String>>,
    pub(in crate::pod) volumes: PodVolumes,
}

pub(in crate::pod) enum StartOutcome {
    /// It runs, or the start was cancelled.
    Done,
    Blocked(Obstacle, Changes),
    /// The container with this ID runs, but must be stopped.
    HookFailed(String),
}

impl Worker {
    /// Cancelling interrupts all but the calls that create and start the container, whose outcome must be known.
    pub(in crate::pod) async fn start(
        &self,
        start: Start,
        cancel: CancellationToken,
    ) -> StartOutcome {
        let name = &start.container.name;
        let mut changes = Changes::new();
        let launched = match cancel
            .run_until_cancelled(Box::pin(self.prepare(&start, &mut changes)))
            .await
        {
            None => return StartOutcome::Done,
            Some(Err(obstacle)) => Err(obstacle),
            Some(Ok(request)) => {
                self.context
                    .runtime
                    .uninterrupted(self.launch(&start, request))
                    .await
            }
        };
        let id = match launched {
            Ok(id) => id,
            Err(obstacle) => {
                let is_about_image = obstacle.is_failed_pull() || obstacle.reason.contains("Image");
                self.warning(
                    name,
                    "Failed",
                    format!(
                        "Error: {}",
                        if is_about_image {
                            obstacle.reason
                        } else {
                            &obstacle.message
                        }
                    ),
                );
                return StartOutcome::Blocked(obstacle, changes);
            }
        };
        let Some(hook) = start
            .container
            .lifecycle
            .as_ref()
            .and_then(|lifecycle| lifecycle.post_start.as_ref())
        else {
            return StartOutcome::Done;
        };
        match cancel
            .run_until_cancelled(self.run_hook(&start.container, &id, "PostStart", hook))
            .await
        {
            Some(false) => StartOutcome::HookFailed(id),
            _ => StartOutcome::Done,
        }
    }

    async fn prepare(
        &self,
        start: &Start,
        changes: &mut Changes,
    ) -> Result<cri::CreateContainerRequest, Obstacle> {
        let (context, container) = (&self.context, &start.container);
        let misconfigured = |message| Obstacle {
            reason: "CreateContainerConfigError",
            message,
        };
        // A pod that was adopted, or has gained an ephemeral container, has not been through admission like this.
        admission::unsupported(&self.pod)
            .map_or(Ok(()), Err)
            .map_err(misconfigured)?;
        let (sandbox_config, _) = self
            .sandbox_config(start.sandbox.attempt)
            .await
            .map_err(misconfigured)?;
        let image = self
            .ensure_image(container, &sandbox_config, &start.sandbox.handler, changes)
            .await?;
        let mut ledger = context.devices.subscribe();
        let equipment = context.devices.equip(&self.pod, container).await;
        let equipment = equipment.map_err(misconfigured).inspect_err(|_| {
            changes.push(async move { ledger.changed().await.unwrap_or_default() }.boxed());
        })?;
        let environment = self
            .environment(container, &equipment, changes)
            .await
            .map_err(misconfigured)?;

        let facts = context.facts();
        let recursive_read_only = facts
            .runtime
            .features(&start.sandbox.handler)
            .recursive_read_only_mounts;
        let mounts =
            start
                .volumes
                .container_mounts(container, environment.pairs(), recursive_read_only);
        let mounts = with_reminders(mounts, |time| {
            let message = format!("The container's mounts are still being prepared after {time}");
            self.warning(&container.name, "FailedMount", message);
        })
        .await;
        let ContainerMounts {
            mut mounts,
            devices,
        } = mounts.map_err(|error| misconfigured(error.to_string()))?;
        let (own_mounts, restart_count) = self
            .prepare_files(container, start.restart_count, start.volumes.hold())
            .await
            .map_err(misconfigured)?;
        mounts.extend(own_mounts);
        let run =
            Run {
                restart_count,
                back_off_seconds: start.back_off_seconds,
                target_id: start.target.clone().transpose().map_err(|name| {
                    misconfigured(format!("unable to find target container {name}"))
                })?,
                user_ids: self.user_ids().await.map_err(misconfigured)?,
                volume_groups: start.volumes.supplemental_groups(),
                image,
                environment,
                mounts,
                devices,
                equipment,
            };
        Ok(cri::CreateContainerRequest {
            pod_sandbox_id: start.sandbox.id.clone(),
            config: Some(
                translate::container(&self.pod, container, context.host(&facts), run)
                    .map_err(misconfigured)?,
            ),
            sandbox_config: Some(sandbox_config),
        })
    }

    async fn environment(
        &self,
        container: &Container,
        equipment: &Equipment,
        changes: &mut Changes,
    ) -> Result<Environment, String> {
        let (context, inputs) = (&self.context, &self.inputs);
        let mut referenced = Referenced::default();
        let wanted: BTreeSet<_> = environment::references(container).collect();
        for (kind, name) in wanted {
            match kind {
                Kind::ConfigMap => {
                    if let Some(found) = inputs.config_map(name, changes).await? {
                        referenced.config_maps.insert(name.to_owned(), found);
                    }
                }
                Kind::Secret => {
                    if let Some(found) = inputs.secret(name, changes).await? {
                        referenced.secrets.insert(name.to_owned(), found);
                    }
                }
            }
        }
        let defaults = inputs.service_variables(&self.pod, changes).await?;
        let allocatable = context.machine.allocatable_quantities();
        let mut environment =
            environment::build(&self.pod, container, &referenced, defaults, &allocatable)?;
        for (name, value) in &equipment.variables {
            environment.add_if_unset(name, value)?;
        }
        Ok(environment)
    }

    async fn launch(
        &self,
        start: &Start,
        request: cri::CreateContainerRequest,
    ) -> Result<String, Obstacle> {
        let (runtime, name) = (&self.context.runtime, &start.container.name);
        let failed = |reason| {
            move |error: crate::runtime::Error| Obstacle {
                reason,
                message: error.message,
            }
        };
        let log_file = request
            .config
            .as_ref()
            .map(|config| config.log_path.clone())
            .unwrap_or_default();
        let id = runtime
            .create_container(request)
            .await
            .map_err(failed("CreateContainerError"))?;
        self.normal(name, "Created", format!("Created container: {name}"));
        self.link_log(name, &id, &log_file).await;
        runtime
            .start_container(&id)
            .await
            .map_err(failed("RunContainerError"))
            // As upstream's `recordContainerEvent`, so that the events of one failure are counted together.
            .map_err(|obstacle| Obstacle {
                message: obstacle.message.replace(&id, name),
                ..obstacle
            })?;
        self.normal(name, "Started", format!("Started container {name}"));
        Ok(id)
    }
}
