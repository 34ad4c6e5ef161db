//! `clusterTrustBundle`: one file with the certificates of the selected ClusterTrustBundles.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::ClusterTrustBundleProjection;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};

use super::access::FileAccess;
use super::atomic_writer::Files;
use crate::volumes::certificates_api::{decode_pem, encode_certificates};
use crate::volumes::error::{Error, failed_precondition};
use crate::volumes::task::VolumeTask;
use crate::volumes::trust_bundle_watch::{Bundle, Bundles, WatchedBundles};

pub(super) struct TrustBundle {
    selection: Selection,
    path: String,
    user: Option<i64>,
    bundles: WatchedBundles,
}

struct Selection {
    name: Option<String>,
    signer_name: Option<String>,
    /// `None` matches no bundle, and an empty selector matches all.
    label_selector: Option<LabelSelector>,
    optional: bool,
}

impl TrustBundle {
    pub(super) fn new(task: &VolumeTask, spec: ClusterTrustBundleProjection) -> Self {
        let ClusterTrustBundleProjection {
            name,
            signer_name,
            label_selector,
            optional,
            path,
            user,
        } = spec;
        Self {
            selection: Selection {
                name,
                signer_name,
                label_selector,
                optional: optional == Some(true),
            },
            path,
            user,
            bundles: task.trust_bundles.watch(&task.context),
        }
    }

    pub(super) async fn files(
        &mut self,
        task: &VolumeTask,
        defaults: FileAccess,
    ) -> Result<Files, Error> {
        let pem = self
            .bundles
            .read(|bundles| self.selection.pem(bundles))
            .await?;
        let file = defaults.for_credential(&task.pod(), self.user).file(pem)?;
        Ok([(self.path.as_str().into(), file)].into())
    }

    pub(super) async fn changed(&mut self) {
        self.bundles.changed().await;
    }
}

impl Selection {
    /// Each certificate once. They are sorted, so that the file changes only when the set does.
    fn pem(&self, bundles: &Bundles) -> Result<String, Error> {
        let mut certificates = BTreeSet::new();
        for (name, bundle) in self.select(bundles)? {
            match decode_pem(&bundle.pem) {
                Ok(blocks) => certificates.extend(blocks),
                Err(cause) => {
                    failed_precondition!("cannot decode ClusterTrustBundle {name:?}: {cause}")
                }
            }
        }
        Ok(encode_certificates(&certificates))
    }

    fn select<'a>(&self, bundles: &'a Bundles) -> Result<Vec<(&'a String, &'a Bundle)>, Error> {
        if let Some(name) = &self.name {
            return match bundles.get_key_value(name) {
                None if !self.optional => {
                    failed_precondition!("ClusterTrustBundle {name:?} not found")
                }
                bundle => Ok(Vec::from_iter(bundle)),
            };
        }
        if self.signer_name.is_none() {
            failed_precondition!("clusterTrustBundle has neither name nor signerName");
        }
        let selector = match self
            .label_selector
            .clone()
            .map(Selector::try_from)
            .transpose()
        {
            Ok(selector) => selector,
            Err(cause) => failed_precondition!("clusterTrustBundle.labelSelector: {cause}"),
        };
        let is_selected = |bundle: &Bundle| {
            bundle.signer_name == self.signer_name
                && selector
                    .as_ref()
                    .is_some_and(|selector| selector.matches(&bundle.labels))
        };
        let selected: Vec<_> = bundles
            .iter()
            .filter(|(_, bundle)| is_selected(bundle))
            .collect();
        if selected.is_empty() && !self.optional {
            failed_precondition!(
                "combination of signerName and labelSelector matched zero ClusterTrustBundles"
            );
        }
        Ok(selected)
    }
}
