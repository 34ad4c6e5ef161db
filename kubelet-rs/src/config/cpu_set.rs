//! A set of CPUs in the kernel's list format, such as `0-3,8`.

use std::collections::BTreeSet;

use component::flags::split_list;
use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct CpuSet(pub(crate) BTreeSet<u16>);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a CPU or a range of CPUs, such as 0-3")]
pub(crate) struct InvalidCpuRange(String);

impl TryFrom<String> for CpuSet {
    type Error = InvalidCpuRange;

    fn try_from(list: String) -> Result<Self, Self::Error> {
        let mut cpus = BTreeSet::new();
        for item in split_list(&list) {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            match (first.parse::<u16>(), last.parse()) {
                (Ok(first), Ok(last)) if first <= last => cpus.extend(first..=last),
                _ => return Err(InvalidCpuRange(item.to_owned())),
            }
        }
        Ok(Self(cpus))
    }
}
