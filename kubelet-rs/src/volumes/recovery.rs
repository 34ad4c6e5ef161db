//! Reads from the disk which persistent volumes are staged, and which pods use them.

use std::collections::BTreeMap;
use std::path::Path;

use super::csi::Staged;
use super::error::Error;
use super::host::names_in;
use super::layout::{self, PodPaths};
use super::persistent::ledger::{Account, NOBODY, Staging};
use super::persistent::local;
use super::tear_down::find;
use crate::spec::PodFolder;

pub(super) fn accounts(root_dir: &Path) -> BTreeMap<String, Account> {
    let mut accounts = BTreeMap::<String, Account>::new();
    for staged in readable(Staged::all(root_dir)) {
        accounts
            .entry(staged.volume.ledger_name())
            .or_default()
            .staging
            .replace(Staging::Csi(staged));
    }
    let disks = layout::local_disks(root_dir);
    for name in readable(names_in(&disks)) {
        accounts
            .entry(local::ledger_name(&name))
            .or_default()
            .staging = Some(Staging::Disk(disks.join(&name)));
    }
    for uid in readable(names_in(&PodFolder::parent(root_dir))) {
        for found in readable(find(&PodPaths::new(root_dir, &uid))) {
            let account = match found.plugin.as_str() {
                layout::LOCAL => accounts.entry(local::ledger_name(&found.name)).or_default(),
                layout::CSI => {
                    let Some(staged) = Staged::behind(root_dir, &found) else {
                        continue;
                    };
                    let account = accounts.entry(staged.volume.ledger_name()).or_default();
                    account.staging = Some(Staging::Csi(staged));
                    account
                }
                _ => continue,
            };
            account.users.insert(uid.clone());
        }
    }
    for account in accounts
        .values_mut()
        .filter(|account| account.users.is_empty())
    {
        account.users.insert(NOBODY.to_owned());
    }
    accounts
}

/// One folder that cannot be read does not hide the others.
fn readable<T>(list: Result<Vec<T>, Error>) -> Vec<T> {
    list.inspect_err(|error| tracing::warn!("looking for mounted volumes: {error}"))
        .unwrap_or_default()
}
