//! Node Allocatable: the part of the capacity that pods may use.

use super::cgroup_values::MILLICORES_PER_CORE;
use crate::config::Config;
use crate::quantity;
use crate::spec::resources::ResourceAmounts;

/// The sum of `systemReserved` and `kubeReserved`, whose `cpu` is overridden by `reservedSystemCPUs`.
pub(crate) fn reserved(config: &Config, resource: &str) -> i64 {
    if let Some(cpus) = &config.reserved_system_cpus
        && resource == "cpu"
    {
        return cpus.0.len() as i64 * MILLICORES_PER_CORE;
    }
    [&config.system_reserved, &config.kube_reserved]
        .into_iter()
        .filter_map(|list| quantity::amount_in_list(Some(list), resource))
        .sum()
}

/// Resolves an eviction threshold, which is a quantity or a percentage of `capacity`. Both 0% and 100% disable it.
pub(crate) fn eviction_threshold(text: &str, capacity: i64) -> i64 {
    match text
        .strip_suffix('%')
        .and_then(|percent| percent.parse::<f32>().ok())
    {
        Some(percent) if percent >= 100.0 => 0,
        Some(percent) => (capacity as f64 * f64::from(percent / 100.0)) as i64,
        None => quantity::parse(text).unwrap_or(0),
    }
}

pub(super) fn huge_page_bytes(capacity: &ResourceAmounts) -> i64 {
    capacity
        .iter()
        .filter(|(name, _)| name.starts_with("hugepages-"))
        .map(|(_, bytes)| bytes)
        .sum()
}

pub(super) fn from_capacity(capacity: &ResourceAmounts, config: &Config) -> ResourceAmounts {
    let huge_page_bytes = huge_page_bytes(capacity);
    let allocatable = |name: &str, capacity: i64| {
        let hard_threshold = |signal| {
            config
                .eviction_hard
                .get(signal)
                .filter(|_| !config.allocatable_ignores_eviction)
                .map_or(0, |text| eviction_threshold(text, capacity))
        };
        let unusable = match name {
            "memory" => hard_threshold("memory.available") + huge_page_bytes,
            "ephemeral-storage" => hard_threshold("nodefs.available"),
            _ => 0,
        };
        (capacity - reserved(config, name) - unusable).max(0)
    };
    capacity
        .iter()
        .map(|(name, capacity)| (name.clone(), allocatable(name, *capacity)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allocatable_leaves_out_reservations_thresholds_and_huge_pages() {
        let config = Config::for_test(&[
            "--kube-reserved=cpu=100m,memory=1Gi",
            "--eviction-hard=memory.available<25%",
        ]);
        let capacity = [
            ("cpu", 2000),
            ("memory", 8 << 30),
            ("hugepages-1Gi", 1 << 30),
        ]
        .map(|(name, amount)| (name.to_owned(), amount))
        .into();
        let allocatable =
            crate::spec::resources::to_resource_list(&from_capacity(&capacity, &config));
        assert_eq!(
            allocatable
                .values()
                .map(|amount| amount.0.as_str())
                .collect::<Vec<_>>(),
            ["1900m", "1Gi", "4Gi"]
        );
    }

    #[test]
    fn reserved_cpus_replace_both_reservations_and_thresholds_can_be_ignored() {
        let config = Config::for_test(&[
            "--kube-reserved=cpu=100m",
            "--reserved-cpus=0-1,1,5",
            "--experimental-allocatable-ignore-eviction",
        ]);
        let capacity = [("cpu".to_owned(), 8000), ("memory".to_owned(), 1 << 30)].into();
        let allocatable = from_capacity(&capacity, &config);
        assert_eq!([allocatable["cpu"], allocatable["memory"]], [5000, 1 << 30]);
    }
}
