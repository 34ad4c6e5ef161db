//! What pods share of a persistent volume: who uses it, and its staging.
//!
//! Each volume has a task that takes one request at a time, so staging and unstaging never overlap, and one that
//! hangs holds up that volume alone. A volume is in use from its first user until it has been unstaged.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use component::Tasks;
use futures::future::BoxFuture;
use tokio::sync::{mpsc, oneshot, watch};

use super::Terms;
use crate::volumes::csi::{self, Drivers};
use crate::volumes::error::{Error, unmet};
use crate::volumes::host::may_hang;
use crate::volumes::retry::persist;
use crate::volumes::tear_down;

/// Stands in as the user of a staged volume whose pods have all gone.
pub(crate) const NOBODY: &str = "";

/// What must be undone when the last user leaves.
pub(crate) enum Staging {
    Csi(csi::Staged),
    Disk(PathBuf),
}

/// A volume's state, as found on disk or built up by requests.
#[derive(Default)]
pub(crate) struct Account {
    /// The UIDs of pods.
    pub(crate) users: BTreeSet<String>,
    /// Set before the first attempt to stage, since one that fails may have had an effect.
    pub(crate) staging: Option<Staging>,
    is_staged: bool,
}

enum Request {
    Join {
        user: String,
        is_exclusive: bool,
    },
    Stage(Staging, BoxFuture<'static, Result<(), Error>>),
    Leave {
        user: String,
    },
    /// Leaves without unstaging, and has [`NOBODY`] take the user's place.
    Abandon {
        user: String,
    },
}

/// The answer says whether the volume now has at most one user.
type Message = (Request, oneshot::Sender<Result<bool, Error>>);

struct Entry {
    queue: mpsc::UnboundedSender<Message>,
    /// Every pod that has asked to join, and has not left.
    askers: BTreeSet<String>,
}

#[derive(Clone)]
pub(crate) struct Ledger {
    entries: Arc<Mutex<BTreeMap<String, Entry>>>,
    tasks: Tasks,
    drivers: Drivers,
    /// The CSI volumes among the entries.
    pub(crate) in_use: watch::Sender<BTreeSet<String>>,
}

impl Ledger {
    pub(crate) fn new(tasks: Tasks, drivers: Drivers, found: BTreeMap<String, Account>) -> Self {
        let ledger = Self {
            entries: Arc::default(),
            tasks,
            drivers,
            in_use: Default::default(),
        };
        for (name, account) in found {
            let mut entries = ledger.entries();
            entries.insert(name.clone(), ledger.open(name, account));
        }
        for name in ledger.volumes_of(NOBODY) {
            ledger.unstage_unused(name);
        }
        ledger
    }

    /// Returns whether the pod is the only user.
    pub(crate) async fn join(&self, name: &str, uid: &str, terms: &Terms) -> Result<bool, Error> {
        self.ask(
            name,
            Request::Join {
                user: uid.to_owned(),
                is_exclusive: terms.allows("ReadWriteOncePod"),
            },
        )
        .await
    }

    /// Runs `stage`, unless the volume has been staged since our start. The caller must have joined.
    pub(crate) async fn stage(
        &self,
        name: &str,
        staging: Staging,
        stage: impl Future<Output = Result<(), Error>> + Send + 'static,
    ) -> Result<(), Error> {
        self.ask(name, Request::Stage(staging, Box::pin(stage)))
            .await
            .map(drop)
    }

    /// Takes a pod off all of its volumes.
    pub(crate) async fn leave_all(&self, uid: &str) {
        let names = self.volumes_of(uid);
        futures::future::join_all(names.iter().map(|name| self.leave(name, uid))).await;
    }

    /// Unstages the volume if the pod was the last to use it. If that fails, it goes on without the pod, whose
    /// successor may be waiting for it to go.
    pub(crate) async fn leave(&self, name: &str, uid: &str) {
        let user = uid.to_owned();
        if self
            .ask(name, Request::Leave { user: user.clone() })
            .await
            .is_err()
        {
            self.ask(name, Request::Abandon { user }).await.ok();
            self.unstage_unused(name.to_owned());
        }
    }

    fn unstage_unused(&self, name: String) {
        let ledger = self.clone();
        self.tasks.spawn_finite("volume-sweep", async move {
            let leave = || {
                ledger.ask(
                    &name,
                    Request::Leave {
                        user: NOBODY.to_owned(),
                    },
                )
            };
            persist(leave, |cause| {
                tracing::warn!(
                    volume = name,
                    "a volume that no pod uses stays staged: {cause}"
                )
            })
            .await;
        });
    }

    fn volumes_of(&self, uid: &str) -> Vec<String> {
        let entries = self.entries();
        let used = entries
            .iter()
            .filter(|(_, entry)| entry.askers.contains(uid));
        used.map(|(name, _)| name.clone()).collect()
    }

    fn entries(&self) -> MutexGuard<'_, BTreeMap<String, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn ask(&self, name: &str, request: Request) -> Result<bool, Error> {
        let (reply, answer) = oneshot::channel();
        {
            let mut entries = self.entries();
            let entry = entries
                .entry(name.to_owned())
                .or_insert_with(|| self.open(name.to_owned(), Account::default()));
            if let Request::Join { user, .. } = &request {
                entry.askers.insert(user.clone());
            }
            entry
                .queue
                .send((request, reply))
                .map_err(|_| Error::Stopped)?;
        }
        answer.await.map_err(|_| Error::Stopped)?
    }

