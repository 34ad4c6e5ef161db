//! Remembers whose credentials each image was pulled with, as upstream's `ImagePullManager` does.

mod format;
mod store;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use component::blocking;
use tokio::sync::Notify;

use self::format::ApiVersion;
pub(crate) use self::format::{
    CredentialSource, ImagePullCredentials, ImagePullSecret, ImagePullServiceAccount,
};
pub(crate) use self::store::StoreError;
use self::store::{IntentId, Store};
use super::reference::ImageReference;
use crate::config::Config;
use crate::runtime::client::Runtime;
use crate::runtime::cri;
use crate::runtime::error::Error;

/// How long the runtime gets to finish or drop a pull that nobody waits for any more.
const SETTLE_DELAY: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct PullRecords {
    runtime: Runtime,
    /// Locked only on the blocking pool.
    store: Arc<Mutex<Store>>,
    intent_dropped: Arc<Notify>,
}

/// A pull in progress. If it is dropped with no outcome, [`PullRecords::settle_abandoned_pulls`] finds one.
pub(super) struct PullIntent {
    id: IntentId,
    reference: ImageReference,
    owner: Option<Arc<()>>,
    dropped: Arc<Notify>,
}

impl Drop for PullIntent {
    fn drop(&mut self) {
        self.owner.take();
        self.dropped.notify_one();
    }
}

impl PullRecords {
    /// Blocks.
    pub(super) fn open(runtime: Runtime, config: &Config) -> Result<Self, StoreError> {
        let store = Store::open(&config.root_dir, ApiVersion::of(config.features.release))?;
        Ok(Self {
            runtime,
            store: Arc::new(Mutex::new(store)),
            intent_dropped: Arc::default(),
        })
    }

    /// Who may use the image under this name. `None` means that it is preloaded.
    pub(super) async fn lookup(
        &self,
        reference: &ImageReference,
        image: &cri::Image,
    ) -> Option<ImagePullCredentials> {
        let found_as = reference.clone();
        let image = image.clone();
        let mapping = self.with_store(move |store| store.lookup(&image, &found_as));
        Some(mapping.await?.remove(&reference.name).unwrap_or_default())
    }

    /// The pull must not begin if this fails.
    pub(super) async fn begin_pull(&self, reference: &ImageReference) -> Result<PullIntent, Error> {
        let previous = self.runtime.image(&reference.with_default_tag).await?;
        let reference = reference.clone();
        let dropped = self.intent_dropped.clone();
        let begin = move |store: &mut Store| {
            let owner = Arc::new(());
            let id = store.begin_pull(reference.clone(), previous, Arc::downgrade(&owner))?;
            Ok(PullIntent {
                id,
                reference,
                owner: Some(owner),
                dropped,
            })
        };
        self.with_store(begin).await.map_err(|error: StoreError| {
            tonic::Status::unknown(format!("failed to record image pull intent: {error}")).into()
        })
    }

    /// Gives `source` access to the image under this name, and then ends the pull that `intent` stands for, if any.
    /// If the record cannot be written, the intent stays and the next pod has to pull.
    pub(super) async fn record_access(
        &self,
        reference: &ImageReference,
        image: &cri::Image,
        source: CredentialSource,
        intent: Option<&PullIntent>,
    ) {
        let name = reference.name.clone();
        let image_id = image.id.clone();
        let intent = intent.map(|intent| intent.id);
        let record = move |store: &mut Store| {
            store.record_access(&image_id, &name, source)?;
            intent.map_or(Ok(()), |id| store.remove_intent(id))
        };
        if let Err(error) = self.with_store(record).await {
            tracing::warn!(image = reference.given, %error, "cannot record who may use an image");
        }
    }

    pub(super) async fn record_failure(&self, intent: &PullIntent) {
        self.settle(intent.id, intent.reference.clone()).await;
    }

    /// Ends the intents of pulls that were cancelled, or cut short by the kubelet's exit. Otherwise an image that is
    /// later imported under such a name would count as pulled.
    pub(crate) async fn settle_abandoned_pulls(self) {
        loop {
            let abandoned = self.with_store(|store| store.abandoned_intents()).await;
            if abandoned.is_empty() {
                self.intent_dropped.notified().await;
                continue;
            }
            tokio::time::sleep(SETTLE_DELAY).await;
            for (id, reference) in abandoned {
                self.settle(id, reference).await;
            }
        }
    }

    /// Removes the records of images that the runtime no longer has. Only one task may call it.
    pub(crate) async fn prune(&self) -> Result<(), Error> {
        self.with_store(Store::begin_pruning).await;
        let listed = self.runtime.call(cri::ListImagesRequest {}).await?;
        let pruned = self.with_store(move |store| store.prune(&listed.images));
        if let Err(error) = pruned.await {
            tracing::warn!(%error, "cannot prune the pull records");
        }
        Ok(())
    }

    /// A pull that did not report success may still have left an image. The intent stays until that is known.
    async fn settle(&self, id: IntentId, reference: ImageReference) {
        // A runtime that does not answer is reported elsewhere.
        let Ok(image) = self.runtime.image(&reference.with_default_tag).await else {
            return;
        };
        let settled = self.with_store(move |store| store.settle(id, &reference, image.as_ref()));
        if let Err(error) = settled.await {
            tracing::warn!(%error, "cannot record the end of a pull");
        }
    }

    async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Store) -> T + Send + 'static,
    ) -> T {
        let store = self.store.clone();
        blocking(move || work(&mut store.lock().unwrap_or_else(PoisonError::into_inner))).await
    }
}
