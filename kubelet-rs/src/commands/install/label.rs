//! The Node's label with our version. An API server that is out of reach must not block the way back, so a failure
//! here is only reported.

use std::time::Duration;

use anyhow::{Context, Result};
use component::{Api, Causes};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::say;
use crate::commands::running_kubelet;
use crate::config::Config;
use crate::node::{VERSION_LABEL, set_version_label};

/// Long enough for a k3s that has just been restarted.
const TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Returns the value that the label had, if it was changed.
pub(super) async fn replace(config: &Config, version: Option<&str>) -> Option<Option<String>> {
    let mut last_error = "the API server does not answer".to_owned();
    let until_done = async {
        loop {
            match try_replace(config, version).await {
                Ok(previous) => return previous,
                Err(error) => last_error = Causes(error.as_ref()).to_string(),
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    };
    let Ok(previous) = tokio::time::timeout(TIMEOUT, until_done).await else {
        // The daemon sets the label itself.
        if version.is_none() {
            explain_removal(&config.node_name, &last_error);
        }
        return None;
    };
    previous
}

async fn try_replace(config: &Config, version: Option<&str>) -> Result<Option<Option<String>>> {
    let client = running_kubelet::client(config).await?;
    let api = Api::<Node>::all(client.context("there is no kubeconfig")?);
    let Some(node) = api.get_opt(&config.node_name).await? else {
        return Ok(None);
    };
    set_version_label(&api, &config.node_name, version).await?;
    Ok(Some(node.labels().get(VERSION_LABEL).cloned()))
}

pub(super) fn explain_removal(node: &str, cause: &str) {
    say(format!("the node's label is left, since {cause}"));
    say(format!(
        "to remove it: kubectl label node {node} {VERSION_LABEL}-"
    ));
}
