//! MemoryQoS: turns memory requests and limits into cgroup v2's `memory.min`, `memory.low` and `memory.high`, by the
//! rules of the emulated release. No I/O.

use component::features::{Gate, Release};
use k8s_openapi::api::core::v1::{Container, Pod};

use super::Machine;
use crate::config::{Config, MemoryReservationPolicy};
use crate::spec::PodExt;
use crate::spec::resources::{self, QosClass};

/// One cgroup's values, in bytes. One that is None is left unchanged.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct MemoryControls {
    /// The kernel never reclaims below this.
    pub(crate) min: Option<i64>,
    /// The kernel reclaims below this only as a last resort.
    pub(crate) low: Option<i64>,
    /// The kernel throttles allocations above this. It may be [`MemoryControls::UNTHROTTLED`].
    pub(crate) high: Option<i64>,
}

impl MemoryControls {
    pub(crate) const UNTHROTTLED: i64 = i64::MAX;
    /// What a new cgroup has.
    pub(crate) const KERNEL_DEFAULTS: Self = Self {
        min: Some(0),
        low: Some(0),
        high: Some(Self::UNTHROTTLED),
    };

    /// Takes from `other` the values that `self` lacks.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            min: self.min.or(other.min),
            low: self.low.or(other.low),
            high: self.high.or(other.high),
        }
    }

    /// The files to write, each with its value.
    pub(crate) fn files(self) -> impl Iterator<Item = (String, String)> {
        let values = [
            ("memory.min", self.min),
            ("memory.low", self.low),
            ("memory.high", self.high),
        ];
        values.into_iter().filter_map(|(file, bytes)| {
            let value = match bytes? {
                Self::UNTHROTTLED => "max".to_owned(),
                bytes => bytes.to_string(),
            };
            Some((file.to_owned(), value))
        })
    }
}

/// What memory requests become.
#[derive(Clone, Copy, PartialEq)]
enum Protection {
    None,
    /// `memory.min` in every QoS class, as before 1.36.
    Hard,
    /// `memory.min` for Guaranteed pods, and `memory.low` for Burstable ones.
    Tiered,
}

/// The rules that are in force on this node.
#[derive(Clone, Copy)]
pub(crate) struct MemoryQos {
    is_enabled: bool,
    owns_files: bool,
    release: Release,
    protection: Protection,
    throttling_factor: Option<f64>,
    /// Stands in for a missing limit.
    node_memory: i64,
    page_size: i64,
}

impl MemoryQos {
    pub(crate) fn new(config: &Config, machine: &Machine) -> Self {
        let is_enabled = machine.cgroup_v2 && config.features.enabled(Gate::MemoryQoS);
        let protection = match config.memory_reservation_policy {
            _ if !is_enabled => Protection::None,
            Some(MemoryReservationPolicy::None) => Protection::None,
            Some(MemoryReservationPolicy::TieredReservation) => Protection::Tiered,
            None => Protection::Hard,
        };
        Self {
            is_enabled,
            owns_files: is_enabled
                || (machine.cgroup_v2 && config.features.is_turned_off(Gate::MemoryQoS)),
            release: config.features.release,
            protection,
            throttling_factor: config.memory_throttling_factor.filter(|_| is_enabled),
            node_memory: machine.unreserved_memory(config),
            page_size: machine.page_size,
        }
    }

    pub(crate) fn is_enabled(self) -> bool {
        self.is_enabled
    }

    /// Whether the three files are the kubelet's to set and to clear. Where the gate is off only by default, a value
    /// in them is other software's.
    pub(crate) fn owns_files(self) -> bool {
        self.owns_files
    }

    pub(crate) fn is_tiered(self) -> bool {
        self.protection == Protection::Tiered
    }

    pub(crate) fn protects_requests(self) -> bool {
        self.protection != Protection::None
    }

    /// Whether a pod's own cgroup can have a `memory.high`.
    pub(crate) fn throttles_pods(self) -> bool {
        self.throttling_factor.is_some() && self.release >= Release::V1_37
    }

