//! The settings of the CPU, memory and topology managers.

use std::collections::BTreeMap;

use component::flags::{parse_bool, split_list};
use serde::Deserialize;
use serde_json::Value;

use crate::quantity::{self, Quantity, ResourceList};

/// Both the default and the lowest value of `max-allowable-numa-nodes`.
const DEFAULT_MAX_NUMA_NODES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum CpuManagerPolicy {
    None,
    Static,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub(crate) enum MemoryManagerPolicy {
    None,
    Static,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum TopologyPolicy {
    None,
    BestEffort,
    Restricted,
    SingleNumaNode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum TopologyScope {
    Container,
    Pod,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum InvalidValue {
    #[error("there is no option {0:?}")]
    UnknownOption(String),
    #[error("kubelet-rs does not have the alpha option {0}")]
    AlphaOption(String),
    #[error("{option} is {value:?}, which is neither true nor false")]
    NotBoolean { option: String, value: String },
    #[error(
        "prefer-align-cpus-by-uncorecache and distribute-cpus-across-numa cannot be used together"
    )]
    ConflictingOptions,
    #[error("max-allowable-numa-nodes is {0:?}, and must be {DEFAULT_MAX_NUMA_NODES} or more")]
    MaxNumaNodes(String),
    #[error("{0:?} is not of the form NODE:memory=1Gi,hugepages-1Gi=2Gi")]
    ReservationFlag(String),
    #[error(transparent)]
    ReservationList(#[from] serde_json::Error),
    #[error("{0} is neither memory nor a size of huge pages")]
    NotMemory(String),
    #[error("the {resource} of NUMA node {node} is not a quantity above zero")]
    ReservedAmount { node: u16, resource: String },
    #[error("the {resource} of NUMA node {node} is given twice")]
    ReservedTwice { node: u16, resource: String },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub(crate) struct CpuManagerOptions {
    pub(crate) full_pcpus_only: bool,
    pub(crate) distribute_across_numa: bool,
    pub(crate) strict_reservation: bool,
    pub(crate) align_by_uncore_cache: bool,
}

impl TryFrom<BTreeMap<String, String>> for CpuManagerOptions {
    type Error = InvalidValue;

    fn try_from(given: BTreeMap<String, String>) -> Result<Self, InvalidValue> {
        let mut options = Self::default();
        for (option, value) in given {
            let field = match option.as_str() {
                "full-pcpus-only" => &mut options.full_pcpus_only,
                "distribute-cpus-across-numa" => &mut options.distribute_across_numa,
                "strict-cpu-reservation" => &mut options.strict_reservation,
                "prefer-align-cpus-by-uncorecache" => &mut options.align_by_uncore_cache,
                "align-by-socket" | "distribute-cpus-across-cores" => {
                    return Err(InvalidValue::AlphaOption(option));
                }
                _ => return Err(InvalidValue::UnknownOption(option)),
            };
            *field = parse_boolean(option, value)?;
        }
        if options.align_by_uncore_cache && options.distribute_across_numa {
            return Err(InvalidValue::ConflictingOptions);
        }
        Ok(options)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct TopologyOptions {
    pub(crate) prefer_closest_nodes: bool,
    pub(crate) max_numa_nodes: usize,
}

impl Default for TopologyOptions {
    fn default() -> Self {
        Self {
            prefer_closest_nodes: false,
            max_numa_nodes: DEFAULT_MAX_NUMA_NODES,
        }
    }
}

impl TryFrom<BTreeMap<String, String>> for TopologyOptions {
    type Error = InvalidValue;

    fn try_from(given: BTreeMap<String, String>) -> Result<Self, InvalidValue> {
        let mut options = Self::default();
        for (option, value) in given {
            match option.as_str() {
                "prefer-closest-numa-nodes" => {
                    options.prefer_closest_nodes = parse_boolean(option, value)?;
                }
                "max-allowable-numa-nodes" => match value.parse() {
                    Ok(max @ DEFAULT_MAX_NUMA_NODES..) => options.max_numa_nodes = max,
                    _ => return Err(InvalidValue::MaxNumaNodes(value)),
                },
                _ => return Err(InvalidValue::UnknownOption(option)),
            }
        }
        Ok(options)
    }
}

fn parse_boolean(option: String, value: String) -> Result<bool, InvalidValue> {
    parse_bool(&value).ok_or(InvalidValue::NotBoolean { option, value })
}

/// Bytes, by NUMA node and resource.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct ReservedMemory(pub(crate) BTreeMap<(u16, String), u64>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct MemoryReservation {
    #[serde(default)]
    numa_node: u16,
    #[serde(default)]
    limits: ResourceList,
}

impl TryFrom<Value> for ReservedMemory {
    type Error = InvalidValue;

    fn try_from(given: Value) -> Result<Self, InvalidValue> {
        let reservations: Vec<MemoryReservation> = match given {
            Value::String(flag) => {
                let parsed: Option<_> = flag.split(';').map(parse_reservation).collect();
                parsed.ok_or(InvalidValue::ReservationFlag(flag))?
            }
            list => serde_json::from_value(list)?,
        };
        let mut reserved = BTreeMap::new();
        for reservation in reservations {
            let node = reservation.numa_node;
            for (resource, amount) in reservation.limits {
                if resource != "memory" && !resource.starts_with("hugepages-") {
                    return Err(InvalidValue::NotMemory(resource));
                }
                let Ok(bytes @ 1..) = quantity::parse(&amount.0) else {
                    return Err(InvalidValue::ReservedAmount { node, resource });
                };
                let earlier = reserved.insert((node, resource.clone()), bytes.unsigned_abs());
                if earlier.is_some() {
                    return Err(InvalidValue::ReservedTwice { node, resource });
                }
            }
        }
        Ok(Self(reserved))
    }
}

fn parse_reservation(text: &str) -> Option<MemoryReservation> {
    let (node, limits) = text.split_once(':')?;
    let parse_limit = |limit: &str| {
        let (resource, amount) = limit.split_once('=')?;
        Some((resource.to_owned(), Quantity(amount.to_owned())))
    };
    Some(MemoryReservation {
        numa_node: node.trim().parse().ok()?,
        limits: split_list(limits).map(parse_limit).collect::<Option<_>>()?,
    })
}
