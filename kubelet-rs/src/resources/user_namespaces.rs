//! Allocates a range of host user and group IDs to each pod with `hostUsers: false`.
//! The only record of an allocation is a file in the pod's directory.

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use crate::ids::PodUid;
use crate::runtime::cri;
use crate::spec::PodDirectory;

/// The host's own users have IDs below this.
const HOST_IDS: u32 = 1 << 16;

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
pub(crate) fn allocate(root_dir: &Path, uid: &PodUid, length: u32) -> io::Result<cri::IdMapping> {
    let _guard = ALLOCATION_LOCK
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    let pod_dir = PodDirectory::new(root_dir, uid);
    let mapping = match read_mapping(&pod_dir)? {
        Some(mapping) => mapping,
        None => {
            let subuid = std::fs::read_to_string("/etc/subuid").unwrap_or_default();
            let mapping = IdMapping {
                host_id: first_free_range(root_dir, &subuid, length)?,
                container_id: 0,
                length,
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
/// Running pods keep their ranges when `idsPerPod` changes, so those may have any length.
fn first_free_range(root_dir: &Path, subuid: &str, length: u32) -> io::Result<u32> {
    let mut taken = Vec::new();
    for entry in std::fs::read_dir(PodDirectory::pods_dir(root_dir))? {
        let pod_dir = PodDirectory::new(
            root_dir,
            &PodUid::from(&*entry?.file_name().to_string_lossy()),
        );
        taken.extend(read_mapping(&pod_dir)?);
    }
    let granted = subuid.lines().find_map(|line| {
        let (first, count) = line.trim().strip_prefix("kubelet:")?.split_once(':')?;
        Some((first.parse::<u32>().ok()?, count.parse::<u32>().ok()?))
    });
    let (first, count) = granted.unwrap_or((length, u32::MAX - length));
    if first < HOST_IDS {
        return Err(io::Error::other(Error::OverlapsHostIds { first }));
    }
    let mut starts = (0..count / length).filter_map(|index| first.checked_add(index * length));
    let overlaps = |start: u32, other: &IdMapping| {
        start < other.host_id.saturating_add(other.length)
            && other.host_id < start.saturating_add(length)
    };
    starts
        .find(|start| !taken.iter().any(|other| overlaps(*start, other)))
        .ok_or_else(|| io::Error::other(Error::Exhausted))
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIT: u32 = 1 << 16;

    fn range(root: &Path, uid: &str, length: u32) -> (u32, u32) {
        let uid = &PodUid::from(uid);
        std::fs::create_dir_all(PodDirectory::new(root, uid).path()).unwrap();
        let mapping = allocate(root, uid, length).unwrap();
        (mapping.host_id, mapping.length)
    }

    #[test]
    fn each_pod_gets_its_own_stable_range() {
        let root = tempfile::tempdir().unwrap();
        let (one, _) = range(root.path(), "one", UNIT);
        std::fs::write(PodDirectory::pods_dir(root.path()).join("stray"), "").unwrap();
        assert_eq!(range(root.path(), "other", UNIT), (one + UNIT, UNIT));
        assert_eq!(range(root.path(), "one", UNIT), (one, UNIT));
        let first_free = |subuid: &str| first_free_range(root.path(), subuid, UNIT).ok();
        assert_eq!(
            first_free("root:1:1\nkubelet:1000000:65536\n"),
            Some(1_000_000)
        );
        assert_eq!(first_free("kubelet:0:655360"), None);
        assert_eq!(first_free(&format!("kubelet:{one}:131072")), None);
    }

    #[test]
    fn ranges_do_not_overlap_after_their_length_has_changed() {
        let root = tempfile::tempdir().unwrap();
        let pods = [("a", 2), ("b", 1), ("c", 1), ("d", 2), ("a", 1)];
        let ranges = pods.map(|(uid, units)| range(root.path(), uid, units * UNIT));
        assert_eq!(
            ranges.map(|(first, length)| (first / UNIT, length / UNIT)),
            [(2, 2), (1, 1), (4, 1), (6, 2), (2, 2)]
        );
    }
}
