//! Allocates a range of host user and group IDs to each pod with `hostUsers: false`.
//! The only record of an allocation is a file in the pod's directory.

use std::collections::HashSet;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use crate::ids::PodUid;
use crate::runtime::cri;
use crate::spec::PodDirectory;

const IDS_PER_POD: u32 = 1 << 16;

static ALLOCATION_LOCK: Mutex<()> = Mutex::new(());

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{}: {cause}", path.display())]
    CorruptFile {
        path: PathBuf,
        cause: serde_json::Error,
    },
    #[error(
        "the range of the user kubelet in /etc/subuid starts at {first}, among the host's own users"
    )]
    OverlapsHostIds { first: u32 },
    #[error("no range of user IDs is free")]
    Exhausted,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct UserNamespaceFile {
    uid_mappings: [IdMapping; 1],
    gid_mappings: [IdMapping; 1],
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct IdMapping {
    host_id: u32,
    container_id: u32,
    length: u32,
}

/// Returns the pod's range, and allocates one if it has none. Blocks.
pub(crate) fn allocate(root_dir: &Path, uid: &PodUid) -> io::Result<cri::IdMapping> {
    let _guard = ALLOCATION_LOCK
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    let pod_dir = PodDirectory::new(root_dir, uid);
    let mapping = match read_mapping(&pod_dir)? {
        Some(mapping) => mapping,
        None => {
            let subuid = std::fs::read_to_string("/etc/subuid").unwrap_or_default();
            let mapping = IdMapping {
                host_id: first_free_range(root_dir, &subuid)?,
                container_id: 0,
                length: IDS_PER_POD,
            };
            write_mapping(&pod_dir, mapping)?;
            mapping
        }
    };
    Ok(cri::IdMapping {
        host_id: mapping.host_id,
        container_id: mapping.container_id,
        length: mapping.length,
    })
}

/// Frees the range of a terminated pod, whose directory stays for as long as the Pod object does. Blocks.
pub(crate) fn release(root_dir: &Path, uid: &PodUid) -> io::Result<()> {
    std::fs::remove_file(PodDirectory::new(root_dir, uid).user_namespace_file())
}

fn write_mapping(pod_dir: &PodDirectory, mapping: IdMapping) -> io::Result<()> {
    let content = UserNamespaceFile {
        uid_mappings: [mapping],
        gid_mappings: [mapping],
    };
    let mut file = tempfile::NamedTempFile::new_in(pod_dir.path())?;
    file.write_all(&serde_json::to_vec(&content)?)?;
    file.as_file().sync_all()?;
    file.persist(pod_dir.user_namespace_file())?;
    Ok(())
}

fn read_mapping(pod_dir: &PodDirectory) -> io::Result<Option<IdMapping>> {
    let path = pod_dir.user_namespace_file();
    let bytes = match std::fs::read(&path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        Ok(bytes) if bytes.is_empty() => return Ok(None),
        bytes => bytes?,
    };
    let content = serde_json::from_slice::<UserNamespaceFile>(&bytes)
        .map_err(|cause| io::Error::other(Error::CorruptFile { path, cause }))?;
    Ok(Some(content.uid_mappings[0]))
}

/// Searches the subordinate IDs of the user `kubelet`, or all IDs above the host's own if `subuid` grants it none.
fn first_free_range(root_dir: &Path, subuid: &str) -> io::Result<u32> {
    let mut taken = HashSet::new();
    for entry in std::fs::read_dir(PodDirectory::pods_dir(root_dir))? {
        let pod_dir = PodDirectory::new(
            root_dir,
            &PodUid::from(&*entry?.file_name().to_string_lossy()),
        );
        taken.extend(read_mapping(&pod_dir)?.map(|mapping| mapping.host_id));
    }
    let granted = subuid.lines().find_map(|line| {
        let (first, count) = line.trim().strip_prefix("kubelet:")?.split_once(':')?;
        Some((first.parse::<u32>().ok()?, count.parse::<u32>().ok()?))
    });
    let (first, count) = granted.unwrap_or((IDS_PER_POD, u32::MAX - IDS_PER_POD));
    if first < IDS_PER_POD {
        return Err(io::Error::other(Error::OverlapsHostIds { first }));
    }
    let mut starts =
        (0..count / IDS_PER_POD).filter_map(|index| first.checked_add(index * IDS_PER_POD));
    starts
        .find(|start| !taken.contains(start))
        .ok_or_else(|| io::Error::other(Error::Exhausted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pod_gets_its_own_stable_range() {
        let root = tempfile::tempdir().unwrap();
        let range = |uid: &str| {
            let uid = &PodUid::from(uid);
            std::fs::create_dir_all(PodDirectory::new(root.path(), uid).path()).unwrap();
            allocate(root.path(), uid).unwrap().host_id
        };
        let one = range("one");
        std::fs::write(PodDirectory::pods_dir(root.path()).join("stray"), "").unwrap();
        let other = range("other");
        assert_eq!(other - one, IDS_PER_POD);
        assert_eq!(range("one"), one);
        assert_eq!(
            first_free_range(root.path(), "root:1:1\nkubelet:1000000:65536\n").unwrap(),
            1_000_000
        );
        assert!(first_free_range(root.path(), "kubelet:0:655360").is_err());
        assert!(first_free_range(root.path(), &format!("kubelet:{one}:131072")).is_err());
    }
}
