//! The CSI source that stands for each in-tree source.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{
    AWSElasticBlockStoreVolumeSource, AzureDiskVolumeSource, AzureFilePersistentVolumeSource,
    AzureFileVolumeSource, CSIPersistentVolumeSource, CinderPersistentVolumeSource,
    CinderVolumeSource, GCEPersistentDiskVolumeSource, PortworxVolumeSource, SecretReference,
    VsphereVirtualDiskVolumeSource,
};
use kube::api::ObjectMeta;

use super::topology::{BETA_ZONE_LABEL, ZONE_LABEL, ZONE_SEPARATOR};
use crate::volumes::error::{Error, failed_precondition};
use crate::volumes::kind::InTreeSource;

const AZURE_MANAGED_DISK: &str = "Managed";
const AZURE_RESOURCE_GROUP_ANNOTATION: &str = "kubernetes.io/azure-file-resource-group";
const PORTWORX_SECRET_NAME_ANNOTATION: &str = "openstorage.io/auth-secret-name";
const PORTWORX_SECRET_NAMESPACE_ANNOTATION: &str = "openstorage.io/auth-secret-namespace";
/// The driver looks up a part of the handle that has this value.
const GCE_UNSPECIFIED: &str = "UNSPECIFIED";

/// `metadata` is the PersistentVolume's, and `namespace` is that of its claim or of the pod.
pub(super) fn to_csi(
    source: InTreeSource,
    metadata: &ObjectMeta,
    namespace: Option<&str>,
) -> Result<CSIPersistentVolumeSource, Error> {
    match source {
        InTreeSource::AwsEbs(source) => aws_ebs(source),
        InTreeSource::AzureDisk(source) => azure_disk(source),
        InTreeSource::AzureFile(AzureFileVolumeSource {
            secret_name,
            share_name,
            read_only,
        }) => azure_file(share_name, secret_name, namespace, *read_only, metadata),
        InTreeSource::PersistentAzureFile(AzureFilePersistentVolumeSource {
            secret_name,
            secret_namespace,
            share_name,
            read_only,
        }) => {
            let namespace = secret_namespace.as_deref().or(namespace);
            azure_file(share_name, secret_name, namespace, *read_only, metadata)
        }
        // The driver has credentials of its own, and takes none from a volume.
        InTreeSource::Cinder(CinderVolumeSource {
            volume_id,
            fs_type,
            read_only,
            secret_ref: _,
        })
        | InTreeSource::PersistentCinder(CinderPersistentVolumeSource {
            volume_id,
            fs_type,
            read_only,
            secret_ref: _,
        }) => Ok(csi_source(
            "cinder.csi.openstack.org",
            volume_id,
            fs_type,
            *read_only,
        )),
        InTreeSource::GcePd(source) => gce_pd(source, metadata),
        InTreeSource::Portworx(source) => Ok(portworx(source, metadata)),
        InTreeSource::Vsphere(source) => Ok(vsphere(source)),
    }
}

fn csi_source(
    driver: &str,
    handle: &str,
    fs_type: &Option<String>,
    read_only: Option<bool>,
) -> CSIPersistentVolumeSource {
    CSIPersistentVolumeSource {
        driver: driver.to_owned(),
        volume_handle: handle.to_owned(),
        fs_type: fs_type.clone(),
        read_only,
        ..CSIPersistentVolumeSource::default()
    }
}

/// Leaves out those that have no value.
fn attributes<const N: usize>(
    pairs: [(&str, Option<&str>); N],
) -> Option<BTreeMap<String, String>> {
    let present = pairs
        .into_iter()
        .filter_map(|(key, value)| Some((key.to_owned(), value?.to_owned())));
    Some(present.collect())
}

fn annotation<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    metadata.annotations.as_ref()?.get(key).map(String::as_str)
}

fn aws_ebs(source: &AWSElasticBlockStoreVolumeSource) -> Result<CSIPersistentVolumeSource, Error> {
    let AWSElasticBlockStoreVolumeSource {
        volume_id,
        fs_type,
        partition,
        read_only,
    } = source;
    let partition = partition.unwrap_or(0).to_string();
    Ok(CSIPersistentVolumeSource {
        volume_attributes: attributes([("partition", Some(&partition))]),
        ..csi_source(
            "ebs.csi.aws.com",
            ebs_handle(volume_id)?,
            fs_type,
            *read_only,
        )
    })
}

/// The ID is either bare, or `aws://ZONE/vol-ID` with a zone that may be empty.
fn ebs_handle(volume_id: &str) -> Result<&str, Error> {
    let Some(zone_and_id) = volume_id.strip_prefix("aws://") else {
        return Ok(volume_id);
    };
    match zone_and_id
        .split_once('/')
        .map(|(_, id)| id.trim_matches('/'))
    {
        Some(id) if id.starts_with("vol-") && !id.contains('/') => Ok(id),
        _ => failed_precondition!(
            "awsElasticBlockStore.volumeID {volume_id:?} is not of the form aws://ZONE/vol-ID"
        ),
    }
}

