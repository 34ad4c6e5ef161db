//! The configuration of one run of a container.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::core::v1::{Container, Lifecycle, Pod};
use serde_json::json;

use super::environment::Environment;
use super::sandbox::identity;
use super::{Host, resources, security, strings};
use crate::runtime::{cri, labels};
use crate::spec::{LogFolder, PodExt};

/// What device plugins add to a container.
#[derive(Default)]
pub(crate) struct Equipment {
    pub(crate) variables: BTreeMap<String, String>,
    pub(crate) mounts: Vec<cri::Mount>,
    pub(crate) devices: Vec<cri::Device>,
    pub(crate) annotations: BTreeMap<String, String>,
    pub(crate) cdi_devices: Vec<cri::CdiDevice>,
}

/// What has been looked up or prepared for a run.
pub(crate) struct Run {
    pub(crate) restart_count: u32,
    pub(crate) back_off_seconds: i64,
    pub(crate) image: cri::Image,
    pub(crate) environment: Environment,
    pub(crate) mounts: Vec<cri::Mount>,
    pub(crate) devices: Vec<cri::Device>,
    pub(crate) equipment: Equipment,
    /// The container whose processes an ephemeral one sees.
    pub(crate) target_id: Option<String>,
    pub(crate) user_ids: Option<cri::IdMapping>,
    /// The groups that its persistent volumes ask for.
    pub(crate) volume_groups: Vec<i64>,
}

pub(crate) fn container(
    pod: &Pod,
    container: &Container,
    host: Host<'_>,
    run: Run,
) -> Result<cri::ContainerConfig, String> {
    let Container {
        name,
        image,
        command,
        args,
        working_dir,
        stdin,
        stdin_once,
        tty,
        // Read by `annotations` and the modules beside this one.
        env: _,
        env_from: _,
        lifecycle: _,
        ports: _,
        resources: _,
        security_context: _,
        termination_message_path: _,
        termination_message_policy: _,
        // The pod task's, the probes' and the volumes'.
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
        run.environment
            .expand_all(words.as_deref().unwrap_or_default())
    };
    let mappings: Vec<_> = run.user_ids.into_iter().collect();
    let id_mapped = |mount| cri::Mount {
        uid_mappings: mappings.clone(),
        gid_mappings: mappings.clone(),
        ..mount
    };
    Ok(cri::ContainerConfig {
        metadata: Some(cri::ContainerMetadata {
            name: name.clone(),
            attempt: run.restart_count,
        }),
        command: expanded(command)?,
        args: expanded(args)?,
        working_dir: working_dir.clone().unwrap_or_default(),
        labels: identity(pod)
            .chain(strings([(labels::CONTAINER_NAME, name)]))
            .collect(),
        annotations: annotations(pod, container, &run),
        log_path: LogFolder::file_name(name, run.restart_count),
        stdin: *stdin == Some(true),
        stdin_once: *stdin_once == Some(true),
        tty: *tty == Some(true),
        linux: Some(cri::LinuxContainerConfig {
            resources: Some(resources::container(pod, container, host)),
            security_context: Some(security::container(pod, container, host, &run)?),
        }),
        windows: None,
        cdi_devices: run.equipment.cdi_devices,
        image: Some(cri::ImageSpec {
            image: run.image.id,
            user_specified_image: image.clone().unwrap_or_default(),
            ..Default::default()
        }),
        envs: run
            .environment
            .into_pairs()
            .into_iter()
            .map(|(key, value)| cri::KeyValue { key, value })
            .collect(),
        mounts: run
            .equipment
            .mounts
            .into_iter()
            .chain(run.mounts)
            .map(id_mapped)
            .collect(),
        devices: [run.equipment.devices, run.devices].concat(),
    })
}

/// Enough to stop the container properly when its pod's spec is gone.
fn annotations(pod: &Pod, container: &Container, run: &Run) -> HashMap<String, String> {
    let pre_stop = container.lifecycle.as_ref().and_then(
        |Lifecycle {
             pre_stop,
             post_start: _,
             stop_signal: _,
         }| pre_stop.as_ref(),
    );
    let entries = [
        (
            labels::HASH,
            Some(labels::container_hash(
                &container.name,
                container.image.as_deref().unwrap_or_default(),
            )),
        ),
        (labels::RESTART_COUNT, Some(run.restart_count.to_string())),
        (
            labels::BACK_OFF_SECONDS,
            Some(run.back_off_seconds.to_string()),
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
            labels::PORTS,
            container
                .ports
                .as_ref()
                .map(|ports| json!(ports).to_string()),
        ),
    ];
    let own = entries
        .into_iter()
        .filter_map(|(key, value)| Some((key.to_owned(), value?)));
    run.equipment
        .annotations
        .clone()
        .into_iter()
        .chain(own)
        .collect()
}
