//! The downward API: a pod's own fields and resources, for its environment variables and volumes.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Pod, ResourceFieldSelector};

use super::pod::PodExt;
use super::resources;
use crate::quantity::{self, ResourceList};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("unsupported fieldPath: {0}")]
    UnsupportedFieldPath(String),
    #[error("unsupported container resource: {0}")]
    UnsupportedResource(String),
    #[error("container {0} not found")]
    ContainerNotFound(String),
}

/// The value of a `fieldRef`. Addresses come from the pod's status.
pub(crate) fn field_ref(pod: &Pod, path: &str) -> Result<String, Error> {
    let spec = pod.pod_spec();
    let status = pod.pod_status();
    let (map_name, key) = match path
        .strip_suffix("']")
        .and_then(|path| path.split_once("['"))
    {
        Some((map_name, key)) => (map_name, Some(key)),
        None => (path, None),
    };
    let value = match path {
        _ if map_name == "metadata.labels" => format_map(pod.metadata.labels.as_ref(), key),
        _ if map_name == "metadata.annotations" => {
            format_map(pod.metadata.annotations.as_ref(), key)
        }
        "metadata.name" => pod.metadata.name.clone(),
        "metadata.namespace" => pod.metadata.namespace.clone(),
        "metadata.uid" => pod.metadata.uid.clone(),
        "spec.nodeName" | "spec.host" => spec.node_name.clone(),
        "spec.serviceAccountName" => spec.service_account_name.clone(),
        "status.hostIP" => status.host_ip.clone(),
        "status.hostIPs" => Some(
            status
                .host_ips
                .iter()
                .flatten()
                .map(|ip| &*ip.ip)
                .collect::<Vec<_>>()
                .join(","),
        ),
        "status.podIP" => status.pod_ip.clone(),
        "status.podIPs" => Some(
            status
                .pod_ips
                .iter()
                .flatten()
                .map(|ip| &*ip.ip)
                .collect::<Vec<_>>()
                .join(","),
        ),
        _ => return Err(Error::UnsupportedFieldPath(path.to_owned())),
    };
    Ok(value.unwrap_or_default())
}

/// The value of `key`, or without a key the whole map as `key="value"` lines.
fn format_map(map: Option<&BTreeMap<String, String>>, key: Option<&str>) -> Option<String> {
    match key {
        Some(key) => map?.get(key).cloned(),
        None => Some(
            map?.iter()
                .map(|(key, value)| format!("{key}={}", quote(value)))
                .collect::<Vec<_>>()
                .join("\n"),
        ),
    }
}

/// Quotes as Go's `%q` does, because programs that read these files expect that format.
fn quote(text: &str) -> String {
    let escape = |c: char| match c {
        '\x07' => r"\a".to_owned(),
        '\x08' => r"\b".to_owned(),
        '\x0c' => r"\f".to_owned(),
        '\n' => r"\n".to_owned(),
        '\r' => r"\r".to_owned(),
        '\t' => r"\t".to_owned(),
        '\x0b' => r"\v".to_owned(),
        '"' | '\\' => format!("\\{c}"),
        _ if c.is_ascii_control() => format!("\\x{:02x}", u32::from(c)),
        _ if c.is_control() || (c.is_whitespace() && c != ' ') => {
            format!("\\u{:04x}", u32::from(c))
        }
        _ => c.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

/// The value of a `resourceFieldRef`, for `own_container` unless the selector names another. A missing limit defaults
/// to the pod-level limit, and then to the node's allocatable amount.
pub(crate) fn resource_field_ref(
    pod: &Pod,
    own_container: &str,
    selector: &ResourceFieldSelector,
    allocatable: &ResourceList,
) -> Result<String, Error> {
    let name = selector
        .container_name
        .as_deref()
        .filter(|name| !name.is_empty())
        .unwrap_or(own_container);
    let container = pod
        .init_and_regular_containers()
        .find(|container| container.name == name);
    // `own_container` may be an ephemeral container, which is not found above and has no resources.
    if container.is_none() && name != own_container {
        return Err(Error::ContainerNotFound(name.to_owned()));
    }
    let resources = container.and_then(|container| container.resources.as_ref());
    let (resource, amount) = match selector.resource.split_once('.') {
        Some(("requests", resource)) => (
            resource,
            quantity::amount_in_list(resources.and_then(|r| r.requests.as_ref()), resource),
        ),
        Some(("limits", resource)) if resource.starts_with("hugepages-") => {
            (resource, resources::limit(resources, resource))
        }
        Some(("limits", resource)) => {
            let limits =
                [resources, pod.pod_spec().resources.as_ref()].map(|level| level?.limits.as_ref());
            let mut amounts = limits
                .into_iter()
                .chain([Some(allocatable)])
                .filter_map(|list| quantity::amount_in_list(list, resource));
            (resource, amounts.find(|amount| *amount != 0))
        }
        _ => return Err(Error::UnsupportedResource(selector.resource.clone())),
    };
    let divisor = selector
        .divisor
        .as_ref()
        .map(|divisor| quantity::amount(resource, divisor))
        .filter(|divisor| *divisor > 0);
    let divisor = divisor.unwrap_or(if resource == "cpu" {
        quantity::MILLICORES_PER_CORE
    } else {
        1
    });
    Ok(amount
        .unwrap_or(0)
        .unsigned_abs()
        .div_ceil(divisor.unsigned_abs())
        .to_string())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn maps_are_sorted_quoted_lines() {
        let pod =
            from_value(json!({"metadata": {"labels": {"b": "two\n\"2\"", "a": "1"}}})).unwrap();
        assert_eq!(
            field_ref(&pod, "metadata.labels").unwrap(),
            "a=\"1\"\nb=\"two\\n\\\"2\\\"\""
        );
        assert_eq!(field_ref(&pod, "metadata.labels['a']").unwrap(), "1");
        assert_eq!(
            field_ref(&pod, "metadata.annotations['absent']").unwrap(),
            ""
        );
        assert!(field_ref(&pod, "spec.priority").is_err());
    }

    #[test]
    fn a_missing_limit_defaults_to_the_pod_level_limit() {
        let spec =
            json!({"resources": {"limits": {"memory": "1k"}}, "containers": [{"name": "app"}]});
        let pod = from_value(json!({"spec": spec})).unwrap();
        let allocatable = from_value(json!({"memory": "2Gi"})).unwrap();
        let selector = from_value(json!({"resource": "limits.memory"})).unwrap();
        assert_eq!(
            resource_field_ref(&pod, "app", &selector, &allocatable).unwrap(),
            "1000"
        );
    }

    #[test]
    fn resources_round_up_and_limits_default_to_the_node() {
        let resources = json!({"requests": {"cpu": "250m"}, "limits": {"cpu": "1250m"}});
        let pod =
            from_value(json!({"spec": {"containers": [{"name": "app", "resources": resources}]}}))
                .unwrap();
        let allocatable = from_value(json!({"memory": "2Gi"})).unwrap();
        let cases = [
            ("limits.cpu", "0", "2"),
            ("requests.cpu", "1m", "250"),
            ("limits.memory", "1Mi", "2048"),
        ];
        for (name, divisor, expected) in cases {
            let selector = from_value(json!({"resource": name, "divisor": divisor})).unwrap();
            assert_eq!(
                resource_field_ref(&pod, "app", &selector, &allocatable).unwrap(),
                expected
            );
        }
    }
}
