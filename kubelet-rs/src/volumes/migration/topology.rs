//! Restates an in-tree PersistentVolume's zone and region in the labels that its CSI driver gives to nodes.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, VolumeNodeAffinity};
use kube::api::ObjectMeta;

use crate::volumes::kind::InTreeSource;

pub(super) const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
pub(super) const BETA_ZONE_LABEL: &str = "failure-domain.beta.kubernetes.io/zone";
const REGION_LABEL: &str = "topology.kubernetes.io/region";
const BETA_REGION_LABEL: &str = "failure-domain.beta.kubernetes.io/region";
/// Between the zones in the label of a volume that is in several.
pub(super) const ZONE_SEPARATOR: &str = "__";

pub(super) struct DriverKeys {
    zone: &'static str,
    region: Option<&'static str>,
}

impl DriverKeys {
    /// `None` for the kinds whose affinity stays as it is.
    pub(super) fn of(source: InTreeSource) -> Option<Self> {
        let (zone, region) = match source {
            InTreeSource::AwsEbs(_) => ("topology.ebs.csi.aws.com/zone", None),
            InTreeSource::GcePd(_) => ("topology.gke.io/zone", None),
            InTreeSource::Cinder(_) | InTreeSource::PersistentCinder(_) => {
                ("topology.cinder.csi.openstack.org/zone", None)
            }
            InTreeSource::Vsphere(_) => (
                "topology.csi.vmware.com/zone",
                Some("topology.csi.vmware.com/region"),
            ),
            InTreeSource::AzureDisk(_)
            | InTreeSource::AzureFile(_)
            | InTreeSource::PersistentAzureFile(_)
            | InTreeSource::Portworx(_) => return None,
        };
        Some(Self { zone, region })
    }

    /// As upstream's `translateTopologyFromInTreeToCSI`. The volume's labels count where its affinity says nothing.
    pub(super) fn translate(
        self,
        affinity: &mut Option<VolumeNodeAffinity>,
        metadata: &ObjectMeta,
    ) {
        let label = |key| metadata.labels.as_ref()?.get(key);
        let zone_keys = [ZONE_LABEL, BETA_ZONE_LABEL];
        let zone_key = zone_keys
            .into_iter()
            .find(|key| requirements(affinity).any(|requirement| requirement.key == *key))
            .or_else(|| zone_keys.into_iter().find(|&key| label(key).is_some()))
            .unwrap_or(ZONE_LABEL);
        let region_key = if zone_key == ZONE_LABEL {
            REGION_LABEL
        } else {
            BETA_REGION_LABEL
        };
        if !rename(affinity, zone_key, self.zone) {
            require(affinity, self.zone, label(zone_key));
        }
        if !rename(affinity, region_key, self.region.unwrap_or(REGION_LABEL))
            && let Some(driver_key) = self.region
        {
            require(affinity, driver_key, label(region_key));
        }
    }
}

fn requirements(
    affinity: &mut Option<VolumeNodeAffinity>,
) -> impl Iterator<Item = &mut NodeSelectorRequirement> {
    affinity
        .iter_mut()
        .flat_map(|affinity| &mut affinity.required)
        .flat_map(|selector| &mut selector.node_selector_terms)
        .flat_map(|term| term.match_expressions.iter_mut().flatten())
}

/// Does nothing, and returns false, unless the affinity lists values for the old key.
fn rename(affinity: &mut Option<VolumeNodeAffinity>, old: &str, new: &str) -> bool {
    let has_values = requirements(affinity).any(|requirement| {
        requirement.key == old && requirement.values.iter().flatten().next().is_some()
    });
    for requirement in
        requirements(affinity).filter(|requirement| has_values && requirement.key == old)
    {
        new.clone_into(&mut requirement.key);
    }
    has_values
}

/// Adds to each term that the node has one of the values in the volume's label.
fn require(affinity: &mut Option<VolumeNodeAffinity>, key: &str, label: Option<&String>) {
    let values = label
        .into_iter()
        .flat_map(|label| label.split(ZONE_SEPARATOR));
    let values: Vec<_> = values
        .filter(|value| !value.is_empty())
        .map(str::to_owned)
        .collect();
    if values.is_empty() {
        return;
    }
    let selector = affinity
        .get_or_insert_default()
        .required
        .get_or_insert_default();
    if selector.node_selector_terms.is_empty() {
        selector.node_selector_terms.push(Default::default());
    }
    for term in &mut selector.node_selector_terms {
        term.match_expressions
            .get_or_insert_default()
            .push(NodeSelectorRequirement {
                key: key.to_owned(),
                operator: "In".to_owned(),
                values: Some(values.clone()),
            });
    }
}
