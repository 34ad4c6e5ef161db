//! Builds the CRI `ContainerConfig` of one container instance.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::{Container, Lifecycle, Pod};
use serde_json::json;

use super::options::{NodeContext, RunContainerOptions};
use super::sandbox::pod_labels;
use super::{environment, resources, security};
use crate::runtime::{cri, labels};
use crate::spec::{PodExt, PodLogDirectory};

/// The cause of a `CreateContainerConfigError`.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ContainerConfigError {
    #[error(transparent)]
    Command(#[from] environment::Error),
    #[error(transparent)]
    SecurityContext(#[from] security::Error),
}

pub(crate) fn container_config(
    pod: &Pod,
    container: &Container,
    host: NodeContext<'_>,
    options: RunContainerOptions,
) -> Result<cri::ContainerConfig, ContainerConfigError> {
    let Container {
        name,
        image,
        command,
        args,
        working_dir,
        stdin,
        stdin_once,
        tty,
        // Read by `annotations` and the other modules of `translate`.
        env: _,
        env_from: _,
        lifecycle: _,
        ports: _,
        resources: _,
        security_context: _,
        termination_message_path: _,
        termination_message_policy: _,
        // Handled by `pod`, `probes` and `volumes`.
        image_pull_policy: _,
        resize_policy: _,
        restart_policy: _,
        liveness_probe: _,
        readiness_probe: _,
        startup_probe: _,
        volume_devices: _,
        volume_mounts: _,
        // Refused at admission.
        restart_policy_rules: _,
    } = container;
    let expanded = |words: &Option<Vec<String>>| {
        options
            .environment
            .expand_all(words.as_deref().unwrap_or_default())
    };
    let mappings: Vec<_> = options.id_mapping.into_iter().collect();
    let with_id_mappings = |mount| cri::Mount {
        uid_mappings: mappings.clone(),
        gid_mappings: mappings.clone(),
        ..mount
    };
    Ok(cri::ContainerConfig {
        metadata: Some(cri::ContainerMetadata {
            name: name.clone(),
            attempt: options.restart_count,
        }),
        command: expanded(command)?,
        args: expanded(args)?,
        working_dir: working_dir.clone().unwrap_or_default(),
        labels: pod_labels(pod)
            .chain([(labels::CONTAINER_NAME.to_owned(), name.clone())])
            .collect(),
        annotations: annotations(pod, container, &options),
        log_path: PodLogDirectory::file_name(name, options.restart_count),
        stdin: *stdin == Some(true),
        stdin_once: *stdin_once == Some(true),
        tty: *tty == Some(true),
        linux: Some(cri::LinuxContainerConfig {
            resources: Some(resources::container(pod, container, host, &options.pinning)),
            security_context: Some(security::container(pod, container, host, &options)?),
        }),
        cdi_devices: options.device_options.cdi_devices,
        image: Some(cri::ImageSpec {
            image: options.image.id,
            user_specified_image: image.clone().unwrap_or_default(),
            ..Default::default()
        }),
        envs: options
            .environment
            .into_pairs()
            .into_iter()
            .map(|(key, value)| cri::KeyValue { key, value })
            .collect(),
        mounts: options
            .device_options
            .mounts
            .into_iter()
            .chain(options.mounts)
            .map(with_id_mappings)
            .collect(),
        devices: [options.device_options.devices, options.devices].concat(),
    })
}

/// Records enough of the spec to stop the container properly after its Pod object is gone.
fn annotations(
    pod: &Pod,
    container: &Container,
    options: &RunContainerOptions,
) -> HashMap<String, String> {
    let pre_stop = container.lifecycle.as_ref().and_then(
        |Lifecycle {
             pre_stop,
             post_start: _,
             stop_signal: _,
         }| pre_stop.as_ref(),
    );
    let entries = [
        (
            labels::CONTAINER_HASH,
            Some(labels::container_hash(
                &container.name,
                container.image.as_deref().unwrap_or_default(),
            )),
        ),
        (
            labels::RESTART_COUNT,
            Some(options.restart_count.to_string()),
        ),
        (
            labels::BACK_OFF_SECONDS,
            Some(options.back_off_seconds.to_string()),
        ),
        (
            labels::ALL_RESTARTED_AT,
            options.all_restarted_at.map(|time| time.to_string()),
        ),
        (
            labels::TERMINATION_MESSAGE_PATH,
            Some(
                container
                    .termination_message_path
                    .clone()
                    .unwrap_or_default(),
            ),
        ),
        (
            labels::TERMINATION_MESSAGE_POLICY,
            Some(
                container
                    .termination_message_policy
                    .clone()
                    .unwrap_or_default(),
            ),
        ),
        (
            labels::TERMINATION_GRACE_PERIOD,
            pod.pod_spec()
                .termination_grace_period_seconds
                .map(|grace| grace.to_string()),
        ),
        (
            labels::PRE_STOP_HANDLER,
            pre_stop.map(|handler| json!(handler).to_string()),
        ),
        (
            labels::CONTAINER_PORTS,
            container
                .ports
                .as_ref()
                .map(|ports| json!(ports).to_string()),
        ),
    ];
    let kubelet_annotations = entries
        .into_iter()
        .filter_map(|(key, value)| Some((key.to_owned(), value?)));
    options
        .device_options
        .annotations
        .clone()
        .into_iter()
        .chain(kubelet_annotations)
        .collect()
}
