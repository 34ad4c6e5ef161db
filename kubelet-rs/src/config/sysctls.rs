//! The names that `defaultPodSysctls` may have.

use std::collections::HashSet;

const MAX_NAME_LENGTH: usize = 253;
const IPC_PREFIXES: [&str; 3] = ["kernel.shm", "kernel.msg", "fs.mqueue."];

/// The kind of namespace that has its own copy of a sysctl.
#[derive(Clone, Copy)]
pub(crate) enum SysctlNamespace {
    Network,
    Ipc,
    Uts,
    User,
}

impl SysctlNamespace {
    /// Takes a name with dots. None for a sysctl of the whole kernel.
    pub(crate) fn of(name: &str) -> Option<Self> {
        match name {
            "kernel.sem" => Some(Self::Ipc),
            "kernel.domainname" => Some(Self::Uts),
            _ if IPC_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) => Some(Self::Ipc),
            _ if name.starts_with("net.") => Some(Self::Network),
            _ if name.starts_with("user.") => Some(Self::User),
            _ => None,
        }
    }
}

/// What is wrong with the first name that cannot be used. Either dots or slashes may separate a name's parts.
pub(super) fn first_problem<'a>(names: impl IntoIterator<Item = &'a String>) -> Option<String> {
    let mut seen = HashSet::new();
    names.into_iter().find_map(|name| {
        let dotted = name.replace('/', ".");
        let problem = if name.len() > MAX_NAME_LENGTH || !dotted.split('.').all(is_valid_part) {
            "is not the name of a sysctl"
        } else if SysctlNamespace::of(&dotted).is_none() {
            "belongs to no namespace, so a pod cannot have its own value"
        } else if !seen.insert(dotted) {
            "is given twice"
        } else {
            return None;
        };
        Some(format!("{name:?} {problem}"))
    })
}

fn is_valid_part(part: &str) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    part.starts_with(is_alphanumeric)
        && part.ends_with(is_alphanumeric)
        && part.chars().all(|c| is_alphanumeric(c) || "-_".contains(c))
}
