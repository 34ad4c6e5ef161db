//! Fetches the objects and reads the files that a container's variables refer to.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};

use k8s_openapi::api::core::v1::Container;

use super::Executor;
use super::error::CreateContainerConfigError;
use crate::runtime::translate::environment::{self, Environment, ObjectKind, ReferencedObjects};
use crate::runtime::translate::{DeviceRunContainerOptions, EnvFile};
use crate::sources::inputs::InputChanges;
use crate::spec::api_values::EventReason;
use crate::volumes::PodVolumes;

/// For all of a container's env files together, since a pod writes them and the kubelet holds them in memory.
const MAX_ENV_FILES_MIB: usize = 1;

impl Executor {
    pub(super) async fn environment(
        &self,
        container: &Container,
        volumes: &PodVolumes,
        device_options: &DeviceRunContainerOptions,
        retry_on: &mut InputChanges,
    ) -> Result<Environment, CreateContainerConfigError> {
        let inputs = &self.inputs;
        let mut referenced = ReferencedObjects::default();
        let references: BTreeSet<_> = environment::references(container).collect();
        for (kind, name) in references {
            match kind {
                ObjectKind::ConfigMap => {
                    if let Some(found) = inputs.config_map(name, retry_on).await? {
                        referenced.config_maps.insert(name.to_owned(), found);
                    }
                }
                ObjectKind::Secret => {
                    if let Some(found) = inputs.secret(name, retry_on).await? {
                        referenced.secrets.insert(name.to_owned(), found);
                    }
                }
            }
        }
        referenced.files = self.read_env_files(container, volumes).await?;
        let service_variables = inputs.service_env_vars(&self.pod, retry_on).await?;
        let allocatable = self.context.machine.allocatable_quantities();
        let mut environment = environment::build(
            &self.pod,
            container,
            &referenced,
            service_variables,
            &allocatable,
        )?;
        for (name, value) in &device_options.envs {
            environment.add_if_unset(name, value)?;
        }
        self.warn_of_binary_values(container, &environment);
        Ok(environment)
    }

    async fn read_env_files(
        &self,
        container: &Container,
        volumes: &PodVolumes,
    ) -> Result<HashMap<(String, String), EnvFile>, CreateContainerConfigError> {
        let release = self.context.config.features.release;
        let mut files = HashMap::new();
        let mut bytes_left = MAX_ENV_FILES_MIB << 20;
        for selector in environment::file_references(container) {
            let Entry::Vacant(entry) = files.entry(environment::file_id(selector)) else {
                continue;
            };
            let content = volumes
                .read_env_file(&self.pod, selector, bytes_left + 1)
                .await
                .map_err(CreateContainerConfigError::ReadEnvFile)?;
            bytes_left = bytes_left.checked_sub(content.len()).ok_or(
                CreateContainerConfigError::EnvFilesTooLarge {
                    max_mib: MAX_ENV_FILES_MIB,
                },
            )?;
            entry.insert(EnvFile::parse(&content, release));
        }
        Ok(files)
    }

    /// CRI carries the bytes, but an OCI runtime is configured in JSON, which cannot.
    fn warn_of_binary_values(&self, container: &Container, environment: &Environment) {
        let names = environment.binary_variables().join(", ");
        if !names.is_empty() {
            let message = format!(
                "The container runtime may alter or refuse these variables, whose values are not UTF-8: {names}. \
                 Mount such values as files."
            );
            self.container_warning(
                &container.name,
                EventReason::BinaryEnvironmentValue,
                message,
            );
        }
    }
}