    /// Has all three values, so that a resize also clears those that no longer apply.
    pub(crate) fn of_container(self, pod: &Pod, container: &Container) -> MemoryControls {
        let request = resources::request(container.resources.as_ref(), "memory");
        let limit = resources::limit(container.resources.as_ref(), "memory");
        let has_pod_limit = resources::limit(pod.pod_spec().resources.as_ref(), "memory").is_some();
        let ceiling = match limit {
            Some(limit) => Some(limit),
            None if self.release < Release::V1_37 => request.map(|_| self.node_memory),
            // The pod's own cgroup throttles a container that shares the pod's limit.
            None => (!has_pod_limit).then_some(self.node_memory),
        };
        let request = request.unwrap_or(0);
        let controls = MemoryControls {
            high: ceiling.and_then(|ceiling| self.high(request, ceiling)),
            ..self.protect(resources::qos_class(pod), request)
        };
        controls.or(MemoryControls::KERNEL_DEFAULTS)
    }

    pub(crate) fn of_pod(self, pod: &Pod) -> MemoryControls {
        let request = resources::pod_requests(pod).get("memory").copied();
        let request = request.unwrap_or(0);
        let pod_level = pod.pod_spec().resources.as_ref();
        let has_pod_level_resources = ["cpu", "memory"].into_iter().any(|name| {
            let request = resources::request(pod_level, name);
            request.or(resources::limit(pod_level, name)).is_some()
        });
        let high = resources::pod_limit(pod, "memory")
            .filter(|_| has_pod_level_resources)
            .and_then(|limit| self.high(request, limit))
            .unwrap_or(MemoryControls::UNTHROTTLED);
        MemoryControls {
            high: self.throttles_pods().then_some(high),
            ..self.protect(resources::qos_class(pod), request)
        }
    }

    /// For the cgroup of the Burstable class, from the total of its pods' requests.
    pub(crate) fn of_burstable(self, requests: i64) -> MemoryControls {
        self.protect(QosClass::Burstable, requests)
    }

    /// For the cgroup of all pods. A cgroup is protected only as far as its parent is.
    pub(crate) fn of_kubepods(self, guaranteed: i64, burstable: i64) -> MemoryControls {
        let mut controls = self.protect(QosClass::Guaranteed, guaranteed.saturating_add(burstable));
        if self.is_tiered() && self.release >= Release::V1_37 {
            controls.low = Some(burstable);
        }
        controls
    }

    /// For the cgroup of `systemReserved` or `kubeReserved`, whatever the reservation policy is.
    pub(crate) fn of_reserved(self, memory: Option<i64>) -> MemoryControls {
        MemoryControls {
            min: memory.filter(|_| self.is_enabled),
            ..MemoryControls::default()
        }
    }

    fn protect(self, qos: QosClass, request: i64) -> MemoryControls {
        let (min, low) = match (self.protection, qos) {
            (Protection::None, _) => return MemoryControls::default(),
            (Protection::Hard, _) | (Protection::Tiered, QosClass::Guaranteed) => (request, 0),
            (Protection::Tiered, _) => (0, request),
        };
        MemoryControls {
            min: Some(min),
            low: Some(low),
            high: None,
        }
    }

