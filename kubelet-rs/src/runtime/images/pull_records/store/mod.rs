//! The intents and records on disk. Everything here blocks.
//!
//! An image without a record counts as preloaded, and may be open to every pod. So an intent is on disk from before a
//! pull begins until its image has a record, and whatever cannot be read counts as a record that lets nobody in.

use std::collections::HashSet;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Weak;

use component::atomic_file;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use sha2::{Digest, Sha256};

use super::format::{ApiVersion, CredentialMapping, CredentialSource, Document};
use crate::runtime::cri;
use crate::runtime::images::reference::ImageReference;

const DIRECTORY_MODE: u32 = 0o700;
const FILE_MODE: u32 = 0o600;
const FILE_PREFIX: &str = "sha256-";
/// Of the files that upstream has not finished writing.
const TEMPORARY_SUFFIX: &str = ".tmp";

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {cause}", path.display())]
pub(crate) struct StoreError {
    action: &'static str,
    path: PathBuf,
    cause: io::Error,
}

fn failed_to(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> StoreError {
    let path = path.to_owned();
    move |cause| StoreError {
        action,
        path,
        cause,
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct IntentId(u64);

/// One pull whose outcome is not on record yet. Pulls of one name share a file.
struct Intent {
    id: IntentId,
    file_name: String,
    /// `None` if the file is damaged.
    reference: Option<ImageReference>,
    /// The image that had this name before the pull, and so did not come by it.
    previous_image_id: Option<String>,
    /// Dead once nobody waits for the pull: it was cancelled, or began before the kubelet did.
    owner: Weak<()>,
}

impl Intent {
    /// Whether `image`, which was found under the name `found_as`, may have come by this pull.
    fn covers(&self, image: &cri::Image, found_as: &ImageReference) -> bool {
        let mut names = image
            .repo_tags
            .iter()
            .chain(&image.repo_digests)
            .chain([&found_as.given]);
        let is_pulled = |name: &String| match &self.reference {
            Some(reference) => reference.is_same_image_as(name),
            None => file_name(name) == self.file_name,
        };
        self.previous_image_id.as_ref() != Some(&image.id) && names.any(is_pulled)
    }
}

pub(super) struct Store {
    intents_dir: PathBuf,
    records_dir: PathBuf,
    api_version: ApiVersion,
    intents: Vec<Intent>,
    intents_made: u64,
    /// The images that were pulled since [`Self::begin_pruning`], which a listing may have missed.
    recently_pulled: HashSet<String>,
}

impl Store {
    /// Rewrites the files that have another version, since 1.34 cannot read those of later releases.
    pub(super) fn open(root_dir: &Path, api_version: ApiVersion) -> Result<Self, StoreError> {
        let directory = root_dir.join("image_manager");
        let mut store = Self {
            intents_dir: directory.join("pulling"),
            records_dir: directory.join("pulled"),
            api_version,
            intents: Vec::new(),
            intents_made: 0,
            recently_pulled: HashSet::new(),
        };
        for directory in [&store.intents_dir, &store.records_dir] {
            // A full disk must not stop the kubelet, and each write tries again.
            if let Err(error) = create_directory(directory) {
                tracing::warn!(%error, directory = %directory.display(), "cannot create a directory for pull records");
            }
        }
        for name in list(&store.records_dir)? {
            store.convert(&store.records_dir.join(name));
        }
        for name in list(&store.intents_dir)? {
            let reference = match store.convert(&store.intents_dir.join(&name)) {
                Some(Document::ImagePullIntent { image, .. }) => ImageReference::parse(&image).ok(),
                _ => None,
            };
            store.push_intent(name, reference, None, Weak::new());
        }
        Ok(store)
    }

    /// Who may use the image, under each name. `None` means that no kubelet has recorded a pull of it.
    pub(super) fn lookup(
        &self,
        image: &cri::Image,
        found_as: &ImageReference,
    ) -> Option<CredentialMapping> {
        let covers = |intent: &Intent| intent.covers(image, found_as);
        self.read_record(&image.id)
            .or_else(|| self.intents.iter().any(covers).then(CredentialMapping::new))
    }

    /// `previous` is the image that has this name now.
    pub(super) fn begin_pull(
        &mut self,
        reference: ImageReference,
        previous: Option<cri::Image>,
        owner: Weak<()>,
    ) -> Result<IntentId, StoreError> {
        // This pull may take the name away, and with it the cover of an earlier pull's intent.
        if let Some(image) = &previous {
            self.record_if_covered(image, &reference)?;
        }
        let name = file_name(&reference.given);
        let intent = Document::ImagePullIntent {
            api_version: self.api_version,
            image: reference.given.clone(),
        };
        write(&self.intents_dir.join(&name), &intent)?;
        // A damaged intent of this name has just been replaced.
        self.intents
            .retain(|intent| intent.reference.is_some() || intent.file_name != name);
        Ok(self.push_intent(name, Some(reference), previous.map(|image| image.id), owner))
    }

    /// Ends a pull that may have left `image` under its name, and gives nobody access.
    pub(super) fn settle(
        &mut self,
        id: IntentId,
        reference: &ImageReference,
        image: Option<&cri::Image>,
    ) -> Result<(), StoreError> {
        if let Some(image) = image {
            self.record_if_covered(image, reference)?;
        }
        self.remove_intent(id)
    }

    pub(super) fn record_access(
        &mut self,
        image_id: &str,
        name: &str,
        source: CredentialSource,
    ) -> Result<(), StoreError> {
        self.update_record(image_id, |mapping| {
            mapping.entry(name.to_owned()).or_default().add(source);
        })
    }

    pub(super) fn remove_intent(&mut self, id: IntentId) -> Result<(), StoreError> {
        let Some(index) = self.intents.iter().position(|intent| intent.id == id) else {
            return Ok(());
        };
        let name = &self.intents[index].file_name;
        let shares_file = |other: &Intent| other.id != id && other.file_name == *name;
        if !self.intents.iter().any(shares_file) {
            remove(&self.intents_dir.join(name))?;
        }
        self.intents.remove(index);
        Ok(())
    }

    pub(super) fn abandoned_intents(&self) -> Vec<(IntentId, ImageReference)> {
        self.intents
            .iter()
            .filter(|intent| intent.owner.strong_count() == 0)
            .filter_map(|intent| Some((intent.id, intent.reference.clone()?)))
            .collect()
    }

    /// Call it before listing the images for [`Self::prune`].
    pub(super) fn begin_pruning(&mut self) {
        self.recently_pulled.clear();
    }

    /// Removes the records of images that are gone.
    pub(super) fn prune(&self, present: &[cri::Image]) -> Result<(), StoreError> {
        let ids = present.iter().map(|image| &image.id);
        let kept: HashSet<_> = ids
            .chain(&self.recently_pulled)
            .map(|id| file_name(id))
            .collect();
        list(&self.records_dir)?
            .into_iter()
            .filter(|name| !kept.contains(name))
            .try_for_each(|name| remove(&self.records_dir.join(name)))
    }

    fn push_intent(
        &mut self,
        file_name: String,
        reference: Option<ImageReference>,
        previous_image_id: Option<String>,
        owner: Weak<()>,
    ) -> IntentId {
        self.intents_made += 1;
        let id = IntentId(self.intents_made);
        self.intents.push(Intent {
            id,
            file_name,
            reference,
            previous_image_id,
            owner,
        });
        id
    }

    fn record_if_covered(
        &mut self,
        image: &cri::Image,
        found_as: &ImageReference,
    ) -> Result<(), StoreError> {
        if self.lookup(image, found_as).is_some() {
            self.update_record(&image.id, |_| {})?;
        }
        Ok(())
    }

    fn update_record(
        &mut self,
        image_id: &str,
        change: impl FnOnce(&mut CredentialMapping),
    ) -> Result<(), StoreError> {
        self.recently_pulled.insert(image_id.to_owned());
        let old = self.read_record(image_id);
        let mut credential_mapping = old.clone().unwrap_or_default();
        change(&mut credential_mapping);
        if old.as_ref() == Some(&credential_mapping) {
            return Ok(());
        }
        let record = Document::ImagePulledRecord {
            api_version: self.api_version,
            last_updated_time: Some(Time(Timestamp::now())),
            image_ref: image_id.to_owned(),
            credential_mapping,
        };
        write(&self.records_dir.join(file_name(image_id)), &record)
    }

    fn read_record(&self, image_id: &str) -> Option<CredentialMapping> {
        let path = self.records_dir.join(file_name(image_id));
        let cause = match read(&path) {
            Ok(Document::ImagePulledRecord {
                image_ref,
                credential_mapping,
                ..
            }) if image_ref == image_id => return Some(credential_mapping),
            Ok(_) => io::Error::other("it is not this image's record"),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
            Err(error) => error,
        };
        tracing::warn!(
            image_id,
            "the image must be pulled again: {}",
            failed_to("read", &path)(cause)
        );
        Some(CredentialMapping::new())
    }

    /// Returns the file's content, unless it is damaged.
    fn convert(&self, path: &Path) -> Option<Document> {
        let mut document = read(path).ok()?;
        let old = std::mem::replace(document.api_version_mut(), self.api_version);
        if old != self.api_version
            && let Err(error) = write(path, &document)
        {
            tracing::warn!(%error, "cannot convert a pull record to this release's version");
        }
        Some(document)
    }
}

fn file_name(key: &str) -> String {
    format!("{FILE_PREFIX}{}", hex::encode(Sha256::digest(key)))
}

fn list(directory: &Path) -> Result<Vec<String>, StoreError> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.and_then(Iterator::collect::<io::Result<Vec<_>>>),
    };
    Ok(entries
        .map_err(failed_to("list", directory))?
        .into_iter()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| name.starts_with(FILE_PREFIX) && !name.ends_with(TEMPORARY_SUFFIX))
        .collect())
}

fn read(path: &Path) -> io::Result<Document> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

fn create_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(DIRECTORY_MODE)
        .create(path)
}

fn write(path: &Path, document: &Document) -> Result<(), StoreError> {
    let directory = path.parent().unwrap_or(path);
    let write_durably = || {
        create_directory(directory)?;
        // After a power cut the runtime may have the image, so the file's name must have reached the disk too.
        atomic_file::write_durably(path, &serde_json::to_vec(document)?, FILE_MODE)
    };
    write_durably().map_err(failed_to("write", path))
}

fn remove(path: &Path) -> Result<(), StoreError> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.map_err(failed_to("remove", path)),
    }
}

#[cfg(test)]
mod tests;
