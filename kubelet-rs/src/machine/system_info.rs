//! The Node's `status.nodeInfo`.

use component::features::{Features, Gate, Release};
use k8s_openapi::api::core::v1::{NodeSwapStatus, NodeSystemInfo};

use super::kernel_file::read_trimmed;

/// Leaves the runtime's version empty. Blocks.
pub(super) fn read(features: Features, swap: i64, is_in_user_namespace: bool) -> NodeSystemInfo {
    let release = features.release;
    // An older API server drops the field, so the status would never look up to date.
    let reports_user_namespace =
        release >= Release::V1_37 && features.enabled(Gate::KubeletInUserNamespace);
    let os_release = [
        read_trimmed("/etc/os-release"),
        read_trimmed("/usr/lib/os-release"),
    ]
    .join("\n");
    let os_image = os_release
        .lines()
        .find_map(|line| line.strip_prefix("PRETTY_NAME="))
        .unwrap_or("Unknown");
    let machine_id = read_trimmed("/etc/machine-id");
    let product_uuid =
        Some(read_trimmed("/sys/class/dmi/id/product_uuid")).filter(|uuid| !uuid.is_empty());
    NodeSystemInfo {
        architecture: architecture().to_owned(),
        boot_id: read_trimmed("/proc/sys/kernel/random/boot_id"),
        kernel_version: read_trimmed("/proc/sys/kernel/osrelease"),
        kubelet_version: release.version(),
        system_uuid: product_uuid.unwrap_or_else(|| machine_id.clone()),
        machine_id,
        operating_system: "linux".to_owned(),
        os_image: os_image.trim_matches('"').to_owned(),
        swap: (swap > 0).then_some(NodeSwapStatus {
            capacity: Some(swap),
        }),
        container_runtime_version: String::new(),
        kube_proxy_version: String::new(),
        running_in_user_namespace: reports_user_namespace.then_some(is_in_user_namespace),
    }
}

/// The CPU architecture, as Go's `GOARCH` names it.
pub(crate) fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_user_namespace_is_reported_from_1_37_unless_its_gate_is_off() {
        let reported = |release, is_on, is_in_user_namespace| {
            let features = Features::of(release).with(Gate::KubeletInUserNamespace, is_on);
            read(features, 0, is_in_user_namespace).running_in_user_namespace
        };
        assert_eq!(reported(Release::V1_37, true, true), Some(true));
        assert_eq!(reported(Release::V1_37, true, false), Some(false));
        assert_eq!(reported(Release::V1_37, false, true), None);
        assert_eq!(reported(Release::V1_36, true, true), None);
    }
}