    /// In whole pages. None unless that is above the request.
    fn high(self, request: i64, ceiling: i64) -> Option<i64> {
        let headroom = (ceiling as f64 - request as f64) * self.throttling_factor?;
        let pages = (request as f64 + headroom) as i64 / self.page_size;
        Some(pages * self.page_size).filter(|high| *high > request && ceiling > request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: i64 = 1 << 20;
    const ON: &str = "featureGates: {MemoryQoS: true}\n";
    const TIERED: &str = "memoryReservationPolicy: TieredReservation\n";
    const HALF: &str = "memoryThrottlingFactor: 0.5\n";

    const BEST_EFFORT: &str = "containers: [{name: a}]";
    const BURSTABLE: &str =
        "containers: [{name: a, resources: {requests: {memory: 100Mi}, limits: {memory: 200Mi}}}]";
    const UNLIMITED: &str = "containers: [{name: a, resources: {requests: {memory: 100Mi}}}]";
    const GUARANTEED: &str = "containers: [{name: a, resources: {requests: {cpu: '1', memory: 100Mi}, limits: {cpu: '1', memory: 100Mi}}}]";
    const POD_LEVEL: &str = "{resources: {requests: {memory: 200Mi}, limits: {memory: 400Mi}},
        containers: [{name: a, resources: {requests: {memory: 100Mi}}}]}";

    /// On a node that has 1000 MiB after its reservations.
    fn rules_on(cgroup_v2: bool, release: &str, fields: &[&str]) -> MemoryQos {
        let fields =
            fields.concat() + "kubeReserved: {memory: 24Mi}\nlocalStorageCapacityIsolation: false";
        let config = Config::for_test_in(release, &fields);
        let machine = Machine {
            capacity: [("memory".to_owned(), 1024 * MIB)].into(),
            page_size: 4096,
            cgroup_v2,
            ..Machine::read(&config).unwrap()
        };
        MemoryQos::new(&config, &machine)
    }

    fn rules(release: &str, fields: &[&str]) -> MemoryQos {
        rules_on(true, release, fields)
    }

    fn pod(spec: &str) -> Pod {
        Pod {
            spec: Some(serde_saphyr::from_str(spec).unwrap()),
            ..Pod::default()
        }
    }

    /// `MIN LOW HIGH` in MiB, with `-` for a value that is left alone.
    fn show(controls: MemoryControls) -> String {
        let values = [controls.min, controls.low, controls.high].map(|bytes| match bytes {
            None => "-".to_owned(),
            Some(MemoryControls::UNTHROTTLED) => "max".to_owned(),
            Some(bytes) => (bytes / MIB).to_string(),
        });
        values.join(" ")
    }

    #[test]
    fn containers_and_pods_follow_the_rules_of_the_release() {
        let cases: [(_, &[_], _, _, _); _] = [
            ("1.34", &[], BURSTABLE, "0 0 max", "- - -"),
            ("1.34", &[ON], BURSTABLE, "100 0 190", "100 0 -"),
            ("1.35", &[ON, HALF], UNLIMITED, "100 0 550", "100 0 -"),
            ("1.35", &[ON], GUARANTEED, "100 0 max", "100 0 -"),
            ("1.36", &[ON], BURSTABLE, "0 0 190", "- - -"),
            ("1.36", &[ON], BEST_EFFORT, "0 0 max", "- - -"),
            ("1.36", &[ON, TIERED], BURSTABLE, "0 100 190", "0 100 -"),
            ("1.36", &[ON, TIERED], GUARANTEED, "100 0 max", "100 0 -"),
            ("1.36", &[ON, HALF], POD_LEVEL, "0 0 550", "- - -"),
            ("1.37", &[], BURSTABLE, "0 0 max", "- - -"),
            ("1.37", &[TIERED], BURSTABLE, "0 100 max", "0 100 -"),
            ("1.37", &[HALF], BURSTABLE, "0 0 150", "- - max"),
            ("1.37", &[HALF], BEST_EFFORT, "0 0 500", "- - max"),
            ("1.37", &[HALF], GUARANTEED, "0 0 max", "- - max"),
            ("1.37", &[HALF, TIERED], POD_LEVEL, "0 100 max", "0 200 300"),
        ];
        for (release, fields, spec, of_container, of_pod) in cases {
            let rules = rules(release, fields);
            let pod = pod(spec);
            let container = rules.of_container(&pod, &pod.pod_spec().containers[0]);
            assert_eq!(
                [show(container), show(rules.of_pod(&pod))],
                [of_container, of_pod],
                "{release} {fields:?} {spec}"
            );
        }
    }

    #[test]
    fn parents_cover_what_is_below_them() {
        let cases: [(_, &[_], _); _] = [
            ("1.34", &[], ["- - -", "- - -", "- - -"]),
            ("1.34", &[ON], ["30 0 -", "20 0 -", "5 - -"]),
            ("1.36", &[ON], ["- - -", "- - -", "5 - -"]),
            ("1.36", &[ON, TIERED], ["30 0 -", "0 20 -", "5 - -"]),
            ("1.37", &[TIERED], ["30 20 -", "0 20 -", "5 - -"]),
        ];
        for (release, fields, expected) in cases {
            let rules = rules(release, fields);
            let controls = [
                rules.of_kubepods(10 * MIB, 20 * MIB),
                rules.of_burstable(20 * MIB),
                rules.of_reserved(Some(5 * MIB)),
            ];
            assert_eq!(controls.map(show), expected, "{release} {fields:?}");
        }
    }

    #[test]
    fn the_throttle_is_a_whole_number_of_pages_above_the_request() {
        let rules = rules("1.34", &[ON]);
        assert_eq!(rules.high(128 * MIB, 256 * MIB), Some(255_012_864));
        assert_eq!(rules.high(MIB, MIB + 4096), None);
    }

    #[test]
    fn cgroup_v1_has_none_of_it() {
        let rules = rules_on(false, "1.37", &[HALF, TIERED]);
        assert_eq!(show(rules.of_pod(&pod(POD_LEVEL))), "- - -");
        assert_eq!(show(rules.of_reserved(Some(MIB))), "- - -");
    }
}
