//! Gives each pod with `hostUsers: false` a range of host IDs of its own. The pods' folders are the record.

use std::collections::HashSet;
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use crate::runtime::cri;
use crate::spec::PodFolder;

const IDS_PER_POD: u32 = 1 << 16;

static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    uid_mappings: [Mapping; 1],
    gid_mappings: [Mapping; 1],
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Mapping {
    host_id: u32,
    container_id: u32,
    length: u32,
}

/// The pod's range, which is chosen now if it has none. Blocks.
pub(crate) fn allocate(root_dir: &Path, uid: &str) -> io::Result<cri::IdMapping> {
    let _guard = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let folder = PodFolder::new(root_dir, uid);
    let Mapping {
        host_id,
        container_id,
        length,
    } = match recorded(&folder)? {
        Some(mapping) => mapping,
        None => {
            let subordinate = std::fs::read_to_string("/etc/subuid").unwrap_or_default();
            let mapping = Mapping {
                host_id: first_free(root_dir, &subordinate)?,
                container_id: 0,
                length: IDS_PER_POD,
            };
            let mut file = tempfile::NamedTempFile::new_in(folder.path())?;
            file.write_all(&serde_json::to_vec(&Record {
                uid_mappings: [mapping],
                gid_mappings: [mapping],
            })?)?;
            file.as_file().sync_all()?;
            file.persist(folder.user_namespace_file())?;
            mapping
        }
    };
    Ok(cri::IdMapping {
        host_id,
        container_id,
        length,
    })
}

/// Call it once the pod has ended. Its folder stays until it is deleted, which may be never. Blocks.
pub(crate) fn release(root_dir: &Path, uid: &str) -> io::Result<()> {
    std::fs::remove_file(PodFolder::new(root_dir, uid).user_namespace_file())
}

fn recorded(folder: &PodFolder) -> io::Result<Option<Mapping>> {
    let path = folder.user_namespace_file();
    let bytes = match std::fs::read(&path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        Ok(bytes) if bytes.is_empty() => return Ok(None),
        bytes => bytes?,
    };
    let record = serde_json::from_slice::<Record>(&bytes)
        .map_err(|error| io::Error::other(format!("{}: {error}", path.display())))?;
    Ok(Some(record.uid_mappings[0]))
}

/// Within the subordinate IDs of the user `kubelet` if it has any, else anywhere above the host's own.
fn first_free(root_dir: &Path, subordinate: &str) -> io::Result<u32> {
    let mut taken = HashSet::new();
    for entry in std::fs::read_dir(PodFolder::parent(root_dir))? {
        taken.extend(
            recorded(&PodFolder::new(
                root_dir,
                &entry?.file_name().to_string_lossy(),
            ))?
            .map(|mapping| mapping.host_id),
        );
    }
    let granted = subordinate.lines().find_map(|line| {
        let (first, count) = line.trim().strip_prefix("kubelet:")?.split_once(':')?;
        Some((first.parse::<u32>().ok()?, count.parse::<u32>().ok()?))
    });
    let (first, count) = granted.unwrap_or((IDS_PER_POD, u32::MAX - IDS_PER_POD));
    if first < IDS_PER_POD {
        return Err(io::Error::other(format!(
            "the range of the user kubelet in /etc/subuid starts at {first}, among the host's own users"
        )));
    }
    let mut starts =
        (0..count / IDS_PER_POD).filter_map(|index| first.checked_add(index * IDS_PER_POD));
    starts
        .find(|start| !taken.contains(start))
        .ok_or_else(|| io::Error::other("no range of user IDs is free"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pod_keeps_a_range_of_its_own() {
        let root = tempfile::tempdir().unwrap();
        let range = |uid| {
            std::fs::create_dir_all(PodFolder::new(root.path(), uid).path()).unwrap();
            allocate(root.path(), uid).unwrap().host_id
        };
        let one = range("one");
        std::fs::write(PodFolder::parent(root.path()).join("stray"), "").unwrap();
        let other = range("other");
        assert_eq!((other - one, range("one")), (IDS_PER_POD, one));
        assert_eq!(
            first_free(root.path(), "root:1:1\nkubelet:1000000:65536\n").unwrap(),
            1_000_000
        );
        assert!(first_free(root.path(), "kubelet:0:655360").is_err());
        assert!(first_free(root.path(), &format!("kubelet:{one}:131072")).is_err());
    }
}
