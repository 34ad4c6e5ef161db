//! The format of a scenario file. An unknown field is an error.

use std::path::Path;

use anyhow::{Result, bail};
use component::document;
use k8s_openapi::api::core::v1::{Node, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::config::{self, Action, Config, Invocation, ProxyMode};

pub(super) const NODE_NAME: &str = "node1";

#[derive(Debug, Deserialize)]
pub(super) struct Scenario {
    /// Fields of the `KubeProxyConfiguration`.
    config: Option<Value>,
    #[serde(default)]
    flags: Vec<String>,
    /// Whether the dump also shows the chains that do not depend on Services.
    #[serde(default)]
    pub skeleton: bool,
    pub steps: Vec<Step>,
}

#[derive(Debug, Deserialize)]
pub(super) struct Step {
    pub name: String,
    #[serde(default)]
    pub apply: Vec<Object>,
    /// Each is `Kind/name`.
    #[serde(default)]
    pub delete: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub(super) enum Object {
    Service(Box<Service>),
    EndpointSlice(Box<EndpointSlice>),
    Node(Box<Node>),
}

impl TryFrom<Value> for Object {
    type Error = anyhow::Error;

    fn try_from(mut object: Value) -> Result<Self> {
        if object["kind"] != "Node" && object["metadata"]["namespace"].is_null() {
            object["metadata"]["namespace"] = "default".into();
        }
        match object["kind"].as_str() {
            Some("Service") => decode(object).map(Self::Service),
            Some("EndpointSlice") => decode(object).map(Self::EndpointSlice),
            Some("Node") => decode(object).map(Self::Node),
            _ => bail!("the kind {} is unknown", object["kind"]),
        }
    }
}

impl Scenario {
    pub fn parse(text: &[u8]) -> Result<Self> {
        decode(document::parse(text)?)
    }

    pub fn config(&self, mode: ProxyMode, bpffs: &Path) -> Result<Config> {
        let mut fields = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "mode": mode.name(),
            "hostnameOverride": NODE_NAME,
            "clusterCIDR": "10.244.0.0/16,fd00:244::/48",
        });
        if let Some(config) = &self.config {
            document::merge(&mut fields, config.clone());
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, fields.to_string()).unwrap();
        let mut arguments = vec![
            "proxy-rs".to_owned(),
            format!("--config={}", file.path().display()),
            format!("--bpffs={}", bpffs.display()),
        ];
        arguments.extend_from_slice(&self.flags);
        let flags = config::command().try_get_matches_from(arguments)?;
        let invocation = Invocation::from_matches(flags)?;
        match invocation.action {
            _ if !invocation.warnings.is_empty() => bail!(invocation.warnings.join("; ")),
            Action::Run(config) => Ok(config),
            _ => bail!("the flags do not run the proxy"),
        }
    }
}

fn decode<T: DeserializeOwned>(value: Value) -> Result<T> {
    let decoded = document::decode(value)?;
    match decoded.unknown_fields.first() {
        Some(field) => bail!("the field {field} is unknown"),
        None => Ok(decoded.value),
    }
}

#[test]
fn a_misspelt_field_is_refused() {
    for text in [
        "{steps: [], typo: 1}",
        "steps: [{name: a, typo: []}]",
        "steps: [{name: a, apply: [{kind: typo}]}]",
        "steps: [{name: a, apply: [{kind: Service, spec: {ports: [{typo: 1}]}}]}]",
        "{steps: [], config: {iptables: {typo: 1}}}",
        "{steps: [], flags: [--typo]}",
    ] {
        let error = Scenario::parse(text.as_bytes())
            .and_then(|scenario| scenario.config(ProxyMode::Iptables, Path::new("unused")))
            .unwrap_err();
        assert!(error.to_string().contains("typo"), "{text}: {error}");
    }
}
