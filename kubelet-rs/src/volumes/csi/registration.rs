//! Validates CSI drivers that register, and adds them to the node's drivers.

use futures::future::BoxFuture;

use super::driver::{Driver, Drivers};
use crate::plugins::{Plugin, PluginHandler, PluginType, RegistrationGuard};
use crate::spec::validation::is_dns_subdomain;

const MAX_NAME_LENGTH: usize = 63;

#[derive(Debug, thiserror::Error)]
enum RegistrationError {
    #[error(
        "the CSI driver's name {name:?} is not a domain name of at most {MAX_NAME_LENGTH} characters"
    )]
    InvalidName { name: String },
    #[error("CSI driver {name} supports the versions {versions:?}, but 1.x is needed")]
    UnsupportedVersions { name: String, versions: Vec<String> },
    #[error("CSI driver {name} reports no node ID")]
    NoNodeId { name: String },
}

impl PluginHandler for Drivers {
    fn plugin_type(&self) -> PluginType {
        PluginType::Csi
    }

    fn register_plugin(
        &self,
        plugin: Plugin,
    ) -> BoxFuture<'_, anyhow::Result<Option<RegistrationGuard>>> {
        Box::pin(async move {
            validate(&plugin)?;
            let driver = Driver::connect(plugin.name, &plugin.endpoint).await?;
            if driver.info().node_id.is_empty() {
                return Err(RegistrationError::NoNodeId { name: driver.name }.into());
            }
            let guard: RegistrationGuard = Box::new(self.add(driver));
            Ok(Some(guard))
        })
    }
}

fn validate(plugin: &Plugin) -> Result<(), RegistrationError> {
    let name = plugin.name.clone();
    // One invalid name would make the API server reject the whole CSINode.
    if name.len() > MAX_NAME_LENGTH || !is_dns_subdomain(&name.to_ascii_lowercase()) {
        return Err(RegistrationError::InvalidName { name });
    }
    let is_version_1 = |version: &String| version.trim_start_matches('v').starts_with("1.");
    if !plugin.supported_versions.iter().any(is_version_1) {
        let versions = plugin.supported_versions.clone();
        return Err(RegistrationError::UnsupportedVersions { name, versions });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_drivers_with_a_valid_name_and_csi_1_are_accepted() {
        let accepts = |name: &str, version: &str| {
            let plugin = Plugin {
                name: name.into(),
                endpoint: "/csi.sock".into(),
                supported_versions: vec!["0.3.0".to_owned(), version.to_owned()],
            };
            validate(&plugin).is_ok()
        };
        assert!(accepts("a-b.example", "1.0.0"));
        assert!(accepts("a", "v1.9.0"));
        assert!(!accepts("a", "10.0.0"));
        for name in ["", "a/b", "a..b", "-a"] {
            assert!(!accepts(name, "1.0.0"), "{name}");
        }
    }
}
