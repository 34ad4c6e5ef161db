//! `cpu_manager_state` and `memory_manager_state`, in the form that upstream 1.34 to 1.37 all read.
//!
//! 1.37 writes the same fields, and a second copy of them that we ignore.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::{fs, io};

use component::atomic_file;
use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::memory::{MemoryAccounts, MemoryTable};
use super::numa_set::NumaSet;
use super::policy::Policy;
use super::state::{Allocations, ContainerAllocation, MemoryBlock};
use super::topology::{cpu_list, parse_cpu_list};
use crate::hash::fnv1a_32;

pub(super) const CPU_FILE: &str = "cpu_manager_state";
pub(super) const MEMORY_FILE: &str = "memory_manager_state";
const FILE_MODE: u32 = 0o600;

/// By pod UID and container name.
type Entries<T> = BTreeMap<String, BTreeMap<String, T>>;

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct CpuCheckpoint {
    policy_name: String,
    default_cpu_set: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    entries: Entries<String>,
    checksum: u32,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct MemoryCheckpoint {
    policy_name: String,
    machine_state: MemoryAccounts,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    entries: Entries<Vec<MemoryBlock>>,
    checksum: u32,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {cause}", path.display())]
pub(crate) struct WriteError {
    path: PathBuf,
    cause: io::Error,
}

/// Blocks. A file that is missing or damaged adds nothing, and `recovery` makes up for it.
pub(super) fn read(root_dir: &Path) -> Allocations {
    let cpu = read_file(&root_dir.join(CPU_FILE), CpuCheckpoint::is_intact);
    let memory = read_file(&root_dir.join(MEMORY_FILE), MemoryCheckpoint::is_intact);
    let mut allocations = Allocations::default();
    for (uid, containers) in cpu.entries {
        let pod = allocations.0.entry(uid.into()).or_default();
        for (name, list) in containers {
            pod.entry(name).or_default().cpus = parse_cpu_list(&list).unwrap_or_default();
        }
    }
    for (uid, containers) in memory.entries {
        let pod = allocations.0.entry(uid.into()).or_default();
        for (name, blocks) in containers {
            pod.entry(name).or_default().memory = blocks;
        }
    }
    allocations
}

fn read_file<T: DeserializeOwned + Default>(path: &Path, is_intact: fn(&T) -> bool) -> T {
    let decoded = fs::read(path).and_then(|file| Ok(serde_json::from_slice(&file)?));
    let error = match decoded {
        Ok(checkpoint) if is_intact(&checkpoint) => return checkpoint,
        Ok(_) => "its checksum is wrong".to_owned(),
        Err(error) if error.kind() == io::ErrorKind::NotFound => return T::default(),
        Err(error) => error.to_string(),
    };
    let path = path.display();
    tracing::warn!(%path, %error, "a checkpoint is damaged; going by what runs in the runtime");
    T::default()
}

/// Blocks. It writes the files of the managers that are on.
pub(super) fn write(
    root_dir: &Path,
    policy: &Policy,
    allocations: &Allocations,
) -> Result<(), WriteError> {
    if policy.cpu.is_some() {
        let checkpoint = CpuCheckpoint::new(policy, allocations);
        write_file(root_dir.join(CPU_FILE), &checkpoint)?;
    }
    if policy.memory.is_some() {
        let checkpoint = MemoryCheckpoint::new(policy, allocations);
        write_file(root_dir.join(MEMORY_FILE), &checkpoint)?;
    }
    Ok(())
}

fn write_file(path: PathBuf, checkpoint: &impl Serialize) -> Result<(), WriteError> {
    let content = serde_json::to_vec(checkpoint).map_err(io::Error::from);
    let written = content.and_then(|content| atomic_file::write(&path, &content, FILE_MODE));
    written.map_err(|cause| WriteError { path, cause })
}

/// Blocks. Removes the file of a manager that is now off, since upstream would not start with it.
pub(super) fn remove_outdated(root_dir: &Path, policy: &Policy) {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Header {
        policy_name: String,
    }
    let files = [
        (CPU_FILE, policy.cpu.is_none()),
        (MEMORY_FILE, policy.memory.is_none()),
    ];
    for (name, _) in files.into_iter().filter(|(_, is_off)| *is_off) {
        let path = root_dir.join(name);
        let header = serde_json::from_slice::<Header>(&fs::read(&path).unwrap_or_default());
        if header.is_ok_and(|header| header.policy_name.eq_ignore_ascii_case("static"))
            && let Err(error) = fs::remove_file(&path)
        {
            tracing::warn!(path = %path.display(), %error, "cannot remove an old checkpoint");
        }
    }
}

fn entries<T>(
    allocations: &Allocations,
    entry: fn(&ContainerAllocation) -> Option<T>,
) -> Entries<T> {
    let mut entries = Entries::new();
    for (uid, pod) in &allocations.0 {
        for (name, container) in pod {
            if let Some(entry) = entry(container) {
                let pod = entries.entry(uid.to_string()).or_default();
                pod.insert(name.clone(), entry);
            }
        }
    }
    entries
}

impl CpuCheckpoint {
    pub(super) fn new(policy: &Policy, allocations: &Allocations) -> Self {
        let mut checkpoint = Self {
            policy_name: "static".to_owned(),
            default_cpu_set: cpu_list(&policy.shared_pool(allocations)),
            entries: entries(allocations, |container| {
                (!container.cpus.is_empty()).then(|| cpu_list(&container.cpus))
            }),
            checksum: 0,
        };
        checkpoint.checksum = checkpoint.sum();
        checkpoint
    }

    /// As upstream: a checksum of zero is not checked.
    pub(super) fn is_intact(&self) -> bool {
        self.checksum == 0 || self.checksum == self.sum()
    }

    /// The hash of the value as Go's `spew` prints it.
    fn sum(&self) -> u32 {
        let text = format!(
            "(*state.CPUManagerCheckpoint){{PolicyName:(string){} DefaultCPUSet:(string){} \
             Entries:(map[string]map[string]string){} Checksum:(checksum.Checksum)0}}",
            self.policy_name,
            self.default_cpu_set,
            go_map(&self.entries, |pod| go_map(pod, String::clone)),
        );
        fnv1a_32(text.as_bytes())
    }
}

impl MemoryCheckpoint {
    pub(super) fn new(policy: &Policy, allocations: &Allocations) -> Self {
        let mut checkpoint = Self {
            policy_name: "Static".to_owned(),
            machine_state: policy.memory_accounts(allocations),
            entries: entries(allocations, |container| {
                (!container.memory.is_empty()).then(|| container.memory.clone())
            }),
            checksum: 0,
        };
        checkpoint.checksum = checkpoint.sum();
        checkpoint
    }

    pub(super) fn is_intact(&self) -> bool {
        self.checksum == 0 || self.checksum == self.sum()
    }

    /// The hash of the value as Go's `spew` prints it.
    fn sum(&self) -> u32 {
        let machine_state = go_map(&self.machine_state.0, |account| {
            format!(
                "<*>{{NumberOfAssignments:(int){} MemoryMap:(map[v1.ResourceName]*state.MemoryTable){} \
                 Cells:([]int){}}}",
                account.blocks,
                go_map(&account.tables, go_table),
                go_nodes(account.group),
            )
        });
        let blocks = |blocks: &Vec<_>| format!("[{}]", blocks.iter().map(go_block).join(" "));
        let text = format!(
            "(*state.MemoryManagerCheckpoint){{PolicyName:(string){} MachineState:(state.NUMANodeMap){machine_state} \
             Entries:(state.ContainerMemoryAssignments){} Checksum:(checksum.Checksum)0}}",
            self.policy_name,
            go_map(&self.entries, |pod| go_map(pod, blocks)),
        );
        fnv1a_32(text.as_bytes())
    }
}

fn go_table(table: &MemoryTable) -> String {
    format!(
        "<*>{{TotalMemSize:(uint64){} SystemReserved:(uint64){} Allocatable:(uint64){} \
         Reserved:(uint64){} Free:(uint64){}}}",
        table.total, table.system_reserved, table.allocatable, table.reserved, table.free
    )
}

fn go_block(block: &MemoryBlock) -> String {
    format!(
        "{{NUMAAffinity:([]int){} Type:(v1.ResourceName){} Size:(uint64){}}}",
        go_nodes(block.nodes),
        block.resource,
        block.size
    )
}

fn go_nodes(nodes: NumaSet) -> String {
    format!("[{}]", nodes.nodes().join(" "))
}

fn go_map<V>(map: &BTreeMap<impl Display, V>, print: impl Fn(&V) -> String) -> String {
    let mut entries = (map.iter()).map(|(key, value)| format!("{key}:{}", print(value)));
    format!("map[{}]", entries.join(" "))
}