    fn open(&self, name: String, account: Account) -> Entry {
        if name.starts_with(csi::NAME_PREFIX) {
            self.in_use
                .send_if_modified(|names| names.insert(name.clone()));
        }
        let (queue, requests) = mpsc::unbounded_channel();
        let askers = account.users.clone();
        self.tasks.spawn_finite(
            "persistent-volume",
            self.clone().serve(name, account, requests),
        );
        Entry { queue, askers }
    }

    async fn serve(
        self,
        name: String,
        mut account: Account,
        mut requests: mpsc::UnboundedReceiver<Message>,
    ) {
        while let Some((request, reply)) = requests.recv().await {
            let leaver = if let Request::Leave { user } | Request::Abandon { user } = &request {
                Some(user.clone())
            } else {
                None
            };
            let outcome = account.apply(request, &self.drivers).await;
            let mut entries = self.entries();
            if let (Some(user), Ok(()), Some(entry)) = (leaver, &outcome, entries.get_mut(&name)) {
                entry.askers.remove(&user);
            }
            // Requests are queued under the same lock, so none can slip in between the check and the removal.
            if account.users.is_empty() && requests.is_empty() {
                entries.remove(&name);
                self.in_use.send_if_modified(|names| names.remove(&name));
            }
            drop(reply.send(
                outcome.map(|()| account.users.iter().filter(|user| *user != NOBODY).count() <= 1),
            ));
        }
    }
}

impl Account {
    async fn apply(&mut self, request: Request, drivers: &Drivers) -> Result<(), Error> {
        match request {
            Request::Join { user, is_exclusive } => {
                let other = self
                    .users
                    .iter()
                    .find(|other| *other != NOBODY)
                    .filter(|_| !self.users.contains(&user));
                if let Some(other) = other.filter(|_| is_exclusive) {
                    unmet!(
                        "volume uses the ReadWriteOncePod access mode and is already in use by another pod ({other})"
                    );
                }
                self.users.insert(user);
            }
            Request::Stage(_, _) if self.is_staged => {}
            Request::Stage(staging, stage) => {
                let is_first_trace = self.staging.replace(staging).is_none();
                let outcome = stage.await;
                self.is_staged = outcome.is_ok();
                // What a driver has refused is not unstaged.
                if let (Err(error), Some(Staging::Csi(staged))) = (&outcome, &self.staging)
                    && is_first_trace
                    && error.is_final()
                    && staged.remove_folders().await.is_ok()
                {
                    self.staging = None;
                }
                outcome?;
            }
            Request::Leave { user } => {
                if let Some(staging) = self
                    .staging
                    .as_ref()
                    .filter(|_| self.users.iter().all(|other| *other == user))
                {
                    self.is_staged = false;
                    staging.undo(drivers).await?;
                    self.staging = None;
                }
                self.users.remove(&user);
            }
            Request::Abandon { user } => {
                self.users.remove(&user);
                self.users.insert(NOBODY.to_owned());
            }
        }
        Ok(())
    }
}

impl Staging {
    async fn undo(&self, drivers: &Drivers) -> Result<(), Error> {
        match self {
            Self::Csi(staged) => staged.unstage(drivers).await,
            Self::Disk(path) => {
                let path = path.clone();
                may_hang(move || tear_down::detach(&path)).await
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAME: &str = "kubernetes.io/csi/driver^handle";

    fn terms(access_mode: &str) -> Terms {
        Terms {
            access_modes: vec![access_mode.to_owned()],
            ..Terms::default()
        }
    }

    #[tokio::test]
    async fn a_volume_is_in_use_until_its_last_user_has_unstaged_it() {
        let (ledger, root) = (
            Ledger::new(
                Tasks::on_this_runtime(),
                Drivers::default(),
                BTreeMap::new(),
            ),
            tempfile::tempdir().unwrap(),
        );
        let folder = root.path().join("staged");
        assert!(
            ledger
                .join(NAME, "a", &terms("ReadWriteOnce"))
                .await
                .unwrap()
        );
        assert!(
            !ledger
                .join(NAME, "b", &terms("ReadWriteOnce"))
                .await
                .unwrap()
        );
        std::fs::create_dir_all(folder.join("data")).unwrap();
        ledger
            .stage(NAME, Staging::Disk(folder.clone()), async { Ok(()) })
            .await
            .unwrap();
        ledger
            .stage(NAME, Staging::Disk(folder.clone()), async {
                unmet!("staged twice")
            })
            .await
            .unwrap();

        ledger.leave_all("a").await;
        ledger.leave_all("b").await;
        assert!(
            ledger.in_use.borrow().contains(NAME),
            "the folder holds data"
        );
        std::fs::remove_dir(folder.join("data")).unwrap();
        ledger
            .in_use
            .subscribe()
            .wait_for(BTreeSet::is_empty)
            .await
            .unwrap();
        assert!(!folder.exists());
        assert!(ledger.in_use.borrow().is_empty() && ledger.entries().is_empty());
    }

    #[tokio::test]
    async fn an_exclusive_volume_has_one_user_at_a_time() {
        let (ledger, once) = (
            Ledger::new(
                Tasks::on_this_runtime(),
                Drivers::default(),
                BTreeMap::new(),
            ),
            terms("ReadWriteOncePod"),
        );
        ledger.join(NAME, "a", &once).await.unwrap();
        ledger.join(NAME, "a", &once).await.unwrap();
        assert!(ledger.join(NAME, "b", &once).await.is_err());
        ledger.leave_all("b").await;
        assert!(ledger.join(NAME, "b", &once).await.is_err());
        ledger.leave_all("a").await;
        ledger.join(NAME, "b", &once).await.unwrap();
    }
}