fn azure_disk(source: &AzureDiskVolumeSource) -> Result<CSIPersistentVolumeSource, Error> {
    let AzureDiskVolumeSource {
        disk_uri,
        // The URI ends with it.
        disk_name: _,
        kind,
        caching_mode,
        fs_type,
        read_only,
    } = source;
    if let Some(kind) = kind
        .as_ref()
        .filter(|kind| !kind.eq_ignore_ascii_case(AZURE_MANAGED_DISK))
    {
        failed_precondition!(
            "azureDisk.kind is {kind}, but the CSI driver serves only {AZURE_MANAGED_DISK} disks"
        );
    }
    Ok(CSIPersistentVolumeSource {
        volume_attributes: attributes([
            ("kind", Some(AZURE_MANAGED_DISK)),
            ("cachingmode", caching_mode.as_deref()),
            ("fstype", fs_type.as_deref()),
        ]),
        ..csi_source("disk.csi.azure.com", disk_uri, fs_type, *read_only)
    })
}

fn azure_file(
    share: &str,
    secret: &str,
    secret_namespace: Option<&str>,
    read_only: Option<bool>,
    metadata: &ObjectMeta,
) -> Result<CSIPersistentVolumeSource, Error> {
    let Some(namespace) = secret_namespace.filter(|namespace| !namespace.is_empty()) else {
        failed_precondition!("azureFile has no secretNamespace, and the volume has no claim")
    };
    let group = annotation(metadata, AZURE_RESOURCE_GROUP_ANNOTATION).unwrap_or_default();
    let account = azure_account(secret).unwrap_or(secret);
    let name = metadata.name.as_deref().unwrap_or_default();
    let handle = [group, account, share, name, namespace].join("#");
    Ok(CSIPersistentVolumeSource {
        volume_attributes: attributes([("sharename", Some(share))]),
        node_stage_secret_ref: Some(SecretReference {
            name: Some(secret.to_owned()),
            namespace: Some(namespace.to_owned()),
        }),
        ..csi_source("file.csi.azure.com", &handle, &None, read_only)
    })
}

/// The in-tree provisioner named its secrets after the storage account.
fn azure_account(secret: &str) -> Option<&str> {
    let (_, rest) = secret.split_once("azure-storage-account-")?;
    let (account, _) = rest.rsplit_once("-secret")?;
    Some(account).filter(|account| !account.is_empty())
}

fn gce_pd(
    source: &GCEPersistentDiskVolumeSource,
    metadata: &ObjectMeta,
) -> Result<CSIPersistentVolumeSource, Error> {
    let GCEPersistentDiskVolumeSource {
        pd_name,
        fs_type,
        partition,
        read_only,
    } = source;
    let label = |key| {
        metadata
            .labels
            .as_ref()?
            .get(key)
            .filter(|zones| !zones.is_empty())
    };
    let location = match label(BETA_ZONE_LABEL).or(label(ZONE_LABEL)) {
        Some(zones) if zones.contains(ZONE_SEPARATOR) => format!("regions/{}", gce_region(zones)?),
        Some(zone) => format!("zones/{zone}"),
        None => format!("zones/{GCE_UNSPECIFIED}"),
    };
    let handle = format!("projects/{GCE_UNSPECIFIED}/{location}/disks/{pd_name}");
    let partition = partition.filter(|&number| number != 0);
    let partition = partition
        .map(|number| number.to_string())
        .unwrap_or_default();
    Ok(CSIPersistentVolumeSource {
        volume_attributes: attributes([("partition", Some(&partition))]),
        ..csi_source("pd.csi.storage.gke.io", &handle, fs_type, *read_only)
    })
}

/// The region of a regional disk, such as `us-east1` for `us-east1-b__us-east1-c`.
fn gce_region(zones: &str) -> Result<&str, Error> {
    let regions: BTreeSet<_> = zones
        .split(ZONE_SEPARATOR)
        .map(|zone| zone.rsplit_once('-').map(|(region, _)| region))
        .collect();
    match Vec::from_iter(regions)[..] {
        [Some(region)] if region.matches('-').count() == 1 => Ok(region),
        _ => failed_precondition!(
            "the zones {zones:?} of a gcePersistentDisk are not those of one region"
        ),
    }
}

fn portworx(source: &PortworxVolumeSource, metadata: &ObjectMeta) -> CSIPersistentVolumeSource {
    let PortworxVolumeSource {
        volume_id,
        fs_type,
        read_only,
    } = source;
    let secret = annotation(metadata, PORTWORX_SECRET_NAME_ANNOTATION)
        .zip(annotation(metadata, PORTWORX_SECRET_NAMESPACE_ANNOTATION))
        .map(|(name, namespace)| SecretReference {
            name: Some(name.to_owned()),
            namespace: Some(namespace.to_owned()),
        });
    CSIPersistentVolumeSource {
        node_stage_secret_ref: secret.clone(),
        node_publish_secret_ref: secret.clone(),
        node_expand_secret_ref: secret,
        ..csi_source("pxd.portworx.com", volume_id, fs_type, *read_only)
    }
}

fn vsphere(source: &VsphereVirtualDiskVolumeSource) -> CSIPersistentVolumeSource {
    let VsphereVirtualDiskVolumeSource {
        volume_path,
        fs_type,
        storage_policy_name,
        // The driver finds the policy by its name.
        storage_policy_id: _,
    } = source;
    let policy = storage_policy_name
        .as_deref()
        .filter(|name| !name.is_empty());
    CSIPersistentVolumeSource {
        volume_attributes: attributes([("storagepolicyname", policy)]),
        ..csi_source("csi.vsphere.vmware.com", volume_path, fs_type, None)
    }
}
